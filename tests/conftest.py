import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The folder of real scans and reference values that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data (../shared/data) are not beside this checkout")
    return SHARED


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `habitome ARGS...` in this process. Gives returncode, stdout and stderr."""
    from habitome.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["habitome", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return run


def pytest_collection_modifyitems(items):
    if os.environ.get("NUMBA_DISABLE_JIT") == "1":
        for item in items:
            if item.get_closest_marker("compiled"):
                item.add_marker(pytest.mark.skip(reason="too slow with compilation off"))
