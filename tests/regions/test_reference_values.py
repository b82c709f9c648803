"""PyRadiomics' own values for real scans, and the IBSI's."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from habitome import region_features

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "region-features"
CASES = json.loads((FOLDER / "cases.json").read_text()) if FOLDER.is_dir() else [{"values": "absent"}]

pytestmark = pytest.mark.compiled


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["values"])
def test_a_parameter_file_gives_the_values_of_pyradiomics(shared, tmp_path, case):
    (tmp_path / "params.yaml").write_text(yaml.dump(case["params"], sort_keys=False))
    features = region_features(shared / case["image"], shared / case["mask"], params=tmp_path / "params.yaml", jobs=1)
    expected = pd.read_csv(FOLDER / case["values"], index_col="feature")["value"]
    assert features.index.tolist() == expected.index.tolist()
    tolerance = np.where(expected.index.str.match("original_(?!glcm_MCC)"), 1e-6, 1e-5)
    errors = (features - expected).abs() / (1 + expected.abs())
    assert errors[~(errors <= tolerance)].to_dict() == {}


@pytest.mark.parametrize(
    ("configuration", "files", "settings"),
    [
        ("digital_phantom", "voxel-maps/ibsi_digital_phantom/", {"bin_width": 1}),
        ("config_C", "region-features/ibsi/lung_2mm_", {"bin_width": 25, "resegment": (-1000, 400)}),
        (
            "config_D",
            "region-features/ibsi/lung_2mm_",
            {"bin_count": 32, "resegment": (-3, 3), "resegment_mode": "sigma"},
        ),
    ],
)
def test_the_defaults_meet_the_ibsi(shared, configuration, files, settings):
    table = pd.read_csv(FOLDER / "ibsi" / "reference.csv", index_col="feature").query("configuration == @configuration")
    features = region_features(shared / f"{files}image.nii.gz", shared / f"{files}mask.nii.gz", **settings)
    ours = features[table.index] - table["add_to_reference"]
    to_three_digits = ours.map(lambda value: float(f"{value:.3g}"))
    passes = np.where(
        table["tolerance"] > 0,
        (ours - table["reference"]).abs() <= table["tolerance"],
        to_three_digits == table["reference"],
    )
    assert len(table) == 102
    assert ours[~passes].to_dict() == {}
