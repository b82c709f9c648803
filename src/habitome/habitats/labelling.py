"""The last steps for a lesion: its label maps, its slices, and the agreement with its retest."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from habitome.arrays import Array
from habitome.cohort import Preparation, Row, Summary, Task
from habitome.errors import InputError
from habitome.habitats.descriptors import describe_layout
from habitome.habitats.model import HabitatModel
from habitome.habitats.per_lesion import cluster_voxels, distinct_features
from habitome.habitats.pictures import label_files, slices
from habitome.habitats.recipe import Recipe
from habitome.habitats.scans import Scans, load_scans, retest_scans
from habitome.habitats.summaries import divide, summarise
from habitome.habitats.supervoxels import connected_pieces, shared_faces

UNNUMBERED = ("volume_ml", "habitats", "shannon", "simpson", "pieces", "ith_score", "msi_energy")


@dataclass(frozen=True)
class Retest:
    """`repeats` holds each channel's real second scan, or None where one is simulated from `seed`."""

    recipe: Recipe
    repeats: tuple[Row | None, ...]
    seed: int

    def of(self, scans: Scans) -> Scans:
        return retest_scans(scans, self.repeats, self.recipe.preparation, self.seed)


@dataclass(frozen=True, eq=False)
class Painting:
    """The supervoxels' labels, and whether the report shows this lesion."""

    preparation: Preparation
    labels: Array
    shown: bool


@dataclass(frozen=True)
class Alone:
    """The features to cluster, then all features if they are compared."""

    recipes: tuple[Recipe, ...]
    habitats: int | None
    retest: Retest | None
    shown: bool
    seed: int


def paint(task: Task[Painting], jobs: int) -> Summary:
    scans = load_scans(task.rows, task.settings.preparation)
    return _pictures(scans, np.insert(task.settings.labels, 0, 0)[divide(scans)], task.settings.shown)


def summarise_retest(task: Task[Retest], jobs: int) -> Summary:
    """The retest summarised as a new patient would be, and how its supervoxels overlap the first scan's.

    Like the first scan's summary it depends on no model, so another patient or another K does not repeat it.
    """
    scans = load_scans(task.rows, task.settings.recipe.preparation)
    retest = task.settings.of(scans)
    regions = divide(retest)
    codes = (divide(scans)[scans.mask] - 1) * np.int64(regions.max()) + regions[scans.mask] - 1
    pairs, voxels = np.unique(codes, return_counts=True)
    overlap = np.array([*np.divmod(pairs, regions.max()), voxels], np.int32)
    return summarise(retest, regions, task.settings.recipe, jobs) | {"overlap": overlap}


def retest_dice(labels: Array, retest: Summary, model: HabitatModel) -> float:
    first, second, voxels = retest["overlap"]
    return mean_dice(labels[first], model.label(retest)[second], voxels=voxels)


def label_alone(task: Task[Alone], jobs: int) -> Summary:
    """A retest gets a new mixture, on the same features and with as many habitats."""
    settings, seed = task.settings, task.settings.seed
    scans = load_scans(task.rows, settings.recipes[0].preparation)
    recipes = [distinct_features(scans, recipe, jobs, seed) for recipe in settings.recipes]
    labels, bic = cluster_voxels(scans, recipes[0], settings.habitats, jobs, seed)
    row = describe_map(labels, scans.grid.voxel_volume / 1000)
    summary = {"row": np.array([row[name] for name in UNNUMBERED]), "bic": bic, "notes": np.array(scans.notes, str)}
    if settings.retest:
        try:
            retest, count = settings.retest.of(scans), int(labels.max())
            maps = [labels, *(cluster_voxels(scans, recipe, count, jobs, seed)[0] for recipe in recipes[1:])]
            again = [cluster_voxels(retest, recipe, count, jobs, seed)[0] for recipe in recipes]
            summary["dice"] = np.array([mean_dice(*pair, match=True) for pair in zip(maps, again, strict=True)])
        except InputError as error:  # the habitats stand even if the retest cannot be used
            summary["retest_problem"] = np.array(str(error))
    return summary | _pictures(scans, labels, settings.shown)


def _pictures(scans: Scans, labels: Array, shown: bool) -> Summary:
    return label_files(scans, labels) | (slices(scans, labels) if shown else {})


def describe_map(labels: Array, voxel_ml: float) -> dict[str, float]:
    """The volumes, diversity, pieces, ITH score and MSI of a 3-D array of labels, 0 outside the lesion.

    >>> describe_map(np.array([[[1, 1, 2, 1]]]), voxel_ml=0.001)["pieces"]
    3
    """
    pieces = connected_pieces(labels.astype(np.int32))
    sizes = np.bincount(pieces.ravel())[1:]
    habitat = np.zeros(len(sizes) + 1, int)
    habitat[pieces] = labels
    return describe_layout(habitat[1:], sizes, shared_faces(pieces), int(labels.max()), voxel_ml)


def mean_dice(first: Array, second: Array, *, match: bool = False, voxels: Array | None = None) -> float:
    """The mean Dice of the habitats in either map. `match` first pairs their labels for the most overlap.

    Both maps cover the same lesion. `voxels` gives each entry's size, where entries are not single voxels.

    >>> round(mean_dice(np.array([1, 1, 2, 2]), np.array([2, 2, 2, 1]), match=True), 3)
    0.733
    """
    inside, count = first > 0, int(max(first.max(), second.max()))
    codes = (first[inside].astype(int) - 1) * count + second[inside] - 1
    overlap = np.bincount(codes, None if voxels is None else voxels[inside], count**2).reshape(count, count)
    if match:
        overlap = overlap[:, linear_sum_assignment(overlap, maximize=True)[1]]
    sizes = overlap.sum(axis=0) + overlap.sum(axis=1)
    return float(np.mean(2 * overlap.diagonal()[sizes > 0] / sizes[sizes > 0]))
