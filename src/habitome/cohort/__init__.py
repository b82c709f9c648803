"""Manifests, and one function run over a cohort's lesions: in parallel, and resumably."""

from habitome.cohort.cohort import Cohort, open_cohort
from habitome.cohort.failures import Failure, failure_table
from habitome.cohort.intensities import (
    CT_BIN_WIDTHS,
    check_bin_width,
    default_bin_widths,
    require_one_scale,
)
from habitome.cohort.manifest import Manifest, ManifestSource, read_manifest
from habitome.cohort.options import CohortOptions
from habitome.cohort.profile import Profile
from habitome.cohort.rows import Row, first_rows
from habitome.cohort.tasks import Task

__all__ = [
    "CT_BIN_WIDTHS",
    "Cohort",
    "CohortOptions",
    "Failure",
    "Manifest",
    "ManifestSource",
    "Profile",
    "Row",
    "Task",
    "check_bin_width",
    "default_bin_widths",
    "failure_table",
    "first_rows",
    "open_cohort",
    "read_manifest",
    "require_one_scale",
]
