"""All that a study does with scans: prepare them, screen and fit habitats in each fold, and label every lesion."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import pandas as pd

from habitome.cohort import Cohort, CohortOptions, Failure, Manifest, failure_table, first_rows, open_cohort
from habitome.errors import listed
from habitome.habitats import Habitats, apply_model
from habitome.habitats.fitting import check_choices
from habitome.learning import Division, Fold, Patients, Validation
from habitome.screening import Screen, ScreenOptions
from habitome.study.folds import FoldHabitats, fit_folds

UNUSABLE = "no usable lesion"


@dataclass(frozen=True)
class ImagingOptions:
    """How scans are prepared and screened, and the number of habitats if it is fixed."""

    cohort: CohortOptions
    screen: ScreenOptions
    habitats: int | None

    def __post_init__(self) -> None:
        check_choices(self.habitats, "kmeans")

    def to_json(self) -> dict[str, object]:
        reading = {"label": self.cohort.label}
        return reading | {"habitats": self.habitats, "screen": asdict(self.screen)}


@dataclass(frozen=True, eq=False)
class Imaging:
    """The `division` of the patients whose scans load, each fold's habitats, and the final fit's two stages."""

    division: Division
    folds: Mapping[Fold, FoldHabitats]
    screen: Screen
    habitats: Habitats
    failures: pd.DataFrame


def describe_cohort(manifest: Manifest, patients: Patients, validation: Validation, options: ImagingOptions) -> Imaging:
    enrolled = manifest.only(patients.subjects).by_subject()
    twins = list(enrolled.shared_images())
    planned = validation.divide(patients, twins)  # this refuses before any scan is loaded
    preparation = options.cohort.preparation_for(enrolled.only(planned.final.train))
    with open_cohort(enrolled, preparation, options.cohort) as cohort:
        if patients.excluded:
            cohort.say_once(f"Left out for want of a scan, an outcome, a split or a site: {listed(patients.excluded)}.")
        usable = _usable(cohort, preparation.analysed)
        division = validation.divide(patients.only(usable, UNUSABLE), twins)
        screen, fitted = fit_folds(cohort, division.folds, options.screen, options.habitats)
        final = apply_model(cohort, fitted[0].model, recipe=fitted[0].candidates, seed=options.screen.seed)
    # A lesion that the final model would refuse as a new patient's, for its intensities say, is not judged either.
    labelled = final.features[["subject", "lesion"]]
    fitted = [replace(each, lesions=each.lesions.merge(labelled)) for each in fitted]
    failures = failure_table([*cohort.unusable.values(), *screen.failures, *final.failures])
    # The screen never met the training patients who have no usable lesion, but its report must name them.
    unscreened = set(planned.final.train) - usable
    unreadable = [failure for failure in cohort.unusable.values() if failure.subject in unscreened]
    screen = replace(screen, failures=(*unreadable, *screen.failures))
    return Imaging(division, dict(zip(division.folds, fitted, strict=True)), screen, final, failures)


def _usable(cohort: Cohort, modalities: Sequence[str]) -> set[str]:
    """The patients with a lesion that loads in every modality."""
    usable = set()
    for lesion in cohort.manifest.lesions():
        rows = first_rows(lesion, modalities)
        if all(row in cohort.profiles for row in rows):
            usable.add(rows[0].subject)
        elif rows[0] not in lesion:  # it lacks a modality; rows that do not load were announced already
            cohort.say_once(f"Left out: {Failure(rows[0].subject, rows[0].lesion, rows[0].problem)}")
    return usable
