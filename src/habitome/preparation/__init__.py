"""From a lesion's files to its `Scans`: each modality's steps, one grid, and a retest."""

from habitome.preparation.modality import matching_modalities, modality_family, modality_name, reference_first
from habitome.preparation.prepared import Prepared, ScanFiles, prepare
from habitome.preparation.retest import Rescan, retest_scans
from habitome.preparation.scans import Scans, on_one_grid
from habitome.preparation.steps import Preparation

__all__ = [
    "Preparation",
    "Prepared",
    "Rescan",
    "ScanFiles",
    "Scans",
    "matching_modalities",
    "modality_family",
    "modality_name",
    "on_one_grid",
    "prepare",
    "reference_first",
    "retest_scans",
]
