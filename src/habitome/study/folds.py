"""Habitats fitted afresh in every fold, from what is kept per lesion.

A lesion's summary holds every feature that any screen could choose, so it serves all folds with the same bin widths.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from habitome.cohort import Cohort, require_one_scale
from habitome.habitats import HabitatModel, Recipe, describe, draw_sample, fit_model, summarise_lesions
from habitome.learning import Fold
from habitome.screening import PreciseFeatures, Screen, ScreenOptions, precise_features, screen_cohort
from habitome.study.predictors import lesion_columns


@dataclass(frozen=True, eq=False)
class FoldHabitats:
    """What one fold's training patients gave, and every lesion described by it."""

    precise: PreciseFeatures
    candidates: Recipe
    model: HabitatModel
    lesions: pd.DataFrame


def fit_folds(
    cohort: Cohort, folds: Sequence[Fold], options: ScreenOptions, count: int | None
) -> tuple[Screen, list[FoldHabitats]]:
    """The screen of the first fold, which is the final one, and the habitats of each."""
    training = cohort.only(folds[0].train)
    require_one_scale(training)
    screen = screen_cohort(training, options)
    precise = [screen.precise, *(precise_features(cohort.only(fold.train), options) for fold in folds[1:])]
    recipes = [Recipe.from_precise(each) for each in precise]
    candidates = [recipe.unscreened(options.features) for recipe in recipes]
    lesion_count, fitted = len(training.manifest.lesions()), {}
    for shared in dict.fromkeys(candidates):
        numbers = [number for number, own in enumerate(candidates) if own == shared]
        samples = [draw_sample(each, row.subject, lesion_count) for row, each in summarise_lesions(training, shared)]
        models = []
        for number in numbers:
            train = set(folds[number].train)
            own_samples = [sample for sample in samples if sample.subject in train]
            models.append(fit_model(own_samples, recipes[number], habitats=count, seed=options.seed))
        for number, model, table in zip(numbers, models, _described(cohort, shared, models), strict=True):
            fitted[number] = FoldHabitats(precise[number], shared, model, table)
    return screen, [fitted[number] for number in range(len(folds))]


def _described(cohort: Cohort, recipe: Recipe, models: Sequence[HabitatModel]) -> list[pd.DataFrame]:
    """Each model's table of lesions, in one pass over the summaries."""
    tables: list[list[dict[str, object]]] = [[] for _ in models]
    for row, summary in summarise_lesions(cohort.afresh(), recipe):
        for table, model in zip(tables, models, strict=True):
            described = describe(summary, model)
            needed = {name: described[name] for name in lesion_columns(model.count)}
            table.append({"subject": row.subject, "lesion": row.lesion, **needed})
    return [pd.DataFrame(table) for table in tables]
