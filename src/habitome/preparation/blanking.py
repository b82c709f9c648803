"""The constant that fills a scan where it was blanked, skull-stripped or padded, and which is not
tissue.
"""

from dataclasses import replace

import numpy as np
import scipy

from habitome.arrays import Array
from habitome.imaging import Lesion, Volume

# Of the scan's range. Resampling leaves a ripple of rounding errors on a constant.
_SAME_VALUE = 1e-5
# Rounded noise is flat over a few voxels by chance, but not over this many in one piece.
_FLAT_WIDTH = 3
_LEAST_FLAT_SHARE = 0.01
_MOST_FILLS = 3


def fill_values(array: Array, outside: Array) -> list[float]:
    """The values that fill flat stretches `outside` the lesion, lowest first."""
    width = [min(_FLAT_WIDTH, size) for size in array.shape]
    tolerance = _tolerance(array)
    spread = scipy.ndimage.maximum_filter(array, width) - scipy.ndimage.minimum_filter(
        array, width
    ).astype(float)
    flat_values = array[outside & (spread <= tolerance)]
    least = max(_LEAST_FLAT_SHARE * np.count_nonzero(outside), 1)
    fills: list[float] = []
    while len(flat_values) >= least and len(fills) < _MOST_FILLS:
        values, counts = np.unique(flat_values, return_counts=True)
        commonest = float(values[counts.argmax()])
        alike = np.abs(flat_values - commonest) <= tolerance
        if np.count_nonzero(alike) < least:
            break
        fills.append(commonest)
        flat_values = flat_values[~alike]
    return sorted(fills)


def filled_voxels(array: Array, fills: list[float]) -> Array:
    """Where the `fills` lie.

    A voxel of tissue that happens to have such a value is not among them.
    """
    width = [min(_FLAT_WIDTH, size) for size in array.shape]
    filled = np.zeros(array.shape, bool)
    for fill in fills:
        alike = np.abs(array - fill) <= _tolerance(array)
        pieces, count = scipy.ndimage.label(alike)
        has_flat_stretch = np.zeros(count + 1, bool)
        has_flat_stretch[pieces[scipy.ndimage.minimum_filter(alike, width)]] = True
        filled |= has_flat_stretch[pieces]
    return filled


def _tolerance(array: Array) -> float:
    return _SAME_VALUE * (float(array.max()) - float(array.min()))


def find_fill(lesion: Lesion) -> tuple[Array, float | None]:
    """Where a cut scan is filled with a constant, and with which. None if it is not."""
    outside = ~lesion.mask if lesion.missing is None else ~(lesion.mask | lesion.missing)
    fills = fill_values(lesion.image.array, outside)
    return filled_voxels(lesion.image.array, fills), min(fills, default=None)


def without_fill(lesion: Lesion, filled: Array) -> Lesion:
    """The `filled` voxels, and any that were not numbers, marked as missing and given the nearest
    measured value.

    Interpolation would otherwise draw the fill into the lesion's rim.
    """
    image = lesion.image
    missing = filled if lesion.missing is None else filled | lesion.missing
    if not missing.any() or missing.all():
        return lesion
    nearest = scipy.ndimage.distance_transform_edt(
        missing, image.grid.spacing, return_distances=False, return_indices=True
    )
    return replace(lesion, image=Volume(image.array[tuple(nearest)], image.grid), missing=missing)
