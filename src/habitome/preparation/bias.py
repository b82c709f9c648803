"""The smooth shading that a receive coil lays over an MR scan, estimated by N4.

Tustison et al. 2010, doi:10.1109/TMI.2010.2046908. With its usual settings N4 takes a tumour's own
habitats for shading. Here the field is stiff, and the tumour has no say in it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from habitome.imaging.geometry import Grid, Volume, box_between
from habitome.preparation.body import Body
from habitome.preparation.thinning import strides_for, thinned

VOXEL_MM = 6.0
SPLINE_MM = 150.0
ITERATIONS = (30, 30)  # the second level halves the spline's spacing
_MOST_VOXELS = 40_000
_FEWEST_VOXELS = 200
_SPLINE_ORDER = 3


def why_not_correctable(body: Body) -> str:
    """Why the field cannot be estimated, or nothing if it can."""
    if body.blanked or np.count_nonzero(_coarse(body)[1].array) < _FEWEST_VOXELS:
        return "it shows too little tissue around the lesion"
    return (
        "" if body.zero_is_known else "its values were shifted, and no background shows their zero"
    )


def log_bias_field(body: Body) -> Volume:
    """The logarithm of the field, on a coarse grid that covers the scan.

    Its mean in the body is 0.
    """
    import SimpleITK as sitk

    image, tissue = _coarse(body)
    signal = image.array - body.zero
    # Rounding gives N4 the same numbers whatever the scanner's gain.
    signal = np.where(tissue.array, np.round(signal / np.median(signal[tissue.array]), 4), 1)
    image = _padded(Volume(signal.astype(np.float32), image.grid), 1)
    tissue = _padded(tissue, False)
    spans = np.rint(np.multiply(image.grid.shape, image.grid.spacing) / SPLINE_MM)
    with _one_thread():
        n4 = sitk.N4BiasFieldCorrectionImageFilter()
        n4.SetNumberOfControlPoints([int(count) + _SPLINE_ORDER for count in spans[::-1]])
        n4.SetMaximumNumberOfIterations(ITERATIONS)
        n4.SetConvergenceThreshold(0)  # stopping early would make the result jump with the input
        n4.Execute(image.to_sitk(), tissue.to_sitk())
        field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image.to_sitk()))
    return Volume(field - field[tissue.array].mean(), image.grid)


def _coarse(body: Body) -> tuple[Volume, Volume]:
    strides = strides_for(body.image.grid, _MOST_VOXELS, VOXEL_MM)
    return thinned(body.image, strides), thinned(Volume(body.tissue, body.image.grid), strides)


def _padded(volume: Volume, value: float) -> Volume:
    """At least as wide as one span of the spline, or a cropped scan would get a limper field than a
    whole one.
    """
    grid = volume.grid
    lacking = np.maximum(SPLINE_MM / np.array(grid.spacing) - grid.shape, 2)
    widths = np.ceil(np.round(lacking / 2, 3)).astype(int)
    array = np.pad(volume.array, np.column_stack([widths, widths]), constant_values=value)
    wider: Grid = grid.cut(box_between(-widths, widths + grid.shape))
    return Volume(array, wider)


_lock = threading.Lock()
_threads_before: list[int] = []


@contextmanager
def _one_thread() -> Iterator[None]:
    """N4's inner filters add up in an order that depends on ITK's global number of threads.

    Lesions are corrected side by side, so the last to finish puts the number back.
    """
    import SimpleITK as sitk

    with _lock:
        _threads_before.append(sitk.ProcessObject.GetGlobalDefaultNumberOfThreads())
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    try:
        yield
    finally:
        with _lock:
            sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(_threads_before.pop())
