"""What the habitat stage is asked to do, checked before any work."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from habitome.errors import InputError, listed
from habitome.habitats.fitting import check_choices
from habitome.habitats.model import HabitatModel
from habitome.habitats.recipe import INTENSITY, RADIUS, chosen_features
from habitome.habitats.result import Habitats
from habitome.screening import PreciseFeatures, Screen
from habitome.texture import TextureSettings

_CONFLICTS = {
    "model": ("precise", "features", "intensity", "habitats", "method", "per_lesion", "compare_all"),
    "precise": ("features", "intensity"),
    "features": ("intensity",),
    "per_lesion": ("method",),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class HabitatOptions:
    """The keywords of `fit_habitats` that shape the habitats themselves."""

    precise: str | Path | Screen | PreciseFeatures | None = None
    features: str | Iterable[str] | None = None
    intensity: bool = False
    model: str | Path | Habitats | HabitatModel | None = None
    habitats: int | None = None
    method: str | None = None
    per_lesion: bool = False
    stability: bool = True
    compare_all: bool = False
    radius: int | None = None
    bin_width: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._refuse_conflicts()
        check_choices(self.habitats, self.method or "kmeans")

    def feature_names(self) -> tuple[str, ...]:
        """The features that are asked for by name, if any are."""
        if self.intensity:
            return (INTENSITY,)
        return () if self.features is None else chosen_features(self.features)

    def texture(self) -> TextureSettings:
        """Where no bin width is given, each modality's default takes the place of this one."""
        radius = RADIUS if self.radius is None else self.radius
        return TextureSettings(radius=radius, bin_width=1 if self.bin_width is None else self.bin_width)

    def _refuse_conflicts(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        clashes = [(name, other) for name in given for other in _CONFLICTS.get(name, ()) if other in given]
        if self.compare_all and not self.stability:
            clashes.append(("compare_all", "no_stability"))
        if clashes:
            flags = listed(f"--{option.replace('_', '-')}" for option in clashes[0])
            raise InputError(f"{flags} cannot be used together. Leave one out.")
        if {"radius", "bin_width"} & set(given) and "features" not in given:
            raise InputError("--radius and --bin-width go with --features. A screen or a model brings its own.")
