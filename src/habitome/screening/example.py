"""One slice of a lesion's maps beside its retest's, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from habitome.arrays import Array
from habitome.cohort import Row
from habitome.cohort.preparation import load
from habitome.imaging import bounding_box, resample
from habitome.screening.contours import cut_close
from habitome.screening.lesion import LesionSettings, retests_of

_SURROUNDINGS = 6  # voxels


@dataclass(frozen=True, eq=False)
class Example:
    """`scans` is (scan or retest, y, x). `maps` is (scan or retest, feature, y, x), with NaN outside the mask."""

    scans: Array
    mask: Array
    maps: Array


def example_slice(rows: Sequence[Row], settings: LesionSettings, names: Sequence[str]) -> Example:
    """The named features on the lesion's largest slice: axial, unless the scan is one slice in another plane."""
    native = load(rows[0], settings.preparation)
    whole = resample(native, settings.preparation.spacing)
    axis = int(np.argmax(np.array(whole.mask.shape) == 1))
    lesion = cut_close(whole, _SURROUNDINGS * (np.arange(3) != axis))
    (retest, *_), _ = retests_of(rows, native, lesion, settings)
    voxels = np.argwhere(lesion.mask)
    position = np.bincount(voxels[:, axis]).argmax()
    centres, mask = voxels[voxels[:, axis] == position], lesion.mask.take(position, axis)
    scans = np.stack([each.image.array.take(position, axis) for each in (lesion, retest)])
    maps = np.full((2, len(names), *mask.shape), np.nan)
    maps[:, :, mask] = [settings.extractor(each, names).values(centres) for each in (lesion, retest)]
    (down, across), upright = bounding_box(mask, _SURROUNDINGS), slice(None, None, -1 if axis else 1)
    return Example(*(array[..., down, across][..., upright, :] for array in (scans, mask, maps)))
