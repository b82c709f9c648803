"""Every command and its output folder, as users meet them."""

import errno
import json
import re
import shutil
import tempfile
import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import typer
from demo_folder import demo_folder
from test_saving import contents, put

import habitome
from habitome.cli import app
from habitome.study import Study
from habitome.synthetic import write_cohort

COMMANDS = typer.main.get_command(app).commands
# A table or model of each command, then other names that it may write.
TAKEN = {
    "check": ["check.csv", "figures/cohort.svg"],
    "screen": ["lesions.csv", "raters.csv", "retests.csv", "failures.csv", "figures/forest-CT.png"],
    "habitats": ["model.json", "maps/P001.nii.gz", "screen/lesions.csv"],
    "study": ["predictions.csv", "habitats/stability.csv", "evaluation/metrics.csv", "report.html"],
    "predict": ["predictions.csv", "habitats/maps/P001.nii.gz"],
    "demo": ["folds.csv", "cohort/manifest.csv", "cohort/P001/image.nii.gz"],
    "evaluate": ["metrics.csv"],
    "icc": ["icc.csv", "failures.csv"],
    "features": ["features.csv", "robustness.csv", "figures/regions.png"],
    "maps": ["original_glcm_Id.nii.gz", "analysed/mask.nii.gz"],
}


