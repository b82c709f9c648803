"""From one image and its mask to the lesion on the scan's own voxels. This is the only step that reads files."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import Grid
from habitome.imaging.lesion import Lesion, canonical, open_pair
from habitome.imaging.masks import read_region
from habitome.preparation.foci import cut_foci
from habitome.preparation.steps import Preparation


@dataclass(frozen=True)
class ScanFiles:
    """An image and its mask. `digest` stands for their content, so where they lie is no part of a task's key."""

    image: Path = field(metadata={"in_key": False})
    mask: Path = field(metadata={"in_key": False})
    label: str | None = None
    modality: str = ""
    digest: str = ""


@dataclass(frozen=True, eq=False)
class Prepared:
    """One scan after its steps, cut to each of the lesion's `foci`, with its axes in LPS order."""

    foci: tuple[Lesion, ...]
    modality: str = ""

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for focus in self.foci for note in focus.notes))

    @property
    def largest(self) -> Lesion:
        return max(self.foci, key=lambda focus: np.count_nonzero(focus.mask))

    def lesion_values(self) -> Array:
        return np.concatenate([focus.image.array[focus.mask] for focus in self.foci])

    def focus_nearest(self, point: Array) -> Lesion:
        """The focus that shows this point of the patient, or comes closest to it."""
        if len(self.foci) == 1:
            return self.foci[0]
        return min(self.foci, key=lambda focus: float(np.linalg.norm(centroid(focus) - point)))

    def focus_under(self, grid: Grid) -> Lesion:
        return self.focus_nearest(grid.points((np.array(grid.shape) - 1) / 2))


def centroid(lesion: Lesion) -> Array:
    return lesion.image.grid.points([along.mean() for along in np.nonzero(lesion.mask)])


def prepare(files: ScanFiles, preparation: Preparation) -> Prepared:
    scan, marks = open_pair(files.image, files.mask)
    region = read_region(marks, files.label, scan)
    for step in preparation.steps(files.modality):
        scan = step(scan, region)
    return Prepared(tuple(map(canonical, cut_foci(scan, region))), files.modality)
