"""A scan's files, and opening them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import towards_lps, transformed
from habitome.imaging.lesion import open_lesion
from habitome.imaging.regular import on_regular_grid
from habitome.imaging.sources import open_source
from habitome.imaging.stored import Region, Stored

_POINTS = 5_000


@dataclass(frozen=True)
class ScanFiles:
    """An image and its mask, if it has one. `volume` counts from 1 in a 4-D image.

    `units` are those of an image that is already prepared.
    The digests stand for the files' content, so where they lie is no part of a task's key.
    """

    image: Path = field(metadata={"in_key": False})
    mask: Path | None = field(metadata={"in_key": False})
    label: str | None = None
    modality: str = ""
    family: str = ""
    units: str = ""
    volume: int | None = None
    image_digest: str = ""
    mask_digest: str = ""
    shares_mask: bool = False  # it lists the very file that its reference does


def open_outlined(files: ScanFiles) -> tuple[Stored, Region]:
    """A scan and the lesion in its own mask."""
    assert files.mask is not None
    return open_lesion(files.image, files.mask, files.label, files.volume)


def open_around(files: ScanFiles, region: Region) -> Stored:
    """A scan around a lesion that was outlined on another."""
    return on_regular_grid(open_source(files.image, volume=files.volume), region)[0]


def points_of(region: Region) -> Array:
    """A few thousand of a lesion's voxels, as points in the patient.

    The order of storage does not change which.
    """
    voxels, affine = towards_lps(region.voxels, region.affine)
    marked = np.flatnonzero(voxels)
    chosen = np.random.default_rng(0).choice(marked, min(len(marked), _POINTS), replace=False)
    return transformed(affine, np.transpose(np.unravel_index(chosen, voxels.shape)))


def moved_region(region: Region, motion: Array) -> Region:
    return replace(region, affine=motion @ region.affine)
