from typing import Annotated

import typer

from habitome.cli import options


def command(
    manifest: options.Manifest,
    output: options.Output,
    bin_width: Annotated[
        float | None, typer.Option(metavar="WIDTH", help="Count grey levels at this width.  [default: the screen's]")
    ] = None,
    spacing: Annotated[float, typer.Option(metavar="MM", help="Voxel size that the screen will use.")] = 1.0,
    normalise: options.Normalise = False,
    label: options.Label = None,
    encoding: options.Encoding = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Look over a cohort before hours are spent on it."""
    from habitome.cohort.checking import check_cohort

    result = check_cohort(
        manifest,
        bin_width=bin_width,
        spacing=spacing,
        normalise=normalise,
        label=label,
        encoding=encoding,
        jobs=jobs,
        scheduler=scheduler,
        keep=output / ".kept",
    )
    options.finish(result, output)
