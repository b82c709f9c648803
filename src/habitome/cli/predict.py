from pathlib import Path
from typing import Annotated, Any

import typer

from habitome.cli import options


@options.cohort_command(prepares=False)
def command(
    manifest: options.Manifest,
    output: options.Output,
    model: Annotated[Path, typer.Option(metavar="PATH", help="A study's folder, or its model.json.")],
    clinical: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Table with subject and the study's clinical columns.")
    ] = None,
    **shared: Any,
) -> None:
    """Give risks for new patients from a study's model."""
    from habitome.study import Prediction, predict

    Prediction.require_free(output)
    result = predict(
        manifest,
        model,
        clinical=clinical,
        **shared,
    )
    options.finish(result, output)
