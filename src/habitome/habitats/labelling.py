"""The last step for a lesion: its label maps, its slices, and the agreement with its retest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from habitome.cohort import Row, Summary, Task
from habitome.errors import InputError
from habitome.habitats.descriptors import describe_layout
from habitome.habitats.model import HabitatModel
from habitome.habitats.per_lesion import cluster_voxels, distinct_features
from habitome.habitats.pictures import label_files, slices
from habitome.habitats.recipe import Recipe
from habitome.habitats.scans import Scans, load_scans, retest_scans
from habitome.habitats.summaries import divide, summarise
from habitome.habitats.supervoxels import Array, connected_pieces, shared_faces

_UNNUMBERED = ("volume_ml", "habitats", "shannon", "simpson", "pieces", "ith_score", "msi_energy")


@dataclass(frozen=True)
class Finish:
    """What is wanted of a lesion besides its maps. `repeats` holds each channel's real second scan, if any."""

    recipe: Recipe
    repeats: tuple[Row | None, ...]
    stability: bool
    shown: bool
    seed: int


@dataclass(frozen=True, eq=False)
class Shared:
    """The model, then the one without the screen if they are compared, and the supervoxels' labels under each."""

    finish: Finish
    models: tuple[HabitatModel, ...]
    labels: tuple[Array, ...]


@dataclass(frozen=True)
class Own:
    """The features to cluster, then all features if they are compared."""

    finish: Finish
    recipes: tuple[Recipe, ...]
    habitats: int | None


def label_with_model(task: Task[Shared], jobs: int) -> Summary:
    """A retest takes every step that a new patient's scan would, from supervoxels on."""
    finish, models = task.settings.finish, task.settings.models
    scans = load_scans(task.rows, finish.recipe.preparation)
    regions = divide(scans)
    maps = [_painted(labels, regions) for labels in task.settings.labels]

    def agreement(retest: Scans) -> list[float]:
        regions = divide(retest)
        needed = finish.recipe.only(column for model in models for column in model.recipe.columns)
        summary = summarise(retest, regions, needed, jobs)
        return [
            mean_dice(own, _painted(model.label(summary), regions)) for own, model in zip(maps, models, strict=True)
        ]

    return _finished(scans, maps[0], finish, agreement)


def label_alone(task: Task[Own], jobs: int) -> Summary:
    """A retest gets a new mixture, on the same features and with as many habitats."""
    finish, seed = task.settings.finish, task.settings.finish.seed
    scans = load_scans(task.rows, finish.recipe.preparation)
    recipes = [distinct_features(scans, recipe, jobs, seed) for recipe in task.settings.recipes]
    labels, bic = cluster_voxels(scans, recipes[0], task.settings.habitats, jobs, seed)
    count = int(labels.max())

    def agreement(retest: Scans) -> list[float]:
        maps = [labels, *(cluster_voxels(scans, recipe, count, jobs, seed)[0] for recipe in recipes[1:])]
        again = [cluster_voxels(retest, recipe, count, jobs, seed)[0] for recipe in recipes]
        return [mean_dice(first, second, match=True) for first, second in zip(maps, again, strict=True)]

    row = describe_map(labels, scans.grid.voxel_volume / 1000)
    described = {"names": np.array(_UNNUMBERED), "row": np.array([row[name] for name in _UNNUMBERED])}
    extras = {"bic": bic, "features": np.array(recipes[0].columns), "notes": np.array(scans.notes, dtype=str)}
    return _finished(scans, labels, finish, agreement) | described | extras


def describe_map(labels: Array, voxel_ml: float) -> dict[str, float]:
    """`describe_layout` of any label map."""
    pieces = connected_pieces(labels.astype(np.int32))
    sizes = np.bincount(pieces.ravel())[1:]
    habitat = np.zeros(len(sizes) + 1, int)
    habitat[pieces] = labels
    return describe_layout(habitat[1:], sizes, shared_faces(pieces), int(labels.max()), voxel_ml)


def _finished(scans: Scans, labels: Array, finish: Finish, agreement: Callable[[Scans], Sequence[float]]) -> Summary:
    summary = label_files(scans, labels) | (slices(scans, labels) if finish.shown else {})
    if finish.stability:
        try:
            retest = retest_scans(scans, finish.repeats, finish.recipe.preparation, finish.seed)
            summary["dice"] = np.array(agreement(retest))
        except InputError as error:  # the habitats stand even if the retest cannot be used
            summary["retest_problem"] = np.array(str(error))
    return summary


def _painted(labels: Array, regions: Array) -> Array:
    painted: Array = np.insert(labels, 0, 0)[regions]
    return painted


def mean_dice(first: Array, second: Array, *, match: bool = False) -> float:
    """The mean Dice of the habitats in either map. `match` first pairs their labels for the most overlap.

    >>> mean_dice(np.array([1, 1, 2, 2]), np.array([2, 2, 2, 1]), match=True).__round__(3)
    0.733
    """
    inside, count = first > 0, int(max(first.max(), second.max()))
    codes = (first[inside].astype(int) - 1) * count + second[inside] - 1
    overlap = np.bincount(codes, minlength=count**2).reshape(count, count)
    if match:
        overlap = overlap[:, linear_sum_assignment(overlap, maximize=True)[1]]
    sizes = overlap.sum(axis=0) + overlap.sum(axis=1)
    return float(np.mean(2 * overlap.diagonal()[sizes > 0] / sizes[sizes > 0]))
