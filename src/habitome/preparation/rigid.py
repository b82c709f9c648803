"""Rigid motions, and the one optimiser that finds them.

A motion is a 4 x 4 matrix on points of the patient.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from habitome.arrays import Array
from habitome.imaging.geometry import Volume, affine_of

HISTOGRAM_BINS = 32


class Descent(NamedTuple):
    """One level of a registration.

    Steps are in mm, and shrink by `relaxation` at each change of direction.
    """

    metric: Literal["correlation", "mutual information"]
    samples: int
    first_step: float
    last_step: float
    relaxation: float
    most_steps: int


class NoOverlapError(Exception):
    """The scans drifted apart, or never met."""


def translation(centre: Array, shift: Array) -> sitk.VersorRigid3DTransform:
    """A motion that will turn about `centre` when it is refined."""
    motion = sitk.VersorRigid3DTransform()
    motion.SetCenter(centre.tolist())
    motion.SetTranslation(shift.tolist())
    return motion


def refine(
    motion: sitk.VersorRigid3DTransform, fixed: sitk.Image, moving: sitk.Image, descent: Descent
) -> None:
    """Improve `motion`, which takes points of `fixed` to those of `moving`, in place."""
    method = sitk.ImageRegistrationMethod()
    # Threads would add up the metric in an order that depends on their number.
    method.SetNumberOfWorkUnits(1)
    if descent.metric == "correlation":
        method.SetMetricAsCorrelation()
    else:
        method.SetMetricAsMattesMutualInformation(HISTOGRAM_BINS)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, descent.samples / fixed.GetNumberOfPixels()), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        descent.first_step,
        descent.last_step,
        descent.most_steps,
        descent.relaxation,
        gradientMagnitudeTolerance=0,
    )
    # Rotations are scaled to move the lesion's rim as far as a translation does.
    radius = math.hypot(*np.multiply(fixed.GetSize(), fixed.GetSpacing())) / 4
    method.SetOptimizerScales([(2 * radius) ** 2] * 3 + [1] * 3)
    method.SetInitialTransform(motion, inPlace=True)
    try:
        method.Execute(fixed, moving)
    except RuntimeError:
        raise NoOverlapError from None


def smoothed(volume: Volume, millimetres: float) -> Volume:
    sigmas = millimetres / np.array(volume.grid.spacing)
    return Volume(
        gaussian_filter(volume.array.astype(np.float32), sigmas, mode="nearest"), volume.grid
    )


def matrix_of(motion: sitk.VersorRigid3DTransform) -> Array:
    return affine_of(np.reshape(motion.GetMatrix(), (3, 3)), motion.TransformPoint((0.0, 0.0, 0.0)))
