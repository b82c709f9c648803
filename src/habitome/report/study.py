"""The page of a study, from patient flow to conclusion."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from habitome.errors import counted
from habitome.habitats.recipe import column_label
from habitome.learning.linear import PENALTIES
from habitome.report.evaluation import evaluation_values
from habitome.report.evaluation_figures import evaluation_figures
from habitome.report.figures import COLOURS, GREY, new_figure
from habitome.report.page import Report, interval, number, p_value
from habitome.report.panels import shortened
from habitome.study import Study

_MOST_BARS = 20
_MOST_SETS = 6
_FOLD_HEADINGS = ["Fit", "Training (events)", "Test (events)", "Bin width", "Precise features", "Habitats", "Penalty"]


def build(result: Study) -> Report:
    figures = evaluation_figures(result.evaluation)
    del figures["precision_recall"], figures["scores_by_outcome"]  # they are on the evaluation's own page
    evaluation, splits = evaluation_values(result.evaluation), result.evaluation.splits
    tested = list(splits["split"][~splits["training"]])[:_MOST_SETS]
    values = {
        "study": result,
        "settings": result.run.settings,
        "evaluation": evaluation,
        "answer": " ".join(_answer(result, split) for split in tested),
        "conclusions": [(split, list(_conclusions(result, split))) for split in tested],
        "reasons": result.excluded["reason"].value_counts(sort=False),
        "sets": result.outcome.groupby(result.predictions["split"].to_numpy(), sort=False).agg(["size", "sum"]),
        "characteristics": _characteristics(result),
        "folds": _folds(result.folds),
        "final": result.folds.iloc[0],
        "coefficients": _coefficients(result.model.coefficients),
        "fold_count": len(result.fits) - 1,
        "screen_retest": _retest(len(result.screen.retests) > 0),
        "habitat_retest": _habitat_retest(result.habitats.stability),
        "penalties": PENALTIES,
        "recipe": result.model.habitats.recipe,
        "used": [column_label(column) for column in result.model.habitats.recipe.columns],
    }
    own = {"habitat_fractions": _fractions(result), "coefficients": _bars(result.model.coefficients)}
    return Report("study.html", values, figures | own)


def _retest(real: bool) -> str:
    return "a second scan" if real else "a simulated retest"


def _habitat_retest(stability: pd.DataFrame) -> str:
    kinds = set(stability.loc[stability["dice"].notna(), "retest"])
    if len(kinds) > 1:
        return "a second scan or, where there was none, a simulated retest"
    return _retest(kinds == {"real"})


def _auc(result: Study, split: str, model: str) -> tuple[float, float, float]:
    (found,) = (one for one in result.evaluation.assessments if (one.split, one.model) == (split, model))
    return found.metrics["auc"][:3]


def _difference(result: Study, split: str, model: str, rival: str) -> tuple[float, float, float, float]:
    """The AUC of `model` less that of `rival`, its limits, and Holm's p."""
    table = result.evaluation.comparisons.set_index(["split", "model_a", "model_b"])
    if (split, model, rival) in table.index:
        return tuple(table.loc[(split, model, rival), ["difference", "lower", "upper", "p_holm"]])
    difference, lower, upper, p = _difference(result, split, rival, model)
    return -difference, -upper, -lower, p


def _answer(result: Study, split: str) -> str:
    counts, folds = result.evaluation.splits.set_index("split").loc[split], len(result.fits) - 1
    where = f"{folds}-fold cross-validation of" if folds else f"the test set '{split}', of"
    return (
        f"In {where} {counted(counts.patients, 'patient')} ({counted(counts.events, 'event')}), the habitat model "
        f"predicted {result.model.endpoint} with an AUC of {interval(*_auc(result, split, 'habitat'))}, against "
        f"{interval(*_auc(result, split, 'volume'))} for tumour volume alone."
    )


def _conclusions(result: Study, split: str) -> Iterator[str]:
    _, lower, _ = auc = _auc(result, split, "habitat")
    if math.isnan(lower):
        yield f"The habitat model's AUC is {number(auc[0])}, but these patients allow no interval for it."
    else:
        shown = "discriminated" if lower > 0.5 else "was not shown to discriminate"
        yield f"The habitat model {shown} better than chance: AUC {interval(*auc)}."
    for model, rival in (("habitat", "volume"), ("habitat", "clinical"), ("combined", "clinical")):
        if rival in result.model.risks:
            difference, lower, upper, p = _difference(result, split, model, rival)
            verb = (
                ("did better than" if difference > 0 else "did worse than")
                if p < 0.05
                else "was not shown to differ from"
            )
            yield (
                f"The {model} model {verb} the {rival} model: difference in AUC {interval(difference, lower, upper)}, "
                f"Holm-adjusted p {'= ' * (p >= 0.001)}{p_value(p)}."
            )


