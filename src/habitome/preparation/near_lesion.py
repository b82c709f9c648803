"""An intensity scale that is set by the lesion and the tissue next to it."""

import numpy as np

from habitome.errors import InputError
from habitome.imaging.geometry import bounding_box, voxels_across
from habitome.imaging.lesion import cut_lesion
from habitome.imaging.stored import Region, Stored
from habitome.preparation.scale import NORMALISED, Correction

RIM_MM = 10.0
PERCENTILES = (2, 98)


def scale_near_lesion(scan: Stored, region: Region) -> Correction:
    """The 2nd and 98th percentiles of the lesion's bounding box, widened by 10 mm, become 0 and
    1000.

    The rest of the scan plays no part, but the lesion does, so a bright lesion darkens itself.
    """
    lesion = cut_lesion(scan, region, RIM_MM, 0)
    near = lesion.image.array[bounding_box(lesion.mask, voxels_across(RIM_MM, lesion.image.grid))]
    low, high = np.percentile(near.astype(float), PERCENTILES).tolist()
    if high == low:
        raise InputError(
            f"{scan.name} is flat around the lesion, so it cannot be normalised. Check it."
        )
    return Correction(low, span=high - low, units=NORMALISED)
