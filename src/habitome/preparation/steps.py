"""Which steps each modality's scans take before they are cut to the lesion."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypeAlias

from habitome.errors import InputError
from habitome.formats import Entry, Json
from habitome.imaging.stored import Region, Stored
from habitome.preparation.modality import modality_family
from habitome.preparation.near_lesion import scaled_near_lesion

# A step may look at the whole scan. It returns a scan whose slices are changed as they are read.
Step: TypeAlias = Callable[[Stored, Region], Stored]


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

    def steps(self, modality: str) -> list[Step]:
        return [scaled_near_lesion] if self.normalises(modality) else []

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_entry(cls, entry: Entry) -> "Preparation":
        return cls(entry.get("spacing", 1).positive(), entry.get("normalise", False).flag())
