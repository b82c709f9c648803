"""One run of the demo, for the tests that need a whole study's files."""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

# The examples call `habitome` by name, as a user with an activated environment would.
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def demo_folder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "demo"
    with FileLock(f"{folder}.lock"):
        if not (folder / "run.json").exists():
            subprocess.run([sys.executable, "-m", "habitome", "demo", "--patients", "12", "-o", folder], check=True)
    return folder
