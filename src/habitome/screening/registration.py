"""A real second scan, brought rigidly onto the first around the lesion."""

import math
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging import Lesion, Volume, bounding_box, sample
from habitome.imaging.geometry import voxels_across
from habitome.screening.contours import overlap

LEAST_DICE = 0.7
LEAST_COVERED = 0.95
_RIM_MM = 8.0  # with this much around the lesion, its outline guides the fit as well as its content
_SAMPLES = 10_000
_WORTHWHILE = 0.95  # a motion must cut the mismatch to this share, which fitting noise does not
_SMOOTHING_VOXELS = (3.0, 1.0)


class Alignment(NamedTuple):
    """How a retest was moved, and the overlap of the two masks afterwards."""

    registered: bool
    dice: float
    shift_mm: float
    rotation_degrees: float


def aligned(first: Lesion, second: Lesion, lesion: Lesion, name: str) -> tuple[Volume, Alignment]:
    """The scan `second` on the grid of `lesion`, which is `first` resampled. A poor overlap is refused."""
    motion = register(first, second)
    dice, covered = overlap(lesion.mask, lesion.image.grid, second, motion)
    if dice < LEAST_DICE:
        raise InputError(
            f"Scan {name} overlaps the first with a Dice of only {dice:.2f} after rigid registration, below "
            f"{LEAST_DICE}. Check that each scan has its own mask of the same lesion."
        )
    if covered < LEAST_COVERED:
        raise InputError(f"Scan {name} covers only {covered:.0%} of the lesion. Use a scan that shows all of it.")
    shift = math.hypot(*motion.GetTranslation())
    angle = math.degrees(2 * math.asin(min(math.hypot(*motion.GetVersor()[:3]), 1)))
    moved = sample(second.image, lesion.image.grid, transform=motion)
    return moved, Alignment(bool(shift or angle), dice, shift, angle)


def register(first: Lesion, second: Lesion) -> sitk.VersorRigid3DTransform:
    """The rigid motion from points of `first` to those of `second`; none if the scans already coincide."""
    start, end = _centroid(first), _centroid(second)
    still, motion = sitk.VersorRigid3DTransform(), sitk.VersorRigid3DTransform()
    motion.SetCenter(start)
    motion.SetTranslation(np.subtract(end, start).tolist())
    voxel = float(np.median(first.image.grid.spacing))
    rim = bounding_box(first.mask, voxels_across(_RIM_MM, first.image.grid))
    for sigma in np.multiply(_SMOOTHING_VOXELS, voxel):
        fixed, moving = _smoothed(first.image, sigma).cut(rim), _smoothed(second.image, sigma)
        if np.ptp(fixed.array) and np.ptp(moving.array):
            _refine(motion, fixed.to_sitk(), moving.to_sitk(), sigma)
    dice, _ = overlap(first.mask, first.image.grid, second, still)
    coincide = dice >= LEAST_DICE and _is_needless(motion, fixed, moving)
    return still if coincide else motion


def _is_needless(motion: sitk.Transform, fixed: Volume, moving: Volume) -> bool:
    """Whether the scans match about as well unmoved. Moving them then would only add the blur of interpolation."""
    target = _standardised(fixed.array)
    unmoved, moved = (
        np.var(_standardised(sample(moving, fixed.grid, transform=each).array) - target)
        for each in (sitk.Transform(), motion)
    )
    unlike = moved > 1  # a correlation below 0.5: the scans share too little to overrule masks that coincide
    return bool(unlike or moved + 1e-9 >= _WORTHWHILE * unmoved)


def _standardised(array: Array) -> Array:
    return array / (array.std(dtype=float) or 1)


def _refine(motion: sitk.VersorRigid3DTransform, fixed: sitk.Image, moving: sitk.Image, step: float) -> None:
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # threads would add up the metric in an order that depends on their number
    method.SetMetricAsCorrelation()
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, _SAMPLES / fixed.GetNumberOfPixels()), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    # Rotations are scaled to move the lesion's rim as far as a translation does.
    radius = math.hypot(*np.multiply(fixed.GetSize(), fixed.GetSpacing())) / 4
    method.SetOptimizerAsRegularStepGradientDescent(step / 2, step / 200, 150, 0.7, gradientMagnitudeTolerance=0)
    method.SetOptimizerScales([(2 * radius) ** 2] * 3 + [1] * 3)
    method.SetInitialTransform(motion, inPlace=True)
    try:
        method.Execute(fixed, moving)
    except RuntimeError:
        raise InputError("The scans could not be registered. Check that both show the same lesion.") from None


def _smoothed(volume: Volume, millimetres: float) -> Volume:
    sigmas = millimetres / np.array(volume.grid.spacing)
    return Volume(gaussian_filter(volume.array.astype(np.float32), sigmas, mode="nearest"), volume.grid)


def _centroid(lesion: Lesion) -> list[float]:
    return list(lesion.image.grid.points([along.mean() for along in np.nonzero(lesion.mask)]))
