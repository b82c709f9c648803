"""A lesion's foci side by side in one array, so that code which works on arrays need not know of
foci.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import Box, Grid, Volume, box_between

_GAP = 10  # voxels between tiles: the largest radius of a kernel


@dataclass(frozen=True)
class Mosaic:
    """Each of `tiles` is the grid around one focus.

    All lie on one lattice. With one tile, the array is the tile.

    >>> near, far = Grid((1, 1, 2)), Grid((1, 1, 1), origin=(500.0, 0.0, 0.0))
    >>> mosaic = Mosaic((near, far))
    >>> mask = mosaic.packed([np.ones(near.shape, bool), np.ones(far.shape, bool)])
    >>> mask.shape, mosaic.places(mask)[:, 2].tolist()
    ((1, 1, 13), [0, 1, 500])
    """

    tiles: tuple[Grid, ...]

    @property
    def spacing(self) -> tuple[float, ...]:
        return self.tiles[0].spacing

    @property
    def voxel_volume(self) -> float:
        return self.tiles[0].voxel_volume

    @property
    def boxes(self) -> list[Box]:
        """Where each tile lies in the array.

        They follow its widest axis, so that a single slice stays one.
        """
        shapes = np.array([tile.shape for tile in self.tiles])
        axis = 2 - int(shapes.max(axis=0)[::-1].argmax())
        strides = shapes[:, axis] + _GAP
        starts = np.zeros_like(shapes)
        starts[:, axis] = np.cumsum(strides) - strides
        return [
            box_between(start, start + shape) for start, shape in zip(starts, shapes, strict=True)
        ]

    @property
    def bounds(self) -> Grid:
        """The grid around all tiles, as they lie in the patient."""
        bounds = self.tiles[0]
        for tile in self.tiles[1:]:
            bounds = bounds.covering(tile)
        return bounds

    def packed(self, parts: Iterable[Array]) -> Array:
        """One array from an array for each tile, with zeros between them."""
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        boxes = self.boxes
        array = np.zeros(
            np.max([[side.stop for side in box] for box in boxes], axis=0), parts[0].dtype
        )
        for box, part in zip(boxes, parts, strict=True):
            array[box] = part
        return array

    def volumes(self, array: Array) -> Iterator[Volume]:
        """Each tile of a packed array, in its place in the patient."""
        return (Volume(array[box], tile) for box, tile in zip(self.boxes, self.tiles, strict=True))

    def filtered(self, function: Callable[[Array], Array], array: Array) -> Array:
        """A filter applied to each tile, so that it meets the tile's own edges."""
        return self.packed(function(array[box]) for box in self.boxes)

    def places(self, mask: Array, within: Grid | None = None) -> Array:
        """The true indices (voxels, 3) of a packed mask's voxels, in a grid of the same lattice or
        else `bounds`.
        """
        within = within or self.bounds
        packed = np.argwhere(mask)
        places = packed.copy()
        for box, tile in zip(self.boxes, self.tiles, strict=True):
            start, stop = _ends(box)
            inside = ((packed >= start) & (packed < stop)).all(axis=1)
            places[inside] += _ends(within.box_of(tile))[0] - start
        return places


def _ends(box: Sequence[slice]) -> Array:
    return np.array([(side.start, side.stop) for side in box]).T
