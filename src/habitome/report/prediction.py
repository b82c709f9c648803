"""The page of risks for new patients."""

import math

from habitome.learning import Risks
from habitome.learning.applying import percent
from habitome.report.model_figures import one_patient
from habitome.report.page import Report
from habitome.study import Prediction


def build(result: Risks) -> Report:
    risks = result.predictions.set_index("subject").select_dtypes("number")
    shown = risks.map(lambda risk: "" if math.isnan(risk) else percent(risk, 1))
    highest = risks[result.model.risk_columns(result.explained)[-1]].idxmax()
    values = {
        "result": result,
        "risks": shown.reset_index().rename(columns=str.capitalize),
        "failures": result.failure_table().rename(columns=str.capitalize),
        "habitats": result.habitats if isinstance(result, Prediction) else None,
        "highest": highest,
    }
    return Report(
        "prediction.html",
        values,
        {"one_patient": one_patient(result.contributions.loc[highest], result.model.endpoint)},
    )
