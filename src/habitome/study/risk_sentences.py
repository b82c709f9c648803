"""Each patient's risks in words, which the habitats' viewer shows beside the lesion."""

from collections.abc import Collection

import pandas as pd

from habitome.learning import Model
from habitome.learning.applying import percent
from habitome.learning.patients import CROSS_VALIDATION


def risk_sentences(
    model: Model, predictions: pd.DataFrame, training: Collection[str] = ()
) -> dict[str, str]:
    """By subject, at the last horizon. `training` has the patients of the final fit."""
    event, training = model.endpoint.by(model.endpoint.last_horizon), set(training)
    columns = {name.replace("_", " "): model.risk_columns(name)[-1] for name in model.risks}
    sentences = {}
    for row in predictions.to_dict("records"):
        risks = [
            f"{name} {percent(row[column], 0)}"
            for name, column in columns.items()
            if pd.notna(row.get(column))
        ]
        origin = ""
        if row.get("split") == CROSS_VALIDATION:
            origin = " These are from fits without this patient, in the first repeat."
        elif row["subject"] in training:
            origin = " The models were fitted on this patient, so these flatter them."
        if risks:
            sentences[row["subject"]] = (
                f"The patient's risk of {event}, by model: {', '.join(risks)}.{origin}"
            )
    return sentences
