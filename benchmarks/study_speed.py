"""A cross-validated study against the screen alone, the same study again, and how it scales with the cohort."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import SHARED, command_row

from habitome.synthetic import write_cohort


def run(long=False, manifest="ct.csv"):
    """`long` adds 2,500 small synthetic lesions, about the size of the published cohort."""
    with TemporaryDirectory() as scratch:
        folder, sarcoma = Path(scratch), SHARED / "sarcoma"
        _synthetic(folder / "warm", 6)  # compiles the kernels
        study = ("study", sarcoma / manifest, "--outcomes", sarcoma / "outcomes.csv", "--outcome", "lung_metastases")
        yield command_row(f"screen, sarcoma {manifest}", "screen", sarcoma / manifest, "-o", folder / "screen")
        yield command_row(f"5-fold study, sarcoma {manifest}", *study, "-o", folder / "study")
        yield command_row("the same study again", *study, "-o", folder / "study")
        for size in (250, 2500) if long else (250,):
            yield _synthetic(folder / str(size), size)


def _synthetic(folder, size):
    manifest = write_cohort(folder / "cohort", size, diameter=14)
    outcomes = ("--outcomes", manifest.with_name("outcomes.csv"), "--outcome", "recurrence")
    row = command_row("", "study", manifest, *outcomes, "-o", folder)
    largest = max(page.stat().st_size for page in folder.rglob("report.html")) / 1e6
    each = 1000 * row.seconds / size
    return replace(row, task=f"study, {size:,} lesions of 14 mm ({each:.0f} ms each; largest report {largest:.1f} MB)")
