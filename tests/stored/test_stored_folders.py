"""Folders of version 0.1.0 can be used again, and none of the user's files is taken for theirs.

folders-0.1.0.json has each file of real runs in the order of writing, cut to the part that tells it.
"""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

from habitome import InputError
from habitome.output import OutputFolder, Run, require_free, saving
from habitome.synthetic import write_cohort

FOLDERS = json.loads(Path(__file__).with_name("folders-0.1.0.json").read_bytes())
START = 1_700_000_000


def put(folder, name, text, time):
    OutputFolder(folder).write_bytes(name, text.encode())
    os.utime(folder / name, (time, time))


def restore(stage, folder):
    for second, (name, text) in enumerate(FOLDERS[stage].items()):
        put(folder, name, text, START + second)


def names_after_a_run(stage, folder):
    with saving(folder, Run(stage, {})):
        pass
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()} - {"run.json", ".lock"}


@pytest.mark.parametrize("stage", FOLDERS)
def test_only_the_user_s_files_outlast_a_new_run(tmp_path, stage):
    restore(stage, tmp_path)
    mine = {
        "raters.csv": "subject,rater\n",
        "failures.csv": "subject,why\n",
        "screen/retests.csv": "subject,date\n",
        "maps/atlas.nii.gz": "image",
        "habitats/maps/P001_edited.nii.gz": "image",
        "original_glcm_Id.nii.gz": "image",
        "figures/forest-mine.svg": "<dc:date>2026</dc:date><dc:title>Matplotlib",
        "figures/mine.png": "image",
    }
    for name, text in mine.items():
        put(tmp_path, name, text, START - 1)
    assert names_after_a_run(stage, tmp_path) == mine.keys()


@pytest.mark.parametrize("name", ["predictions.csv", "model.json", "habitats/maps/P001.nii.gz", "figures/roc.png"])
def test_a_file_edited_after_the_run_is_refused(tmp_path, name):
    restore("study", tmp_path)
    put(tmp_path, name, FOLDERS["study"][name] + "more", (tmp_path / "run.json").stat().st_mtime + 1)
    with pytest.raises(InputError, match=f"{Path(name).name} has been changed"):
        names_after_a_run("study", tmp_path)


def test_a_table_saved_by_a_spreadsheet_is_refused_whatever_its_date(tmp_path):
    restore("study", tmp_path)
    put(tmp_path, "predictions.csv", FOLDERS["study"]["predictions.csv"].replace("\n", "\r\n"), START)
    with pytest.raises(InputError, match=r"predictions\.csv is in the way"):
        require_free(tmp_path, "study", ["predictions.csv"])


def test_a_copy_without_its_dates_is_known(tmp_path):
    for number, name in enumerate(sorted(FOLDERS["study"])):
        put(tmp_path, name, FOLDERS["study"][name], START + number / 50)
    assert names_after_a_run("study", tmp_path) == set()


def test_a_screen_that_was_run_apart_stays(tmp_path):
    restore("habitats", tmp_path)
    record = FOLDERS["habitats"]["run.json"].replace('"source": "screen"', '"source": "precise"')
    put(tmp_path, "run.json", record, START + 1000)
    assert names_after_a_run("habitats", tmp_path) == {name for name in FOLDERS["habitats"] if "screen/" in name}


def test_synthetic_patients_are_replaced_unless_edited(tmp_path):
    write_cohort(tmp_path, 2, diameter=8)
    (tmp_path / ".synthetic.json").unlink()  # 0.1.0 wrote the same files, but no list of them
    (tmp_path / "SYNTHETIC.txt").unlink()
    outcomes, written = tmp_path / "outcomes.csv", (tmp_path / "manifest.csv").stat().st_mtime
    pd.read_csv(outcomes).drop(columns="months").to_csv(outcomes, index=False)  # nor any follow-up
    os.utime(outcomes, (written + 9, written + 9))
    with pytest.raises(InputError, match=r"outcomes\.csv has been changed"):
        write_cohort(tmp_path, 1, seed=1, diameter=8)
    os.utime(outcomes, (written, written))
    write_cohort(tmp_path, 1, seed=1, diameter=8)
    assert [folder.name for folder in tmp_path.glob("P*")] == ["P001"]
