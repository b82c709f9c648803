"""Where to look for a match: where the headers put a scan, and further afield if that does not
settle it.
"""

from collections.abc import Iterator

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import transformed
from habitome.imaging.stored import Stored
from habitome.preparation.matching import RIM_MM, SEARCH_MM, Match, View, match, scouted
from habitome.preparation.thinning import read_thinned

_SURE_MM = 18.0  # up to this far, the nearest optimum has been the true one
_SURE_INFORMATION = 0.2
_OVERVIEW_VOXELS = 50_000


def best_match(
    reference: Stored, scan: Stored, lesion: Array, guess: Array | None, are_ct: tuple[bool, bool]
) -> Match | None:
    """`lesion` holds points of the reference,
    and `guess` is a shift that something else suggests.
    """
    fixed = View.around(reference, lesion, RIM_MM, is_ct=are_ct[0])
    if fixed is None:
        return None

    def match_near(shift: Array, *, scout: bool) -> Match | None:
        reach = 2 * SEARCH_MM if scout else SEARCH_MM
        moving = View.around(scan, lesion + shift, RIM_MM + reach, is_ct=are_ct[1])
        if moving is None:
            return None
        return match(
            fixed, moving, lesion, scouted(fixed, moving, lesion, shift) if scout else shift
        )

    first_guess = np.zeros(3) if guess is None else guess
    nearest = match_near(first_guess, scout=False)
    if nearest and (nearest.in_place or _is_sure(nearest)):
        return nearest
    matches = [nearest] if nearest else []
    for shift, scout in _further_guesses(reference, scan, lesion, first_guess, nearest):
        if further := match_near(shift, scout=scout):
            if further.reliable and further.lesion_information >= _SURE_INFORMATION:
                return further
            matches.append(further)
    return max(
        matches, key=lambda each: each.information * (1.05 if each.reliable else 1), default=None
    )


def _further_guesses(
    reference: Stored, scan: Stored, lesion: Array, first_guess: Array, nearest: Match | None
) -> Iterator[tuple[Array, bool]]:
    """Shifts to start from, the cheapest first, and whether to scout around each."""
    if nearest and nearest.lesion_information >= _SURE_INFORMATION:  # only a restart went astray
        yield (transformed(nearest.motion, lesion) - lesion).mean(axis=0), False
    yield first_guess, True
    # Scans from different sessions may lie anywhere, but mostly show the same part of the body.
    yield _middle(scan) - _middle(reference), True


def _is_sure(match: Match) -> bool:
    return match.reliable and (
        match.movement <= _SURE_MM or match.lesion_information >= _SURE_INFORMATION
    )


def _middle(scan: Stored) -> Array:
    """The centre of what is brighter than the scan's mean."""
    image = read_thinned(scan, _OVERVIEW_VOXELS)
    finite = np.isfinite(image.array)
    bright = image.array >= image.array[finite].mean(dtype=float) if finite.any() else ~finite
    return image.grid.points(np.argwhere(bright).mean(axis=0) if bright.any() else np.zeros(3))
