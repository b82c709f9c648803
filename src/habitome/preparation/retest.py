"""A lesion's second look under its first mask: a real second scan, registered, or else a simulated
one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging.resampling import sample
from habitome.preparation.overlap import Overlap, overlap
from habitome.preparation.prepared import Prepared, centroid
from habitome.preparation.scans import Scans
from habitome.preparation.simulation import retest_image

LEAST_COVERED = 0.95


@dataclass(frozen=True, eq=False)
class Rescan:
    """A real second scan, and its name in the manifest's column scan."""

    name: str
    prepared: Prepared


class Alignment(NamedTuple):
    """How a second scan was moved, and the overlap of the two masks afterwards."""

    registered: bool
    dice: float
    shift_mm: float
    rotation_degrees: float


def retest_scans(scans: Scans, rescans: Sequence[Rescan | None], seed: int) -> Scans:
    """`rescans` has an entry for each modality. Where it is None, the retest is simulated."""
    images = [
        simulated_retest(scans, modality, seed)
        if rescan is None
        else real_retest(scans, modality, rescan)[0]
        for modality, rescan in enumerate(rescans)
    ]
    return replace(scans, images=tuple(images))


def simulated_retest(scans: Scans, modality: int, seed: int) -> Array:
    prepared, mosaic = scans.prepared[modality], scans.mosaic
    return mosaic.packed(
        retest_image(prepared.focus_under(tile), tile, seed).array for tile in mosaic.tiles
    )


def real_retest(scans: Scans, modality: int, rescan: Rescan) -> tuple[Array, Alignment]:
    """Each focus is registered on its own, and the largest movement is reported.

    A poor overlap is refused.
    """
    from habitome.preparation.registration import LEAST_DICE, register, size_of

    first, second = scans.prepared[modality], rescan.prepared
    displacement = _middle(second) - _middle(first)
    tiles, overlaps, movements = [], [], []
    for focus in scans.foci(modality):
        original = first.focus_under(focus.image.grid)
        counterpart = second.focus_nearest(centroid(original) + displacement)
        motion = register(original, counterpart)
        tiles.append(sample(counterpart.image, focus.image.grid, transform=motion).array)
        overlaps.append(overlap(focus, counterpart, motion))
        movements.append(size_of(motion))
    masks, (shift, angle) = Overlap.pooled(overlaps), max(movements)
    if masks.dice < LEAST_DICE:
        raise InputError(
            f"Scan {rescan.name} overlaps the first with a Dice of only {masks.dice:.2f} after "
            f"rigid registration, below {LEAST_DICE}. Check that each scan has its own mask of "
            "the same lesion."
        )
    if masks.covered < LEAST_COVERED:
        raise InputError(
            f"Scan {rescan.name} covers only {masks.covered:.0%} of the lesion. Use a scan that "
            "shows all of it."
        )
    return scans.mosaic.packed(tiles), Alignment(bool(shift or angle), masks.dice, shift, angle)


def _middle(prepared: Prepared) -> Array:
    middle: Array = np.mean([centroid(focus) for focus in prepared.foci], axis=0)
    return middle
