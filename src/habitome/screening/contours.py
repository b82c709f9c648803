"""Other people's contours of a lesion, real or simulated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from habitome.arrays import Array
from habitome.cohort import Preparation, Row, prepare
from habitome.errors import InputError
from habitome.imaging import Grid, Lesion, bounding_box, sample
from habitome.imaging.geometry import SAME_PLACE, Volume, corners, voxels_across
from habitome.screening.retest import lesion_random

if TYPE_CHECKING:
    import SimpleITK as sitk

CHANGE_MM = 1.0
_WAVES = 24
_WAVELENGTH_MM = 40.0
_MOST_SHRINKAGE = 0.5  # of the volume: nobody outlines a small lesion as nothing


def cut_close(lesion: Lesion, margin: Array | int = 0) -> Lesion:
    """The lesion cut to its bounding box and `margin` voxels."""
    box = bounding_box(lesion.mask, margin)
    image = Volume(lesion.image.array[box].copy(), lesion.image.grid.cut(box))
    return replace(lesion, image=image, mask=lesion.mask[box].copy())


def rater_contours(rows: Sequence[Row], preparation: Preparation) -> dict[str, Lesion]:
    """Each rater's lesion by name, all on one lattice."""
    lesions = {row.rater: cut_close(prepare(row, preparation)) for row in rows}
    first = lesions[rows[0].rater]
    for rater, lesion in lesions.items():
        own = corners(lesion.mask.shape)
        offsets = first.image.grid.indices(lesion.image.grid.points(own)) - own
        if np.abs(offsets - np.rint(offsets[0])).max() > SAME_PLACE:
            raise InputError(
                f"Raters {rows[0].rater} and {rater} have images on different grids. Give every rater the same image, "
                "or tell the scans apart in a column scan."
            )
    return lesions


def simulated_contours(lesion: Lesion, seed: int) -> dict[str, Lesion]:
    """The contour as it is, grown, shrunk, and with its surface pushed in and out in smooth waves."""
    from scipy.ndimage import distance_transform_edt

    change = max(CHANGE_MM, *np.compress(np.array(lesion.mask.shape) > 1, lesion.image.grid.spacing))
    near = cut_close(lesion, voxels_across(6 * change, lesion.image.grid))
    spacing = near.image.grid.spacing
    # Beyond the scan's edge is outside the lesion, except above and below a single slice.
    border = [(int(size > 1),) * 2 for size in near.mask.shape]
    padded, inner = np.pad(near.mask, border), tuple(slice(pad, -pad or None) for pad, _ in border)
    outside = (distance_transform_edt(~padded, spacing) - distance_transform_edt(padded, spacing))[inner]
    outside -= np.sign(outside) * min(spacing) / 2  # from the surface, which lies between voxels
    random = lesion_random(near, seed)
    contours = {"original": cut_close(near)}
    for name, mean, spread in (("grown", 1, 0.3), ("shrunk", -1, 0.3), ("displaced", 0, 1.5)):
        beyond = outside - change * (mean + spread * _waves(near, random))
        level = max(0, np.quantile(beyond[near.mask], 1 - _MOST_SHRINKAGE))
        contours[name] = cut_close(replace(near, mask=beyond <= level))
    return contours


def _waves(lesion: Lesion, random: np.random.Generator) -> Array:
    """A smooth field of variance 1, placed by the lesion and not by the array's corner."""
    sides = zip(lesion.mask.shape, bounding_box(lesion.mask), lesion.image.grid.spacing, strict=True)
    positions = [(np.arange(size) - side.start) * step for size, side, step in sides]
    directions = random.normal(size=(3, _WAVES))
    directions *= 2 * np.pi / _WAVELENGTH_MM / np.linalg.norm(directions, axis=0)
    z, y, x = (np.exp(1j * np.outer(along, turn)) for along, turn in zip(positions, directions, strict=True))
    z *= np.exp(2j * np.pi * random.random(_WAVES)) * np.sqrt(2 / _WAVES)
    return np.stack([np.einsum("yw,xw->yx", y * plane, x).real for plane in z])


def mask_on(lesion: Lesion, other: Lesion) -> Array:
    """A lesion's mask on another's grid."""
    return sample(Volume(lesion.mask, lesion.image.grid), other.image.grid, interpolator="nearest").array


def dice(first: Lesion, second: Lesion) -> float:
    """The overlap of two masks on one lattice."""
    return float(2 * np.sum(first.mask & mask_on(second, first)) / (first.mask.sum() + second.mask.sum()))


def overlap(mask: Array, grid: Grid, other: Lesion, motion: "sitk.Transform | None" = None) -> tuple[float, float]:
    """Dice of a mask with that of another scan, and the share of the mask that lies within that scan."""
    marks = Volume(other.mask.astype(np.uint8) + 1, other.image.grid)
    seen: Array = sample(marks, grid, transform=motion, interpolator="nearest").array[mask]
    size = other.mask.sum() * other.image.grid.voxel_volume / grid.voxel_volume
    return min(1.0, float(2 * np.sum(seen == 2) / (seen.size + size))), float(np.mean(seen > 0))
