"""Habitats laid over the scans: label maps on each scan's own grid, and slices for the report."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import minimum_filter
from scipy.spatial import KDTree

from habitome.arrays import Array
from habitome.cohort import Summary
from habitome.habitats.scans import Scans
from habitome.imaging import Grid, Lesion, Volume, bounding_box, sample, write_volume

_SLICES, _PIXELS = 12, 128
_FRAME = 1.25  # times the lesion's width


def label_files(scans: Scans, labels: Array) -> Summary:
    """The bytes of a .nii.gz for each scan."""
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "labels.nii.gz")
        for number, lesion in enumerate(scans.stored):
            own = Volume(_under_own_mask(Volume(labels, scans.grid), lesion), lesion.image.grid)
            write_volume(sample(own, lesion.scan_grid, interpolator="nearest"), path)
            files[f"map_{number}"] = np.frombuffer(path.read_bytes(), np.uint8)
    return files


def _under_own_mask(labels: Volume, lesion: Lesion) -> Array:
    """Every voxel of the scan's own mask, and no other, takes the nearest label."""
    grid = lesion.image.grid
    own: Array = sample(labels, grid, interpolator="nearest").array * lesion.mask
    if len(missing := np.argwhere(lesion.mask & (own == 0))):
        surface = np.argwhere((labels.array > 0) & (minimum_filter(labels.array, 3, mode="constant") == 0))
        nearest = KDTree(labels.grid.points(surface)).query(grid.points(missing))[1]
        own[tuple(missing.T)] = labels.array[tuple(surface[nearest].T)]
    return own


def slices(scans: Scans, labels: Array) -> Summary:
    """Evenly spaced square slices: each scan in grey, windowed to the lesion, and the labels."""
    grid = _slice_grid(scans)
    greys = []
    for lesion, image in zip(scans.stored, scans.images, strict=True):
        low, high = np.percentile(image[scans.mask], (1, 99))
        width = 1.5 * (high - low) or 1.0
        shown = sample(lesion.image, grid, interpolator="linear").array
        scanned = sample(Volume(np.ones_like(lesion.mask), lesion.image.grid), grid, interpolator="nearest").array
        greys.append(np.clip(255 * (0.5 + (shown - (low + high) / 2) / width), 0, 255).astype(np.uint8) * scanned)
    overlay = sample(Volume(labels, scans.grid), grid, interpolator="nearest").array
    return {"grey_slices": np.array(greys), "label_slices": overlay}


def _slice_grid(scans: Scans) -> Grid:
    start, stop = np.array([(side.start, side.stop) for side in bounding_box(scans.mask)]).T
    extent, spacing = stop - start, np.array(scans.grid.spacing)
    shape = np.array([min(_SLICES, extent[0]), _PIXELS, _PIXELS])
    pixel = _FRAME * (extent * spacing)[1:].max() / _PIXELS
    steps = np.array([extent[0] / shape[0] * spacing[0], pixel, pixel])
    origin = scans.grid.points((start + stop - 1) / 2 - (shape - 1) / 2 * steps / spacing)
    return replace(
        scans.grid, shape=tuple(shape.tolist()), spacing=tuple(steps.tolist()), origin=tuple(origin.tolist())
    )


class Spool:
    """Named files that wait on disk, not in memory, until a result is saved."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, name: str, content: bytes) -> None:
        self._places[name] = (self._file.seek(0, os.SEEK_END), len(content))
        self._file.write(content)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def items(self) -> Iterator[tuple[str, bytes]]:
        for name, (start, length) in self._places.items():
            self._file.seek(start)
            yield name, self._file.read(length)
