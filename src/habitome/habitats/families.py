"""How each kind of scan is read: its smoothing, its scale, and its share in the habitats."""

from typing import NamedTuple


class Family(NamedTuple):
    """`smoothing` is a Gaussian's standard deviation in mm.

    A continuum of this scan alone is cut into `levels`.

    Values are compared `by_ratio`, or else by difference. Among several scans, this one counts by
    its `weight`.
    """

    smoothing: float = 1.0
    by_ratio: bool = True
    levels: int = 4
    weight: float = 1.0


_CT = Family(smoothing=2.0, by_ratio=False)  # the noisiest, and its zero is only water
FAMILIES = {
    "CT": _CT,
    "MR": Family(),
    "map": Family(),
    # Too blurred for more levels, but it shows what the others cannot.
    "PET": Family(levels=3, weight=2.0),
    "": _CT,
}
