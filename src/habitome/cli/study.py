from pathlib import Path
from typing import Annotated, Any

import typer

from habitome.cli import modelling, options


@options.cohort_command()
def command(
    manifest: options.Manifest,
    output: options.Output,
    outcomes: Annotated[Path, typer.Option(metavar="TABLE", help="Table with a row for each subject.")],
    outcome: modelling.Outcome,
    clinical: modelling.Clinical = None,
    learner: modelling.Learner = None,
    site: modelling.Site = None,
    subgroup: modelling.Subgroup = None,
    split: options.Split = None,
    train: options.Train = None,
    folds: modelling.Folds = 5,
    repeats: modelling.Repeats = None,
    positive: options.Positive = None,
    threshold: modelling.Threshold = None,
    max_correlation: modelling.MaxCorrelation = None,
    habitats: options.HabitatCount = None,
    features: options.Features = None,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="The screen's protocol: strict, or prior2024 as published.")
    ] = "strict",
    bin_widths: options.BinWidths = None,
    seed: options.Seed = 0,
    **shared: Any,
) -> None:
    """Go from scans and outcomes to an evaluated model.

    The screen, the habitats and the risk models are fitted on training patients only: those of --split and --train,
    or otherwise those of each fold of a repeated cross-validation.
    """
    from habitome.study import Study, run_study

    Study.require_free(output)
    result = run_study(
        manifest,
        outcomes,
        outcome,
        clinical=clinical,
        learner=learner,
        site=site,
        subgroup=subgroup,
        split=split,
        train=train,
        folds=folds,
        repeats=repeats,
        positive=positive,
        threshold=threshold,
        max_correlation=max_correlation,
        habitats=habitats,
        features=features,
        protocol=protocol,
        bin_widths=bin_widths,
        seed=seed,
        **shared,
    )
    options.finish(result, output)
