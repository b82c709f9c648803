"""The kernel's shape, and how intensities become grey levels."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from habitome.errors import InputError

# Within these limits every integer sum of the kernels fits its type.
MAX_RADIUS = 10
MAX_LEVELS = 4096

# 0.3 / 0.1 is just under 3 in floating point, yet 0.3 lies on the edge of a bin and belongs above it.
_EDGE_ROUNDING = 4 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class TextureSettings:
    """Defaults are PyRadiomics'. `bin_count` wins over `bin_width`; `plane` is the axis a 2-D kernel is flat along."""

    radius: int = 1
    bin_width: float = 25.0
    bin_count: int | None = None
    masked_kernel: bool = True
    plane: int | None = None
    intensity_shift: float = 0.0

    def __post_init__(self) -> None:
        _require_whole("radius", self.radius, MAX_RADIUS)
        if self.bin_count is not None:
            _require_whole("bin count", self.bin_count, MAX_LEVELS)
        if not 0 < self.bin_width < math.inf:
            raise InputError(f"The bin width must be a positive number, not {self.bin_width}.")
        if self.plane not in (None, 0, 1, 2):
            raise InputError(f"The plane must be the array axis 0 (z), 1 (y) or 2 (x), not {self.plane!r}.")
        if not math.isfinite(self.intensity_shift):
            raise InputError(f"The intensity shift must be a finite number, not {self.intensity_shift}.")


def _require_whole(name: str, value: int, most: int) -> None:
    if not (isinstance(value, Integral) and 1 <= value <= most):
        raise InputError(f"The {name} must be a whole number from 1 to {most:,}, not {value!r}.")


def grey_levels(values: NDArray[Any], settings: TextureSettings) -> NDArray[np.float64]:
    """Each intensity's level, from 1. A value on the edge between two bins goes up.

    >>> grey_levels(np.array([-1, 0, 24, 25, 80]), TextureSettings(bin_width=25))
    array([1., 2., 2., 3., 5.])
    """
    values = values.astype(np.float64, copy=False)
    if settings.bin_count is None:
        bins = _floor(values / settings.bin_width)
    else:
        bins = _floor((values - values.min()) * settings.bin_count / (np.ptp(values) or 1.0))
        bins = np.minimum(bins, settings.bin_count - 1)
    bins -= bins.min() - 1
    return bins


def _floor(ratios: NDArray[np.float64]) -> NDArray[np.float64]:
    ratios += np.abs(ratios) * _EDGE_ROUNDING
    return np.floor(ratios, out=ratios)


def level_count(values: NDArray[Any], settings: TextureSettings) -> int:
    """The highest grey level among these intensities."""
    return int(grey_levels(np.array([np.min(values), np.max(values)]), settings)[1])
