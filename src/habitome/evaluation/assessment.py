"""Everything that is measured of one model in one split."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from habitome import stats
from habitome.arrays import Floats
from habitome.evaluation.predictions import Codes, Split

DECISION_THRESHOLDS = np.arange(1, 100) / 100
MOST_DOTS = 200

_CURVE_POINTS = 500
_HISTOGRAM_BINS = 50
_RISK_SCALES = (0.04, 0.1, 0.2, 0.4, 1)  # the risks of a rare outcome are drawn enlarged
_OF_RISKS = {
    "brier": stats.brier_score,
    "scaled_brier": stats.scaled_brier_score,
    "calibration_intercept": stats.calibration_intercept,
    "calibration_slope": stats.calibration_slope,
    "observed_expected": stats.observed_expected,
}
_Z_TESTS = {
    "spiegelhalter": stats.spiegelhalter_z_test,
    "calibration_in_the_large": stats.calibration_in_the_large_test,
}


@dataclass(frozen=True, eq=False)
class RiskCurves:
    """What can be drawn only of probabilities. `histogram` is the counts of the risks and the edges of their bins."""

    calibration: stats.CalibrationCurve
    hosmer_lemeshow: stats.HosmerLemeshow
    histogram: tuple[Codes, Floats]
    net_benefit: Floats
    treat_all: Floats


@dataclass(frozen=True, eq=False)
class Assessment:
    """One model in one split. `dots` are the scores without and with the event, or their quantiles if many."""

    split: str
    model: str
    metrics: Mapping[str, stats.Estimate]
    threshold: float | None
    event_rate: float
    points: stats.OperatingPoints
    dots: tuple[Floats, Floats]
    risks: RiskCurves | None


def assess(split: Split, model: str, *, is_risk: bool, threshold: float | None, seed: int) -> Assessment:
    events, scores, clusters = split.events, split.scores[model], split.clusters
    metrics = {
        "auc": stats.auc(events, scores, clusters=clusters),
        "average_precision": stats.average_precision(events, scores, clusters=clusters),
    }
    curves = _risk_curves(split, scores, seed) if is_risk else None
    if curves is not None:
        metrics |= {name: measure(events, scores, clusters=clusters) for name, measure in _OF_RISKS.items()}
        metrics["ici"] = curves.calibration.ici
        metrics["hosmer_lemeshow"] = _test(curves.hosmer_lemeshow.statistic, curves.hosmer_lemeshow.p)
        metrics |= {name: _test(*test(events, scores, clusters=clusters)) for name, test in _Z_TESTS.items()}
    if threshold is not None:
        metrics |= stats.threshold_metrics(events, scores, threshold, clusters=clusters)._asdict()
        if is_risk and threshold < 1:
            metrics["net_benefit"] = stats.net_benefit(events, scores, threshold, clusters=clusters)
    points, dots = _thinned(stats.operating_points(events, scores)), (_dots(scores[~events]), _dots(scores[events]))
    return Assessment(split.name, model, metrics, threshold, float(events.mean()), points, dots, curves)


def _risk_curves(split: Split, risks: Floats, seed: int) -> RiskCurves:
    highest = risks.max()
    return RiskCurves(
        stats.calibration_curve(split.events, risks, clusters=split.clusters, seed=seed),
        stats.hosmer_lemeshow(split.events, risks, external=not split.training, clusters=split.clusters),
        np.histogram(risks, _HISTOGRAM_BINS, (0, min(top for top in _RISK_SCALES if top >= highest))),
        *stats.decision_curve(split.events, risks, DECISION_THRESHOLDS),
    )


def _test(statistic: float, p: float) -> stats.Estimate:
    return stats.Estimate(math.nan if math.isnan(p) else statistic, p=p)


def _thinned(points: stats.OperatingPoints) -> stats.OperatingPoints:
    """Enough points to draw: both ends of each step that crosses a fine grid along the ROC curve."""
    travelled = points.sensitivity + points.false_positive_rate
    crossings = travelled.searchsorted(np.linspace(0, 2, _CURVE_POINTS))
    kept = np.unique(np.concatenate([crossings, crossings - 1]).clip(0))
    return stats.OperatingPoints(*(part[kept] for part in points))


def _dots(scores: Floats) -> Floats:
    if len(scores) <= MOST_DOTS:
        return np.sort(scores)
    return np.quantile(scores, np.linspace(0, 1, MOST_DOTS))
