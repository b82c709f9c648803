"""Saving a result loses nothing: not to a full disk, to another command or to a name in another case."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from habitome import InputError, evaluate, feature_maps
from habitome.output import OutputFolder
from habitome.results import Run

TABLE = pd.DataFrame({"event": [0, 0, 1, 0, 1, 1], "marker": [1, 2, 3, 4, 5, 6], "other": [6, 1, 5, 2, 3, 4]})
IMAGE = np.arange(27).reshape(3, 3, 3)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def mean_map(image=IMAGE):
    return feature_maps(image, IMAGE >= 0, features="Mean")


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [(lambda score: evaluate(TABLE, "event", score=score), "marker", "other"), (mean_map, IMAGE, IMAGE * 2)],
)
def test_a_disk_that_fills_at_the_last_file_leaves_the_earlier_run_whole(tmp_path, monkeypatch, make, first, second):
    make(first).save(tmp_path)
    before, write = contents(tmp_path), Path.write_bytes

    def fill_the_disk(path, content):
        write(path, content[:9])
        if path.name.endswith("run.json"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"run\.json cannot be written: No space left on device\. Make room"):
        make(second).save(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_that_another_program_holds_is_named(tmp_path, monkeypatch):
    def refuse(draft, target):
        raise PermissionError(13, "Access is denied", str(draft))

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError, match=r"a\.csv cannot be written: Access is denied\. Close it"):
        OutputFolder(tmp_path).write_bytes("a.csv", b"")
    assert not contents(tmp_path)


def test_drafts_of_a_killed_run_are_cleared(tmp_path):
    (tmp_path / ".draft-0123-run.json").touch()
    mean_map().save(tmp_path)
    assert not list(tmp_path.rglob(".draft-*"))


def test_another_stage_s_results_are_not_replaced(tmp_path):
    Run("study", {}).write(OutputFolder(tmp_path))
    before = contents(tmp_path)
    for result in (evaluate(TABLE, "event", score="marker"), mean_map()):
        with pytest.raises(InputError, match="holds the results of `habitome study`"):
            result.save(tmp_path)
    assert contents(tmp_path) == before


def test_the_folder_of_a_drafted_manifest_may_be_taken_over(tmp_path):
    Run("manifest", {}).write(OutputFolder(tmp_path))
    assert json.loads((mean_map().save(tmp_path) / "run.json").read_bytes())["stage"] == "maps"


def test_an_input_is_known_under_another_case(tmp_path):
    (source := tmp_path / "Predictions.csv").write_bytes(b"mine")
    if not (tmp_path / "predictions.csv").exists():  # two names for one file, as macOS has anyway
        os.link(source, tmp_path / "predictions.csv")
    with pytest.raises(InputError, match="is an input"):
        OutputFolder(tmp_path, [source]).write_bytes("predictions.csv", b"")


def test_numpy_numbers_and_any_file_name_can_be_read_back(tmp_path):
    OutputFolder(tmp_path).write_json("a.json", {"spacing": np.int64(2), "path": Path("M\udcfcller")})
    assert json.loads((tmp_path / "a.json").read_bytes()) == {"spacing": 2, "path": "M\udcfcller"}
