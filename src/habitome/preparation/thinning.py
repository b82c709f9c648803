"""A scan, or a large part of one, at fewer voxels: enough to judge its bias, its scale or its
place.
"""

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import Box, Grid, Volume, affine_of, box_between, towards_lps
from habitome.imaging.stored import Stored


def read_thinned(scan: Stored, most_voxels: int, box: Box | None = None) -> Volume:
    """Every so many voxels of a scan or its `box`, in LPS order.

    The order of storage does not change which.
    """
    box = box or box_between((0, 0, 0), scan.shape)
    grid = Grid.from_affine(scan.shape, scan.affine).cut(box)
    strides = strides_for(grid, most_voxels)
    _, turned = towards_lps(np.broadcast_to(0, grid.shape), grid.affine)
    first = np.rint(grid.indices(turned[:3, 3])).astype(int) % strides
    _, rows, columns = (
        slice(side.start + skip, side.stop, step)
        for side, skip, step in zip(box, first, strides, strict=True)
    )
    planes = enumerate(scan.planes(range(box[0].start + first[0], box[0].stop)))
    kept = [
        plane[rows, columns].astype(np.float32)
        for number, plane in planes
        if number % strides[0] == 0
    ]
    array, affine = towards_lps(np.stack(kept), grid.affine @ affine_of(np.diag(strides), first))
    return Volume(np.ascontiguousarray(array), Grid.from_affine(array.shape, affine))


def thinned(volume: Volume, strides: Array) -> Volume:
    array = volume.array[tuple(slice(None, None, step) for step in strides)]
    return Volume(
        array, Grid.from_affine(array.shape, volume.grid.affine @ affine_of(np.diag(strides), 0))
    )


def strides_for(grid: Grid, most_voxels: int, least_mm: float = 0.0) -> Array:
    """Every how many voxels to take along each axis, for at most so many that are nearly cubes of
    `least_mm`.

    >>> strides_for(Grid((20, 100, 100), (4.0, 1.0, 1.0)), 20_000).tolist()
    [1, 4, 4]
    """
    spacing = np.round(grid.spacing, 3)
    size = max(least_mm, min(grid.spacing))
    while True:
        strides: Array = np.clip(np.rint(size / np.maximum(spacing, 1e-3)), 1, grid.shape).astype(
            int
        )
        if np.prod(np.ceil(np.divide(grid.shape, strides))) <= most_voxels:
            return strides
        size *= 1.1
