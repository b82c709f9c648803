from pathlib import Path
from typing import Annotated

import typer

from habitome.cli import options

_DIAMETER_MM = 30
_MARKER = "SYNTHETIC.txt"


def command(
    output: options.Output = Path("demo"),
    patients: Annotated[int, typer.Option(metavar="N", min=6, max=10_000, help="Size of the cohort.")] = 40,
    seed: options.Seed = 0,
    jobs: options.Jobs = None,
) -> None:
    """Run a whole study on synthetic patients with known habitats."""
    from habitome.errors import InputError
    from habitome.output import OutputFolder
    from habitome.study import run_study
    from habitome.synthetic import write_cohort

    cohort = output / "cohort"
    if cohort.is_dir() and any(cohort.iterdir()) and not (cohort / _MARKER).exists():
        raise InputError(f"{cohort} holds files that the demo did not write. Choose another folder with -o.")
    OutputFolder(cohort).write_bytes(_MARKER, b"Synthetic patients, written by `habitome demo`.\n")
    typer.echo(f"Writing {patients} synthetic patients to {cohort}. Recurrence goes with more of a mottled habitat.")
    manifest = write_cohort(cohort, patients, seed, diameter=_DIAMETER_MM)
    outcomes, keep = cohort / "outcomes.csv", output / ".kept"
    options.finish(run_study(manifest, outcomes, "recurrence", clinical="age", seed=seed, jobs=jobs, keep=keep), output)
