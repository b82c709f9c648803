from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Folder of images and masks.", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Folder for manifest.csv, or a .csv.  [default: FOLDER]"),
    ] = None,
) -> None:
    """Draft a manifest from a folder of images and masks."""
    from habitome.cohort.drafting import draft_manifest
    from habitome.output import OutputFolder
    from habitome.results import Run, require_own_folder

    draft = draft_manifest(folder)
    path = output if output and output.suffix.lower() == ".csv" else (output or folder) / "manifest.csv"
    if output and output != path:  # a folder that was not chosen for this run may hold another's record
        require_own_folder(output, "manifest")
    draft.save(path)
    if output and output != path:
        Run("manifest", {"folder": folder}).write(OutputFolder(output))
    typer.echo(f"{draft.summary()}\nManifest: {path}\nRead it through, then run `habitome check` on it.")
