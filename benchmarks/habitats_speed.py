"""Habitats: the feature maps against everything after them, whole commands, and memory against cohort size."""

import tempfile
from pathlib import Path

from measure import SHARED, Row, best_time, command_row

from habitome import feature_maps, screen
from habitome.cohort import read_manifest
from habitome.habitats import Recipe, describe, draw_sample, fit_model
from habitome.habitats.division import divide
from habitome.habitats.labelling import paint_supervoxels
from habitome.habitats.summaries import summarise
from habitome.preparation import on_one_grid, prepare
from habitome.synthetic import write_cohort


def after_the_maps(manifest, precise):
    """Supervoxels, fitting, labels, descriptors and label files, against the precise features' maps. One core."""
    rows, recipe = read_manifest(manifest).rows, Recipe.from_precise(precise)
    texture, features = recipe.channels[0].texture, precise.features
    lesions = [on_one_grid([prepare(row.files(), recipe.preparation.of(row.modality))], 1) for row in rows]
    summaries = [summarise(scans, divide(scans), recipe.channels, 1) for scans in lesions]

    def maps():
        for row in rows:
            feature_maps(
                row.image,
                row.mask,
                radius=texture.radius,
                bin_width=texture.bin_width,
                features=features,
                spacing=1,
                jobs=1,
            )

    def the_rest():
        samples = [draw_sample(summary, row.subject, len(rows)) for row, summary in zip(rows, summaries, strict=True)]
        model = fit_model(samples, recipe)
        for scans, summary in zip(lesions, summaries, strict=True):
            describe(summary, model)
            paint_supervoxels(scans, divide(scans), model.label(summary), shown=False)

    task, peer = f"Habitats after the maps, {manifest.name}, one core", f"its {len(features)} precise maps"
    yield Row(task, best_time(the_rest, 2), peer, best_time(maps, 2))


def run(manifest=SHARED / "sarcoma" / "ct-small.csv", cohorts=(20, 200)):
    with tempfile.TemporaryDirectory() as name:
        folder, screened = Path(name), screen(manifest)
        screened.save(folder / "screen")
        yield from after_the_maps(manifest, screened.precise)
        for number, extra in enumerate(([], ["--no-stability"], ["--per-lesion"])):
            task = " ".join(["habitome habitats", manifest.name, "--precise", *extra])
            yield command_row(
                task, "habitats", manifest, "--precise", folder / "screen", "-o", folder / str(number), *extra
            )
        for patients in cohorts:
            cohort = write_cohort(folder / f"cohort{patients}", patients)
            task = f"habitome habitats, {patients} synthetic lesions, 3 features"
            yield command_row(
                task, "habitats", cohort, "--features", "Mean,Entropy,glcm_Id", "-o", cohort.parent / "out"
            )
