"""Files that a release wrote must open whole in every later one. A folder holds one format version: never edit it."""

import json
from pathlib import Path

import pandas as pd
import pytest

from habitome.habitats.model import read_model
from habitome.screening import read_precise
from habitome.study.model import read_study_model

VERSIONS = [file.parent for file in Path(__file__).parent.glob("*/precise.json")]
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def assert_nothing_is_lost(read, file):
    stored, again = json.loads(file.read_bytes()), json.loads(json.dumps(read))
    (preparation,) = again.get("recipe", again).pop("preparation").values()
    before = stored["recipe"].pop("preparation") if "recipe" in stored else stored
    assert (preparation["spacing"], bool(preparation["steps"])) == (before["spacing"], before["normalise"])
    del again["format_version"]
    assert again == {key: stored[key] for key in again}


def test_precise_features(folder):
    precise = read_precise(folder / "precise.json")
    assert len(precise.features) == 41
    assert_nothing_is_lost(precise.to_json(), folder / "precise.json")


def test_habitat_model(folder):
    model = read_model(folder / "habitat-model.json")
    assert model.count == 3
    assert_nothing_is_lost(model.to_json(), folder / "habitat-model.json")


def test_study_model_gives_the_same_risks(folder, tmp_path):
    model = read_study_model(folder / "study-model.json")
    predictors, risks = (pd.read_csv(folder / name, index_col="subject") for name in ("predictors.csv", "risks.csv"))
    pd.testing.assert_frame_equal(model.predict(predictors), risks, rtol=1e-12)
    (tmp_path / "model.json").write_text(json.dumps(model.to_json()))
    pd.testing.assert_frame_equal(read_study_model(tmp_path).predict(predictors), risks, rtol=1e-12)
    stored = json.loads((folder / "study-model.json").read_bytes())
    for name, risk in stored["risks"].items():
        (intercept, *terms) = model.coefficients.query("model == @name").to_dict("records")
        assert (intercept["coefficient"], intercept["penalty"]) == (risk["intercept"], risk["penalty"])
        for key in ("coefficient", "centre", "scale", "fill"):
            assert [term[key] for term in terms] == [term[key] for term in risk["terms"]], name
