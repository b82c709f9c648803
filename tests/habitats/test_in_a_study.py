"""A study makes its habitats with the options of `habitats`."""

import inspect

import pytest

from habitome import fit_habitats, predict, run_study
from habitome.synthetic import write_cohort


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), 6, diameter=16).parent


def test_a_study_takes_every_option_of_a_cohorts_model():
    keywords = set(inspect.signature(fit_habitats).parameters) - set(inspect.signature(run_study).parameters)
    assert keywords == {"per_lesion"}


@pytest.mark.parametrize(
    "options", [{"intensity": True, "stability": False}, {"features": "Mean,glcm_Id", "radius": 2, "criterion": "bic"}]
)
def test_a_studys_final_habitats_are_those_of_the_same_options(cohort, options, tmp_path):
    alone = fit_habitats(cohort, keep=cohort / "kept", **options)
    options = {"habitat_features" if name == "features" else name: value for name, value in options.items()}
    study = run_study(cohort, cohort / "outcomes.csv", "recurrence", repeats=1, keep=cohort / "kept", **options)
    assert study.model.habitats.to_json() == alone.model.to_json()
    assert study.screen is None
    page = study.save(tmp_path).read_text("utf-8")
    assert alone.model.names[0] in page
    assert "We screened" not in page
    assert len(predict(cohort, tmp_path, keep=cohort / "kept").predictions) == 6


def test_saved_habitats_serve_every_fold(cohort):
    saved = fit_habitats(cohort, intensity=True, habitats=3, stability=False, keep=cohort / "kept").model
    study = run_study(cohort, cohort / "outcomes.csv", "recurrence", repeats=1, model=saved, keep=cohort / "kept")
    assert all(each.model.to_json() == saved.to_json() for each in study.fold_habitats.values())
