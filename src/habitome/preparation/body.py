"""The tissue of a whole MR scan, lesions aside,
from which its bias field and its scale are judged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from habitome.arrays import Array
from habitome.imaging.geometry import Volume
from habitome.imaging.resampling import sample
from habitome.imaging.stored import Stored
from habitome.preparation.blanking import fill_values, filled_voxels
from habitome.preparation.thinning import read_thinned

BRIGHT_PERCENTILE = 98
_OVERVIEW_VOXELS = 400_000
_AIR = 0.1  # of the way from no signal to bright tissue
_RIPPLE = 0.05  # of bright tissue: interpolation takes a magnitude image this far below zero
_AIR_SPREAD = 0.02  # of the scan's range: air piles up this close to the darkest value
_FEWEST_VOXELS = 100
_LEAST_SHARE_OF_LESION = 0.1


@dataclass(frozen=True, eq=False)
class Body:
    """An overview of a scan, and the voxels of it that are `tissue`.

    `zero` is the value of no signal. It is `zero_is_known` unless the scan was shifted, as by
    z-scoring, and has no background to show by how much. A scan that shows nothing but the lesion
    is `blanked`, and the lesion is its tissue.
    """

    image: Volume
    tissue: Array
    zero: float
    zero_is_known: bool
    blanked: bool


def find_body(scan: Stored, lesions: Sequence[Volume]) -> Body:
    """The body in a scan, without air, fill and the `lesions`, which are masks on any grid."""
    image = read_thinned(scan, _OVERVIEW_VOXELS)
    in_lesion = np.zeros(image.grid.shape, bool)
    for lesion in lesions:
        in_lesion |= sample(lesion, image.grid, interpolator="nearest").array
    finite = np.isfinite(image.array)
    array = np.where(finite, image.array, image.array[finite].min(initial=0))
    fills = fill_values(array, finite & ~in_lesion)
    measured = finite & ~filled_voxels(array, fills)
    around = measured & ~scipy.ndimage.binary_dilation(in_lesion)  # a lesion's rim is partly lesion
    least = max(_FEWEST_VOXELS, _LEAST_SHARE_OF_LESION * np.count_nonzero(in_lesion))
    blanked = bool(np.count_nonzero(around) < least)
    seen = finite & in_lesion if blanked else around
    if not seen.any():  # a speck in a blanked scan, which the thinning has missed
        seen = finite
    zero, zero_is_known = _no_signal(array[seen], fills)
    bright = np.percentile(array[seen], BRIGHT_PERCENTILE)
    tissue = seen & (array >= zero + _AIR * (bright - zero))
    return Body(Volume(array, image.grid), tissue, zero, zero_is_known, blanked)


def _no_signal(values: Array, fills: Sequence[float]) -> tuple[float, bool]:
    """The value of no signal, and whether it is known rather than taken from the darkest voxels."""
    darkest, dark, dim, bright = np.percentile(values, (0.1, 2, 10, BRIGHT_PERCENTILE))
    span = bright - darkest
    # Shifting a scan, as z-scoring does, takes its background along, which so still marks the zero.
    background = (
        fills[0] if fills and darkest - span <= fills[0] <= dim + _AIR_SPREAD * span else None
    )
    if dark >= -_RIPPLE * bright:  # a magnitude image
        return max(background or 0.0, 0.0), True
    if background is not None:
        return background, True
    return float(darkest), bool(dark - darkest <= _AIR_SPREAD * span)
