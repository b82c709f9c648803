"""An intensity scale that is set by the lesion and the tissue next to it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging.geometry import bounding_box, voxels_across
from habitome.imaging.lesion import cut_lesion
from habitome.imaging.stored import Region, Stored

RIM_MM = 10.0
PERCENTILES = (2, 98)
SCALED_RANGE = 1000.0


def scaled_near_lesion(scan: Stored, region: Region) -> Stored:
    """The scan on a scale that no gain or offset of the scanner changes.

    The 2nd and 98th percentiles of the lesion's bounding box, widened by 10 mm, become 0 and 1000.
    Nothing is clipped. The rest of the scan plays no part, so neither does its field of view.
    """
    lesion = cut_lesion(scan, region, RIM_MM, 0)
    near = lesion.image.array[bounding_box(lesion.mask, voxels_across(RIM_MM, lesion.image.grid))]
    low, high = np.percentile(near.astype(float), PERCENTILES)
    if high == low:
        raise InputError(f"{scan.name} is flat around the lesion, so it cannot be normalised. Check it.")

    def planes(wanted: range) -> Iterator[Array]:
        for plane in scan.planes(wanted):
            yield ((plane.astype(float) - low) / (high - low) * SCALED_RANGE).astype(np.float32)

    return replace(scan, planes=planes, units="normalised")
