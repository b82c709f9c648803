"""Manifests, and one function run over a cohort's lesions: in parallel, and resumably."""

from habitome.cohort.intensities import (
    CT_BIN_WIDTHS,
    Profile,
    Survey,
    check_bin_width,
    default_bin_widths,
    require_one_scale,
    survey,
)
from habitome.cohort.kept import Summary
from habitome.cohort.manifest import Manifest, ManifestSource, Row, read_manifest
from habitome.cohort.modality import modality_family, modality_name
from habitome.cohort.preparation import Preparation, prepare
from habitome.cohort.runner import Failure, Runner, Task, failure_table, require_some

__all__ = [
    "CT_BIN_WIDTHS",
    "Failure",
    "Manifest",
    "ManifestSource",
    "Preparation",
    "Profile",
    "Row",
    "Runner",
    "Summary",
    "Survey",
    "Task",
    "check_bin_width",
    "default_bin_widths",
    "failure_table",
    "modality_family",
    "modality_name",
    "prepare",
    "read_manifest",
    "require_one_scale",
    "require_some",
    "survey",
]
