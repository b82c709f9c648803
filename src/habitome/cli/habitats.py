from pathlib import Path
from typing import Annotated, Any

import typer

from habitome.cli import options


@options.cohort_command()
def command(
    manifest: options.Manifest,
    output: options.Output,
    precise: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Use the features and settings of a screen: its folder or precise.json."),
    ] = None,
    features: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Use these features or classes, repeated or with commas.")
    ] = None,
    intensity: Annotated[bool, typer.Option("--intensity", help="Use plain intensities.")] = False,
    model: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Apply an earlier run's habitats: its folder or model.json.")
    ] = None,
    habitats: options.HabitatCount = None,
    method: Annotated[str | None, typer.Option(metavar="NAME", help="kmeans or gmm.  [default: kmeans]")] = None,
    per_lesion: Annotated[
        bool, typer.Option("--per-lesion", help="Cluster each lesion alone, as published. Labels are not shared.")
    ] = False,
    stability: Annotated[bool, typer.Option(help="Compare habitats with a real or simulated retest's.")] = True,
    compare_all: Annotated[
        bool, typer.Option("--compare-all", help="Also measure the stability without the screen.")
    ] = False,
    radius: Annotated[int | None, typer.Option(metavar="N", help="Kernel radius for --features.  [default: 3]")] = None,
    bin_width: Annotated[
        float | None,
        typer.Option(metavar="WIDTH", help="Bin width for --features.  [default: 12 for CT, otherwise from the scans]"),
    ] = None,
    seed: options.Seed = 0,
    **shared: Any,
) -> None:
    """Divide each lesion into habitats, and describe them.

    One model serves the whole cohort, so a habitat means the same in every patient. Without --precise, --features,
    --intensity or --model, the screen is run first.
    """
    from habitome.habitats import Habitats, fit_habitats
    from habitome.habitats.model import MODEL_FORMAT
    from habitome.screening.precise import PRECISE_FORMAT

    screens_first = not (precise or features or intensity or model)
    saved = ((MODEL_FORMAT, model), (PRECISE_FORMAT, precise))
    applied = [kind.path_in(place) for kind, place in saved if place]
    Habitats.require_free(output, applied, without=() if screens_first else ("screen",))
    result = fit_habitats(
        manifest,
        precise=precise,
        features=features,
        intensity=intensity,
        model=model,
        habitats=habitats,
        method=method,
        per_lesion=per_lesion,
        stability=stability,
        compare_all=compare_all,
        radius=radius,
        bin_width=bin_width,
        seed=seed,
        **shared,
    )
    options.finish(result, output)
