"""`habitome screen` as a whole process: on real CT, on a 2-litre lesion, and beside HABIT's screen."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import SHARED, command_row, whole_process

from habitome.imaging import Volume, load_lesion, resample, write_volume
from habitome.synthetic import synthetic_lesion

SARCOMA = SHARED / "sarcoma"
TUMOUR = SARCOMA / "STS_008" / "CT_image.nii.gz", SARCOMA / "STS_008" / "CT_mask.nii.gz"
TWO_LITRES_MM = 156.4
HABIT_SCREEN = """
import sys
from habit.contracts import cohort_from_directory
from habit.recipes.precision import identify_precise_voxel_features
identify_precise_voxel_features(cohort_from_directory(sys.argv[1], modalities=["CT"], roi="CT"), show_progress=False)
"""


def screen_row(task, manifest):
    with tempfile.TemporaryDirectory() as output:  # a fresh folder, so that no lesion is kept
        return command_row(task, "screen", manifest, "-o", output)


def one_lesion(folder, image, mask):
    (folder / "one.csv").write_text(f'subject,modality,image,mask\none,CT,"{image}","{mask}"\n')
    return folder / "one.csv"


def habit_seconds(folder):
    """HABIT's screen does not resample, so it is handed the 1 mm voxels that ours analyses. It writes no report."""
    lesion = resample(load_lesion(*TUMOUR), 1.0)
    for kind, array in (("images", lesion.image.array), ("masks", lesion.mask.astype(np.uint8))):
        (folder / kind / "one" / "CT").mkdir(parents=True)
        write_volume(Volume(array, lesion.image.grid), folder / kind / "one" / "CT" / "CT.nii.gz")
    return whole_process("-c", HABIT_SCREEN, folder)[0]


def run(long=False):
    """`long` adds HABIT's screen, which takes minutes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = one_lesion(folder, *TUMOUR)
        screen_row("Compile", manifest)
        rows = [screen_row("Screen one 28 ml tumour (STS_008)", manifest) for _ in range(3)]
        best = min(rows, key=lambda row: row.seconds)
        yield replace(best, peer="HABIT", peer_seconds=habit_seconds(folder)) if long else best
        yield screen_row("Screen 8 tumours, 337 ml (ct-small.csv)", SARCOMA / "ct-small.csv")
        yield screen_row("Screen one synthetic 2-litre lesion", two_litres(folder))


def two_litres(folder):
    image, mask, _ = synthetic_lesion(0, diameter=TWO_LITRES_MM)
    write_volume(image, folder / "image.nii")
    write_volume(Volume(mask.astype(np.uint8), image.grid), folder / "mask.nii")
    return one_lesion(folder, folder / "image.nii", folder / "mask.nii")
