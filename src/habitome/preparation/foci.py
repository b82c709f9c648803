"""A lesion in pieces that lie far apart is handled piece by piece, so that the space between costs
nothing.

A focus is a group of pieces with a wide gap to all others. Most lesions are one focus.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import scipy

from habitome.arrays import Array
from habitome.errors import EmptyLesionError, counted
from habitome.imaging.alignment import align
from habitome.imaging.geometry import (
    Box,
    Grid,
    affine_of,
    bounding_box,
    box_between,
    voxels_across,
    widened,
)
from habitome.imaging.lesion import Lesion, cut_lesion
from habitome.imaging.stored import Region, Stored

Item = TypeVar("Item")

MARGIN_MM = 15.0
# Voxels further away than this move a cubic spline by less than single precision shows.
SPLINE_MARGIN = 16
_LEAST_GAP_MM = 30.0
_LEAST_GAP_VOXELS = 12  # wider than any kernel's radius
_MOST_FOCI = 16  # each is read on its own


def cut_foci(scan: Stored, region: Region, margin_mm: float = MARGIN_MM) -> list[Lesion]:
    """Each focus with the tissue around it."""
    tight, mask, notes = align(region, scan)
    grid = Grid.from_affine(scan.shape, scan.affine)
    corner = np.array([side.start for side in tight])
    parts = _far_apart_parts(mask, grid)
    whole = grid.cut(widened(tight, voxels_across(margin_mm, grid), grid.shape))

    def cut_part(part: tuple[Array, Array]) -> Lesion:
        start, voxels = part
        placed = scan.affine @ affine_of(np.eye(3), corner + start)
        focus = Region(region.name, voxels, placed, (*region.notes, *notes))
        if len(parts) == 1:
            return cut_lesion(scan, focus, margin_mm, 0)
        # With this margin towards the others, interpolation gives what it would in the whole box.
        return cut_within(cut_lesion(scan, focus, margin_mm, SPLINE_MARGIN), whole)

    return each_that_remains(cut_part, parts)


def each_that_remains(function: Callable[[Item], Lesion], foci: Iterable[Item]) -> list[Lesion]:
    """`function` of each focus. A speck that it leaves without a voxel does not fail the others."""
    remaining, refusals = [], []
    for focus in foci:
        try:
            remaining.append(function(focus))
        except EmptyLesionError as refusal:
            refusals.append(refusal)
    if not remaining:
        raise refusals[0]
    if refusals:
        note = (
            f"Left out {counted(len(refusals), 'outlying piece')} of the lesion with no usable "
            "voxel."
        )
        remaining[0] = replace(remaining[0], notes=(*remaining[0].notes, note))
    return remaining


def _far_apart_parts(mask: Array, grid: Grid) -> list[tuple[Array, Array]]:
    """Each focus's first index and voxels.

    Foci are the groups of touching cells in a coarse lattice.
    """
    cell = np.maximum(voxels_across(_LEAST_GAP_MM, grid), _LEAST_GAP_VOXELS)
    while True:
        groups, count = scipy.ndimage.label(_occupied_cells(mask, cell), np.ones((3, 3, 3)))
        if count <= _MOST_FOCI:
            break
        cell *= 2
    if count == 1:
        return [(np.zeros(3, int), mask)]
    parts = []
    for number, cells in enumerate(scipy.ndimage.find_objects(groups), 1):
        start, stop = np.array([(side.start, side.stop) for side in cells]).T * cell
        box = box_between(start, np.minimum(stop, mask.shape))
        cell_of_voxel = np.ix_(
            *(
                np.arange(side.start, side.stop) // size
                for side, size in zip(box, cell, strict=True)
            )
        )
        parts.append((start, mask[box] & (groups == number)[cell_of_voxel]))
    return parts


def _occupied_cells(mask: Array, cell: Array) -> Array:
    for size in cell:  # each round coarsens the first axis, and puts it last
        layers = [mask[start : start + size].any(axis=0) for start in range(0, len(mask), size)]
        mask = np.stack(layers, axis=-1)
    return mask


def cut_to(lesion: Lesion, box: Box) -> Lesion:
    """Part of a lesion's arrays, copied so that the rest can be freed."""
    image = lesion.image.cut(box)
    missing = None if lesion.missing is None else lesion.missing[box].copy()
    return replace(
        lesion,
        image=replace(image, array=image.array.copy()),
        mask=lesion.mask[box].copy(),
        missing=missing,
    )


def cut_close(lesion: Lesion, margin: Array | int = 0) -> Lesion:
    """The lesion cut to its bounding box and `margin` voxels."""
    return cut_to(lesion, bounding_box(lesion.mask, margin))


def cut_within(lesion: Lesion, bounds: Grid) -> Lesion:
    """The lesion without what lies beyond `bounds`, a grid on the same lattice."""
    return cut_to(lesion, widened(lesion.image.grid.box_of(bounds), 0, lesion.mask.shape))
