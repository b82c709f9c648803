"""From a region's tables of counts to its features, in the order of `FEATURES_BY_MODULE`.

Counts may be weighted, and so need not be whole. Features are averaged over the tables that hold
any.
"""

import math
from typing import NamedTuple

import numpy as np

from habitome.arrays import Floats
from habitome.compiler import kernel, step
from habitome.texture.emphasis import ItemSums, Weighted, at_level, emphasis_features, plus
from habitome.texture.glcm_formulas import closeness_weights
from habitome.texture.ngtdm import LEVEL_LANES, Tones, tone_features


def mean_over_tables(rows: Floats) -> Floats:
    """The mean of the rows that are not NaN throughout, or NaN if all are."""
    held = rows[~np.isnan(rows[:, 0])]
    mean: Floats = held.sum(axis=0) / (len(held) or np.nan)
    return mean


def item_features(tables: Floats, sizes: Floats | None = None) -> Floats:
    """The 16 features of each table of items by (size, level). Sizes count from 1 unless given."""
    out = np.full((len(tables), 16), np.nan)
    sizes = np.arange(1.0, tables.shape[1] + 1) if sizes is None else sizes
    _item_features(tables, sizes, np.empty(tables.shape[2]), out)
    return out


@kernel
def _item_features(tables: Floats, sizes: Floats, by_level: Floats, out: Floats) -> None:
    for index in range(len(tables)):
        table, total = tables[index], 0.0
        for level in range(len(by_level)):
            by_level[level] = 0.0
            for row in range(len(sizes)):
                by_level[level] += table[row, level]
            total += by_level[level]
        if total > 0:
            for column, value in enumerate(
                emphasis_features(_item_sums(table, sizes, by_level, total))
            ):
                out[index, column] = value


@step
def _item_sums(table: Floats, sizes: Floats, by_level: Floats, total: float) -> ItemSums:
    items = small = large = Weighted(0.0, 0.0, 0.0)
    level_sum = size_sum = level_clashes = size_clashes = entropy = 0.0
    for row in range(len(sizes)):
        of_size, size = Weighted(0.0, 0.0, 0.0), sizes[row]
        for level in range(len(by_level)):
            if table[row, level] > 0:
                of_size = plus(of_size, at_level(table[row, level], level + 1), 1.0)
                entropy += _bits(table[row, level] / total)
        items = plus(items, of_size, 1.0)
        small, large = plus(small, of_size, 1.0 / (size * size)), plus(large, of_size, size * size)
        size_sum += of_size.plain * size
        size_clashes += of_size.plain * of_size.plain
    for level in range(len(by_level)):
        level_sum += by_level[level] * (level + 1)
        level_clashes += by_level[level] * by_level[level]
    return ItemSums(items, small, large, level_sum, size_sum, level_clashes, size_clashes, entropy)


@step
def _bits(share: float) -> float:
    return -share * math.log2(share) if share > 0 else 0.0


class _Distribution(NamedTuple):
    mean: float
    variance: float
    third: float  # central moments
    fourth: float
    entropy: float


def pair_features(matrices: Floats) -> Floats:
    """The co-occurrence features but MCC, for each matrix."""
    top = matrices.shape[1]
    out = np.full((len(matrices), 23), np.nan)
    _pair_features(matrices, closeness_weights(top), np.empty((4, 2 * top)), out)
    return out


@kernel
def _pair_features(matrices: Floats, closeness: Floats, margins: Floats, out: Floats) -> None:
    for index in range(len(matrices)):
        total = _fill_margins(matrices[index], margins)
        if total > 0:
            for column, value in enumerate(_one_matrix(matrices[index], closeness, margins, total)):
                out[index, column] = value


@step
def _fill_margins(matrix: Floats, margins: Floats) -> float:
    """The counts by i - 1, by j - 1, by i + j - 2 and by |i - j|. Returns their total."""
    for kind in range(4):
        for place in range(margins.shape[1]):
            margins[kind, place] = 0.0
    total = 0.0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            count = matrix[i, j]
            if count > 0:
                margins[0, i] += count
                margins[1, j] += count
                margins[2, i + j] += count
                margins[3, abs(i - j)] += count
                total += count
    return total


@step
def _one_matrix(
    matrix: Floats, closeness: Floats, margins: Floats, total: float
) -> tuple[float, ...]:
    rows, columns = _distribution(margins[0], total, 1), _distribution(margins[1], total, 1)
    sums, differences = _distribution(margins[2], total, 2), _distribution(margins[3], total, 0)
    entropy = energy = peak = 0.0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            if matrix[i, j] > 0:
                share = matrix[i, j] / total
                entropy = entropy + _bits(share)
                energy = energy + share * share
                peak = max(peak, share)
    covariance = 0.5 * (sums.variance - rows.variance - columns.variance)
    spreads = math.sqrt(rows.variance * columns.variance)
    information = max(rows.entropy + columns.entropy - entropy, 0.0)
    marginal_entropy = max(rows.entropy, columns.entropy)
    return (
        rows.mean,
        sums.mean,
        rows.variance,
        covariance + rows.mean * columns.mean,
        covariance / spreads if spreads > 0 else 1.0,
        sums.variance,
        sums.third,
        sums.fourth,
        differences.variance + differences.mean * differences.mean,
        differences.mean,
        differences.variance,
        _weighted(margins[3], closeness[0]) / total,
        _weighted(margins[3], closeness[1]) / total,
        _weighted(margins[3], closeness[2]) / total,
        _weighted(margins[3], closeness[3]) / total,
        _weighted(margins[3], closeness[4]) / total,
        entropy,
        sums.entropy,
        differences.entropy,
        -information / marginal_entropy if marginal_entropy > 0 else 0.0,
        math.sqrt(-math.expm1(-2.0 * information)),
        energy,
        peak,
    )


@step
def _weighted(counts: Floats, weights: Floats) -> float:
    total = 0.0
    for place in range(len(weights)):
        total += counts[place] * weights[place]
    return total


@step
def _distribution(counts: Floats, total: float, first_value: int) -> _Distribution:
    mean = variance = third = fourth = entropy = 0.0
    for place in range(len(counts)):
        if counts[place] > 0:
            mean += counts[place] / total * place
    for place in range(len(counts)):
        if counts[place] > 0:
            share, deviation = counts[place] / total, place - mean
            weighted_square = share * deviation * deviation
            variance += weighted_square
            third += weighted_square * deviation
            fourth += weighted_square * deviation * deviation
            entropy += _bits(share)
    return _Distribution(mean + first_value, variance, third, fourth, entropy)


def tone_difference_features(histogram: Floats, differences: Floats) -> tuple[float, ...]:
    """The NGTDM features, from each level's number of voxels and sum of differences."""
    present = np.flatnonzero(histogram)
    levels, counts = np.zeros((2, len(present) + LEVEL_LANES))
    levels[: len(present)], counts[: len(present)] = present + 1, histogram[present]
    return _tone_features(Tones(levels, counts, np.append(0.0, differences), 1.0), len(present))


@kernel
def _tone_features(tones: Tones, distinct: int) -> tuple[float, ...]:
    return tone_features(tones, distinct)
