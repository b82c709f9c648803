"""Two 14 mm foci at the far corners of a scan, beside the same two side by side."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import Row, whole_process

from habitome import check_cohort, fit_habitats
from habitome.imaging import Grid, Volume, write_volume
from habitome.synthetic import synthetic_lesion

GRID = Grid((150, 512, 512), (2.5, 0.8, 0.8))


def write_patient(folder, corners):
    image = np.random.default_rng(0).normal(50, 10, GRID.shape).astype(np.int16)
    mask = np.zeros(GRID.shape, np.uint8)
    for seed, corner in enumerate(corners):
        focus, outline, _ = synthetic_lesion(seed, diameter=14, spacing=GRID.spacing)
        box = tuple(slice(start, start + size) for start, size in zip(corner, outline.shape, strict=True))
        image[box][outline], mask[box] = focus.array[outline], mask[box] | outline
    folder.mkdir()
    write_volume(Volume(image, GRID), folder / "image.nii.gz")
    write_volume(Volume(mask, GRID), folder / "mask.nii.gz")
    row = {"subject": "a", "modality": "CT", "image": "image.nii.gz", "mask": "mask.nii.gz"}
    pd.DataFrame([row]).to_csv(folder / "manifest.csv", index=False)
    return folder


def after_reading(patient):
    """The least time of the screen and the habitats, once the prepared scan is kept."""
    times = []
    for _ in range(4):
        with tempfile.TemporaryDirectory() as keep:
            check_cohort(patient, keep=keep, jobs=1)
            start = time.perf_counter()
            fit_habitats(patient, keep=keep, jobs=1)
            times.append(time.perf_counter() - start)
    return min(times)


def run():
    with tempfile.TemporaryDirectory() as name:
        near = write_patient(Path(name, "near"), [(60, 200, 200), (60, 200, 225)])
        far = write_patient(Path(name, "far"), [(2, 5, 5), (134, 468, 468)])
        yield Row("Habitats of far foci, reading aside", after_reading(far), "near foci", after_reading(near))
        for patient in (near, far):
            seconds, peak_mb = whole_process("-m", "habitome", "habitats", patient, "-o", patient / "out")
            yield Row(f"habitome habitats, {patient.name} foci", seconds, peak_mb=peak_mb)
