import json

import pytest
from screened_lesions import CONTRAST, MEAN

from habitome import InputError
from habitome.preparation import Preparation, Steps
from habitome.screening import FeatureSet, PreciseFeatures, read_precise

BOTH = PreciseFeatures(
    {"CT": FeatureSet((MEAN, CONTRAST), {MEAN: 0.1}, 3, 12.0), "PET": FeatureSet((MEAN,), {}, 2, 0.25)},
    Preparation({"CT": Steps(("fill",), 1.0, "CT"), "PET": Steps(("suv",), 3.0, "PET")}, ("CT", "PET")),
)


def written(folder, content):
    (folder / "precise.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / "precise.json"


def test_a_list_survives_its_file_and_is_found_in_its_folder(tmp_path):
    assert read_precise(written(tmp_path, BOTH.to_json())) == BOTH == read_precise(tmp_path)


def test_a_bare_list_of_names_serves_any_modality(tmp_path):
    precise = read_precise(written(tmp_path, {"features": ["glcm_Contrast"]}))
    assert precise.of("CT") == precise.of("") == FeatureSet((CONTRAST,))


def test_an_edit_to_the_list_reaches_every_modality(tmp_path):
    precise = read_precise(written(tmp_path, BOTH.to_json() | {"features": [CONTRAST, "Median"]}))
    assert precise.of("CT").names == (CONTRAST, "original_firstorder_Median")
    assert precise.of("PET").names == ("original_firstorder_Median",)


def test_a_list_is_not_carried_to_another_modality():
    with pytest.raises(InputError, match="for CT and PET, not for MR"):
        BOTH.of("MR")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("subject,image", "Expecting value"),
        ({}, "no features"),
        ({"features": ["Meen"]}, "Meen"),
        ({"features": [MEAN], "format_version": 9}, "format is 9"),
        ({"features": [MEAN], "radius": 0}, "radius"),
        ({"features": [MEAN], "spacing": -1}, "spacing"),
        ({"features": [MEAN], "normalise": "true"}, "normalise must be true or false"),
        ({"features": [MEAN], "bin_width": float("nan")}, "bin_width must be a finite number"),
        ([MEAN], "JSON object"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"precise.json.*{cause}"):
        read_precise(written(tmp_path, content))
