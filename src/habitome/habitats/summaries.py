"""The one costly step for a lesion: its supervoxels and their features. It depends on no other lesion."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter, minimum_filter, uniform_filter
from scipy.spatial import KDTree

from habitome.arrays import Array
from habitome.cohort import Failure, Manifest, Row, Runner, Summary, Task
from habitome.errors import InputError, listed
from habitome.habitats.recipe import INTENSITY, MEAN, Channel, Recipe, is_average
from habitome.habitats.scans import Scans, feature_slabs, load_scans
from habitome.habitats.supervoxels import shared_faces, supervoxels
from habitome.imaging import Grid

SUPERVOXEL_MM = 4.0
_SIDES = (2, 8)  # least and most voxels along a supervoxel
_STEP_IN_NOISE = 4.0  # an intensity step of this many times the noise counts as much as a supervoxel's side
_BLENDED_LAYERS = (1.4, 1.0, 0.5)  # in stored voxels; a thin lesion gives up a thinner layer
_LEAST_INTERIOR = 0.25


def summarise_lesions(
    manifest: Manifest, recipe: Recipe, runner: Runner
) -> Iterator[tuple[Task[Recipe], Summary | Failure]]:
    """Each lesion's summary, from the rater and scan listed first."""
    tasks = [Task(channel_rows(rows, recipe), recipe) for rows in manifest.lesions()]
    return runner.map(_summarise_task, tasks, "Describing supervoxels")


def channel_rows(rows: tuple[Row, ...], recipe: Recipe) -> tuple[Row, ...]:
    """A lesion's first row in each channel's modality, or one row whose `problem` names what is lacking."""
    first = {row.modality: row for row in reversed(rows)}
    wanted = [channel.modality for channel in recipe.channels]
    if len(wanted) == len(first) == 1 and "" in (*wanted, *first):
        return rows[:1]
    if missing := [modality for modality in wanted if modality not in first]:
        return (replace(rows[0], problem=f"It has no {listed(missing)} scan, which these habitats need. Add its row."),)
    return tuple(first[modality] for modality in wanted)


def _summarise_task(task: Task[Recipe], jobs: int) -> Summary:
    scans = load_scans(task.rows, task.settings.preparation)
    return summarise(scans, divide(scans), task.settings, jobs)


def divide(scans: Scans) -> Array:
    """The lesion's supervoxels, from its scans alone."""
    guides = [_guide(image, interior) for image, interior in zip(scans.images, _interiors(scans), strict=True)]
    sides = np.clip(np.rint(SUPERVOXEL_MM / np.array(scans.grid.spacing)), *_SIDES).astype(int)
    return supervoxels(guides, scans.mask, sides.tolist())


def _interiors(scans: Scans) -> list[Array]:
    return [_interior(scans.mask, scans.grid, lesion.image.grid) for lesion in scans.stored]


def _interior(mask: Array, grid: Grid, stored: Grid) -> Array:
    """The mask less its outer layer, where scanner and interpolation blend the lesion with its surroundings."""
    stored_voxel = np.abs(np.linalg.solve(grid.affine, stored.affine)[:3, :3]).max(axis=1)
    for layer in _BLENDED_LAYERS:
        depths = np.maximum(np.rint(stored_voxel * layer), 1).astype(int)
        interior: Array = minimum_filter(mask, 2 * depths + 1, mode="nearest")
        if interior.sum() >= _LEAST_INTERIOR * mask.sum():
            return interior
    return mask


def _guide(image: Array, interior: Array) -> Array:
    """The smoothed interior, continued a little way outwards, in units of its own noise."""
    centred = np.where(interior, image - np.median(image[interior]), 0)
    smooth = gaussian_filter(centred, 1) / (gaussian_filter(interior.astype(np.float32), 1) + 1e-9)
    steps = np.abs(smooth[..., 2:] - smooth[..., :-2])[interior[..., 2:] & interior[..., :-2]]
    noise = max(np.median(steps), 0.02 * smooth[interior].std()) if steps.size else 0
    guide: Array = smooth / (_STEP_IN_NOISE * noise or np.inf)
    return guide


def summarise(scans: Scans, regions: Array, recipe: Recipe, jobs: int) -> Summary:
    """Each supervoxel's size, neighbours and feature `values`, and each scan's exact `means` and percentiles."""
    region = regions[scans.mask] - 1
    sizes = np.bincount(region)
    places = np.stack([np.bincount(region, axis) for axis in np.nonzero(scans.mask)], axis=1) / sizes[:, None]
    channels = [replace(c, features=tuple(dict.fromkeys((INTENSITY, *c.features)))) for c in recipe.channels]
    values = []
    for channel, image, interior in zip(channels, scans.images, _interiors(scans), strict=True):
        values += _filled_means(_feature_sums(image, interior, scans.grid, channel, regions, jobs), places)
    return {
        "sizes": sizes.astype(np.int32),
        "faces": shared_faces(regions),
        "columns": np.array([column for channel in channels for column in channel.columns]),
        "values": np.array(values, np.float32),
        "means": np.array([np.bincount(region, image[scans.mask]) / sizes for image in scans.images]),
        "percentiles": np.array([np.percentile(image[scans.mask], (1, 50, 99)) for image in scans.images]),
        "voxel_ml": np.array(scans.grid.voxel_volume / 1000),
        "notes": np.array(scans.notes, dtype=str),
    }


def values_of(summary: Summary, columns: tuple[str, ...]) -> Array:
    """Supervoxels by `columns`."""
    held = summary["columns"].tolist()
    if missing := [column for column in columns if column not in held]:
        raise InputError(f"The lesions were summarised without {listed(missing)}.")
    return summary["values"][[held.index(column) for column in columns]].T.astype(float)


def _feature_sums(image: Array, interior: Array, grid: Grid, channel: Channel, regions: Array, jobs: int) -> Array:
    """Each feature's sum and count in each supervoxel, over the kernels that can be trusted for it."""
    centres, region = np.argwhere(interior), regions[interior] - 1
    side = 2 * channel.texture.radius + 1
    kernel = np.rint(uniform_filter(interior.astype(np.float32), side, mode="constant")[interior] * side**3)
    whole = kernel == kernel.max()  # even a few voxels short, a feature that counts them would show the depth
    # A supervoxel is itself a window for the mean. A kernel around each of its voxels would only blur its borders.
    names = tuple(INTENSITY if name == MEAN else name for name in channel.features)

    def add_up(slab: slice, values: Array) -> tuple[Array, Array]:
        present, local = np.unique(region[slab], return_inverse=True)
        sums = np.empty((2, len(names), len(present)))
        for row, (name, value) in enumerate(zip(names, values, strict=True)):
            usable = np.isfinite(value) & (whole[slab] | is_average(name))
            sums[:, row] = np.bincount(local, np.where(usable, value, 0)), np.bincount(local, usable)
        return present, sums

    totals = np.zeros((2, len(names), regions.max()))
    for present, sums in feature_slabs(image, interior, grid, replace(channel, features=names), centres, add_up, jobs):
        totals[..., present] += sums
    return totals


def _filled_means(totals: Array, places: Array) -> list[Array]:
    """A supervoxel without a value takes that of the nearest one that has."""
    nearest: dict[bytes, Array] = {}
    means = []
    for total, count in zip(*totals, strict=True):
        known = np.flatnonzero(count)
        if known.size and known.tobytes() not in nearest:
            nearest[known.tobytes()] = known[KDTree(places[known]).query(places)[1]]
        source = nearest.get(known.tobytes())
        means.append(np.full(len(places), np.nan) if source is None else total[source] / count[source])
    return means
