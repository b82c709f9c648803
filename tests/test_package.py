"""What holds for the package as a whole: light imports, compiled kernels and threads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import habitome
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


@pytest.mark.compiled
@pytest.mark.parametrize("cache", ["InTreeCacheLocator", "UserWideCacheLocator"])  # the second for a read-only install
def test_a_kernel_is_compiled_again_after_an_edit_to_what_it_inlines_and_no_other(tmp_path, cache):
    package = tmp_path / "habitome"
    (package / "deep").mkdir(parents=True)
    for name in ("compiler.py", "versions.py"):
        shutil.copy(Path(habitome.__file__).with_name(name), package)
    sources = {
        "__init__.py": "",
        "deep/__init__.py": "",
        "deep/part.py": "from habitome.compiler import step\n@step\ndef part(): return 1",
        "whole.py": "from habitome.compiler import kernel\nfrom habitome.deep.part import part\n"
        "@kernel\ndef whole(): return part()",
    }
    script = "from habitome.whole import whole; print(whole(), len(whole.stats.cache_hits))"
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": cache, "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    def value_and_cache_hits(edits):
        for name, text in edits.items():
            (package / name).write_text(text)
        return subprocess.check_output([sys.executable, "-B", "-c", script], env=os.environ | settings).split()

    assert value_and_cache_hits(sources) == [b"1", b"0"]
    assert value_and_cache_hits({"deep/other.py": "unused = 1"}) == [b"1", b"1"]
    assert value_and_cache_hits({"deep/part.py": sources["deep/part.py"].replace("1", "2")}) == [b"2", b"0"]


def test_threads_keep_the_order():
    assert list(in_threads(abs, range(0, -50, -1), 3)) == list(range(50))
    with pytest.raises(habitome.InputError, match="at least 1"):
        list(in_threads(abs, [], 0))
