"""The manifest: a table that says which image and mask belong to which patient."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from habitome.errors import InputError, listed
from habitome.imaging import check_files, scan_digest
from habitome.output import full_path
from habitome.parallel import in_threads
from habitome.preparation import ScanFiles, matching_modalities, modality_name
from habitome.tables import Table, read_table

_REQUIRED = ("subject", "image", "mask")
_OPTIONAL = ("lesion", "modality", "rater", "scan", "label")
_MOST_PROBLEMS_SHOWN = 40


@dataclass(frozen=True)
class Row:
    """One image with one mask. `digest` stands for their content; `problem` says why they cannot be used."""

    subject: str
    lesion: str
    modality: str
    rater: str
    scan: str
    image: Path
    mask: Path
    label: str | None = None
    digest: str = ""
    image_digest: str = ""
    problem: str = ""

    @property
    def files(self) -> ScanFiles:
        return ScanFiles(self.image, self.mask, self.label, self.modality, self.digest)

    @property
    def name(self) -> str:
        """The row in words, for messages."""
        details = [f"lesion {self.lesion}" if self.lesion != "1" else "", self.modality]
        details += [f"rater {self.rater}" if self.rater else "", f"scan {self.scan}" if self.scan else ""]
        return ", ".join(filter(None, [self.subject, *details]))


@dataclass(frozen=True, eq=False)
class Manifest:
    """Checked rows, in the table's order, and the digest of every file behind them."""

    rows: tuple[Row, ...]
    inputs: Mapping[str, str]

    @property
    def subjects(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.subject for row in self.rows))

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.modality for row in self.rows))

    def only(self, subjects: Iterable[str]) -> "Manifest":
        """The rows of these patients."""
        wanted = set(subjects)
        return replace(self, rows=tuple(row for row in self.rows if row.subject in wanted))

    def by_subject(self) -> "Manifest":
        """The rows sorted by subject and lesion, so that the order of the table changes no result."""
        return replace(self, rows=tuple(sorted(self.rows, key=lambda row: (row.subject, row.lesion))))

    def shared_images(self) -> list[tuple[str, ...]]:
        """Groups of subjects who have the very same image, and so are one patient."""
        alike = _grouped((row for row in self.rows if not row.problem), lambda row: row.image_digest)
        groups = (tuple(dict.fromkeys(row.subject for row in rows)) for rows in alike)
        return list(dict.fromkeys(group for group in groups if len(group) > 1))

    def lesions(self, *, by_modality: bool = False) -> list[tuple[Row, ...]]:
        """The rows of each lesion, or of each lesion in each modality."""
        return _grouped(self.rows, lambda row: (row.subject, row.lesion, by_modality and row.modality))


ManifestSource: TypeAlias = str | Path | pd.DataFrame | Manifest


def first_rows(lesion: Sequence[Row], modalities: Sequence[str]) -> tuple[Row, ...]:
    """A lesion's first row in each modality, or one row whose `problem` names what is lacking."""
    first = {row.modality: row for row in reversed(lesion)}
    names = matching_modalities(modalities, first)
    if missing := [modality for modality in modalities if modality not in names]:
        return (replace(lesion[0], problem=f"It has no {listed(missing)} scan. Add its row."),)
    return tuple(first[names[modality]] for modality in modalities)


def later_scans(lesion: Sequence[Row], first: Row) -> tuple[Row, ...]:
    """A row for each other scan in the modality of `first`, by the same rater where there is a choice."""
    scans: dict[str, Row] = {}
    for row in sorted(lesion, key=lambda row: row.rater != first.rater):
        if row.modality == first.modality and row.scan != first.scan:
            scans.setdefault(row.scan, row)
    return tuple(scans.values())


def read_manifest(source: ManifestSource, *, encoding: str | None = None, label: str | int | None = None) -> Manifest:
    """Read a manifest and check the headers of all its files.

    `source` is a table, its path or a folder that holds manifest.csv. Its columns are subject, image and mask, and
    optionally lesion, label, modality, rater and scan. Paths are relative to the table's file. `label` serves the rows
    that give none. A malformed table is refused with all its faults. A row whose files are unusable stays, with its
    `problem`, and fails when it is run.
    """
    if isinstance(source, Manifest):
        return source
    if isinstance(source, str | Path) and Path(source).is_dir():
        source = _manifest_in(Path(source))
    table = read_table(source, encoding=encoding, expected=_REQUIRED)
    rows = _rows(table, None if label is None else str(label))
    digest_once = cache(scan_digest)
    checked = list(in_threads(lambda row: _checked(row, digest_once), rows, None))
    if table.path is None and not any(row.image.exists() for row, _ in checked):
        raise InputError(
            f"None of the images exists, such as {rows[0].image}. In a DataFrame, paths start from the working "
            "folder: make them absolute, or give the path of the manifest's file."
        )
    inputs = dict(table.inputs) | {path: value for _, digests in checked for path, value in digests.items()}
    return Manifest(tuple(row for row, _ in checked), inputs)


