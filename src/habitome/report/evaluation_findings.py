"""An evaluation in plain words, which claim no more than the data show."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from habitome.errors import counted, listed
from habitome.evaluation import Assessment, Evaluation
from habitome.evaluation.assessment import DECISION_THRESHOLDS
from habitome.report.page import interval, number

ENOUGH_EVENTS = 100  # the usual minimum for validating a model
VERY_FEW_EVENTS = 10
LEVEL = 0.05


def answer(result: Evaluation) -> str:
    """The best AUC in the largest split of new patients, and whether it is shown to be the best."""
    split = max(result.splits.itertuples(), key=lambda row: (not row.training, row.patients))
    here = [one for one in result.assessments if one.split == split.split]
    best = max(here, key=lambda one: one.metrics["auc"].value)
    sample = f"{counted(split.patients, 'patient')} with {counted(split.events, 'event')}"
    where = f"'{split.split}' ({sample})" if len(result.splits) > 1 or split.training else sample
    which = f"the highest AUC of {len(here)} models," if len(here) > 1 else "an AUC of"
    lead = f"In {where}, {best.model} had {which} {interval(*best.metrics['auc'][:3])}."
    training = "These are the training patients, so this is likely to flatter it." if split.training else ""
    return " ".join(filter(None, [lead, _standing(result, best), training]))


def _standing(result: Evaluation, best: Assessment) -> str:
    pairs = result.comparisons[result.comparisons["split"] == best.split]
    rivals = {
        pair.model_b if pair.model_a == best.model else pair.model_a: pair.p_holm < LEVEL
        for pair in pairs.itertuples()
        if best.model in (pair.model_a, pair.model_b)
    }
    beaten, close = ([model for model, differs in rivals.items() if differs == wanted] for wanted in (True, False))
    sentences = [f"It ranked patients better than {listed(beaten, 4)} (adjusted p < 0.05)."] if beaten else []
    if close:
        sentences.append(f"The data do not show that it differs from {listed(close, 4)}, nor that they are equal.")
    return " ".join(sentences)


def cautions(result: Evaluation) -> Iterator[str]:
    rarer = result.splits[["with_event", "without_event"]].min(axis=1)
    scarce = result.splits[rarer < ENOUGH_EVENTS]
    if len(scarce):
        counts = listed(_scarcity(split, named=len(result.splits) > 1) for split in scarce.itertuples())
        effect = (
            "the limits and p-values are themselves unreliable"
            if rarer.min() < VERY_FEW_EVENTS
            else "estimates are imprecise"
        )
        yield (
            f"Few events or non-events: {counts}. Validation usually needs at least {ENOUGH_EVENTS} of each. "
            f"Here {effect}, and the tests can miss real differences and real miscalibration."
        )
    if perfect := dict.fromkeys(one.model for one in result.assessments if one.metrics["auc"].value == 1):
        yield f"{listed(perfect)} separated the outcomes perfectly. Check that the outcome did not leak into the model."


def _scarcity(split: Any, *, named: bool) -> str:
    kind = "with" if split.with_event <= split.without_event else "without"
    place = f" in '{split.split}'" if named else ""
    return f"{counted(min(split.with_event, split.without_event), 'patient')} {kind} the event{place}"


def findings(one: Assessment, *, training: bool) -> str:
    """A few sentences on one model in one split."""
    sentences = [_discrimination(one)]
    if training:
        sentences.append("The model was fitted to these patients, so this says little about new ones.")
    elif one.risks:
        sentences += [_calibration(one), _benefit(one)]
    return " ".join(sentences)


def _discrimination(one: Assessment) -> str:
    auc = one.metrics["auc"]
    if math.isnan(auc.lower):
        verdict = "too few or too uniform cases to say how precise that is"
    elif auc.lower > 0.5:
        verdict = "better than chance"
    else:
        verdict = "worse than chance" if auc.upper < 0.5 else "not shown to differ from chance"
    turned = " Lower scores went with the event; they were not flipped." if auc.value < 0.5 else ""
    return f"AUC {interval(*auc[:3])}: {verdict}.{turned}"


def _calibration(one: Assessment) -> str:
    level, slope, ici = (one.metrics[name] for name in ("calibration_intercept", "calibration_slope", "ici"))
    faults = []
    if level.p < LEVEL:
        ratio = interval(*one.metrics["observed_expected"][:3])
        faults.append(f"too {'low' if level.value > 0 else 'high'} on average, with observed/expected {ratio}")
    if slope.p < LEVEL:
        kind = (
            "reversed or uninformative"
            if slope.value <= 0
            else "too extreme"
            if slope.value < 1
            else "too close to the average"
        )
        faults.append(f"{kind}, with a slope of {interval(*slope[:3])}")
    if faults:
        return f"The risks were {', and '.join(faults)}."
    tests = {"Hosmer-Lemeshow": "hosmer_lemeshow", "Spiegelhalter": "spiegelhalter"}
    if failed := [name for name, metric in tests.items() if one.metrics[metric].p < LEVEL]:
        return (
            f"The intercept and slope showed no clear fault, but {listed(failed)} p < 0.05 suggests one: see the curve."
        )
    if math.isnan(slope.p) or math.isnan(ici.upper):
        return "The calibration slope or curve is not estimable, so calibration cannot be judged."
    return (
        "No miscalibration was detected, which does not prove that there is none: "
        f"the data allow an average error in risk of up to {number(ici.upper)}."
    )


def _benefit(one: Assessment) -> str:
    assert one.risks
    better = one.risks.net_benefit > np.maximum(one.risks.treat_all, 0) + 1e-12
    if not better.any():
        return "At no threshold was its net benefit above both treating all and treating none."
    starts, ends = np.flatnonzero(np.diff(better, prepend=False, append=False)).reshape(-1, 2).T
    widest = (ends - starts).argmax()
    first, last = DECISION_THRESHOLDS[[starts[widest], ends[widest] - 1]]
    span = f"thresholds from {first:.0%} to {last:.0%}" if last > first else f"a threshold of {first:.0%}"
    return f"In this sample its net benefit was above treating all or none at {span}."
