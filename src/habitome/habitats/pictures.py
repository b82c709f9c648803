"""Habitats laid over the scans: label maps to save, and slices for the report."""

from dataclasses import dataclass, replace

import numpy as np

from habitome.arrays import Array
from habitome.habitats.label_maps import LabelMap, label_maps
from habitome.imaging import Grid, Volume, bounding_box, sample
from habitome.preparation import Scans

_SLICES, _PIXELS = 12, 128
_FRAME = 1.25  # times the lesion's width


@dataclass(frozen=True, eq=False)
class View:
    """Evenly spaced square slices. `greys` is (modality, slice, y, x) and `labels` is (slice, y, x)."""

    greys: Array
    labels: Array


@dataclass(frozen=True, eq=False)
class Pictures:
    """A lesion's label map in each modality, and its slices if the report shows them."""

    maps: tuple[LabelMap, ...]
    view: View | None


def pictures_of(scans: Scans, labels: Array, shown: bool) -> Pictures:
    return Pictures(label_maps(scans, labels), _view(scans, labels) if shown else None)


def _view(scans: Scans, labels: Array) -> View:
    """The largest focus, with each scan windowed to the lesion."""
    tile = max(scans.mosaic.volumes(labels), key=lambda tile: np.count_nonzero(tile.array))
    grid = _slice_grid(tile)
    greys = []
    for prepared, image in zip(scans.prepared, scans.images, strict=True):
        low, high = np.percentile(image[scans.mask], (1, 99))
        width = 1.5 * (high - low) or 1.0
        scan = prepared.focus_under(tile.grid).image
        values = sample(scan, grid, interpolator="linear").array
        scanned = sample(Volume(np.ones(scan.grid.shape, bool), scan.grid), grid, interpolator="nearest").array
        brightness = 0.5 + (values - (low + high) / 2) / width
        greys.append(np.clip(255 * brightness, 0, 255).astype(np.uint8) * scanned)
    return View(np.array(greys), sample(tile, grid, interpolator="nearest").array)


def _slice_grid(tile: Volume) -> Grid:
    start, stop = np.array([(side.start, side.stop) for side in bounding_box(tile.array > 0)]).T
    extent, spacing = stop - start, np.array(tile.grid.spacing)
    shape = np.array([min(_SLICES, extent[0]), _PIXELS, _PIXELS])
    pixel = _FRAME * (extent * spacing)[1:].max() / _PIXELS
    steps = np.array([extent[0] / shape[0] * spacing[0], pixel, pixel])
    origin = tile.grid.points((start + stop - 1) / 2 - (shape - 1) / 2 * steps / spacing)
    return replace(tile.grid, shape=tuple(shape.tolist()), spacing=tuple(steps.tolist()), origin=tuple(origin.tolist()))
