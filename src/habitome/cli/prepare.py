from typing import Any

from habitome.cli import options


@options.cohort_command()
def command(manifest: options.Manifest, output: options.Output, **shared: Any) -> None:
    """Write the scans as they are analysed.

    They are in their units, registered, corrected and resampled. Other commands take the folder as
    a manifest.
    """
    from habitome.cohort.exporting import PreparedCohort, prepare_cohort

    PreparedCohort.require_free(output)
    options.finish(prepare_cohort(manifest, **shared), output)