def _characteristics(result: Study) -> pd.DataFrame:
    """The patients by outcome or, where there is a split, by set."""
    predictions = result.predictions.set_index("subject")
    patients, event = result.fits[0].predictors.loc[predictions.index], result.outcome == 1
    groups = {"All": event | ~event, "No event": ~event, "Event": event}
    variables = [("Tumour volume (ml)", np.exp(patients["log_volume"]))]
    if result.run.settings["split"]:
        variables.append(("Event", event))
        groups = {name: predictions["split"] == name for name in predictions["split"].unique()[:_MOST_SETS]}
    for name in patients.columns.intersection(result.run.settings["clinical"]):
        values = patients[name]
        if values.dtype.kind == "f":
            variables.append((name, values))
        else:
            variables += [(f"{name}: {level}", values == level) for level in sorted(values.dropna().unique())]
        if values.isna().any():
            variables.append((f"{name}: missing", values.isna()))
    rows = [[name, *(_summarised(values[members]) for members in groups.values())] for name, values in variables]
    return pd.DataFrame(rows, columns=["", *(f"{name} (n = {members.sum():,})" for name, members in groups.items())])


def _summarised(values: pd.Series) -> str:
    if values.dtype.kind == "b":
        return f"{values.sum():,} ({values.mean():.0%})"
    if values.isna().all():
        return "none known"
    return "{} ({} to {})".format(*map(_rounded, values.quantile([0.5, 0.25, 0.75])))


def _rounded(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def _folds(folds: pd.DataFrame) -> pd.DataFrame:
    rows = [
        [
            *(
                fit.fold,
                f"{fit.training:,} ({fit.training_events:,})",
                f"{fit.test:,} ({fit.test_events:,})" if fit.test else "",
            ),
            *(fit.bin_width, fit.precise_features, fit.habitats, f"{fit.penalty:g}"),
            number(fit.auc_habitat) if fit.test else "",
        ]
        for fit in folds.itertuples()
    ]
    return pd.DataFrame(rows, columns=[*_FOLD_HEADINGS, "Test AUC"])


def _coefficients(table: pd.DataFrame) -> pd.DataFrame:
    shown = table[["model", "term"]].join(table[["coefficient", "centre", "scale"]].map(_rounded))
    return shown.rename(columns=str.capitalize)


def _fractions(result: Study) -> Figure:
    fractions = result.fits[0].predictors.loc[result.outcome.index].filter(regex=r"^habitat_\d+_fraction$")
    figure = new_figure(2.5)
    axes = figure.add_axes((0.09, 0.13, 0.75, 0.82))
    places = np.arange(fractions.shape[1])
    for event, (name, colour) in enumerate((("No event", GREY), ("Event", COLOURS[5]))):
        values, centres = fractions[result.outcome == event].to_numpy(), places + 0.36 * event - 0.18
        jitter = (np.arange(len(values)) * 0.618034 % 1 - 0.5) * 0.2
        (dots,) = axes.plot((centres + jitter[:, None]).ravel(), values.ravel(), "o^"[event], label=name)
        dots.set(color=colour, alpha=0.7, markersize=4, markeredgewidth=0, rasterized=len(values) > 200)
        axes.hlines(np.median(values, axis=0), centres - 0.14, centres + 0.14, color="black", zorder=3)
    axes.set(ylabel="Share of the tumour", ylim=(-0.02, 1.02), xlim=(-0.6, len(places) - 0.4))
    axes.set_xticks(places, [f"Habitat {place + 1}" for place in places])
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _bars(coefficients: pd.DataFrame) -> Figure:
    own = coefficients.query("model == 'habitat'")[1:]
    terms = sorted(own.itertuples(), key=lambda term: abs(term.coefficient))[-_MOST_BARS:]
    height = 0.7 + 0.17 * len(terms)
    figure = new_figure(height)
    axes = figure.add_axes((0.22, 0.5 / height, 0.74, 1 - 0.55 / height))
    colours = [COLOURS[5] if term.coefficient > 0 else COLOURS[0] for term in terms]
    axes.barh([shortened(term.term) for term in terms], [term.coefficient for term in terms], color=colours)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set(xlabel="Log odds ratio per standard deviation", ylim=(-0.6, max(len(terms), 1) - 0.4))
    return figure
