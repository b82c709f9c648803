"""Whether a bin width suits a lesion's intensities, said before the long work."""

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.texture.settings import MAX_LEVELS, TextureSettings, level_count

SUV_BIN_WIDTH = 0.25
MANY_LEVELS = 1000
_SUITABLE_LEVELS = 64


def notes_on_levels(values: Array, settings: TextureSettings, results: str) -> list[str]:
    """Refuse too many grey levels, and say if `results` will be useless."""
    if settings.bin_count is not None:
        return []
    low, high = float(values.min()), float(values.max())
    if low == high:
        return [f"Every voxel has the value {low:g}, so there is one grey level and no texture."]
    levels = level_count(np.array([low, high]), settings)
    if 2 < levels < MANY_LEVELS or (levels == 2 and high - low >= settings.bin_width):
        return []
    count = {1: "one grey level", 2: "barely more than one grey level"}.get(
        levels, f"{levels:,} grey levels"
    )
    finding = (
        f"A bin width of {settings.bin_width:g} gives {count} (intensities run from {low:.4g} to "
        f"{high:.4g})"
    )
    remedy = (
        f"--bin-width {float(f'{(high - low) / _SUITABLE_LEVELS:.2g}'):g} would give about "
        f"{_SUITABLE_LEVELS}."
    )
    if levels > MAX_LEVELS:
        raise InputError(f"{finding}, and the limit is {MAX_LEVELS:,}. {remedy}")
    return [f"{finding}, so {results} will say little. {remedy}"]
