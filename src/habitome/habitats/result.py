"""What the habitat stage found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from habitome.arrays import Array
from habitome.cohort import Failure
from habitome.errors import counted
from habitome.habitats.model import MODEL_FORMAT, HabitatModel
from habitome.habitats.pictures import View
from habitome.habitats.recipe import Recipe
from habitome.imaging import Volume, write_volume
from habitome.output import OutputFolder, file_name
from habitome.preparation import with_remarks
from habitome.results import Result
from habitome.screening import Screen


@dataclass(frozen=True, repr=False, eq=False)
class Habitats(Result):
    """`features` and `stability` have a row for each lesion. `model` is None where each was clustered alone.

    `cautions` (subject, lesion, caution) lists lesions that were labelled but deserve a look, and `views` holds slices
    of some lesions by name. `maps` has the labels on each scan's own grid, by the name of their file.
    `bic` has the curve of each lesion that was clustered alone, and `screen` is any screen that was run first.
    """

    stage = "habitats"
    page = "habitats"
    files = ("habitat_features.csv", "stability.csv", "model.json", "maps/*.nii.gz", "figures/habitat_*")
    nested: ClassVar[Mapping[str, type[Result]]] = {"screen": Screen}
    recipe: Recipe
    model: HabitatModel | None
    features: pd.DataFrame
    stability: pd.DataFrame
    cautions: pd.DataFrame
    failures: tuple[Failure, ...]
    views: Mapping[str, View]
    maps: Mapping[str, Volume]
    bic: Array
    screen: Screen | None = None

    @property
    def retest_name(self) -> str:
        """What the lesions were compared with, so that no sentence claims a second scan that was not made."""
        kinds = sorted(set(self.stability.get("retest", ())))
        return "retest" if kinds == ["real"] else f"{' or '.join(kinds)} retest"

    def summary(self) -> str:
        lesions = f"{counted(len(self.features), 'lesion')} of {counted(self.features.subject.nunique(), 'patient')}"
        if self.model is None:
            counts = dict.fromkeys(self.features.habitats.agg(["min", "max"]))
            lines = [f"Clustered each of {lesions} alone, into {' to '.join(map(str, counts))} habitats."]
        elif self.model.count == 1 and self.model.fitting.get("chosen"):
            lines = [f"Found 1 habitat in {lesions}: no division forms coherent regions."]
        else:
            used = counted(len(self.model.recipe.columns), "feature")
            lines = [f"Labelled {lesions} with {counted(self.model.count, 'habitat')}, from {used}."]
        if self.stability.dice.notna().any():
            medians = self.stability.median(numeric_only=True)
            compared = f" ({medians.dice_all:.2f} without the screen)" if "dice_all" in medians else ""
            lines.append(f"Median Dice with the {self.retest_name}: {medians.dice:.2f}{compared}.")
        if len(self.cautions):
            lines.append(f"The report has cautions about {counted(len(self.cautions), 'lesion')}.")
        return with_remarks("\n".join(lines), self.recipe.preparation)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"habitat_features.csv": self.features, "stability.csv": self.stability}

    def write_other_files(self, folder: OutputFolder) -> None:
        alone = {"format_version": MODEL_FORMAT.version, "per_lesion": True, "recipe": self.recipe.to_json()}
        if not folder.is_input("model.json"):  # a saved model may be applied in its own folder
            folder.write_json("model.json", self.model.to_json() if self.model else alone)
        for name, labels in self.maps.items():
            with folder.writing(f"maps/{file_name(name)}.nii.gz") as draft:
                write_volume(labels, draft)
