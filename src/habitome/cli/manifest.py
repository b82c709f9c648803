from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="Folder of images and masks.", show_default=False),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Folder for manifest.csv, or a .csv.  [default: FOLDER]",
        ),
    ] = None,
) -> None:
    """Draft a manifest from a folder of images and masks."""
    from habitome.cohort.drafting import draft_manifest
    from habitome.output import Run, changing, replacing, require_free, require_free_for_data

    path = (
        output
        if output and output.suffix.lower() == ".csv"
        else (output or folder) / "manifest.csv"
    )
    has_own_folder = output and output != path  # any other folder may hold another run's record
    if has_own_folder:
        require_free(path.parent, "manifest", ())
    require_free_for_data(path.parent, path.name, ())
    draft = draft_manifest(folder)
    with changing(path.parent) as place:
        draft.write(place, path.name)
        if has_own_folder:
            with replacing(place, Run("manifest", {"folder": folder})):
                pass  # the manifest has a record of its own, so that it outlasts this one
    typer.echo(
        f"{draft.summary()}\nManifest: {path}\nRead it through, then run `habitome check` on it."
    )
