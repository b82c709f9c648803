"""The first-order statistics of a region, and its voxels' grey levels."""

import numpy as np

from habitome.arrays import Array, Floats
from habitome.compiler import kernel, step, unsigned
from habitome.texture.firstorder import Summary, first_order_formulas
from habitome.texture.lanes import Lanes, load, spread, store
from habitome.texture.region.layout import Layout
from habitome.texture.tape import STRETCH

_WIDTH = SPARE = 16  # lanes
_LANE, _STRETCH_LANE = np.arange(_WIDTH), np.arange(STRETCH, dtype=np.int16)
_QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


def with_spare(values: Array) -> Floats:
    """`values` in double precision, with room behind them for the last lanes to read."""
    roomy = np.empty(len(values) + SPARE)
    roomy[: len(values)], roomy[len(values) :] = values, 0
    return roomy


def first_order(roomy: Floats, shift: float, voxel_volume: float) -> tuple[float, ...]:
    """The features of sorted intensities that come from `with_spare`."""
    ordered = roomy[:-SPARE]
    rank = _QUANTILES * (len(ordered) - 1)
    below = rank.astype(int)
    lower, upper = ordered[below], ordered[np.ceil(rank).astype(int)]
    p10, p25, median, p75, p90 = (lower + (upper - lower) * (rank - below)).tolist()
    mean, deviation, variance, third, fourth = _moments(roomy, 0, len(ordered))
    start, stop = ordered.searchsorted(p10), ordered.searchsorted(p90, "right")
    robust_deviation = _moments(roomy, start, stop)[1] if start < stop else np.nan
    quantiles = (ordered[0], p10, p25, median, p75, p90, ordered[-1])
    summary = Summary(
        len(ordered), mean, deviation, variance, third, fourth, robust_deviation, *quantiles
    )
    return first_order_formulas(summary, shift, voxel_volume)


@kernel
def _moments(values: Floats, start: int, stop: int) -> tuple[float, ...]:
    """The mean, the mean absolute deviation and central moments 2 to 4."""
    total = spread(0.0, _WIDTH)
    for place in range(start, stop, _WIDTH):
        total += _deviations(values, place, stop, values[start])  # exactly 0 in a flat region
    count = stop - start
    mean = values[start] + np.sum(total) / count
    first = second = third = fourth = spread(0.0, _WIDTH)
    for place in range(start, stop, _WIDTH):
        deviation = _deviations(values, place, stop, mean)
        square = deviation * deviation
        first, second = first + np.fabs(deviation), second + square
        third, fourth = third + square * deviation, fourth + square * square
    return (
        mean,
        np.sum(first) / count,
        np.sum(second) / count,
        np.sum(third) / count,
        np.sum(fourth) / count,
    )


@step
def _deviations(values: Floats, place: int, stop: int, centre: float) -> Lanes:
    return np.where(
        load(_LANE, 0, _WIDTH) < stop - place, load(values, place, _WIDTH) - centre, 0.0
    )


def padded_levels(layout: Layout, values: Floats, edges: Floats) -> Array:
    """The level of each cell of the layout, and 0 outside the region. `edges` are evenly spaced."""
    levels = np.zeros(len(layout.inside), np.int16)
    listed = np.empty(len(values) + STRETCH, np.int16)
    bounds = np.concatenate([[-np.inf], edges[1:-1], [np.inf]])
    per_width = (len(edges) - 1) / (edges[-1] - edges[0])
    _place_levels(layout.stretches, values, bounds, edges[0], per_width, listed, levels)
    return levels


@kernel
def _place_levels(
    stretches: Array,
    values: Floats,
    bounds: Floats,
    origin: float,
    per_width: float,
    listed: Array,
    levels: Array,
) -> None:
    # Arithmetic finds the nearest edge, and that edge itself decides, so that rounding plays no
    # part.
    for voxel in range(len(values)):
        value = values[unsigned(voxel)]
        nearest = np.int32((value - origin) * per_width + 0.5)
        listed[unsigned(voxel)] = nearest + (value >= bounds[unsigned(nearest)])
    voxel = 0
    for stretch in range(len(stretches)):
        cell, count = stretches[stretch, 0], stretches[stretch, 1]
        store(
            levels,
            cell,
            np.where(load(_STRETCH_LANE, 0, STRETCH) < count, load(listed, voxel, STRETCH), 0),
        )
        voxel += count
