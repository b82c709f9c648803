"""What the result of every stage can do: save itself, and show itself in a notebook."""

import html
import json
import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from habitome import __version__
from habitome.errors import InputError
from habitome.output import OutputFolder

if TYPE_CHECKING:
    import pandas as pd


RUN_FORMAT = 1
_PREPARATORY = ("manifest", "check")  # another stage may take over their folder
_LIBRARIES = ("numpy", "scipy", "numba", "SimpleITK", "pandas", "scikit-learn")


@dataclass(frozen=True)
class Run:
    """How a result was made: the stage, its settings (seed included), and each input's digest by path."""

    stage: str
    settings: Mapping[str, object]
    inputs: Mapping[str, str] = field(default_factory=dict)

    def write(self, folder: OutputFolder) -> None:
        versions = {"habitome": __version__, "python": platform.python_version()}
        versions |= {library: version(library) for library in _LIBRARIES}
        record = {"stage": self.stage, "settings": self.settings, "versions": versions, "inputs": self.inputs}
        folder.write_json("run.json", {"format_version": RUN_FORMAT, **record})


@dataclass(frozen=True, repr=False, eq=False)
class Result(ABC):
    """A stage's findings. `page` names the module of `habitome.report` that presents them."""

    page: ClassVar[str]
    run: Run

    @abstractmethod
    def summary(self) -> str:
        """What was found, in a few lines."""

    @abstractmethod
    def tables(self) -> Mapping[str, "pd.DataFrame"]:
        """The tables to save, by file name. `failures.csv` is among them when anything failed."""

    def write_other_files(self, folder: OutputFolder) -> None:  # noqa: B027
        """Write whatever is neither a table nor the report."""

    def save(self, directory: str | Path) -> Path:
        """Write the tables, figures, report and `run.json` into `directory`, and return the report's path."""
        from habitome.report import build_report

        require_own_folder(directory, self.run.stage)
        folder = OutputFolder(directory, self.run.inputs)
        tables = self.tables()
        folder.protect_inputs([*tables, "report.html", "run.json"])  # before any stage within this one is saved
        with folder.together():
            folder.remove("failures.csv")
            for name, table in tables.items():
                folder.write_table(name, table)
            build_report(self).write(folder)
            self.write_other_files(folder)
            self.run.write(folder)
        return folder.root / "report.html"

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from habitome.report import build_report

        page = html.escape(build_report(self).html())
        return f'<iframe title="Habitome report" srcdoc="{page}" style="width:100%;height:48rem;border:0"></iframe>'


def require_own_folder(directory: str | Path, stage: str) -> None:
    """Refuse a folder that holds another stage's results, whose report, record and model would be replaced."""
    try:
        earlier = json.loads(Path(directory, "run.json").read_bytes())["stage"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if earlier not in (stage, *_PREPARATORY):
        raise InputError(f"{directory} holds the results of `habitome {earlier}`. Choose another output folder.")
