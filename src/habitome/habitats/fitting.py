"""One habitat model from a sample of each lesion's supervoxels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, eigh
from threadpoolctl import threadpool_limits

from habitome.cohort import Summary
from habitome.errors import InputError
from habitome.habitats.model import MOST_HABITATS, HabitatModel, likeliest, scaled
from habitome.habitats.recipe import INTENSITY, MEAN, Channel, Recipe, column_name
from habitome.habitats.supervoxels import Array

METHODS = ("kmeans", "gmm")
COUNTS = range(2, 7)
REDUNDANT = 0.99
LEAST_COHERENCE = 0.6  # overlapping kernels alone give up to this in a lesion of uniform texture
_POOL, _PER_LESION = 8000, (8, 2000)
_MOST_FEATURES, _MOST_AXES = 12, 3
_RIDGE = 0.003
_NOISE_SHARE = 0.55  # an axis with this share of the best one's coherence gets no weight

Gaussians = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False)
class Sample:
    """`pairs` is (2, draws, columns): supervoxels drawn in proportion to their volume, and a neighbour of each."""

    subject: str
    columns: list[str]
    pairs: Array
    percentiles: Array


def draw_sample(summary: Summary, subject: str, lesions: int) -> Sample:
    """As many draws from a small lesion as from a large one; the more `lesions` the cohort has, the fewer."""
    sizes, (low, high, faces) = summary["sizes"], summary["faces"][:, summary["faces"][0] > 0] - [[1], [1], [0]]
    alone = np.setdiff1d(np.arange(len(sizes)), np.r_[low, high])
    own, other, faces = np.r_[low, high, alone], np.r_[high, low, alone], np.r_[faces, faces, np.ones(len(alone))]
    reach = np.cumsum(sizes[own] * faces / np.bincount(own, faces)[own])
    # Steps of the golden ratio spread evenly, however few of the first are used.
    steps = (0.5 + np.arange(np.clip(_POOL // lesions, *_PER_LESION)) * (math.sqrt(5) - 1) / 2) % 1
    drawn = np.searchsorted(reach, steps * reach[-1])
    pairs = summary["values"].T[[own[drawn], other[drawn]]]
    return Sample(subject, summary["columns"].tolist(), pairs, summary["percentiles"])


def check_choices(habitats: int | None, method: str) -> None:
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose {' or '.join(METHODS)}.")
    if habitats is not None and habitats not in range(1, MOST_HABITATS + 1):
        raise InputError(f"The number of habitats must be a whole number from 1 to {MOST_HABITATS}, not {habitats}.")


def fit_model(
    samples: Sequence[Sample], recipe: Recipe, *, habitats: int | None = None, method: str = "kmeans", seed: int = 0
) -> HabitatModel:
    """Cluster the pooled samples on the recipe's features. Habitats are numbered by rising intensity."""
    check_choices(habitats, method)
    pool = _pooled(samples)
    intensity = pool[column_name(recipe.channels[0].modality, INTENSITY)][0]
    with threadpool_limits(1):
        used = recipe.only(column for channel in recipe.channels for column in _distinct_features(pool, channel))
        pairs = np.stack([pool[column] for column in used.columns], axis=-1)
        medians, scales = _robust_scale(pairs[0])
        pairs = scaled(pairs, medians, scales)
        edges = np.cumsum([len(channel.features) for channel in used.channels])[:-1]
        projection = block_diag(*map(_coherent_axes, np.split(pairs, edges, axis=-1)))
        gaussians, curve = _choose_clusters(pairs @ projection, habitats, method, seed)
        labels = likeliest(pairs[0] @ projection, *gaussians)
    members = [labels == number for number in range(len(gaussians[0]))]
    order = np.argsort([intensity[member].mean() if member.any() else np.inf for member in members], kind="stable")
    centres, covariances, weights = (part[order] for part in gaussians)
    fitting = {
        "method": method,
        "patients": len({sample.subject for sample in samples}),
        "lesions": len(samples),
        "candidates": len(recipe.columns),
        "chosen": habitats is None,
        "curve": curve,
    }
    return HabitatModel(used, medians, scales, projection, centres, covariances, weights, _limits(samples), fitting)


def _pooled(samples: Sequence[Sample]) -> dict[str, Array]:
    """Each column's (2, draws) values. A patient's lesions share one patient's draws; their order does not matter."""
    lesions = Counter(sample.subject for sample in samples)
    ordered = sorted(samples, key=lambda sample: (sample.percentiles.tolist(), sample.subject))
    parts = [sample.pairs[:, : math.ceil(sample.pairs.shape[1] / lesions[sample.subject])] for sample in ordered]
    return dict(zip(samples[0].columns, np.concatenate(parts, axis=1, dtype=float).transpose(2, 0, 1), strict=True))


def _robust_scale(values: Array) -> tuple[Array, Array]:
    """The median, and the spread of the middle 80% as a normal standard deviation. Quartiles miss small habitats."""
    low, medians, high = np.nan_to_num(pd.DataFrame(values).quantile([0.1, 0.5, 0.9]).to_numpy())
    spread = np.where(high > low, (high - low) / 2.563, np.nan_to_num(values - medians).std(axis=0))
    return medians, np.where(spread > 1e-6 * np.abs(medians), spread, 1 + np.abs(medians))


