"""A cohort's lesions labelled one by one, and their findings gathered."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from habitome.cohort import Failure, Manifest, Row, Runner, Summary, Task, require_some
from habitome.errors import InputError
from habitome.habitats.labelling import Finish, Own, Shared, label_alone, label_with_model
from habitome.habitats.model import HabitatModel, describe
from habitome.habitats.pictures import Spool
from habitome.habitats.recipe import Recipe
from habitome.habitats.result import Habitats
from habitome.habitats.summaries import channel_rows, summarise_lesions
from habitome.output import file_name
from habitome.results import Run

_MOST_SHOWN = 48  # scans in the report's viewer

Key = tuple[str, str]


def apply_model(
    manifest: Manifest,
    model: HabitatModel,
    runner: Runner,
    *,
    recipe: Recipe | None = None,
    rival: HabitatModel | None = None,
    stability: bool = True,
    seed: int = 0,
) -> Habitats:
    """Label every lesion. The summaries of `recipe` are kept already; `rival` is the model without the screen."""
    recipe, models = recipe or model.recipe, (model, rival) if rival else (model,)
    finishes, findings, tasks = _finishes(manifest, recipe, stability, seed), _Findings(manifest, recipe), []
    for task, summary in summarise_lesions(manifest, recipe, runner):
        key = _key(task.rows[0])
        if isinstance(summary, Failure):
            findings.failures.append(summary)
            continue
        try:
            unlike = model.unlike(summary)
        except InputError as error:
            findings.failures.append(Failure(*key, str(error)))
            continue
        if unlike:
            runner.say_once(str(Failure(*key, unlike)))
        findings.describe(key, describe(summary, model), [unlike, *summary["notes"].tolist()])
        tasks.append(Task(task.rows, Shared(finishes[key], models, tuple(each.label(summary) for each in models))))
    for last, outcome in runner.map(label_with_model, tasks, "Mapping habitats"):
        findings.finish(last.rows, last.settings.finish, outcome)
    return findings.result(model, seed)


def cluster_each(
    manifest: Manifest, recipes: Sequence[Recipe], runner: Runner, *, habitats: int | None, stability: bool, seed: int
) -> Habitats:
    """Cluster every lesion alone, on the first recipe. A second is compared with it."""
    finishes, findings = _finishes(manifest, recipes[0], stability, seed), _Findings(manifest, recipes[0])
    tasks = [
        Task(channel_rows(rows, recipes[0]), Own(finishes[_key(rows[0])], tuple(recipes), habitats))
        for rows in manifest.lesions()
    ]
    for task, outcome in runner.map(label_alone, tasks, "Clustering lesions"):
        if not isinstance(outcome, Failure):
            row = dict(zip(outcome["names"].tolist(), outcome["row"].tolist(), strict=True))
            findings.describe(_key(task.rows[0]), row, outcome["notes"].tolist())
            findings.curves.append(outcome["bic"])
        findings.finish(task.rows, task.settings.finish, outcome)
    return findings.result(None, seed)


def _key(row: Row) -> Key:
    return row.subject, row.lesion


def _finishes(manifest: Manifest, recipe: Recipe, stability: bool, seed: int) -> dict[Key, Finish]:
    finishes = {}
    for number, rows in enumerate(manifest.lesions()):
        repeats = tuple(
            next((row for row in rows if row.modality == first.modality and row.scan != first.scan), None)
            for first in channel_rows(rows, recipe)
        )
        shown = number < _MOST_SHOWN / len(recipe.channels)
        finishes[_key(rows[0])] = Finish(recipe, repeats, stability, shown, seed)
    return finishes


def _stems(keys: Iterable[Key]) -> dict[Key, str]:
    """A lesion goes by its subject, and also by its own name where the patient has several."""
    keys = list(keys)
    lesions = Counter(subject for subject, _ in keys)
    return {(subject, lesion): f"{subject}_{lesion}" if lesions[subject] > 1 else subject for subject, lesion in keys}


class _Findings:
    """The rows of the tables as they arrive. Label maps go straight to disk."""

    def __init__(self, manifest: Manifest, recipe: Recipe) -> None:
        self.failures: list[Failure] = []
        self.curves: list[Any] = []
        self._inputs, self._recipe = manifest.inputs, recipe
        self._stems = _stems(_key(rows[0]) for rows in manifest.lesions())
        self._features: dict[Key, Mapping[str, float]] = {}
        self._stability: dict[Key, dict[str, object]] = {}
        self._cautions: list[tuple[str, str, str]] = []
        self._views: dict[str, Summary] = {}
        self._maps = Spool()
        self._taken: set[str] = set()

    def describe(self, key: Key, row: Mapping[str, float], remarks: Iterable[str]) -> None:
        self._features[key] = row
        if caution := " ".join(filter(None, remarks)):
            self._cautions.append((*key, caution))

    def finish(self, rows: Sequence[Row], finish: Finish, outcome: Summary | Failure) -> None:
        key = _key(rows[0])
        if isinstance(outcome, Failure):
            self.failures.append(outcome)
            self._features.pop(key, None)
            return
        names = [self._free_name(self._stems[key] + f"_{row.modality}" * (row is not rows[0])) for row in rows]
        for number, name in enumerate(names):
            self._maps.add(f"maps/{file_name(name)}.nii.gz", outcome[f"map_{number}"].tobytes())
        if finish.shown:
            self._views[names[0]] = {part: outcome[part] for part in ("grey_slices", "label_slices")}
        if "retest_problem" in outcome:
            self.failures.append(Failure(*key, f"Its stability is unknown. {outcome['retest_problem']}"))
        if "dice" in outcome:
            dice = dict(zip(("dice", "dice_all"), outcome["dice"].tolist(), strict=False))
            self._stability[key] = dice | {"retest": "real" if any(finish.repeats) else "simulated"}

    def _free_name(self, stem: str) -> str:
        """Subject A's lesion 1 and subject A_1 must not share a file."""
        name = next(
            name for number in count(1) if (name := stem + f"~{number}" * (number > 1)).casefold() not in self._taken
        )
        self._taken.add(name.casefold())
        return name

    def result(self, model: HabitatModel | None, seed: int) -> Habitats:
        require_some(len(self._features), self.failures)
        features = _table(self._features, "volume_ml").astype({"habitats": int, "pieces": int})
        cautions = pd.DataFrame(self._cautions, columns=["subject", "lesion", "caution"])
        run = Run("habitats", {"seed": seed, "recipe": self._recipe.as_json()}, self._inputs)
        for key in self._stems.keys() - self._features.keys():
            self._maps.add(f"maps/{file_name(self._free_name(self._stems[key]))}.nii.gz", b"")
        curves = np.array([curve for curve in self.curves if len(curve)])
        tables = features, _table(self._stability, "dice"), cautions
        return Habitats(run, self._recipe, model, *tables, tuple(self.failures), self._views, self._maps, curves)


def _table(rows: Mapping[Key, Mapping[str, object]], first: str) -> pd.DataFrame:
    records = [{"subject": subject, "lesion": lesion, **row} for (subject, lesion), row in rows.items()]
    return pd.DataFrame(records, columns=None if records else ["subject", "lesion", first])
