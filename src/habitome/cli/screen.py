from typing import Annotated, Any

import typer

from habitome.cli import options


@options.cohort_command()
def command(
    manifest: options.Manifest,
    output: options.Output,
    protocol: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Whose verdict is saved: strict, or prior2024 as published."
        ),
    ] = "strict",
    threshold: Annotated[
        float,
        typer.Option(
            metavar="ICC", help="What the median lower limit must reach in every experiment."
        ),
    ] = 0.5,
    features: options.Features = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Call these features precise, whatever the screen finds."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave these features out of the precise list."),
    ] = None,
    radii: Annotated[
        tuple[int, int] | None,
        typer.Option(
            metavar="R R", help="Kernel radii to compare, in voxels.  [default: 1 3; 1 2 from 2 mm]"
        ),
    ] = None,
    bin_widths: options.BinWidths = None,
    simulate_contours: Annotated[
        bool,
        typer.Option(
            "--simulate-contours", help="Test against simulated contours where there is one rater."
        ),
    ] = False,
    seed: options.Seed = 0,
    **shared: Any,
) -> None:
    """Find the voxel features that are precise in your scans.

    A precise feature survives a simulated retest, another kernel radius and another bin width. A
    scan column in the manifest gives real retests instead, and a rater column adds other people's
    contours.
    """
    from habitome.screening import Screen, screen

    Screen.require_free(output)
    result = screen(
        manifest,
        protocol=protocol,
        threshold=threshold,
        features=features,
        include=include,
        exclude=exclude,
        radii=radii,
        bin_widths=bin_widths,
        simulate_contours=simulate_contours,
        seed=seed,
        **shared,
    )
    options.finish(result, output)