def _distinct_features(pool: dict[str, Array], channel: Channel) -> list[str]:
    """The mean first; then the features on which neighbours agree most, unless they repeat an earlier one."""
    pairs = np.stack([pool[column] for column in channel.columns], axis=-1)
    own, other = scaled(pairs, *_robust_scale(pairs[0]))
    roughness = np.mean((own - other) ** 2, axis=0) / (own.var(axis=0) + 1e-12)
    order = np.lexsort((roughness, ~np.isin(channel.features, (INTENSITY, MEAN))))
    return [channel.columns[index] for index in without_redundant(own, order.tolist(), REDUNDANT)[:_MOST_FEATURES]]


def without_redundant(values: Array, order: Sequence[int], bound: float) -> list[int]:
    """The columns, in `order`, that vary and whose Spearman correlation with each one kept is under `bound` in size."""
    ranks = pd.DataFrame(values).rank().to_numpy() - (len(values) + 1) / 2
    lengths = np.linalg.norm(ranks, axis=0)
    products = np.abs(ranks.T @ ranks)
    kept: list[int] = []
    for index in compress(order, lengths[list(order)]):
        if (products[index, kept] < bound * lengths[index] * lengths[kept]).all():
            kept.append(index)
    return kept or [order[0]]


def _coherent_axes(pairs: Array) -> Array:
    """One modality's mixtures of features that vary from region to region rather than from neighbour to neighbour.

    These are maximum autocorrelation factors. They find a texture that no one feature shows apart from intensity, and
    give little weight to noise and to features that light up along borders.
    """
    own, steps = pairs[0] - pairs[0].mean(axis=0), pairs[0] - pairs[1]
    ridge = _RIDGE * np.eye(own.shape[1])
    roughness, axes = eigh(steps.T @ steps / (2 * len(own)) + ridge, own.T @ own / len(own) + ridge)
    coherence = np.maximum(1 - roughness[:_MOST_AXES], 0.01)
    weights = coherence - _NOISE_SHARE * coherence[0]
    weighted: Array = axes[:, : np.sum(weights > 0)] * weights[weights > 0]
    return weighted * coherence[0] ** 2 / np.linalg.norm(weights[weights > 0])


def _choose_clusters(
    pairs: Array, habitats: int | None, method: str, seed: int
) -> tuple[Gaussians, list[dict[str, float]]]:
    """The clusters, and the criterion's curve: explained variance times the coherence of the weakest habitat."""
    distinct = len(np.unique(pairs[0].round(9), axis=0))
    if habitats and habitats > distinct:
        raise InputError(
            f"These lesions hold only {distinct} different supervoxels. Ask for fewer than {habitats} habitats."
        )
    counts = [habitats] if habitats else [1, *(count for count in COUNTS if count <= distinct)]
    fits = {count: _cluster(pairs[0], count, method, seed) for count in counts}
    curve = [_criterion(pairs, fit) for count, fit in fits.items() if count > 1]
    if not habitats and any(point["coherence"] >= LEAST_COHERENCE for point in curve):
        habitats = int(max(curve, key=lambda point: point["score"])["habitats"])
    return fits[habitats or 1], curve


def _cluster(points: Array, count: int, method: str, seed: int) -> Gaussians:
    from sklearn.cluster import KMeans

    centres = KMeans(count, n_init=4, random_state=seed).fit(points).cluster_centers_
    if method == "kmeans":
        return centres, np.tile(np.eye(points.shape[1]), (count, 1, 1)), np.full(count, 1 / count)
    from sklearn.mixture import GaussianMixture

    floor = 0.01 * points.var(axis=0).mean() + 1e-9  # or a component collapses onto repeated draws
    mixture = GaussianMixture(count, means_init=centres, reg_covar=floor, max_iter=1000, random_state=seed).fit(points)
    return mixture.means_, mixture.covariances_, mixture.weights_


def _criterion(pairs: Array, gaussians: Gaussians) -> dict[str, float]:
    """A habitat's coherence is how much more often than by chance its supervoxels' neighbours belong to it too."""
    count = len(gaussians[0])
    own, other = (likeliest(points, *gaussians) for points in pairs)
    members = np.bincount(own, minlength=count)
    shares, agreeing = members / len(own), np.bincount(own, own == other, count) / np.maximum(members, 1)
    coherence = float(np.min((agreeing - shares) / np.maximum(1 - shares, 1e-9)))
    explained = float(1 - np.mean((pairs[0] - gaussians[0][own]) ** 2) / pairs[0].var(axis=0).mean())
    return {"habitats": count, "explained": explained, "coherence": coherence, "score": explained * coherence}


def _limits(samples: Sequence[Sample]) -> Array:
    """Rounded outwards to two digits, so that the model holds no one patient's value."""
    low, _, high = np.array([sample.percentiles for sample in samples]).T
    limits = np.array([-low.min(axis=1), high.max(axis=1), -(high - low).min(axis=1), (high - low).max(axis=1)]).T
    step = 10 ** np.floor(np.log10(np.where(limits, np.abs(limits), 1)) - 1)
    rounded = (np.ceil(limits / step) * step * [-1, 1, -1, 1]).tolist()
    return np.array([[float(f"{value:.3g}") for value in row] for row in rounded])
