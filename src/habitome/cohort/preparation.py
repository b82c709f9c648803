"""From a manifest's row to the lesion that every stage analyses."""

import math
from dataclasses import dataclass

from habitome.cohort.manifest import Row
from habitome.cohort.modality import modality_family
from habitome.errors import InputError
from habitome.imaging import Lesion, canonical, load_lesion, normalised, resample


@dataclass(frozen=True)
class Preparation:
    """`spacing` is in mm. `normalise` leaves CT alone, whose units are already the same everywhere."""

    spacing: float = 1.0
    normalise: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.spacing < math.inf:
            raise InputError(f"The spacing must be a positive number of millimetres, not {self.spacing}.")

    def normalises(self, modality: str) -> bool:
        return self.normalise and modality_family(modality) != "CT"


def load(row: Row, preparation: Preparation) -> Lesion:
    """The lesion on its scan's own voxels, in LPS order, normalised if that is asked."""
    lesion = canonical(load_lesion(row.image, row.mask, label=row.label))
    return normalised(lesion) if preparation.normalises(row.modality) else lesion


def prepare(row: Row, preparation: Preparation) -> Lesion:
    """The lesion, loaded and resampled."""
    return resample(load(row, preparation), preparation.spacing)
