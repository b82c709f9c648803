"""A cross-validated study against the screen alone, the same study again, and how it scales with the cohort."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from measure import SHARED, command_row

from habitome.synthetic import write_cohort


def run(long=False, manifest="ct.csv"):
    """`long` adds 2,500 small synthetic lesions, about the size of the published cohort."""
    with TemporaryDirectory() as scratch:
        folder, sarcoma = Path(scratch), SHARED / "sarcoma"
        _synthetic(folder / "warm", 6)  # compiles the kernels
        study = ("study", sarcoma / manifest, "--outcomes", sarcoma / "outcomes.csv", "--outcome", "lung_metastases")
        screen = command_row("", "screen", sarcoma / manifest, "-o", folder / "screen")
        yield replace(screen, task=f"habitome screen {manifest}")
        first = command_row(f"habitome study {manifest}, 5 repeats of 5 folds", *study, "-o", folder / "study")
        yield replace(first, peer="the screen alone", peer_seconds=screen.seconds)
        again = command_row("The same study again", *study, "-o", folder / "study")
        yield replace(again, peer="the first run", peer_seconds=first.seconds)
        yield from _other_commands(folder)
        for size in (250, 2500) if long else (250,):
            yield _synthetic(folder / str(size), size)


def _other_commands(folder):
    sarcoma, cohort = SHARED / "sarcoma", folder / "demo/cohort"
    with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(folder / "compiled")):
        yield command_row("habitome demo, first compilation included", "demo", "-o", cohort.parent)
    model = ("--model", cohort.parent, "--clinical", cohort / "outcomes.csv")
    yield command_row(
        "habitome predict, 40 patients", "predict", cohort / "manifest.csv", *model, "-o", folder / "risks"
    )
    yield command_row("habitome manifest, 99 scans", "manifest", sarcoma, "-o", folder / "drafted")
    yield command_row("habitome check, 72 scans", "check", sarcoma / "multimodal.csv", "-o", folder / "checked")


def _synthetic(folder, size):
    manifest = write_cohort(folder / "cohort", size, diameter=14)
    outcomes = ("--outcomes", manifest.with_name("outcomes.csv"), "--outcome", "recurrence")
    row = command_row("", "study", manifest, *outcomes, "-o", folder)
    largest = max(page.stat().st_size for page in folder.rglob("report.html")) / 1e6
    each = 1000 * row.seconds / size
    return replace(row, task=f"study, {size:,} lesions of 14 mm ({each:.0f} ms each; largest report {largest:.1f} MB)")
