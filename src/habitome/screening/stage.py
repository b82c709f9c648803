"""The screen of a cohort: each lesion on its own, then the medians."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from habitome.cohort import (
    CT_BIN_WIDTHS,
    Failure,
    Manifest,
    ManifestSource,
    Preparation,
    Row,
    Runner,
    Summary,
    Survey,
    Task,
    check_bin_width,
    default_bin_widths,
    modality_family,
    read_manifest,
    require_some,
    survey,
)
from habitome.errors import InputError
from habitome.results import Run
from habitome.screening.lesion import LesionSettings, screen_lesion
from habitome.screening.options import Names, ScreenOptions
from habitome.screening.result import Screen
from habitome.screening.verdict import Verdict


def screen(
    manifest: ManifestSource,
    *,
    protocol: str = "strict",
    threshold: float = 0.5,
    features: Names = None,
    include: Names = None,
    exclude: Names = None,
    radii: Sequence[int] = (1, 3),
    bin_widths: Sequence[float] | None = None,
    simulate_contours: bool = False,
    spacing: float = 1.0,
    normalise: bool = False,
    label: str | int | None = None,
    encoding: str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    keep: str | Path | None = None,
) -> Screen:
    """Find the voxel features that are precise in a cohort's scans.

    A feature is precise when the median over lesions of its ICC's lower limit reaches `threshold` in every
    experiment: a retest (the manifest's other scans, or a simulated one), the two `radii`, the two `bin_widths` and,
    with several raters or `simulate_contours`, other contours. Each modality is screened separately.

    `protocol` picks the verdict that is saved: "strict", or "prior2024" as published (Prior et al. 2024,
    doi:10.1148/ryai.230118). `features` narrows the screen; `include` and `exclude` overrule it, on record. The bin
    widths default to 12 and 25 for CT, and otherwise follow the cohort's intensities. Scans are resampled to `spacing`
    mm. Finished lesions are kept in the folder `keep`, from which a later run resumes.

    Returns a `Screen`, with `.table`, `.lesions`, `.precise` and `.save(folder)`.

    >>> import tempfile
    >>> from habitome.synthetic import write_cohort
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = screen(write_cohort(folder, 2), features="Mean,Kurtosis")
    >>> result.precise.features
    ('original_firstorder_Mean',)
    """
    options = ScreenOptions.checked(
        features=features,
        protocol=protocol,
        threshold=threshold,
        radii=radii,
        bin_widths=bin_widths,
        include=include,
        exclude=exclude,
        simulate_contours=simulate_contours,
        seed=seed,
    )
    preparation, runner = Preparation(spacing, normalise), Runner(jobs, scheduler, keep)
    cohort = read_manifest(manifest, encoding=encoding, label=label)
    return screen_cohort(cohort, runner, survey(cohort, runner, preparation), options, label=label)


def screen_cohort(
    manifest: Manifest, runner: Runner, found: Survey, options: ScreenOptions, *, label: str | int | None = None
) -> Screen:
    """`screen` on a cohort that has been read and surveyed. On kept lesions it costs little more than a median."""
    found = found.only(manifest.subjects)
    settings = {modality: _settings(found, modality, options, runner) for modality in manifest.modalities}
    tasks = [Task(rows, settings[rows[0].modality]) for rows in manifest.lesions(by_modality=True)]
    finished: dict[str, dict[tuple[Row, ...], Summary]] = {modality: {} for modality in sorted(settings)}
    failures = []
    for task, outcome in runner.map(screen_lesion, tasks, "Screening lesions"):
        modality = task.rows[0].modality
        if isinstance(outcome, Failure):
            failures.append(replace(outcome, cause=f"{modality}: {outcome.cause}") if len(settings) > 1 else outcome)
        else:
            finished[modality][task.rows] = outcome
    verdicts = tuple(Verdict.of(lesions, settings[name], options) for name, lesions in finished.items() if lesions)
    require_some(len(verdicts), failures)
    widths = {verdict.modality: verdict.settings.bin_widths for verdict in verdicts}
    record = asdict(options) | asdict(found.preparation) | {"bin_widths": widths, "label": label}
    notes = {row: profile.notes for row, profile in found.profiles.items() if profile.notes}
    return Screen(Run("screen", record, manifest.inputs), options, verdicts, tuple(failures), notes)


def _settings(found: Survey, modality: str, options: ScreenOptions, runner: Runner) -> LesionSettings:
    published = options.bin_widths is None and options.protocol == "prior2024"
    widths = options.bin_widths or (CT_BIN_WIDTHS if published else default_bin_widths(found, modality))
    if found.of(modality):
        if not (options.bin_widths or published or modality_family(modality) == "CT"):
            runner.say_once(f"Bin widths for {modality or 'these scans'}: {widths[0]:g} and {widths[1]:g}.")
        for width in widths:
            if warning := _width_warning(found, modality, width, refuse=not published):
                runner.say_once(warning)
    return LesionSettings(
        options.features, options.radii, widths, found.preparation, options.simulate_contours, options.seed
    )


def _width_warning(found: Survey, modality: str, width: float, *, refuse: bool) -> str:
    """The published protocol fixes its widths, so there a width that suits no lesion is a finding, not a mistake."""
    try:
        return check_bin_width(found, modality, width)
    except InputError as error:
        if refuse:
            raise InputError(f"{error} Set them with --bin-widths.") from None
        return str(error)
