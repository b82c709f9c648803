"""The habitat report: what each habitat is like, where it lies, and how stable it is."""

import math

import numpy as np
import pandas as pd

from habitome.arrays import Array
from habitome.cohort import failure_table
from habitome.habitats import HabitatModel, Habitats, fitting, per_lesion
from habitome.habitats.division import SUPERVOXEL_MM
from habitome.habitats.pictures import View
from habitome.habitats.recipe import INTENSITY, column_label, column_name
from habitome.report import habitat_figures as draw
from habitome.report.page import Report, number, picture_uri

_PRESENT = 0.05  # share of a lesion from which a habitat counts as found in it
_TRAITS = 3


def build(result: Habitats) -> Report:
    model, dice = result.model, result.stability
    count = model.count if model else int(result.features.habitats.max())
    figures = {"habitat_slices": draw.gallery(result.views, count)} if result.views else {}
    values: dict[str, object] = {
        "result": result,
        "model": model,
        "source": result.run.settings.get("source", "screen"),
        "colours": draw.PALETTE[:count],
        "views": [_view(name, view) for name, view in result.views.items()],
        "lesions": _lesion_table(result),
        "cautions": result.cautions.rename(columns=str.capitalize),
        "failures": failure_table(result.failures).rename(columns=str.capitalize),
        "dice": {
            name: dice[name].quantile([0.5, 0.25, 0.75]).tolist()
            for name in ("dice", "dice_all")
            if name in dice and len(dice)
        },
        "real_retests": int((dice.retest == "real").sum()) if len(dice) else 0,
        "p": _signed_rank_p(dice),
        "constants": {"side": SUPERVOXEL_MM, "fitting": fitting, "per_lesion": per_lesion},
    }
    if model:
        typical = _typical_values(result.features, model)
        standard = (typical[list(model.recipe.columns)] - model.medians) / model.scales
        values |= {"habitats": _habitat_table(result.features, typical, standard)}
        values |= {"used": [column_label(column) for column in model.recipe.columns]}
        figures["habitat_profiles"] = draw.profiles(standard.rename(columns=column_label))
        figures["habitat_composition"] = draw.composition(_fractions(result.features, count), _names(result.features))
        if model.fitting.get("chosen") and model.fitting["curve"]:
            figures["habitat_count"] = draw.criterion(pd.DataFrame(model.fitting["curve"]), count)
    elif len(result.bic):
        figures["habitat_count"] = draw.bic_curves(result.bic)
    if len(dice):
        figures["habitat_stability"] = draw.stability(dice, result.retest_name)
    return Report("habitats.html", values, figures)


def _names(table: pd.DataFrame) -> list[str]:
    names: list[str] = table.subject.where(
        ~table.subject.duplicated(keep=False), table.subject + " " + table.lesion
    ).tolist()
    return names


def _fractions(features: pd.DataFrame, count: int) -> Array:
    fractions: Array = features[[f"habitat_{habitat}_fraction" for habitat in range(1, count + 1)]].to_numpy()
    return fractions


def _typical_values(features: pd.DataFrame, model: HabitatModel) -> pd.DataFrame:
    """Habitats by measures: the median of the lesions' means, each lesion weighing as the habitat's share of it."""
    names = [column_name(channel.modality, INTENSITY) for channel in model.recipe.channels] + [*model.recipe.columns]
    typical = pd.DataFrame(np.nan, range(1, model.count + 1), list(dict.fromkeys(names)))
    for habitat, shares in enumerate(_fractions(features, model.count).T, 1):
        if shares.any():
            means = features.loc[shares > 0, [f"habitat_{habitat}_{name}" for name in typical.columns]]
            typical.loc[habitat] = [
                np.quantile(column, 0.5, weights=shares[shares > 0], method="inverted_cdf")
                for column in means.to_numpy().T
            ]
    return typical


def _habitat_table(features: pd.DataFrame, typical: pd.DataFrame, standard: pd.DataFrame) -> pd.DataFrame:
    fractions = _fractions(features, len(typical))
    table = {
        "Habitat": typical.index,
        "Mean share": [f"{share:.0%}" for share in fractions.mean(axis=0)],
        f"Lesions with {_PRESENT:.0%} or more": [
            f"{found:,} of {len(features):,}" for found in (fractions >= _PRESENT).sum(axis=0)
        ],
    }
    for name in typical.columns[typical.columns.str.endswith(INTENSITY)]:
        table[f"Typical {column_label(name)}"] = [_intensity(value) for value in typical[name]]
    return pd.DataFrame(table | {"Stands out by": [_traits(row) for _, row in standard.iterrows()]})


def _intensity(value: float) -> str:
    return "absent" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _traits(standard: pd.Series) -> str:
    strongest = standard[standard.abs() >= 0.5].sort_values(key=abs, ascending=False).head(_TRAITS)
    words = [f"{'high' if value > 0 else 'low'} {column_label(name)}" for name, value in strongest.items()]
    return ", ".join(words) or "no one feature"


def _lesion_table(result: Habitats) -> pd.DataFrame:
    rows = result.features.merge(result.stability, "left", ["subject", "lesion"])
    table = pd.DataFrame({"Lesion": _names(rows), "Volume (ml)": [number(volume, 1) for volume in rows.volume_ml]})
    if result.model:
        for habitat, shares in enumerate(_fractions(rows, result.model.count).T, 1):
            table[f"Habitat {habitat}"] = [f"{share:.0%}" for share in shares]
    else:
        table["Habitats"] = rows.habitats
    table["Pieces"], table["ITH score"] = rows.pieces, rows.ith_score.map(number)
    return table.assign(Dice=rows.dice.map(number)) if len(result.stability) else table


def _signed_rank_p(stability: pd.DataFrame) -> float | None:
    if "dice_all" not in stability or not (stability.dice != stability.dice_all).any():
        return None
    from scipy.stats import wilcoxon

    return float(wilcoxon(stability.dice, stability.dice_all).pvalue)


def _view(name: str, view: View) -> dict[str, object]:
    """Each stack of slices as one tall picture."""
    labels = view.labels
    scans = [picture_uri(np.dstack([np.concatenate(grey)] * 3), "jpeg", quality=80) for grey in view.greys]
    return {
        "name": name,
        "slices": len(labels),
        "scans": scans,
        "labels": picture_uri(draw.coloured(np.concatenate(labels)), "png"),
    }
