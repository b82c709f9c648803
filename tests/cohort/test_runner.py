import errno
import logging
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from habitome import InputError
from habitome.cohort import Failure, Preparation, Runner, Task, failure_table, read_manifest, runner
from habitome.cohort.kept import Kept, key_of
from habitome.synthetic import write_cohort


def logged(task, jobs):
    """The size of the image's file. `settings` is a folder that gets a file for each call, and a factor."""
    log, factor = task.settings
    (Path(log) / f"{task.rows[0].subject}-{time.monotonic_ns()}").touch()
    return {"size": np.array(task.rows[0].image.stat().st_size * factor)}


def troubled(task, jobs):
    if task.rows[0].subject == "P001":
        raise InputError("It is\ntoo small.")
    return {"value": np.array(1 / (task.rows[0].subject != "P002"))}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), 4, diameter=8).parent


@pytest.fixture
def cohort(original, tmp_path):
    return shutil.copytree(original, tmp_path / "cohort")


@pytest.fixture
def run(cohort, tmp_path):
    """Run the cohort, and give the results and who was computed."""
    log = tmp_path / "log"

    def run(factor=1, folder=cohort, subjects=None, keep=tmp_path / "kept", jobs=2):
        shutil.rmtree(log, ignore_errors=True)
        log.mkdir()
        manifest = read_manifest(folder / "manifest.csv")
        tasks = [Task((row,), (str(log), factor)) for row in manifest.only(subjects or manifest.subjects).rows]
        results = [int(summary["size"]) for _, summary in Runner(jobs, keep=keep).map(logged, tasks, "Testing")]
        return results, sorted(file.name[:4] for file in log.iterdir())

    return run


def test_results_come_in_order_and_are_computed_once(run, cohort):
    sizes = [path.stat().st_size for path in sorted(cohort.glob("*/image.nii.gz"))]
    assert run(subjects=["P001", "P002", "P004"])[1] == ["P001", "P002", "P004"]
    assert run(jobs=1) == (sizes, ["P003"])
    assert run(folder=cohort.rename(cohort.with_name("moved"))) == (sizes, [])


def test_a_changed_file_setting_or_code_is_never_served_an_old_result(run, cohort, monkeypatch):
    run()
    shutil.copy(cohort / "P001/image.nii.gz", cohort / "P002/image.nii.gz")
    shutil.copy(cohort / "P003/truth.nii.gz", cohort / "P003/mask.nii.gz")
    assert run()[1] == ["P002", "P003"]
    assert len(run(factor=2)[1]) == 4
    monkeypatch.setattr(runner, "code_version", lambda: "another")
    assert len(run()[1]) == 4


def test_damaged_results_alone_are_computed_again(run, tmp_path):
    expected, _ = run()
    cut, flipped, swapped, whole = sorted(tmp_path.glob("kept/*/*"))
    cut.write_bytes(cut.read_bytes()[:50])
    flipped.write_bytes(bytes(byte ^ (place == 120) for place, byte in enumerate(flipped.read_bytes())))
    shutil.copy(whole, swapped)
    results, computed = run()
    assert (results, len(computed)) == (expected, 3)
    assert run()[1] == []


def test_a_full_disk_loses_neither_the_run_nor_what_was_kept(run, tmp_path, monkeypatch, caplog):
    expected, _ = run(keep=None)
    run(subjects=["P001"])
    before = sorted(tmp_path.glob("kept/*/*"))

    def fill_up(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with caplog.at_level(logging.WARNING):
        assert run(jobs=1) == (expected, ["P002", "P003", "P004"])
    assert caplog.text.count("No space left") == 1
    assert sorted(tmp_path.glob("kept/*/*")) == before


def test_a_failure_stops_no_other_lesion(cohort):
    (cohort / "P003/image.nii.gz").unlink()
    tasks = [Task((row,), None) for row in read_manifest(cohort / "manifest.csv").rows]
    *failures, good = (outcome for _, outcome in Runner().map(troubled, tasks, "Testing"))
    assert failures[0] == Failure("P001", "1", "It is too small.")
    assert failures[1].cause.startswith("ZeroDivisionError")
    assert "image.nii.gz" in failures[2].cause
    assert good["value"] == 1
    assert failure_table(failures * 2)["subject"].tolist() == ["P001", "P002", "P003"]


def greedy(task, jobs):
    raise MemoryError


def test_a_lesion_that_exhausts_memory_fails_with_a_remedy(cohort):
    tasks = [Task((row,), None) for row in read_manifest(cohort / "manifest.csv").rows[:1]]
    ((_, failure),) = Runner().map(greedy, tasks, "")
    assert "fewer --jobs" in failure.cause


def test_progress_is_shown_on_a_terminal_only(run, capsys, monkeypatch):
    run(keep=None)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    run(keep=None)
    assert "Testing" in capsys.readouterr().err


def test_keys_tell_settings_apart():
    long = np.zeros(5000)
    other = np.where(np.arange(5000) == 2500, 1e-12, long)
    values = [long, other, long.astype("f4"), 1, "1", True, None, (1,), {"a": 1}, Preparation(), Preparation(2.0)]
    assert len(set(map(key_of, values))) == len(values)
    assert key_of(replace(Preparation(), spacing=np.int64(1))) == key_of(Preparation())
    with pytest.raises(TypeError, match="set"):
        key_of({1, 2})


def test_kept_arrays_come_back_as_they_were(tmp_path):
    summary = {"words": np.array(["é", ""]), "table": np.array([[np.nan, 1]], "f4"), "none": np.empty((0, 3), int)}
    Kept(tmp_path).write("abc", summary)
    for name, array in Kept(tmp_path).read("abc").items():
        np.testing.assert_array_equal(array, summary[name], strict=True)


@given(st.integers(1, 64), st.lists(st.floats(0.001, 5000), min_size=1, max_size=40))
def test_cores_are_filled_and_large_lesions_do_not_crowd_memory(jobs, sizes):
    lanes, shares = runner.share_cores(jobs, sizes)
    assert lanes * min(shares) >= jobs >= max(shares) == shares[-1]
    assert lanes <= 2 or lanes * max(sizes) <= 4000
