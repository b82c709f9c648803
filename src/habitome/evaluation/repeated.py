"""Judging repeated cross-validation: each measure on the repeats, with limits from the refitted bootstraps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from habitome import stats
from habitome.arrays import Array, Floats
from habitome.evaluation.assessment import (
    DECISION_THRESHOLDS,
    FEWEST_FOR_A_TEST,
    FEWEST_FOR_CALIBRATION,
    Assessment,
    RiskCurves,
    benefits,
    dots_by_outcome,
    risk_histogram,
    tested_if,
    thinned,
)
from habitome.evaluation.outcome import Endpoint
from habitome.evaluation.predictions import Split
from habitome.evaluation.result import (
    COMPARISON_COLUMNS,
    LEFT_OUT_COLUMNS,
    SPLIT_COMPARISON_COLUMNS,
    Evaluation,
    difference_rows,
)
from habitome.evaluation.stage import describe_split
from habitome.results import Run
from habitome.stats import Estimate
from habitome.stats.refitting import (
    FoldRanks,
    bootstrap_variance,
    refitted_concordance,
    refitted_difference,
    refitted_estimate,
    refitted_share,
)

_PATIENTS_IN_A_GROUP = 15
_NEWTON_STEPS = 8

# From events (patients), risks and weights (both runs by patients) to a value for each run.
Measure = Callable[[Array, Floats, Floats], Floats]


@dataclass(frozen=True, eq=False)
class Runs:
    """Out-of-fold risks, with a column for each patient.

    `folds` and each model's `risks` have a row for each repeat. Each row of `resamples` counts how
    often a bootstrap sample drew each patient; on it the models were fitted again in the folds of the
    two repeats that `repeats_used` names, which gave two rows of `refitted`.
    """

    events: Array
    folds: Array
    risks: Mapping[str, Floats]
    resamples: Floats
    repeats_used: Array
    refitted: Mapping[str, Floats]

    def only(self, members: Array) -> "Runs":
        risks, refitted = (
            {name: each[:, members] for name, each in part.items()} for part in (self.risks, self.refitted)
        )
        folds, resamples = self.folds[:, members], self.resamples[:, members]
        return Runs(self.events[members], folds, risks, resamples, self.repeats_used, refitted)

    @cached_property
    def weights(self) -> Floats:
        """Those of the rows of `refitted`."""
        return self.resamples.repeat(2, axis=0)

    @property
    def rarer_count(self) -> int:
        return int(min(self.events.sum(), (~self.events).sum()))

    @property
    def can_be_tested(self) -> bool:
        return self.rarer_count >= FEWEST_FOR_A_TEST


@dataclass(frozen=True, eq=False)
class Discrimination:
    """A model's AUC over the pairs within folds, its value in each refitted run, and each patient's part in it.

    `influence` is scaled so that its dot products are DeLong's covariances. `placements` are the
    shares of each patient's pairs that are in the right order.
    """

    value: float
    refitted: Floats
    influence: Floats
    placements: Floats

    @classmethod
    def of(cls, runs: Runs, model: str) -> "Discrimination":
        ranks = FoldRanks(runs.events, runs.risks[model], runs.folds)
        right, every = (part.sum(axis=0) for part in ranks.pairs(np.ones(runs.folds.shape)))
        ranks = FoldRanks(runs.events, runs.refitted[model], runs.folds[runs.repeats_used.ravel()])
        again_right, again_every = (part.sum(axis=1) for part in ranks.pairs(runs.weights))
        classes = np.where(runs.events, runs.events.sum(), (~runs.events).sum())
        with np.errstate(invalid="ignore", divide="ignore"):  # a small group may have no pair
            value = right.sum() / every.sum()
            influence = (right - value * every) / (every.sum() / 2) * np.sqrt(classes / (classes - 1))
            return cls(float(value), (again_right / again_every).reshape(-1, 2), influence, right / every)

    def estimate(self, runs: Runs) -> Estimate:
        variance = float(self.influence @ self.influence)
        auc = refitted_concordance(self.value, self.refitted, variance, len(runs.events), max(1, runs.rarer_count))
        return tested_if(runs.can_be_tested, auc) if runs.rarer_count > 1 else Estimate(self.value)

    def less(self, other: "Discrimination", runs: Runs) -> Estimate:
        gap, value = self.influence - other.influence, self.value - other.value
        difference = refitted_difference(value, self.refitted, other.refitted, float(gap @ gap), len(runs.events))
        return tested_if(runs.can_be_tested, difference)

    def roc(self, events: Array) -> stats.OperatingPoints:
        """A patient with the event is found once as many without it are called as outrank them. The area is the AUC."""
        called = np.sort(1 - self.placements[events & ~np.isnan(self.placements)])
        found = np.arange(len(called) + 1) / len(called)
        false_rate, sensitivity = np.append(called.repeat(2), 1), found.repeat(2)[1:]
        unknown = np.full(len(sensitivity), np.nan)
        return thinned(stats.OperatingPoints(unknown, sensitivity, false_rate, unknown))


def judge_repeats(runs: Runs, split: str, endpoint: Endpoint, run: Run, threshold: float | None) -> Evaluation:
    rankings = {model: Discrimination.of(runs, model) for model in runs.risks}
    differences = {(a, b): rankings[a].less(rankings[b], runs) for a, b in combinations(rankings, 2)}
    everyone = Split(split, False, runs.events, {}, np.arange(len(runs.events)), None)
    return Evaluation(
        run=run,
        endpoint=endpoint,
        splits=pd.DataFrame([describe_split(everyone)]),
        assessments=tuple(_assess(runs, split, model, ranking, threshold) for model, ranking in rankings.items()),
        comparisons=pd.DataFrame(difference_rows(split, differences), columns=COMPARISON_COLUMNS),
        split_comparisons=pd.DataFrame(columns=SPLIT_COMPARISON_COLUMNS),
        left_out=pd.DataFrame(columns=LEFT_OUT_COLUMNS),
        notes=(),
        repeats=len(runs.folds),
    )


def _assess(runs: Runs, split: str, model: str, ranking: Discrimination, threshold: float | None) -> Assessment:
    """Left out are the measures that stratified folds force to look right, such as observed over expected."""
    auc, rate = ranking.estimate(runs), float(runs.events.mean())
    metrics = {"auc": auc, "brier": _estimate(runs, model, _brier, scale="logit")}
    metrics["scaled_brier"] = _estimate(runs, model, _scaled_brier).within(-math.inf, 1)
    if auc.lower > 0.5:  # without signal the slope only shows that a fold with more events was trained on fewer
        slope = _estimate(runs, model, _slope, null=1)
        metrics["calibration_slope"] = tested_if(runs.rarer_count >= FEWEST_FOR_CALIBRATION, slope)
    cut = threshold or rate
    gains = [_estimate(runs, model, _gain(cut, over_all=over_all)) for over_all in (False, True)]
    if threshold is not None:
        metrics |= _at_threshold(runs, model, threshold)
        metrics["net_benefit"] = gains[0].within(-cut / (1 - cut), 1)
    return Assessment(
        split=split,
        model=model,
        metrics=metrics,
        threshold=threshold,
        event_rate=rate,
        points=ranking.roc(runs.events),
        dots=dots_by_outcome(runs.events, runs.risks[model][0]),
        risks=_curves(runs, model, cut, gains),
    )


def _estimate(
    runs: Runs, model: str, measure: Measure, *, null: float = math.nan, scale: Literal["linear", "logit"] = "linear"
) -> Estimate:
    risks = runs.risks[model]
    with np.errstate(invalid="ignore", divide="ignore"):
        value = float(measure(runs.events, risks, np.ones(risks.shape)).mean())
        refitted = measure(runs.events, runs.refitted[model], runs.weights).reshape(-1, 2)
        fixed = measure(runs.events, risks[runs.repeats_used.ravel()], runs.weights).reshape(-1, 2)
    return refitted_estimate(value, refitted, bootstrap_variance(fixed), len(runs.events), null=null, scale=scale)


def _mean(values: Array, weights: Floats) -> Floats:
    means: Floats = (values * weights).sum(axis=1) / weights.sum(axis=1)
    return means


def _brier(events: Array, risks: Floats, weights: Floats) -> Floats:
    return _mean((events - risks) ** 2, weights)


def _scaled_brier(events: Array, risks: Floats, weights: Floats) -> Floats:
    rate = _mean(events, weights)
    return 1 - _brier(events, risks, weights) / (rate * (1 - rate))


def _gain(threshold: float, *, over_all: bool) -> Measure:
    """The net benefit of the model, less that of treating no one or of treating all."""

    def measure(events: Array, risks: Floats, weights: Floats) -> Floats:
        return _mean(benefits(events, risks >= threshold, threshold, over_all=over_all), weights)

    return measure


def _slope(events: Array, risks: Floats, weights: Floats) -> Floats:
    """The calibration slope of every run at once, by Newton's method. NaN where that finds no maximum."""
    logits = logit(risks.clip(1e-12, 1 - 1e-12))
    intercept, slope = np.zeros((len(risks), 1)), np.ones((len(risks), 1))
    for _ in range(_NEWTON_STEPS):
        fitted = expit(intercept + slope * logits)
        pull, curvature = weights * (events - fitted), weights * fitted * (1 - fitted)
        centre = _mean(logits, curvature)[:, None]
        about = logits - centre
        step = ((pull * about).sum(axis=1) / (curvature * about**2).sum(axis=1))[:, None].clip(-slope.clip(1) / 2, 2)
        intercept += (pull.sum(axis=1) / curvature.sum(axis=1))[:, None].clip(-2, 2) - step * centre
        slope += step
    return np.where(abs(step) < 1e-3, slope, np.nan).ravel()


