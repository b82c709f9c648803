"""Habitats fitted afresh in every fold, from what is kept per lesion.

A lesion's summary holds every feature that any screen could choose, so it serves all folds with the same bin widths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from habitome.cohort import Failure, Manifest, Row, Runner, Summary, Survey, require_one_scale, require_some
from habitome.habitats import HabitatModel, Recipe, describe, draw_sample, fit_model, summarise_lesions
from habitome.habitats.recipe import column_name
from habitome.screening import PreciseFeatures, Screen, ScreenOptions, screen_cohort
from habitome.study.model import PREDICTOR
from habitome.study.patients import Fold


@dataclass(frozen=True, eq=False)
class FoldHabitats:
    """What one fold's training patients gave, and every lesion described by it."""

    precise: PreciseFeatures
    candidates: Recipe
    model: HabitatModel
    lesions: pd.DataFrame


def fit_folds(
    manifest: Manifest, folds: Sequence[Fold], runner: Runner, found: Survey, options: ScreenOptions, count: int | None
) -> tuple[Screen, list[FoldHabitats]]:
    """The screen of the first fold, which is the final one, and the habitats of each."""
    require_one_scale(found.only(folds[0].train))
    final = screen_cohort(manifest.only(folds[0].train), runner, found, options)
    others = (screen_cohort(manifest.only(fold.train), runner, found, options).precise for fold in folds[1:])
    precise = [final.precise, *others]
    recipes = [Recipe.from_precise(each) for each in precise]
    candidates = [_candidates(recipe, options) for recipe in recipes]
    training, fitted = manifest.only(folds[0].train), {}
    for wide in dict.fromkeys(candidates):
        places = [place for place, each in enumerate(candidates) if each == wide]
        lesions = len(training.lesions())
        samples = [(row.subject, draw_sample(s, row.subject, lesions)) for row, s in _summaries(training, wide, runner)]
        models = []
        for place in places:
            train = set(folds[place].train)
            own = [sample for subject, sample in samples if subject in train]
            models.append(fit_model(own, recipes[place], habitats=count, seed=options.seed))
        for place, model, table in zip(places, models, _described(manifest, wide, runner, models), strict=True):
            fitted[place] = FoldHabitats(precise[place], wide, model, table)
    return final, [fitted[place] for place in range(len(folds))]


def _candidates(recipe: Recipe, options: ScreenOptions) -> Recipe:
    screened = [column_name(channel.modality, name) for channel in recipe.channels for name in options.features]
    return recipe.unscreened().only(screened)


def _summaries(manifest: Manifest, recipe: Recipe, runner: Runner) -> Iterator[tuple[Row, Summary]]:
    finished, failures = 0, []
    for task, outcome in summarise_lesions(manifest, recipe, runner):
        if isinstance(outcome, Failure):
            failures.append(outcome)
        else:
            finished += 1
            yield task.rows[0], outcome
    require_some(finished, failures)


def _described(
    manifest: Manifest, recipe: Recipe, runner: Runner, models: Sequence[HabitatModel]
) -> list[pd.DataFrame]:
    """Each model's table of lesions, in one pass over the summaries."""
    tables: list[list[dict[str, object]]] = [[] for _ in models]
    for row, summary in _summaries(manifest, recipe, runner):
        for table, model in zip(tables, models, strict=True):
            needed = {name: value for name, value in describe(summary, model).items() if _is_needed(name)}
            table.append({"subject": row.subject, "lesion": row.lesion, **needed})
    return [pd.DataFrame(table) for table in tables]


def _is_needed(column: str) -> bool:
    return column in ("volume_ml", "pieces") or bool(PREDICTOR.fullmatch(column))
