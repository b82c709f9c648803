"""A real second scan, brought rigidly onto the first around the lesion."""

import math

import numpy as np
import SimpleITK as sitk

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging import Lesion, Volume, bounding_box, sample
from habitome.imaging.geometry import voxels_across
from habitome.preparation.overlap import overlap
from habitome.preparation.prepared import centroid
from habitome.preparation.rigid import Descent, NoOverlapError, refine, smoothed, translation

LEAST_DICE = 0.7
_RIM_MM = 8.0  # with this much around the lesion, its outline guides the fit as well as its content
_SAMPLES = 10_000
_WORTHWHILE = 0.95  # a motion must cut the mismatch to this share, which fitting noise does not
_SMOOTHING_VOXELS = (3.0, 1.0)


def register(first: Lesion, second: Lesion) -> sitk.VersorRigid3DTransform:
    """The rigid motion from points of `first` to those of `second`; none if the scans already
    coincide.
    """
    start, end = centroid(first), centroid(second)
    still, motion = sitk.VersorRigid3DTransform(), translation(start, end - start)
    voxel = float(np.median(first.image.grid.spacing))
    rim = bounding_box(first.mask, voxels_across(_RIM_MM, first.image.grid))
    for sigma in np.multiply(_SMOOTHING_VOXELS, voxel):
        fixed, moving = smoothed(first.image, sigma).cut(rim), smoothed(second.image, sigma)
        if np.ptp(fixed.array) and np.ptp(moving.array):
            _refine(motion, fixed, moving, sigma)
    coincide = overlap(first, second, still).dice >= LEAST_DICE and _is_needless(
        motion, fixed, moving
    )
    return still if coincide else motion


def _is_needless(motion: sitk.Transform, fixed: Volume, moving: Volume) -> bool:
    """Whether the scans match about as well unmoved.

    Moving them then would only add the blur of interpolation.
    """
    target = _standardised(fixed.array)
    unmoved, moved = (
        np.var(_standardised(sample(moving, fixed.grid, transform=each).array) - target)
        for each in (sitk.Transform(), motion)
    )
    # A correlation below 0.5: the scans share too little to overrule masks that coincide.
    unlike = moved > 1
    return bool(unlike or moved + 1e-9 >= _WORTHWHILE * unmoved)


def _standardised(array: Array) -> Array:
    return array / (array.std(dtype=float) or 1)


def _refine(
    motion: sitk.VersorRigid3DTransform, fixed: Volume, moving: Volume, step: float
) -> None:
    descent = Descent("correlation", _SAMPLES, step / 2, step / 200, relaxation=0.7, most_steps=150)
    try:
        refine(motion, fixed.to_sitk(), moving.to_sitk(), descent)
    except NoOverlapError:
        raise InputError(
            "The scans could not be registered. Check that both show the same lesion."
        ) from None


def size_of(motion: sitk.VersorRigid3DTransform) -> tuple[float, float]:
    """The shift in mm, and the rotation in degrees."""
    half_angle = math.asin(min(math.hypot(*motion.GetVersor()[:3]), 1))
    return math.hypot(*motion.GetTranslation()), math.degrees(2 * half_angle)
