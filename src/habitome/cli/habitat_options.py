"""The options that shape habitats, which `habitats` and `study` share."""

from pathlib import Path
from typing import Annotated

import typer

from habitome.errors import InputError

Precise = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Use the features and settings of a screen: its folder or precise.json.",
    ),
]
Features = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Make habitats from these features or classes, repeated or with commas.",
    ),
]
Intensity = Annotated[
    bool, typer.Option("--intensity", help="Make habitats from plain intensities.")
]
Model = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Apply an earlier run's habitats: its folder or model.json."),
]
Count = Annotated[
    int | None,
    typer.Option(metavar="K", help="Number of habitats.  [default: chosen from the data]"),
]
Method = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="tissue, or kmeans or gmm on supervoxels.  [default: tissue]"
    ),
]
Criterion = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="How kmeans or gmm choose their number: calinski-harabasz, silhouette or bic."
        "  [default: silhouette for kmeans, bic for gmm]",
    ),
]
Weights = Annotated[
    list[str] | None,
    typer.Option(
        "--weight",
        metavar="MODALITY=W",
        help="How much a modality counts, such as PET=2.  [default: 1]",
    ),
]
PerLesion = Annotated[
    bool,
    typer.Option(
        "--per-lesion", help="Cluster each lesion alone, as published. Labels are not shared."
    ),
]
Stability = Annotated[bool, typer.Option(help="Compare each lesion's habitats with its retest's.")]
CompareAll = Annotated[
    bool, typer.Option("--compare-all", help="Also measure the stability without the screen.")
]
Radius = Annotated[
    int | None, typer.Option(metavar="N", help="Kernel radius of named features.  [default: 3]")
]
BinWidth = Annotated[
    float | None,
    typer.Option(
        metavar="WIDTH",
        help="Bin width of named features.  [default: 12 for CT, otherwise from the scans]",
    ),
]


def weights_from(settings: list[str] | None) -> dict[str, float] | None:
    """Weights by modality.

    >>> weights_from(["PET=2,CT=0.5"])
    {'PET': 2.0, 'CT': 0.5}
    """
    if not settings:
        return None
    pairs = [setting.partition("=") for setting in ",".join(settings).split(",")]
    try:
        return {modality.strip(): float(weight) for modality, _, weight in pairs}
    except ValueError:
        raise InputError(
            f"--weight takes a modality and a number, such as PET=2, not {' '.join(settings)}."
        ) from None
