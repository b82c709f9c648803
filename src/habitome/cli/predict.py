from pathlib import Path
from typing import Annotated

import typer

from habitome.cli import options


def command(
    manifest: options.Manifest,
    output: options.Output,
    model: Annotated[Path, typer.Option(metavar="PATH", help="A study's folder, or its model.json.")],
    clinical: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Table with subject and the study's clinical columns.")
    ] = None,
    label: options.Label = None,
    encoding: options.Encoding = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Give risks for new patients from a study's model."""
    from habitome.study import predict

    result = predict(
        manifest,
        model,
        clinical=clinical,
        label=label,
        encoding=encoding,
        jobs=jobs,
        scheduler=scheduler,
        keep=output / ".kept",
    )
    options.finish(result, output)
