from pathlib import Path
from typing import Annotated

import typer

from habitome.cli import options


def command(
    tables: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE...", help="One long feature table, or one for each rater or visit."
        ),
    ],
    output: options.Output,
    subject: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL",
            help="Column that names the subject; repeat it to add a lesion.  [default: subject]",
        ),
    ] = None,
    rater: Annotated[
        str | None,
        typer.Option(metavar="COL", help="Column that names the rater or visit, in a long table."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COL", help="Analyse each value of this column apart.")
    ] = None,
    form: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=(
                "ICC2: the values must agree. ICC3: a steady shift between raters is forgiven. "
                "ICC1: subjects have different raters. Add k (ICC2k) if you will use the mean of "
                "the ratings."
            ),
        ),
    ] = "ICC2",
    threshold: Annotated[
        float, typer.Option(metavar="ICC", help="Lower limit that a feature must reach.")
    ] = 0.75,
    encoding: options.Encoding = None,
) -> None:
    """Grade how well features agree between raters or visits."""
    from habitome.reliability import FeatureICC, feature_icc

    FeatureICC.require_free(output)
    result = feature_icc(
        tables,
        subject=subject or "subject",
        rater=rater,
        by=by,
        form=form,
        threshold=threshold,
        encoding=encoding,
    )
    options.finish(result, output)
