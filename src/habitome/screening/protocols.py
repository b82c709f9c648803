"""The axes of the screen's arrays."""

PROTOCOLS = ("strict", "prior2024")
EXPERIMENTS = ("repeatability", "radius", "bin_width", "delineation")
STATISTICS = ("icc", "lower", "upper")
