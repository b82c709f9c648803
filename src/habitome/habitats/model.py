"""A cohort's habitat model: how it labels a lesion, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.formats import Entry, Format, Json
from habitome.habitats.descriptors import describe_layout
from habitome.habitats.recipe import INTENSITY, Recipe, column_name
from habitome.habitats.summaries import Summary
from habitome.preparation import preparation_of_format_1

MOST_HABITATS = 20
CLIP = 2.0
_FITTING = ("method", "patients", "lesions", "candidates", "chosen", "curve")
_UNUSUAL, _FAR = 4.0, 8.0  # times the training lesions' widest range of intensities, or part of their narrowest
_ALIKE, _NEIGHBOURS = 1.0, 3.0  # the distance within which points are alike, and the neighbours' joint weight


@dataclass(frozen=True, eq=False)
class HabitatModel:
    """The recipe's features, less `medians`, over `scales`, clipped and times `projection`, give a point.

    Its habitat is the most probable of Gaussians with these `centres`, `covariances` and `weights`; for k-means they
    are equal and round. `limits` holds, for each channel, the lowest and highest intensity and the narrowest and widest
    range of the training lesions, rounded outwards. `fitting` records how the model came about, and plays no part.
    """

    recipe: Recipe
    medians: Array
    scales: Array
    projection: Array
    centres: Array
    covariances: Array
    weights: Array
    limits: Array
    fitting: Mapping[str, Any]

    @property
    def count(self) -> int:
        return len(self.centres)

    def label(self, summary: Summary) -> Array:
        """The habitat of each supervoxel, from 1."""
        points = scaled(summary.values_of(self.recipe.columns), self.medians, self.scales) @ self.projection
        points = _evened(points, summary.faces)
        return (likeliest(points, self.centres, self.covariances, self.weights) + 1).astype(np.uint8)

    def unlike(self, summary: Summary) -> str:
        """A sentence if the lesion's intensities lie outside the training lesions'. Refuses those far outside."""
        remarks = []
        for channel, percentiles, limits in zip(self.recipe.channels, summary.percentiles, self.limits, strict=True):
            (low, median, high), (lowest, highest, narrowest, widest) = percentiles, limits
            remark = (
                f"Its {channel.modality or 'scan'} intensities ({low:.4g} to {high:.4g}) are unlike those that the "
                f"model was fitted on ({lowest:g} to {highest:g})."
            )
            beyond = max(lowest - median, median - highest)
            if beyond > highest - lowest or high - low > widest * _FAR or max(-low, high) < narrowest / _FAR:
                raise InputError(f"{remark} Check its modality and units, or fit a new model.")
            if beyond > 0 or not narrowest / _UNUSUAL <= high - low <= widest * _UNUSUAL:
                remarks.append(remark)
        return " ".join(remarks)

    def to_json(self) -> dict[str, Any]:
        head = {"format_version": MODEL_FORMAT.version, "habitats": self.count, "features": self.recipe.columns}
        arrays = {name: getattr(self, name).tolist() for name in _ARRAYS}
        return head | {"recipe": self.recipe.to_json(), **arrays, "fitting": self.fitting}

    @classmethod
    def from_entry(cls, entry: Entry) -> "HabitatModel":
        if entry.get("per_lesion", False).flag():
            raise ValueError("it comes from --per-lesion, which shares no model between lesions")
        recipe, centres = Recipe.from_entry(entry["recipe"]), entry["centres"].numbers(None, None)
        columns, (count, axes) = len(recipe.columns), centres.shape
        model = cls(
            recipe=recipe,
            medians=entry["medians"].numbers(columns),
            scales=entry["scales"].numbers(columns),
            projection=entry["projection"].numbers(columns, axes),
            centres=centres,
            covariances=entry["covariances"].numbers(count, axes, axes),
            weights=entry["weights"].numbers(count),
            limits=entry["limits"].numbers(len(recipe.channels), 4),
            fitting={name: entry["fitting"][name].value for name in _FITTING},
        )
        positive = np.r_[model.scales, model.weights, np.linalg.eigvalsh(model.covariances).ravel()]
        if count > MOST_HABITATS or (positive <= 0).any():
            raise ValueError(f"it needs positive scales, weights and covariances, and at most {MOST_HABITATS} habitats")
        return model


def _from_format_1(content: Json) -> Json:
    recipe = content["recipe"]
    preparation = preparation_of_format_1(recipe["preparation"], [each["modality"] for each in recipe["channels"]])
    return content | {"recipe": recipe | {"preparation": preparation}}


_ARRAYS = tuple(field.name for field in fields(HabitatModel) if field.name not in ("recipe", "fitting"))
MODEL_FORMAT = Format(
    "model.json",
    "a habitat model",
    "`habitome habitats` writes one, and a study has one in its folder habitats.",
    HabitatModel.from_entry,
    migrations=[_from_format_1],
)


def read_model(path: str | Path) -> HabitatModel:
    """Read a model.json, or the one in a folder."""
    return MODEL_FORMAT.read(path)


def scaled(values: Array, medians: Array, scales: Array) -> Array:
    """Clipped, so that a speck of gas or calcium cannot claim a habitat. An undefined value counts as typical."""
    clipped: Array = np.clip(np.nan_to_num((values - medians) / scales), -CLIP, CLIP)
    return clipped


def _evened(points: Array, faces: Array) -> Array:
    """Each supervoxel averaged with those of its neighbours that resemble it: speckle goes, and borders stay."""
    low, high, shared = faces[:, faces[0] > 0]
    own, other, shared = np.r_[low, high] - 1, np.r_[high, low] - 1, np.r_[shared, shared]
    likeness = np.exp(-((points[own] - points[other]) ** 2).sum(axis=1) / (2 * _ALIKE**2))
    weights = _NEIGHBOURS * likeness * shared / np.bincount(own, shared)[own]
    pulls = [np.bincount(own, weights * axis[other], len(points)) for axis in points.T]
    evened: Array = (points + np.transpose(pulls)) / (1 + np.bincount(own, weights, len(points)))[:, None]
    return evened


def likeliest(points: Array, centres: Array, covariances: Array, weights: Array) -> Array:
    """The index of each point's most probable Gaussian."""
    scores = []
    for centre, covariance, weight in zip(centres, covariances, weights, strict=True):
        distance = (((points - centre) @ np.linalg.inv(covariance)) * (points - centre)).sum(axis=1)
        scores.append(2 * np.log(weight) - np.linalg.slogdet(covariance)[1] - distance)
    best: Array = np.argmax(scores, axis=0)
    return best


def describe(summary: Summary, model: HabitatModel) -> dict[str, float]:
    """A lesion's row of habitat_features.csv. The means of a habitat that it lacks are NaN."""
    labels, sizes = model.label(summary), summary.sizes
    row = describe_layout(labels, sizes, summary.faces, model.count, summary.voxel_ml)
    measures = dict(zip(model.recipe.columns, summary.values_of(model.recipe.columns).T, strict=True))
    intensities = [column_name(channel.modality, INTENSITY) for channel in model.recipe.channels]
    measures |= dict(zip(intensities, summary.means, strict=True))
    voxels = np.bincount(labels, sizes, model.count + 1)[1:]
    for name in dict.fromkeys([*intensities, *measures]):
        means = np.bincount(labels, sizes * measures[name], model.count + 1)[1:] / np.where(voxels, voxels, np.nan)
        row |= {f"habitat_{habitat}_{name}": mean for habitat, mean in enumerate(means.tolist(), 1)}
    return row
