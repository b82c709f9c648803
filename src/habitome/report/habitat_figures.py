"""The figures of the habitat report."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from habitome.arrays import Array
from habitome.habitats.fitting import LEAST_COHERENCE
from habitome.habitats.pictures import View
from habitome.report.figures import COLOURS, GREY, PAGE_WIDTH, new_figure

PALETTE = (*COLOURS, *map(to_hex, colormaps["Set3"](range(12))))
_GALLERY_COLUMNS = 6
_MOST_NAMED = 60


def coloured(labels: Array) -> Array:
    """RGBA bytes, clear outside the lesion."""
    pixels: Array = np.rint(255 * to_rgba_array(["none", *PALETTE])).astype(np.uint8)[labels]
    return pixels


def _axes(height: float, *, left: float = 0.7, bottom: float = 0.5, top: float = 0.35) -> tuple[Figure, Axes]:
    """One plot, with margins in inches."""
    figure = new_figure(height)
    box = (left / PAGE_WIDTH, bottom / height, 1 - (left + 0.15) / PAGE_WIDTH, 1 - (bottom + top) / height)
    return figure, figure.add_axes(box)


def _key(figure: Figure, count: int) -> None:
    handles = [
        Patch(color=colour, label=f"{'Habitat ' * (count <= 6 or habitat == 1)}{habitat}")
        for habitat, colour in enumerate(PALETTE[:count], 1)
    ]
    figure.legend(
        handles=handles, loc="upper center", ncols=min(count, 10), handlelength=1, columnspacing=1.2, borderaxespad=0
    )


def _short(name: str, most: int = 18) -> str:
    return name if len(name) <= most else f"…{name[1 - most :]}"


def gallery(views: Mapping[str, View], count: int) -> Figure:
    """The largest slice of the first lesions: each scan, and below them the habitats."""
    shown = dict(islice(views.items(), _GALLERY_COLUMNS))
    rows, side = len(next(iter(shown.values())).greys) + 1, PAGE_WIDTH / _GALLERY_COLUMNS
    height = rows * side + 0.55
    figure = new_figure(height)
    for column, (name, view) in enumerate(shown.items()):
        largest = np.count_nonzero(view.labels, axis=(1, 2)).argmax()
        greys = [np.dstack([grey] * 3) for grey in view.greys[:, largest]]
        colours = coloured(view.labels[largest])
        opacity = 0.55 * colours[..., 3:] / 255
        overlay = (greys[0] * (1 - opacity) + colours[..., :3] * opacity).astype(np.uint8)
        left = (column + (_GALLERY_COLUMNS - len(shown)) / 2) / _GALLERY_COLUMNS
        axes = figure.add_axes((left, 0, 0.97 / _GALLERY_COLUMNS, rows * side / height))
        axes.imshow(np.vstack([*greys, overlay]), interpolation="none")
        axes.set_title(_short(name), pad=3)
        axes.set_axis_off()
    _key(figure, count)
    return figure


def profiles(standard: pd.DataFrame) -> Figure:
    """Each habitat's typical value of each feature, as dots on a common scale."""
    figure, axes = _axes(0.2 * standard.shape[1] + 1.0, left=3.1)
    rows = np.arange(standard.shape[1])
    axes.hlines(rows, standard.min(), standard.max(), color="#d5dade", zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.6, zorder=0)
    for colour, means in zip(PALETTE, standard.to_numpy(), strict=False):
        axes.plot(means, rows, "o", color=colour)
    axes.set_yticks(rows, [_short(name, 48) for name in standard.columns])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="Robust standard deviations from the cohort's median")
    _key(figure, len(standard))
    return figure


def composition(fractions: Array, names: Sequence[str]) -> Figure:
    """Stacked shares, with lesions in the order of their mean label."""
    named = len(names) <= _MOST_NAMED
    longest = max(len(_short(name)) for name in names)
    figure, axes = _axes(2.7 + 0.06 * longest * named, bottom=0.25 + 0.065 * longest * named + 0.2 * (not named))
    order = np.argsort(fractions @ np.arange(fractions.shape[1]), kind="stable")
    edges = np.arange(len(names) + 1) - 0.5
    axes.stackplot(edges, fractions[[*order, order[-1]]].T, colors=PALETTE, step="post", linewidth=0)
    if named:
        axes.vlines(edges[1:-1], 0, 1, color="white", linewidth=1)
        axes.set_xticks(range(len(names)), [_short(names[index]) for index in order], rotation=90, fontsize=7)
    axes.set(xlim=edges[[0, -1]], ylim=(0, 1), ylabel="Share of the lesion", xlabel="" if named else "Lesions")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _key(figure, fractions.shape[1])
    return figure


def criterion(curve: pd.DataFrame, count: int) -> Figure:
    figure, axes = _axes(2.4)
    axes.plot(curve.habitats, curve.explained, "s--", color=GREY, label="Variance explained", markersize=4)
    axes.plot(curve.habitats, curve.coherence, "^:", color=GREY, label="Coherence of the weakest habitat")
    score = curve.score / (curve.score.max() or 1)
    axes.plot(curve.habitats, score, "o-", color=COLOURS[0], label="Score, relative to the best")
    if count > 1:
        axes.plot(count, score[curve.habitats == count].max(), "o", markersize=13, fillstyle="none", color=COLOURS[5])
    else:
        axes.axhline(LEAST_COHERENCE, color=COLOURS[5], linewidth=0.8)
    axes.set(xticks=curve.habitats, ylim=(min(0, curve.coherence.min()), 1.1), xlabel="Number of habitats")
    figure.legend(loc="upper center", ncols=3, borderaxespad=0)
    return figure


def bic_curves(bic: Array) -> Figure:
    figure, axes = _axes(2.4, top=0.15)
    counts = np.arange(1, bic.shape[1] + 1)
    relative = (bic - bic.min(axis=1, keepdims=True)) / np.maximum(np.ptp(bic, axis=1, keepdims=True), 1e-9)
    lines = [np.c_[counts, curve] for curve in relative]
    axes.add_collection(LineCollection(lines, color=GREY, linewidth=0.6, alpha=max(0.03, len(lines) ** -0.3)))
    axes.plot(counts, np.median(relative, axis=0), "o-", color=COLOURS[0])
    axes.set(xticks=counts, xlabel="Number of habitats", ylabel="BIC, scaled to its range")
    return figure


def stability(table: pd.DataFrame, retest: str) -> Figure:
    """A dot for each lesion, and a bar at the median."""
    names = {"dice": "These habitats", "dice_all": "Without the screen"}
    shown = [column for column in names if column in table]
    figure, axes = _axes(0.7 + 0.7 * len(shown), left=1.3, top=0.1)
    spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(table))
    for row, column in enumerate(shown):
        size = 4 if len(table) < 200 else 1.5
        axes.plot(table[column], row + spread, "o", color=(COLOURS[0], GREY)[row], markersize=size, alpha=0.7)
        axes.vlines(table[column].median(), row - 0.4, row + 0.4, color="black")
    axes.set_yticks(range(len(shown)), [names[column] for column in shown])
    axes.set(xlim=(0, 1.01), ylim=(len(shown) - 0.5, -0.5), xlabel=f"Mean Dice with the {retest}")
    return figure
