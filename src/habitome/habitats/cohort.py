"""A cohort's lesions labelled one by one, and their findings gathered."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from habitome.cohort import Failure, Manifest, Row, Runner, Summary, Task, require_some
from habitome.errors import InputError
from habitome.habitats.labelling import (
    UNNUMBERED,
    Alone,
    Painting,
    Retest,
    label_alone,
    paint,
    retest_dice,
    summarise_retest,
)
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
    findings, labelled = _Findings(manifest, recipe), {}
    for task, summary in summarise_lesions(manifest, recipe, runner):
        key = _key(task.rows[0])
        if isinstance(summary, Failure):
            findings.fail(summary)
        elif isinstance(unlike := _unlike(model, summary, key, runner), Failure):
            findings.fail(unlike)
        else:
            findings.describe(key, describe(summary, model), [unlike, *summary["notes"].tolist()])
            labelled[task.rows] = [each.label(summary) for each in models]
    shown = _shown(recipe)
    paintings = [Task(rows, Painting(recipe.preparation, labels[0], next(shown))) for rows, labels in labelled.items()]
    for painted, outcome in runner.map(paint, paintings, "Mapping habitats"):
        findings.add_pictures(painted.rows, outcome)
    retests = _retests(manifest, recipe, seed)
    tasks = [Task(rows, retests[_key(rows[0])]) for rows in labelled if stability]
    for retested, outcome in runner.map(summarise_retest, tasks, "Retesting lesions"):
        if isinstance(outcome, Failure):
            findings.lack_dice(_key(retested.rows[0]), outcome.cause)
        else:
            dice = [retest_dice(own, outcome, each) for own, each in zip(labelled[retested.rows], models, strict=True)]
            findings.add_dice(_key(retested.rows[0]), retested.settings, dice)
    return findings.result(model, seed)


def _unlike(model: HabitatModel, summary: Summary, key: Key, runner: Runner) -> str | Failure:
    try:
        if remark := model.unlike(summary):
            runner.say_once(str(Failure(*key, remark)))
    except InputError as error:
        return Failure(*key, str(error))
    return remark


def cluster_each(
    manifest: Manifest, recipes: Sequence[Recipe], runner: Runner, *, habitats: int | None, stability: bool, seed: int
) -> Habitats:
    """Cluster every lesion alone, on the first recipe. A second is compared with it."""
    recipe, findings, shown = recipes[0], _Findings(manifest, recipes[0]), _shown(recipes[0])
    retests = _retests(manifest, recipe, seed) if stability else {}
    tasks = [
        Task(channel_rows(rows, recipe), Alone(tuple(recipes), habitats, retests.get(_key(rows[0])), next(shown), seed))
        for rows in manifest.lesions()
    ]
    for task, outcome in runner.map(label_alone, tasks, "Clustering lesions"):
        findings.add_pictures(task.rows, outcome)
        if isinstance(outcome, Failure):
            continue
        key = _key(task.rows[0])
        findings.describe(key, dict(zip(UNNUMBERED, outcome["row"].tolist(), strict=True)), outcome["notes"].tolist())
        if outcome["bic"].size:
            findings.curves.append(outcome["bic"])
        if "dice" in outcome:
            findings.add_dice(key, retests[key], outcome["dice"].tolist())
        elif stability:
            findings.lack_dice(key, str(outcome["retest_problem"]))
    return findings.result(None, seed)


def _key(row: Row) -> Key:
    return row.subject, row.lesion


def _shown(recipe: Recipe) -> Iterator[bool]:
    """For one lesion after another, whether the viewer has room for it."""
    return (number < _MOST_SHOWN / len(recipe.channels) for number in count())


def _retests(manifest: Manifest, recipe: Recipe, seed: int) -> dict[Key, Retest]:
    retests = {}
    for rows in manifest.lesions():
        repeats = tuple(
            next((row for row in rows if row.modality == first.modality and row.scan != first.scan), None)
            for first in channel_rows(rows, recipe)
        )
        retests[_key(rows[0])] = Retest(recipe, repeats, seed)
    return retests


def _stems(keys: Iterable[Key]) -> dict[Key, str]:
    """A lesion goes by its subject, and also by its own name where the patient has several."""
    keys = list(keys)
    lesions = Counter(subject for subject, _ in keys)
    return {(subject, lesion): f"{subject}_{lesion}" if lesions[subject] > 1 else subject for subject, lesion in keys}


class _Findings:
    """The rows of the tables as they arrive. Label maps go straight to disk."""

    def __init__(self, manifest: Manifest, recipe: Recipe) -> None:
        self._failures: list[Failure] = []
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

    def fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._features.pop((failure.subject, failure.lesion), None)

    def add_pictures(self, rows: Sequence[Row], outcome: Summary | Failure) -> None:
        if isinstance(outcome, Failure):
            self.fail(outcome)
            return
        stem = self._stems[_key(rows[0])]
        names = [self._free_name(stem), *(self._free_name(f"{stem}_{row.modality}") for row in rows[1:])]
        for number, name in enumerate(names):
            self._maps.add(f"maps/{file_name(name)}.nii.gz", outcome[f"map_{number}"].tobytes())
        if "grey_slices" in outcome:
            self._views[names[0]] = {part: outcome[part] for part in ("grey_slices", "label_slices")}

    def add_dice(self, key: Key, retest: Retest, dice: Sequence[float]) -> None:
        kind = "real" if any(retest.repeats) else "simulated"
        self._stability[key] = {**dict(zip(("dice", "dice_all"), dice, strict=False)), "retest": kind}

    def lack_dice(self, key: Key, cause: str) -> None:
        self._failures.append(Failure(*key, f"Its stability is unknown. {cause}"))

    def _free_name(self, stem: str) -> str:
        """Subject A's lesion 1 and subject A_1 must not share a file."""
        name, number = stem, 1
        while name.casefold() in self._taken:
            number += 1
            name = f"{stem}~{number}"
        self._taken.add(name.casefold())
        return name

    def result(self, model: HabitatModel | None, seed: int) -> Habitats:
        require_some(len(self._features), self._failures)
        features = _table(self._features, "volume_ml").astype({"habitats": int, "pieces": int})
        cautions = pd.DataFrame(self._cautions, columns=["subject", "lesion", "caution"])
        run = Run("habitats", {"seed": seed, "recipe": self._recipe.to_json()}, self._inputs)
        for key in self._stems.keys() - self._features.keys():
            self._maps.add(f"maps/{file_name(self._free_name(self._stems[key]))}.nii.gz", b"")
        tables = features, _table(self._stability, "dice"), cautions
        return Habitats(
            run, self._recipe, model, *tables, tuple(self._failures), self._views, self._maps, np.array(self.curves)
        )


def _table(rows: Mapping[Key, Mapping[str, object]], first: str) -> pd.DataFrame:
    records = [{"subject": subject, "lesion": lesion, **row} for (subject, lesion), row in rows.items()]
    return pd.DataFrame(records, columns=None if records else ["subject", "lesion", first])
