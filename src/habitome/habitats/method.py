"""The choices that shape a cohort's model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError, listed
from habitome.preparation import modality_name

TISSUE, KMEANS, MIXTURE = METHODS = ("tissue", "kmeans", "gmm")
CRITERIA = ("calinski-harabasz", "silhouette", "bic")
MOST_HABITATS = 20


@dataclass(frozen=True)
class Method:
    """`habitats` fixes their number. Otherwise k-means and mixtures choose it by `criterion`."""

    name: str = TISSUE
    habitats: int | None = None
    criterion: str | None = None
    weights: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise InputError(f"There is no method {self.name!r}. Choose tissue, kmeans or gmm.")
        if self.criterion not in (None, *CRITERIA):
            raise InputError(
                f"There is no criterion {self.criterion!r}. Choose calinski-harabasz, silhouette "
                "or bic."
            )
        if self.criterion and self.name == TISSUE:
            raise InputError("--criterion goes with --method kmeans or gmm.")
        if self.habitats is not None and self.habitats not in range(1, MOST_HABITATS + 1):
            raise InputError(
                f"The number of habitats must be a whole number from 1 to {MOST_HABITATS}, not "
                f"{self.habitats}."
            )
        for modality, weight in self.weights.items():
            if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
                raise InputError(
                    f"The weight of {modality} must be a number of 0 or more, not {weight!r}."
                )

    def weights_of(self, modalities: Sequence[str]) -> Array:
        """A weight for each modality, of which the largest is 1."""
        given = {modality_name(modality): weight for modality, weight in self.weights.items()}
        if unknown := [modality for modality in given if modality not in modalities]:
            held = listed(filter(None, modalities)) or "no modality column"
            raise InputError(
                f"There is a weight for {listed(unknown)}, but the manifest has {held}."
            )
        weights = np.array([given.get(modality, 1) for modality in modalities], float)
        if not weights.any():
            raise InputError("Every modality has a weight of 0. Give one a larger weight.")
        relative: Array = weights / weights.max()
        return relative