def with_absent_inputs(name):
    """The command's required arguments. No such file exists, so any work would be refused for that."""
    words = [name]
    for parameter in COMMANDS[name].params:
        if parameter.required and parameter.name != "output":
            words += [parameter.opts[0], "absent"] if parameter.opts[0].startswith("-") else ["absent"]
    return words


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    """Two patients in `scans`, below the working folder."""
    (here := tmp_path / "Ann's R&D").mkdir()
    monkeypatch.chdir(here)
    return write_cohort("scans", 2, diameter=10)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_refuses_another_s_folder_before_the_work(command, tmp_path, name):
    put(tmp_path, {"run.json": '{"format_version": 1, "stage": "other", "versions": {"habitome": "0.1.0"}}'})
    done = command(*with_absent_inputs(name), "-o", tmp_path)
    assert (done.returncode, "results of `habitome other`" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_refuses_a_folder_that_cannot_be_written_before_the_work(command, tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    assert "is a file" in command(*with_absent_inputs(name), "-o", tmp_path / "file/out").stderr

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "mkdtemp", read_only)
    done = command(*with_absent_inputs(name), "-o", tmp_path / "out")
    assert (done.returncode, "out cannot be written: Read-only" in done.stderr) == (2, True)


@pytest.mark.parametrize(("name", "file"), [(name, file) for name, files in TAKEN.items() for file in files])
def test_a_user_s_file_is_refused_before_the_work(command, tmp_path, name, file):
    put(tmp_path, {file: "mine"})
    before = contents(tmp_path)
    done = command(*with_absent_inputs(name), "-o", tmp_path)
    assert (done.returncode, f"{Path(file)} is in the way" in done.stderr) == (2, True)
    assert contents(tmp_path) == before


def test_a_study_declares_every_file_that_it_writes(tmp_path_factory):
    demo = demo_folder(tmp_path_factory)
    declared = {file.relative_to(demo).as_posix() for name in Study.file_names() for file in demo.glob(name)}
    assert {*json.loads((demo / "run.json").read_bytes())["files"], "run.json"} == declared


def test_a_demo_that_is_stopped_keeps_its_patients_with_their_results(command, tmp_path, tmp_path_factory, monkeypatch):
    demo = shutil.copytree(demo_folder(tmp_path_factory), tmp_path / "demo")
    before = contents(demo)
    monkeypatch.setattr("habitome.study.run_study", lambda *_, **__: bytearray(2**62))
    assert "Out of memory" in command("demo", "-o", demo, "--patients", 6, "--seed", 1).stderr
    assert contents(demo) == before


def test_results_may_share_the_folder_of_the_scans_and_its_drafted_manifest(command, cohort):
    cohort.unlink()
    put(cohort.parent, {"manifest-unpaired.csv": "mine"})
    assert "manifest-unpaired.csv is in the way" in command("manifest", "scans").stderr
    Path("scans/manifest-unpaired.csv").unlink()
    assert command("manifest", "scans", "-o", "scans").returncode == 0
    before = contents(cohort.parent)
    assert command("check", "scans", "-o", "scans").returncode == 0
    assert command("habitats", "scans", "-o", "scans", "--intensity", "--no-stability").returncode == 0
    del before["run.json"]
    assert before.items() <= contents(cohort.parent).items()
    assert not Path("scans/check.csv").exists()
    for truth in cohort.parent.glob("*/truth.nii.gz"):
        truth.unlink()
    shutil.rmtree("scans/maps")
    assert command("manifest", "scans").returncode == 0
    assert not Path("scans/manifest-unpaired.csv").exists()


def test_a_model_and_a_screen_may_be_applied_in_their_own_folder(command, cohort):
    start, out = ("habitats", "scans", "--no-stability", "-o", "out"), Path("out")
    assert command("screen", "scans", "--features", "Mean", "--include", "Mean", "-o", "out/screen").returncode == 0
    screen = contents(out / "screen")
    assert "screen" in command(*start).stderr  # it would screen again
    assert command(*start, "--precise", "out/screen").returncode == 0
    (out / "model.json").write_text(model := (out / "model.json").read_text() + "\n")
    assert command(*start, "--model", "out").returncode == 0
    assert ((out / "model.json").read_text(), contents(out / "screen")) == (model, screen)
    assert "model.json has been changed" in command(*start, "--intensity").stderr


def test_a_screen_within_the_folder_stays_while_it_is_used(command, tmp_path, tmp_path_factory):
    demo = demo_folder(tmp_path_factory)
    manifest = pd.read_csv(demo / "cohort/manifest.csv").head(1)
    manifest[["image", "mask"]] = f"{demo}/cohort/" + manifest[["image", "mask"]]
    manifest.to_csv(tmp_path / "one.csv", index=False)
    out = shutil.copytree(demo / "habitats", tmp_path / "out")
    screen = habitome.screen(manifest, features="Mean", include="Mean")
    replace(habitome.fit_habitats(manifest, precise=screen, stability=False), screen=screen).save(out)
    assert [file.name for file in out.glob("maps/*")] == ["P001.nii.gz"]
    before, start = contents(out / "screen"), ("habitats", tmp_path / "one.csv", "--no-stability", "-o", out)
    assert command(*start, "--precise", out / "screen").returncode == 0
    assert contents(out / "screen") == before
    assert command(*start, "--intensity").returncode == 0
    assert not (out / "screen").exists()


@pytest.mark.parametrize("stage", ["screen", "habitats"])
def test_a_simulated_retest_is_called_so_on_the_page_and_in_its_figures(tmp_path_factory, stage):
    folder = demo_folder(tmp_path_factory) / stage
    for file in (folder / "report.html", *folder.glob("figures/*.svg")):
        words = " ".join(re.sub(r"base64,[\w+/=]+", "", file.read_text("utf-8")).lower().split())
        assert not re.findall(r".{0,20}(?<!simulated )retest(?!s were simulated).{0,20}", words), file


@pytest.mark.parametrize("start", ["", "../Ann's R&D/scans/", "~/scans/"])
def test_no_full_path_that_the_user_did_not_type_is_saved(command, cohort, tmp_path, monkeypatch, start):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    table = pd.read_csv(cohort)
    table.loc[2] = ["P003", "CT", "absent.nii", "absent.nii"]
    table[["image", "mask"]] = (f"../{start}" if start.startswith("..") else start) + table[["image", "mask"]]
    table.to_csv(cohort, index=False)
    habitats = ("habitats", "scans", "--no-stability", "-o")
    assert command("check", "scans", "-o", "out/check").returncode == 1
    assert command(*habitats, "out/fitted", "--intensity").returncode == 1
    assert command(*habitats, "out/applied", "--model", "out/fitted").returncode == 1
    for name in ("check/report.html", "applied/report.html", "applied/failures.csv", "applied/run.json"):
        assert "absent.nii" in Path("out", name).read_text()
    assert [name for name, content in contents(Path("out")).items() if tmp_path.name.encode() in (content or b"")] == []


def test_control_characters_in_a_name_give_valid_figures_and_pages(tmp_path):
    name = "a\x00\x01\x0b\x1b\x7f\uffffb"
    ratings = pd.DataFrame({"subject": list("AABBCCDD"), "visit": [1, 2] * 4, name: [9, 9.2, 6, 5.7, 8, 8.1, 3, 3.2]})
    page = habitome.feature_icc(ratings, rater="visit").save(tmp_path).read_text("utf-8")
    assert not set(page) & set(name[1:-1])
    for figure in ("forest", "bland_altman"):
        assert "a\ufffd" in "".join(ET.parse(tmp_path / f"figures/{figure}.svg").getroot().itertext())
