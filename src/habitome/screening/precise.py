"""The screen's verdict as a file, precise.json, which the habitat stage reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from habitome.cohort import Preparation, modality_name
from habitome.errors import InputError, listed
from habitome.results import read_stored, require_format, stored_file
from habitome.texture import TextureSettings, select_features

FORMAT = 1
# From this correlation with the kernel's voxel count, the mask's edge alone explains a quarter of a map's variance.
EDGE_BOUND = 0.5


@dataclass(frozen=True)
class FeatureSet:
    """One modality's precise features, with the radius and bin width at which they were found precise.

    `edge_correlation` is by feature name. A list from another tool may lack it, and the bin width.
    """

    names: tuple[str, ...]
    edge_correlation: Mapping[str, float] = field(default_factory=dict)
    radius: int = 3
    bin_width: float | None = None


@dataclass(frozen=True)
class PreciseFeatures:
    """The precise features by modality ("" where unstated), and how the scans were prepared."""

    modalities: Mapping[str, FeatureSet]
    spacing: float = 1.0
    normalise: bool = False

    @property
    def features(self) -> tuple[str, ...]:
        """The features that are precise in any modality."""
        return _names([name for found in self.modalities.values() for name in found.names])

    def of(self, modality: str) -> FeatureSet:
        """The features of one modality. Where either side leaves it unstated, a lone list serves."""
        if modality in self.modalities:
            return self.modalities[modality]
        if len(self.modalities) == 1 and "" in (modality, *self.modalities):
            return next(iter(self.modalities.values()))
        raise InputError(
            f"The precise features are for {listed(self.modalities)}, not for {modality or 'an unstated modality'}. "
            "Screen these scans, or correct the manifest's modality column."
        )

    def to_json(self) -> dict[str, object]:
        modalities = {
            modality: {
                "features": list(found.names),
                "radius": found.radius,
                "bin_width": found.bin_width,
                "edge_correlation": dict(found.edge_correlation),
            }
            for modality, found in self.modalities.items()
        }
        prepared = {"spacing": self.spacing, "normalise": self.normalise}
        return {"format_version": FORMAT, "features": list(self.features), **prepared, "modalities": modalities}


def read_precise(path: str | Path) -> PreciseFeatures:
    """Read a precise.json, or the one in a screen's folder. It needs only the names, under `features`.

    That list has the last word: a name taken out of it leaves every modality, and one added joins them all.
    """
    file = stored_file(path, "precise.json")
    return read_stored(file, _from_json, "a list of precise features", "`habitome screen` writes one.")


def _from_json(content: Any) -> PreciseFeatures:
    if not isinstance(content, dict):
        raise ValueError('it must be a JSON object, such as {"features": ["original_firstorder_Mean"]}')
    require_format(content.get("format_version", FORMAT), FORMAT)
    names = _names(content["features"])
    entries = content.get("modalities") or {"": content}
    owned = {modality: _names(entry["features"]) for modality, entry in entries.items()}
    added = set(names).difference(*owned.values())
    modalities = {
        modality_name(modality): _feature_set(entry, tuple(n for n in names if n in added or n in owned[modality]))
        for modality, entry in entries.items()
    }
    preparation = Preparation(float(content.get("spacing", 1)), content.get("normalise") is True)
    return PreciseFeatures(modalities, preparation.spacing, preparation.normalise)


def _names(features: list[str]) -> tuple[str, ...]:
    return select_features(features) if features else ()


def _feature_set(entry: dict[str, Any], names: tuple[str, ...]) -> FeatureSet:
    radius, bin_width = entry.get("radius", 3), entry.get("bin_width")
    TextureSettings(radius=radius, bin_width=1 if bin_width is None else bin_width)  # refuses what cannot be computed
    edges = {name: float(value) for name, value in entry.get("edge_correlation", {}).items()}
    return FeatureSet(names, edges, radius, bin_width)
