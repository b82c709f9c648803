from pathlib import Path
from typing import Annotated

import typer

from habitome.cli import modelling, options


def command(
    table: Annotated[
        Path,
        typer.Argument(metavar="TABLE", help="Outcomes and predictions: CSV, TSV or a workbook."),
    ],
    outcome: Annotated[str, typer.Option(metavar="COL", help="Column of outcomes.")],
    output: options.Output,
    score: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL",
            help="Predictions, repeated or with commas.  [default: all probabilities]",
        ),
    ] = None,
    split: options.Split = None,
    train: options.Train = None,
    subject: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="Column that names the patient, if a patient has several rows."
        ),
    ] = None,
    positive: options.Positive = None,
    time: modelling.Time = None,
    horizon: modelling.Horizon = None,
    start: modelling.Start = None,
    time_unit: modelling.TimeUnit = None,
    competing: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VALUE", help="An outcome that competes with the event; may be repeated."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="RISK", help="Call scores from here up positive.  [default: chosen on --train]"
        ),
    ] = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
) -> None:
    """Judge and compare prediction models.

    It reports discrimination, calibration and net benefit, with 95% intervals.
    """
    from habitome.evaluation import Evaluation, evaluate

    Evaluation.require_free(output)
    result = evaluate(
        table,
        outcome,
        score=score,
        split=split,
        train=train,
        subject=subject,
        positive=positive,
        time=time,
        horizon=horizon or None,
        start=start,
        time_unit=time_unit,
        competing=competing or None,
        threshold=threshold,
        encoding=encoding,
        seed=seed,
    )
    options.finish(result, output)
