"""The result of an evaluation, and its tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from habitome.errors import counted
from habitome.evaluation.assessment import DECISION_THRESHOLDS, Assessment
from habitome.evaluation.outcome import Endpoint
from habitome.results import Result
from habitome.stats import Estimate, RiskGroups, ThresholdMetrics, holm

LEVEL = 0.05
_DIFFERENCE = ("difference", "lower", "upper", "p", "p_holm")
COMPARISON_COLUMNS = ("split", "model_a", "model_b", *_DIFFERENCE)
SPLIT_COMPARISON_COLUMNS = ("model", "split_a", "split_b", *_DIFFERENCE)
LEFT_OUT_COLUMNS = ("row", "subject", "cause")
_AT_THRESHOLD = (*ThresholdMetrics._fields, "net_benefit")
_SUMMARY_LINES = 12


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    """Every model in every split.

    `splits` counts each split's rows, patients and events. `comparisons` are between models in a split, and
    `split_comparisons` between splits for a model. `notes` say what was decided or set aside on the way.
    `repeats` is 0 for fixed predictions; otherwise they are cross-validated, and the limits allow for refitting.
    """

    stage = "evaluate"
    page = "evaluation"
    files = (
        *("metrics.csv", "comparisons.csv", "split_comparisons.csv", "splits.csv"),
        *("calibration_groups.csv", "decision_curves.csv", "left_out.csv"),
        *("figures/roc.*", "figures/precision_recall.*", "figures/scores_by_outcome.*"),
        *("figures/calibration.*", "figures/decision_curves.*"),
    )
    endpoint: Endpoint
    splits: pd.DataFrame
    assessments: tuple[Assessment, ...]
    comparisons: pd.DataFrame
    split_comparisons: pd.DataFrame
    left_out: pd.DataFrame
    notes: tuple[str, ...]
    repeats: int = 0

    def assessment(self, split: str, model: str) -> Assessment:
        return next(one for one in self.assessments if (one.split, one.model) == (split, model))

    def differs_from_chance(self, one: Assessment) -> bool:
        """Whether its AUC is shown not to be 0.5, allowing for the number of models in its split."""
        here = [other for other in self.assessments if other.split == one.split]
        return bool(holm([other.metrics["auc"].p for other in here])[here.index(one)] < LEVEL)

    def discriminates(self, one: Assessment) -> bool:
        return one.metrics["auc"].lower > 0.5 and self.differs_from_chance(one)

    def benefits(self, one: Assessment) -> bool:
        """Whether it is shown to do better than both treating all and treating no one."""
        return one.risks is not None and self.discriminates(one) and all(gain.lower > 0 for gain in one.risks.gains)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each split, model and metric. The value of a test is its statistic."""
        rows = [
            (
                *(one.split, one.model, name, estimate.value, estimate.lower, estimate.upper, estimate.p),
                one.risks.df if one.risks and name == "hosmer_lemeshow" else None,
                one.threshold if name in _AT_THRESHOLD else None,
            )
            for one in self.assessments
            for name, estimate in one.metrics.items()
        ]
        columns = ["split", "model", "metric", "value", "lower", "upper", "p", "df", "threshold"]
        return pd.DataFrame(rows, columns=columns).astype({"df": float, "threshold": float})

    @property
    def calibration_groups(self) -> pd.DataFrame:
        """The groups of like risk. Under cross-validation their counts are means over the repeats."""
        rows = [
            (one.split, one.model, number, *group)
            for one in self.assessments
            if one.risks
            for number, group in enumerate(zip(*one.risks.groups, strict=True), start=1)
        ]
        return pd.DataFrame(rows, columns=["split", "model", "group", *RiskGroups._fields])

    @property
    def decision_curves(self) -> pd.DataFrame:
        rows = [
            (one.split, one.model, *point)
            for one in self.assessments
            if one.risks
            for point in zip(DECISION_THRESHOLDS, one.risks.net_benefit, one.risks.treat_all, strict=True)
        ]
        return pd.DataFrame(rows, columns=["split", "model", "threshold", "net_benefit", "treat_all"])

    def tables(self) -> Mapping[str, pd.DataFrame]:
        names = ("metrics", "comparisons", "split_comparisons", "splits", "calibration_groups", "decision_curves")
        return {f"{name}.csv": getattr(self, name) for name in (*names, "left_out")}

    def summary(self) -> str:
        lines = []
        for split in self.splits.itertuples():
            role = " (training)" if split.training else ""
            lines.append(f"{split.split}{role}: {counted(split.patients, 'patient')}, {counted(split.events, 'event')}")
            lines += [_line(one) for one in self.assessments if one.split == split.split]
        if len(lines) > _SUMMARY_LINES:
            lines[_SUMMARY_LINES:] = ["The rest is in metrics.csv."]
        return "\n".join([*lines, *self.notes[:_SUMMARY_LINES]])


def difference_rows(within: str, differences: Mapping[tuple[str, str], Estimate]) -> Iterator[tuple[object, ...]]:
    """One family of differences between AUCs, by the names of each pair, with Holm's adjustment."""
    adjusted = holm([difference.p for difference in differences.values()])
    for (pair, difference), p_holm in zip(differences.items(), adjusted, strict=True):
        yield within, *pair, *difference.within(-1, 1)[:4], p_holm


def _line(assessment: Assessment) -> str:
    auc = assessment.metrics["auc"]
    limits = "limits not estimable" if pd.isna(auc.lower) else f"95% CI {auc.lower:.3f} to {auc.upper:.3f}"
    return f"  {assessment.model}: AUC {auc.value:.3f} ({limits})"
