"""One habitat model from a sample of each lesion's supervoxels."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from itertools import compress, pairwise

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, eigh
from threadpoolctl import threadpool_limits

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.habitats.model import MOST_HABITATS, HabitatModel, likeliest, scaled
from habitome.habitats.recipe import INTENSITY, MEAN, Channel, Recipe, column_name
from habitome.habitats.summaries import Summary

METHODS = ("kmeans", "gmm")
COUNTS = range(2, 7)
REDUNDANT = 0.99
# A lesion of uniform texture stays under both: overlapping kernels and the grain of noise reach only so far.
LEAST_COHERENCE, LEAST_CORRELATION = 0.65, 0.4
RISE = 1.1  # what a further habitat must multiply the score by
LEAST_EXPLAINED = 1 / 3  # or a pocket of fat, being sharply bounded, would end the search
ONE_BORDER = 0.6  # two habitats have a single border, which makes them coherent cheaply
BRIGHTNESS = (INTENSITY, MEAN, "original_firstorder_Median")
_POOL, _THINNED, _PER_LESION = 20_000, 6000, (8, 2000)
_MOST_FEATURES, _MIXTURES = 12, 2
_GOLDEN = (math.sqrt(5) - 1) / 2
_RIDGE = 0.003
_NOISE_SHARE = 0.55  # an axis with this part of the best one's regional share gets no weight

Gaussians = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False)
class Sample:
    """`trios` is (3, draws, columns): supervoxels drawn by volume, a neighbour of each, and another from anywhere."""

    subject: str
    columns: list[str]
    trios: Array
    percentiles: Array


def draw_sample(summary: Summary, subject: str, lesions: int) -> Sample:
    """As many draws from a small lesion as from a large one; the more `lesions` the cohort has, the fewer."""
    sizes, (low, high, faces) = summary.sizes, summary.faces[:, summary.faces[0] > 0] - [[1], [1], [0]]
    alone = np.setdiff1d(np.arange(len(sizes)), np.r_[low, high])
    own, other, faces = np.r_[low, high, alone], np.r_[high, low, alone], np.r_[faces, faces, np.ones(len(alone))]
    reach = np.cumsum(sizes[own] * faces / np.bincount(own, faces)[own])
    draws = np.clip(_POOL // lesions, *_PER_LESION)
    random = np.random.default_rng(zlib.crc32(sizes.tobytes()))  # the lesion's own, whatever its name or place
    steps = (random.random() + np.arange(draws) * _GOLDEN) % 1  # these spread evenly, however few of the first are used
    drawn, elsewhere = np.searchsorted(reach, np.array([steps, random.random(draws)]) * reach[-1])
    trios = summary.values.T[[own[drawn], other[drawn], own[elsewhere]]]
    return Sample(subject, list(summary.columns), trios, summary.percentiles)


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
    intensities = [pool[column_name(channel.modality, INTENSITY)] for channel in recipe.channels]
    used = recipe.only(column for channel in recipe.channels for column in _distinct_features(pool, channel))
    trios = np.stack([pool[column] for column in used.columns], axis=-1)
    medians, scales = _robust_scale(trios[0])
    trios = scaled(trios, medians, scales)
    edges = np.cumsum([len(channel.features) for channel in used.channels])[:-1]
    projection = block_diag(*map(_regional_axes, np.split(trios, edges, axis=-1), used.channels))
    gaussians, curve = _choose_clusters(trios @ projection, habitats, method, seed, any(map(_is_patchy, intensities)))
    labels = likeliest(trios[0] @ projection, *gaussians)
    members = [labels == number for number in range(len(gaussians[0]))]
    order = np.argsort(
        [intensities[0][0, member].mean() if member.any() else np.inf for member in members], kind="stable"
    )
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
    """Each column's (3, draws) values. A patient's lesions share one patient's draws; their order does not matter."""
    lesions = Counter(sample.subject for sample in samples)
    ordered = sorted(samples, key=lambda sample: (sample.percentiles.tolist(), sample.subject))
    parts = [sample.trios[:, : math.ceil(sample.trios.shape[1] / lesions[sample.subject])] for sample in ordered]
    return dict(zip(samples[0].columns, np.concatenate(parts, axis=1, dtype=float).transpose(2, 0, 1), strict=True))


def _thinned(values: Array) -> Array:
    """Enough rows for ranks and centres. The coherence of a small habitat needs them all."""
    return values[:: math.ceil(len(values) / _THINNED)]


def _robust_scale(values: Array) -> tuple[Array, Array]:
    """The median, and the spread of the middle 80% as a normal standard deviation. Quartiles miss small habitats."""
    low, medians, high = np.nan_to_num(pd.DataFrame(values).quantile([0.1, 0.5, 0.9]).to_numpy())
    spread = np.where(high > low, (high - low) / 2.563, np.nan_to_num(values - medians).std(axis=0))
    return medians, np.where(spread > 1e-6 * np.abs(medians), spread, 1 + np.abs(medians))


def _distinct_features(pool: dict[str, Array], channel: Channel) -> list[str]:
    """The best features that repeat no better one."""
    trios = np.stack([pool[column] for column in channel.columns], axis=-1)
    trios = scaled(trios, *_robust_scale(trios[0]))
    kept = without_redundant(_thinned(trios[0]), _best_first(trios, channel), REDUNDANT)
    return [channel.columns[index] for index in kept[:_MOST_FEATURES]]


def _best_first(trios: Array, channel: Channel) -> list[int]:
    """The brightness, which is what the scan shows; then the features in the order of their regional share."""
    regional, total = _covariances(trios)
    rank = [BRIGHTNESS.index(name) if name in BRIGHTNESS else len(BRIGHTNESS) for name in channel.features]
    lead = np.equal(rank, min(rank))
    return list(map(int, np.lexsort((-regional.diagonal() / total.diagonal(), ~lead))))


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


