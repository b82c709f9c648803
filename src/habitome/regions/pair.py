"""`habitome features IMAGE MASK`: one region's features, as a result that can be saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from habitome.errors import InputError, listed
from habitome.imaging import scan_digest
from habitome.parallel import thread_count
from habitome.preparation import modality_name
from habitome.preparation.units import read_in_suv
from habitome.regions.measures import MeasureOptions
from habitome.regions.measuring import measure_pair
from habitome.regions.result import RegionFeatures
from habitome.regions.scan import WHOLE_LESION, Plan
from habitome.results import Run

_FOR_ONE_IMAGE = ("spacing", "label", "modality", "skip", "jobs", "keep")


def features_of_pair(
    image: Path, mask: Path, measured: Mapping[str, Any], others: Mapping[str, Any]
) -> RegionFeatures:
    """`measured` has the keywords of `MeasureOptions`, and `others` the command's other options."""
    given = {name: value for name, value in others.items() if value is not None}
    unusable = [
        f"--{name}"
        for name, value in given.items()
        if name not in _FOR_ONE_IMAGE and value is not False
    ]
    unusable += ["--skip other than suv"] * (given.get("skip", ["suv"]) != ["suv"])
    unusable += ["several modalities"] * (len(given.get("modality", ())) > 1)
    if unusable:
        raise InputError(
            f"One image and mask cannot take {listed(unusable)}. List them in a manifest."
        )
    asked = MeasureOptions(**measured)
    label, spacing = asked.label_or(given.get("label")), given.get("spacing")
    scan = image if "skip" in given else read_in_suv(image)
    stated = modality_name(given.get("modality", [""])[0])
    one = measure_pair(
        scan, mask, label, asked.measures(), spacing, stated, thread_count(given.get("jobs"))
    )

    subject = image.name.removesuffix(".gz").rsplit(".", image.is_file())[0]
    modality = modality_name(one.modality)
    identity = {
        "subject": subject,
        "lesion": "1" if label is None else str(label),
        "modality": modality,
    }
    settings = asked.to_json() | {
        "spacing": spacing,
        "label": label,
        "modality": modality,
        "suv": "skip" not in given,
    }
    inputs = {str(path): scan_digest(path) for path in (image, mask)} | asked.inputs()
    return RegionFeatures(
        run=Run("features", settings, inputs),
        features=pd.DataFrame([identity | {"region": WHOLE_LESION} | one.features]),
        names=tuple(one.features),
        notes=pd.DataFrame({"scan": subject, "note": list(one.notes)}),
        plans={modality: Plan(one.measures, spacing)},
    )
