"""What holds for the package as a whole: light imports, and files that are written safely."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import habitome
from habitome.output import OutputFolder, file_name
from habitome.parallel import in_threads


@pytest.mark.parametrize("module", ["habitome.stats", "habitome.cli"])
def test_no_heavy_library_is_loaded(module):
    heavy = {"numba", "pandas", "matplotlib", "SimpleITK", "sklearn", "scipy.stats", "pydicom"}
    script = f"import sys, {module}; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_every_public_name_loads():
    assert all(getattr(habitome, name) for name in dir(habitome))
    with pytest.raises(AttributeError):
        _ = habitome.nothing


def test_version(command):
    assert command("--version").stdout.split() == ["habitome", habitome.__version__]


@pytest.mark.compiled
def test_compilation_is_announced_once_and_needs_no_writable_folder(tmp_path):
    script = (
        "import logging, numpy, habitome; logging.basicConfig(level='INFO'); image = numpy.arange(8).reshape(2, 2, 2);"
        "print(habitome.feature_maps(image, image >= 0, features='Mean').values[0, 0])"
    )

    def run(**environment):
        done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True)
        return done.stdout.strip(), done.stderr.count(b"Compiling")

    assert [run(NUMBA_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)] == [(b"3.5", 1), (b"3.5", 0)]
    # No folder can be made inside a file, even by root.
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run(**nowhere) == (b"3.5", 1)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.write_bytes("a.txt", b"old")

    def fill_the_disk():
        with folder.writing("a.txt") as draft:
            draft.write_bytes(b"ne")
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a.txt", b"old")]


def test_an_input_is_never_replaced(tmp_path):
    with pytest.raises(habitome.InputError, match="is an input"):
        OutputFolder(tmp_path, [tmp_path / "x/../a.csv"]).write_bytes("a.csv", b"")


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    OutputFolder(tmp_path).write_table("a.csv", pd.DataFrame({"=h": ["=A1", "@x", "-1", "+a", None], "n": -1.5}))
    lines = (tmp_path / "a.csv").read_text().split()
    assert lines == ["'=h,n", "'=A1,-1.5", "'@x,-1.5", "-1,-1.5", "'+a,-1.5", ",-1.5"]


@given(st.text(min_size=1, max_size=200), st.sampled_from(["..", "con", "a/b", "%2E.", "x" * 300]))
def test_file_names_are_safe_and_distinct(text, other):
    for name in map(file_name, (text, other)):
        assert not set(name) & set('/\\:*?"<>|\0')
        assert not name.startswith(".")
        assert len(name.encode()) <= 150
    assert (file_name(text) == file_name(other)) == (text == other)


def test_threads_keep_the_order():
    assert list(in_threads(abs, range(0, -50, -1), 3)) == list(range(50))
    with pytest.raises(habitome.InputError, match="at least 1"):
        list(in_threads(abs, [], 0))
