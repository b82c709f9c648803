"""A lesion's scans on one grid, and their feature maps slab by slab."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from habitome.arrays import Array
from habitome.cohort import Preparation, Row
from habitome.cohort.preparation import load
from habitome.errors import InputError
from habitome.habitats.recipe import INTENSITY, Channel
from habitome.imaging import Grid, Lesion, Volume, bounding_box, resample, sample
from habitome.parallel import in_threads
from habitome.screening.contours import overlap
from habitome.screening.retest import retest_image
from habitome.texture import Extractor, slabs

Reduced = TypeVar("Reduced")

_LEAST_COVER = 0.9
_LEAST_DICE, _GOOD_DICE = 0.3, 0.8


@dataclass(frozen=True, eq=False)
class Scans:
    """Each modality as `stored`, and its image on the analysis grid around the first one's mask."""

    stored: tuple[Lesion, ...]
    images: tuple[Array, ...]
    mask: Array
    grid: Grid
    notes: tuple[str, ...]


def load_scans(rows: Sequence[Row], preparation: Preparation) -> Scans:
    """One row for each modality."""
    stored = tuple(load(row, preparation) for row in rows)
    first = resample(stored[0], preparation.spacing)
    box = bounding_box(first.mask, margin=1)
    grid, mask = first.image.grid.cut(box), first.mask[box].copy()
    notes = [note for lesion in stored for note in lesion.notes]
    for row, lesion in zip(rows[1:], stored[1:], strict=True):
        notes += _check_overlap(mask, grid, lesion, f"The {rows[0].modality} and {row.modality} masks")
    images = (first.image.array[box].astype(np.float32), *(sample(lesion.image, grid).array for lesion in stored[1:]))
    return Scans(stored, images, mask, grid, tuple(dict.fromkeys(notes)))


def _check_overlap(mask: Array, grid: Grid, other: Lesion, subject: str) -> list[str]:
    dice, covered = overlap(mask, grid, other)
    if covered < _LEAST_COVER or dice < _LEAST_DICE:
        raise InputError(f"{subject} lie in different places (Dice {dice:.2f}). Register the scans to each other.")
    return [f"{subject} overlap with a Dice of only {dice:.2f}. Check the registration."] if dice < _GOOD_DICE else []


def retest_scans(scans: Scans, repeats: Sequence[Row | None], preparation: Preparation, seed: int) -> Scans:
    """Each modality's second scan under the same mask: its row in `repeats`, registered, or else a simulated one."""
    images = []
    for stored, image, row in zip(scans.stored, scans.images, repeats, strict=True):
        if row is None:
            images.append(retest_image(stored, scans.grid, seed).array)
        else:
            from habitome.screening.registration import aligned

            first = replace(stored, image=Volume(image, scans.grid), mask=scans.mask)
            images.append(aligned(stored, load(row, preparation), first, row.scan)[0].array)
    return replace(scans, images=tuple(images))


def feature_slabs(
    image: Array,
    mask: Array,
    grid: Grid,
    channel: Channel,
    centres: Array,
    reduce: Callable[[slice, Array], Reduced],
    jobs: int,
) -> Iterator[Reduced]:
    """`reduce(slab, values)` for each slab of `centres`. The values have a row for each of the channel's features."""
    plain = np.equal(channel.features, INTENSITY)
    names = tuple(name for name in channel.features if name != INTENSITY)
    extractor = Extractor(image, mask, channel.texture, names, grid.voxel_volume) if names else None

    def compute(slab: slice) -> Reduced:
        values = np.empty((len(plain), len(centres[slab])))
        values[plain] = image[tuple(centres[slab].T)]
        if extractor:
            values[~plain] = extractor.values(centres[slab])
        return reduce(slab, values)

    return in_threads(compute, slabs(centres), jobs)
