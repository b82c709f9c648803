"""The page of a cohort's check."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from numpy.typing import NDArray

from habitome.cohort.checking import CohortCheck
from habitome.cohort.thumbnails import CONTOUR
from habitome.report.figures import COLOURS, new_figure
from habitome.report.page import Report, picture_uri

_PALETTE = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 3, axis=1)
_PALETTE[CONTOUR] = np.multiply(to_rgb(COLOURS[1]), 255)


def build(result: CohortCheck) -> Report:
    problems = result.problems
    serious, notes = problems[problems["kind"] != "note"], problems[problems["kind"] == "note"]
    values = {
        "result": result,
        "problems": serious.assign(kind=serious["kind"].str.capitalize()).rename(columns=str.capitalize),
        "notes": notes[["where", "problem"]].set_axis(["Where", "Note"], axis=1),
        "flagged": set(serious["where"]),
        "cards": list(zip(result.lesions.itertuples(), map(_picture, result.thumbnails), strict=True)),
    }
    return Report("check.html", values, {"cohort": _overview(result.lesions)})


def _picture(thumbnail: NDArray[np.uint8]) -> str:
    return picture_uri(_PALETTE[thumbnail], "jpeg", quality=70, subsampling=0, optimize=True)


def _overview(lesions: pd.DataFrame) -> Figure:
    """A row for each modality: intensities against volume, and the voxel sizes."""
    groups = lesions.groupby("modality", sort=False)
    height = 0.1 + 2.1 * len(groups)
    figure = new_figure(height)
    margins = {"left": 0.1, "right": 0.98, "top": 1 - 0.25 / height, "bottom": 0.45 / height}
    rows = figure.subplots(len(groups), 2, squeeze=False, width_ratios=(2, 1), gridspec_kw=margins)
    figure.subplots_adjust(hspace=0.5, wspace=0.25)
    for (modality, alike), (ranges, sizes) in zip(groups, rows, strict=True):
        ranges.vlines(alike["volume_ml"], alike["minimum"], alike["maximum"], color=COLOURS[4], linewidth=0.7)
        ranges.plot(alike["volume_ml"], alike["median"], "o", color=COLOURS[0], markersize=3)
        ranges.set(xlabel="Volume (ml)", ylabel="Intensity")
        ranges.set_title(modality)
        if alike["volume_ml"].max() > 30 * alike["volume_ml"].min():
            ranges.set_xscale("log")
            ranges.xaxis.set_major_formatter("{x:g}")
            ranges.xaxis.set_minor_formatter(NullFormatter())
        else:
            ranges.set_xlim(0, 1.15 * alike["volume_ml"].max())
        sizes.plot(alike["spacing_x"], alike["spacing_z"], "o", color=COLOURS[0], markersize=4, alpha=0.5)
        sizes.set(xlabel="Pixel size (mm)", xlim=(0, 1.15 * alike["spacing_x"].max()))
        sizes.set(ylabel="Slice spacing (mm)", ylim=(0, 1.15 * alike["spacing_z"].max()))
    return figure