def _covariances(trios: Array) -> tuple[Array, Array]:
    """The regional part of the covariance, which is neither between neighbours nor between lesions; and all of it."""
    centred, near, far = trios[0] - trios[0].mean(axis=0), trios[0] - trios[1], trios[0] - trios[2]
    total = centred.T @ centred / len(centred) + _RIDGE * np.eye(centred.shape[1])
    return (far.T @ far - near.T @ near) / (2 * len(centred)), total


def _regional_axes(trios: Array, channel: Channel) -> Array:
    """One modality's best feature, and the mixtures of the rest that add the most regional variation to it.

    The mixtures are maximum autocorrelation factors. They find a texture that no one feature shows apart from
    brightness, and give little weight to noise, to differences between scanners, and to what lights up along borders.
    """
    regional, total = _covariances(trios)
    lead, identity = _best_first(trios, channel)[0], np.eye(len(total))
    first = identity[:, [lead]] / math.sqrt(total[lead, lead])
    rest = np.delete(identity - first @ first.T @ total, lead, axis=1)  # what the first does not predict
    shares, mixtures = eigh(rest.T @ regional @ rest, rest.T @ total @ rest)
    shares, mixtures = shares[::-1][:_MIXTURES], (rest @ mixtures)[:, ::-1][:, :_MIXTURES]
    best = max(regional[lead, lead] / total[lead, lead], *shares, 0.01)
    weights = np.maximum(np.r_[best, shares] - _NOISE_SHARE * best, 0)
    axes: Array = (np.c_[first, mixtures] * weights / np.linalg.norm(weights))[:, weights > 0]
    return axes * math.sqrt(best)  # so that a modality that is mostly noise has less say than the others


def _choose_clusters(
    trios: Array, habitats: int | None, method: str, seed: int, patchy: bool
) -> tuple[Gaussians, list[dict[str, float]]]:
    """The clusters, and the criterion's curve."""
    points = _thinned(trios[0])
    distinct = len(np.unique(points.round(9), axis=0))
    if habitats and habitats > distinct:
        raise InputError(f"These lesions hold only {distinct} different supervoxels, too few for {habitats} habitats.")
    counts = [habitats] if habitats else [1, *(count for count in COUNTS if count <= distinct)]
    with one_thread():
        fits = {count: _cluster(points, count, method, seed) for count in counts}
    curve = [_criterion(trios, fit) for count, fit in fits.items() if count > 1]
    if not habitats and curve and (patchy or any(point["coherence"] >= LEAST_COHERENCE for point in curve)):
        habitats = _where_score_levels(curve)
    return fits[habitats or 1], curve


def _where_score_levels(curve: Sequence[dict[str, float]]) -> int:
    for point, following in pairwise(curve):
        if point["explained"] >= LEAST_EXPLAINED and following["score"] <= RISE * point["score"]:
            return int(point["habitats"])
    return int(curve[-1]["habitats"])


def _is_patchy(intensity: Array) -> bool:
    """Whether neighbouring supervoxels are alike in brightness. Unlike their kernels, they share no voxels."""
    own, near, far = scaled(intensity, *_robust_scale(intensity[0, :, None]))
    return bool(np.mean((own - near) ** 2) < (1 - LEAST_CORRELATION) * np.mean((own - far) ** 2))


def one_thread() -> AbstractContextManager[object]:
    """Hold scikit-learn to one thread, since its sums depend on their number."""
    import_module("sklearn.cluster")  # a library must be loaded to be limited
    return threadpool_limits(1, user_api="openmp")  # type: ignore[no-any-return]


def _cluster(points: Array, count: int, method: str, seed: int) -> Gaussians:
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    centres = KMeans(count, n_init=4, random_state=seed % 2**32).fit(points).cluster_centers_
    if method == "kmeans":
        return centres, np.tile(np.eye(points.shape[1]), (count, 1, 1)), np.full(count, 1 / count)
    floor = 0.01 * points.var(axis=0).mean() + 1e-9  # or a component collapses onto repeated draws
    mixture = GaussianMixture(count, means_init=centres, reg_covar=floor, max_iter=1000, random_state=seed % 2**32).fit(
        points
    )
    return mixture.means_, mixture.covariances_, mixture.weights_


def _criterion(trios: Array, gaussians: Gaussians) -> dict[str, float]:
    """A habitat's coherence is how much less often a neighbour lies outside it than any other supervoxel does."""
    count = len(gaussians[0])
    own, near, far = (likeliest(points, *gaussians) for points in trios)
    apart, astray = (np.bincount(own, own != other, count) for other in (near, far))
    coherence = float(np.min((astray - apart) / np.maximum(astray, 1)))
    explained = float(1 - np.mean((trios[0] - gaussians[0][own]) ** 2) / trios[0].var(axis=0).mean())
    score = explained * max(coherence, 0) ** 2 * (ONE_BORDER if count == 2 else 1)
    return {"habitats": count, "explained": explained, "coherence": coherence, "score": score}


def _limits(samples: Sequence[Sample]) -> Array:
    """Rounded outwards to two digits, so that the model holds no one patient's value."""
    low, _, high = np.array([sample.percentiles for sample in samples]).T
    limits = np.array([-low.min(axis=1), high.max(axis=1), -(high - low).min(axis=1), (high - low).max(axis=1)]).T
    step = 10 ** np.floor(np.log10(np.where(limits, np.abs(limits), 1)) - 1)
    rounded = (np.ceil(limits / step) * step * [-1, 1, -1, 1]).tolist()
    return np.array([[float(f"{value:.3g}") for value in row] for row in rounded])
