"""What is learnt of each lesion, gathered into a result as it arrives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from habitome.arrays import Array
from habitome.cohort import Cohort, Row
from habitome.habitats.label_maps import LabelMap, LabelMaps
from habitome.habitats.model import HabitatModel
from habitome.habitats.pictures import Pictures, View
from habitome.habitats.recipe import Recipe
from habitome.habitats.result import Habitats
from habitome.results import Run


class Findings:
    """Lesions go by their first row. One counts as labelled once it has both descriptors and maps."""

    def __init__(self, cohort: Cohort, recipe: Recipe) -> None:
        self.bic_curves: list[Array] = []
        self._cohort, self._recipe = cohort, recipe
        self._lesion_counts = Counter(rows[0].subject for rows in cohort.manifest.lesions())
        self._descriptors: dict[Row, Mapping[str, float]] = {}
        self._labelled: dict[Row, Mapping[str, float]] = {}
        self._stability: dict[Row, Mapping[str, object]] = {}
        self._cautions: list[tuple[str, str, str]] = []
        self._views: dict[str, View] = {}
        self._maps: dict[str, LabelMap] = {}
        self._taken_names: set[str] = set()

    def describe(self, row: Row, descriptors: Mapping[str, float], remarks: Iterable[str]) -> None:
        self._descriptors[row] = descriptors
        if caution := " ".join(filter(None, remarks)):
            self._cautions.append((row.subject, row.lesion, caution))

    def add_pictures(self, rows: Sequence[Row], pictures: Pictures) -> None:
        """A lesion is named after its subject, and also after itself where the patient has several."""
        first = rows[0]
        stem = f"{first.subject}_{first.lesion}" if self._lesion_counts[first.subject] > 1 else first.subject
        names = [self._free_name(stem), *(self._free_name(f"{stem}_{row.modality}") for row in rows[1:])]
        self._maps.update(zip(names, pictures.maps, strict=True))
        if pictures.view:
            self._views[names[0]] = pictures.view
        self._labelled[first] = self._descriptors.pop(first)

    def add_dice(self, row: Row, dice: Sequence[float], *, rescanned: bool) -> None:
        columns = dict(zip(("dice", "dice_all"), dice, strict=False))
        self._stability[row] = {**columns, "retest": "real" if rescanned else "simulated"}

    def _free_name(self, stem: str) -> str:
        """Subject A's lesion 1 and subject A_1 must not share a file."""
        name, number = stem, 1
        while name.casefold() in self._taken_names:
            number += 1
            name = f"{stem}~{number}"
        self._taken_names.add(name.casefold())
        return name

    def result(self, model: HabitatModel | None, seed: int) -> Habitats:
        self._cohort.require_some(len(self._labelled))
        return Habitats(
            run=Run("habitats", {"seed": seed, "recipe": self._recipe.to_json()}, self._cohort.manifest.inputs),
            recipe=self._recipe,
            model=model,
            features=_table(self._labelled, "volume_ml").astype({"habitats": int, "pieces": int}),
            stability=_table(self._stability, "dice"),
            cautions=pd.DataFrame(self._cautions, columns=["subject", "lesion", "caution"]),
            failures=tuple(self._cohort.failures),
            views=self._views,
            maps=LabelMaps(self._maps),
            bic=np.array(self.bic_curves),
        )


def _table(lesions: Mapping[Row, Mapping[str, object]], first_column: str) -> pd.DataFrame:
    records = [{"subject": row.subject, "lesion": row.lesion, **cells} for row, cells in lesions.items()]
    return pd.DataFrame(records, columns=None if records else ["subject", "lesion", first_column])