def _share(runs: Runs, model: str, among: Callable[[Floats], Array], hit: Callable[[Floats], Array]) -> Estimate:
    """Of the patients whose risks put them `among` some, the share that are a `hit`."""
    risks, refitted = runs.risks[model], runs.refitted[model]
    members = np.broadcast_to(among(risks), risks.shape)
    with np.errstate(invalid="ignore"):
        value = float((members & hit(risks)).sum() / members.sum())
        again = _mean(hit(refitted), runs.weights * among(refitted)).reshape(-1, 2)
    return refitted_share(value, again, members.sum() / len(risks))


def _at_threshold(runs: Runs, model: str, threshold: float) -> dict[str, Estimate]:
    groups: dict[str, Callable[[Floats], Array]] = {
        "sensitivity": lambda _: runs.events,
        "specificity": lambda _: ~runs.events,
        "ppv": lambda risks: risks >= threshold,
        "npv": lambda risks: risks < threshold,
    }
    return {
        name: _share(runs, model, among, lambda risks: (risks >= threshold) == runs.events)
        for name, among in groups.items()
    }


def _curves(runs: Runs, model: str, threshold: float, gains: list[Estimate]) -> RiskCurves:
    """Calibration in groups of like risk, and decision curves, over all the repeats."""
    repeats = len(runs.folds)
    events, risks = np.tile(runs.events, repeats), runs.risks[model].ravel()
    count = int(np.clip(len(runs.events) // _PATIENTS_IN_A_GROUP, 2, 10))
    pooled = stats.hosmer_lemeshow(events, risks, count).groups
    groups = pooled._replace(**{name: getattr(pooled, name) / repeats for name in ("cases", "observed", "expected")})

    def observed(number: int) -> Estimate:
        return _share(runs, model, lambda each: pooled.highest[:-1].searchsorted(each) == number, lambda _: runs.events)

    shares, lower, upper = np.array([observed(number)[:3] for number in range(len(pooled.cases))]).T
    curve = stats.CalibrationCurve(pooled.expected / pooled.cases, shares, lower, upper, Estimate(math.nan), 0)
    net_benefit, treat_all = stats.decision_curve(events, risks, DECISION_THRESHOLDS)
    return RiskCurves(curve, groups, math.nan, risk_histogram(risks), net_benefit, treat_all, threshold, tuple(gains))
