"""Fitted models in plain words, which claim only what an interval supports."""

import math
from collections.abc import Iterator

from habitome.errors import counted
from habitome.evaluation import Evaluation
from habitome.evaluation.result import LEVEL
from habitome.learning import Models
from habitome.learning.predictors import CLINICAL, COMBINED
from habitome.report.evaluation_findings import benefit
from habitome.report.page import interval, number, p_value
from habitome.stats import Estimate


def answer(result: Models, split: str) -> str:
    """The first model, which was named before any result was seen, beside its strongest rival."""
    endpoint, evaluation, (first, *rivals) = (
        result.model.endpoint,
        result.evaluation.last,
        result.model.risks,
    )
    counts, repeats = evaluation.splits.set_index("split").loc[split], result.division.repeats
    where = (
        f"{'repeated ' * (len(repeats) > 1)}{len(repeats[0])}-fold cross-validation"
        if repeats
        else f"the test set '{split}',"
    )
    rival = best_conventional(result, split) or next(iter(rivals), None)
    against = (
        f", against {ranking_text(evaluation, split, rival)} for the {rival} model" if rival else ""
    )
    if (count := len(_conventional(result))) > 1:
        against += f", the best of {count} conventional ones"
    verdict = (
        "predicted"
        if evaluation.discriminates(evaluation.assessment(split, first))
        else "was not shown to predict"
    )
    return (
        f"The {first} model {verdict} {endpoint.by(endpoint.last_horizon)} better than chance. In "
        f"{where} of {counted(counts.patients, 'patient')} ({counted(counts.events, 'event')}), "
        f"its {endpoint.ranking_name} was {ranking_text(evaluation, split, first)}{against}."
    )


def _conventional(result: Models) -> list[str]:
    return [each.name for each in result.sets if each.role in ("conventional", "baseline")]


def best_conventional(result: Models, split: str) -> str | None:
    """It is picked by its result, which Holm's correction over all pairs of models allows for."""
    evaluation = result.evaluation.last
    values = {
        name: evaluation.ranking(evaluation.assessment(split, name)).value
        for name in _conventional(result)
    }
    return max(values, key=values.__getitem__, default=None)


def ranking_text(evaluation: Evaluation, split: str, model: str) -> str:
    return interval(*evaluation.ranking(evaluation.assessment(split, model))[:3])


def conclusions(result: Models, split: str) -> Iterator[str]:
    evaluation, measure = result.evaluation.last, result.model.endpoint.ranking_name
    imaging = [each.name for each in result.sets if each.role == "imaging"]
    rivals = [
        name
        for name in (best_conventional(result, split), CLINICAL)
        if name and name in result.model.risks
    ]
    for model in imaging or rivals:
        one = evaluation.assessment(split, model)
        if math.isnan((auc := evaluation.ranking(one)).p):
            yield (
                f"The {model} model's {measure} is {number(auc.value)}, but these patients allow "
                "no test of it."
            )
        else:
            shown = (
                "discriminated"
                if evaluation.discriminates(one)
                else "was not shown to discriminate"
            )
            several = f", allowing for the {len(result.model.risks)} models tried" * (
                len(result.model.risks) > 1
            )
            estimate = ranking_text(evaluation, split, model)
            yield f"The {model} model {shown} better than chance{several}: {measure} {estimate}."
    for model in imaging:
        for rival in rivals:
            yield comparison(evaluation, split, model, rival)
    if COMBINED in result.model.risks:
        adds = _beats(evaluation, split, COMBINED, CLINICAL)
        yield f"Imaging {'added' if adds else 'was not shown to add'} to the clinical variables."
        yield comparison(evaluation, split, COMBINED, CLINICAL)
    fullest = evaluation.assessment(split, result.model.fullest)
    yield benefit(evaluation, fullest, f"the {fullest.model} model's")


def _difference(evaluation: Evaluation, split: str, model: str, rival: str) -> Estimate:
    """The AUC of `model` less that of `rival`, with Holm's p."""
    table = evaluation.comparisons.set_index(["split", "model_a", "model_b"])
    if (split, model, rival) in table.index:
        return Estimate(
            *table.loc[(split, model, rival), ["difference", "lower", "upper", "p_holm"]]
        )
    reverse = _difference(evaluation, split, rival, model)
    return Estimate(-reverse.value, -reverse.upper, -reverse.lower, reverse.p)


def _beats(evaluation: Evaluation, split: str, model: str, rival: str) -> bool:
    """A model that is no better than chance beats nothing, however badly its rival did."""
    difference = _difference(evaluation, split, model, rival)
    return (
        difference.value > 0
        and difference.p < LEVEL
        and evaluation.discriminates(evaluation.assessment(split, model))
    )


def comparison(evaluation: Evaluation, split: str, model: str, rival: str) -> str:
    difference = _difference(evaluation, split, model, rival)
    verb, measure = "was not shown to do better or worse than", evaluation.endpoint.ranking_name
    if _beats(evaluation, split, model, rival):
        verb = "did better than"
    elif _beats(evaluation, split, rival, model):
        verb = "did worse than"
    test = (
        ""
        if math.isnan(difference.p)
        else f", Holm-adjusted p {'= ' * (difference.p >= 0.001)}{p_value(difference.p)}"
    )
    return (
        f"The {model} model {verb} the {rival} model: difference in {measure} "
        f"{interval(*difference[:3])}{test}."
    )