def bulleted(lines: Iterable[str]) -> str:
    """Problems, one to a line."""
    shown = list(dict.fromkeys(lines))
    if len(shown) > _MOST_PROBLEMS_SHOWN:
        shown[_MOST_PROBLEMS_SHOWN:] = [f"and {len(shown) - _MOST_PROBLEMS_SHOWN:,} more"]
    return "".join(f"\n  {line}" for line in shown)


def _manifest_in(folder: Path) -> Path:
    if not (path := folder / "manifest.csv").is_file():
        raise InputError(f"{folder} is a folder with no manifest.csv. `habitome manifest FOLDER` drafts one.")
    return path


def _rows(table: Table, label: str | None) -> list[Row]:
    if missing := [column for column in _REQUIRED if not table.has(column)]:
        raise InputError(
            f"{table.name} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}; it has "
            f"{listed(table.columns)}.{table.doubt} A manifest needs subject, image and mask. "
            "`habitome manifest FOLDER` drafts one."
        )
    if not len(table):
        raise InputError(f"{table.name} has no rows. Add one for each image and mask.")
    cells = pd.DataFrame({column: list(table.text(column)) for column in _REQUIRED + _OPTIONAL if table.has(column)})
    folder = Path(table.path).parent if table.path else Path()
    rows = _with_lesion_names([_row(cell, folder, label) for cell in cells.to_dict("records")])
    rows = [_with_doubt(row, table.doubt) for row in rows]
    if faults := _gaps(cells.set_axis(table.row_numbers)) + _repeats(rows):
        raise InputError(f"{table.name} cannot be used as it is:{bulleted(faults)}")
    return rows


def _row(cell: dict[str, str], folder: Path, label: str | None) -> Row:
    image, mask = (_path(cell[name], folder) for name in ("image", "mask"))
    lesion, modality, rater, scan, own_label = (cell.get(column, "") for column in _OPTIONAL)
    problem = "".join(f"The {name} is not given. " for name in ("image", "mask") if not cell[name]).strip()
    name = modality_name(modality)
    return Row(cell["subject"], lesion, name, rater, scan, image, mask, own_label or label, problem=problem)


def _with_doubt(row: Row, doubt: str) -> Row:
    """A path that is missing may only have been garbled by a misjudged encoding."""
    lost = [path for path in (row.image, row.mask) if doubt and not str(path).isascii() and not _full(path).exists()]
    return replace(row, problem=f"{lost[0]} does not exist. The manifest is not UTF-8.{doubt}") if lost else row


def _path(text: str, folder: Path) -> Path:
    text = text.strip('"').replace("\\", "/")  # Windows' "Copy as path" adds the quotes
    return Path(text) if text.startswith("~/") else folder / text


def _full(typed: Path) -> Path:
    """A row's paths are absolute, since a Dask worker has a working folder of its own."""
    return full_path(typed, Path.cwd())


def _with_lesion_names(rows: list[Row]) -> list[Row]:
    """An unnamed lesion is number 1, or goes by its label where labels are all that tell a patient's rows apart."""
    alike = _grouped(rows, _identity)
    by_label = {group[0].subject for group in alike if len({row.label for row in group}) > 1}
    return [replace(row, lesion=row.lesion or (row.subject in by_label and row.label) or "1") for row in rows]


def _gaps(cells: pd.DataFrame) -> list[str]:
    faults = []
    for column in ("subject", "modality"):
        empty = cells.index[cells[column] == ""] if column in cells else []
        if len(empty) and (column == "subject" or len(empty) < len(cells)):
            faults.append(f"The {column} is empty in row{'s' * (len(empty) > 1)} {listed(empty)}. Fill it in.")
    return faults


def _repeats(rows: list[Row]) -> list[str]:
    named = [row for row in rows if row.subject]
    faults = [
        f"{group[0].name} has {len(group)} rows. Tell them apart in a column lesion, modality, rater or scan."
        for group in _grouped(named, _identity)
        if len(group) > 1
    ]
    for group in _grouped((row for row in named if not row.problem), lambda row: (row.subject.casefold(),)):
        if len(spellings := dict.fromkeys(row.subject for row in group)) > 1:
            faults.append(f"The subjects {listed(spellings)} differ only in case. Spell each patient in one way.")
    return faults


def _identity(row: Row) -> Hashable:
    return row.subject, row.lesion, row.modality, row.rater, row.scan


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[tuple[Row, ...]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return [tuple(group) for group in groups.values()]


def _checked(typed: Row, digest_of: Callable[[Path], str]) -> tuple[Row, dict[str, str]]:
    """The row with its digest or its problem, and the digests of its files by their paths as typed."""
    row = replace(typed, image=_full(typed.image), mask=_full(typed.mask))
    if row.problem:
        return row, {}
    try:
        check_files(row.image, row.mask)
        image, mask = digest_of(row.image), digest_of(row.mask)
    except (InputError, OSError) as error:
        return replace(row, problem=str(error)), {str(typed.image): "unread", str(typed.mask): "unread"}
    checked = replace(row, digest=f"{image} {mask} {row.label!r}", image_digest=image)
    return checked, {str(typed.image): image, str(typed.mask): mask}
