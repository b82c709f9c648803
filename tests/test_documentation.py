"""Every `sh` and `python` block in the manual runs, in order, and every link leads somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from demo_folder import ENVIRONMENT, demo_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.skipif(not shutil.which("bash"), reason="the shell examples are for bash")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, tmp_path_factory):
    shutil.copytree(demo_folder(tmp_path_factory), tmp_path / "demo")
    for language, code in EXAMPLE.findall(page.read_text("utf-8")):
        program = ["bash", "-e"] if language == "sh" else [sys.executable, "-W", "error"]
        done = subprocess.run([*program, "-c", code], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
