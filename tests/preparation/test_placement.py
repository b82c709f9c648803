"""Scans that do and do not line up with the one that has the mask."""

import numpy as np
import pandas as pd
import pytest
from anatomy import GRID, INSIDE, MASK, POINTS, in_lesion, motion_of, moved, prepared, row, scan
from scipy.ndimage import binary_erosion

from habitome import check_cohort, fit_habitats
from habitome.imaging import Volume
from habitome.imaging.geometry import transformed

MOTION = motion_of((6, -5, 4), 5)
T2 = scan("MR_T2")
NOISE = Volume(np.random.default_rng(1).random(GRID.shape), GRID)


def assert_back_in_place(result, modality, tolerance):
    truth = scan(modality).array[INSIDE]
    assert np.abs(in_lesion(result, f"A_{modality}") - truth).mean() < tolerance * truth.mean()


@pytest.mark.parametrize(
    ("motion", "mask"),
    [(MOTION, None), (MOTION, MASK), (MOTION, moved(MASK, MOTION)), (motion_of((150, -80, 300), 6), None)],
    ids=["no mask", "the reference's mask", "its own mask", "another session"],
)
def test_a_moved_sequence_comes_back(tmp_path, motion, mask):
    rows = row(tmp_path, "MR_T1"), row(tmp_path, "MR_T2", moved(T2, motion), mask)
    result = prepared(*rows, skip="bias,normalise")
    assert_back_in_place(result, "MR_T2", 0.015)
    assert result.table["turned_degrees"][1] == pytest.approx(5.5, abs=1.2)


@pytest.mark.parametrize("mask", [None, MASK])
def test_aligned_scans_are_not_touched(tmp_path, mask):
    rows = row(tmp_path, "CT"), row(tmp_path, "MR_T2", mask=mask), row(tmp_path, "PET", mask=mask)
    result = prepared(*rows, skip="bias,normalise")
    assert not result.table["moved_mm"].any()
    assert_back_in_place(result, "MR_T2", 1e-6)


def test_a_registration_that_fails_leaves_the_lesion_out_unless_it_is_switched_off(tmp_path):
    rows = row(tmp_path, "MR_T1"), row(tmp_path, "MR_T2", NOISE, None)
    (failure,) = prepared(*rows).failures
    assert "MR_T2 scan does not line up with the MR_T1, and could not be registered" in failure.cause
    assert not prepared(*rows, skip="bias,register").failures


def test_pet_goes_with_its_ct_and_never_by_its_own_intensities(tmp_path):
    mr, pet = row(tmp_path, "MR_T1"), row(tmp_path, "PET", moved(scan("PET"), MOTION), None)
    assert not prepared(mr, pet).table["moved_mm"].any()
    ct = row(tmp_path, "CT", moved(scan("CT"), MOTION), None)
    assert_back_in_place(prepared(mr, ct, pet, modality="PET,MR_T1"), "PET", 0.03)


def test_mr_is_registered_to_the_ct_of_a_pet_that_has_the_mask(tmp_path):
    rows = row(tmp_path, "PET"), row(tmp_path, "CT", mask=None), row(tmp_path, "MR_T2", moved(T2, MOTION), None)
    assert_back_in_place(prepared(*rows, skip="bias,normalise"), "MR_T2", 0.02)


def test_masks_mend_a_pet_or_show_that_it_cannot_be_mended(tmp_path):
    ct, shift = row(tmp_path, "CT"), motion_of((10, 0, -5))
    assert_back_in_place(prepared(ct, row(tmp_path, "PET", moved(scan("PET"), shift), moved(MASK, shift))), "PET", 1e-3)
    hot_spot = Volume((binary_erosion(INSIDE) & (POINTS[..., 0] > 8)).astype(np.uint8), GRID)
    part = prepared(ct, row(tmp_path, "PET", mask=hot_spot))
    assert not part.table["moved_mm"].any()
    assert not part.failures
    elsewhere = row(tmp_path, "PET", mask=moved(hot_spot, motion_of((-30, 10, 0))))
    assert "masks lie in different places" in prepared(ct, elsewhere).failures[0].cause


def test_check_shows_a_moved_scan_and_its_habitats_overlay_its_own_file(tmp_path):
    elsewhere = moved(scan("MR_T1"), MOTION)
    manifest = pd.DataFrame([row(tmp_path, "MR_T2"), row(tmp_path, "MR_T1", elsewhere, None)])
    options = {"skip": "bias", "jobs": 1, "keep": tmp_path / "kept"}
    checked = check_cohort(manifest, **options)
    assert "The MR_T1 scan was moved by" in checked.summary()
    true_distance = np.linalg.norm(transformed(MOTION, POINTS[INSIDE]) - POINTS[INSIDE], axis=1).mean()
    assert checked.effects["moved_mm"][1] == pytest.approx(true_distance, abs=0.3)
    assert list(checked.unmoved) == ["A, MR_T1"]
    maps = fit_habitats(manifest, intensity=True, habitats=2, stability=False, **options).maps
    np.testing.assert_allclose(maps["A"].grid.affine, elsewhere.grid.affine, atol=1e-4)
    assert np.mean((maps["A"].array > 0) == INSIDE) > 0.9995
    np.testing.assert_array_equal(maps["A_MR_T2"].array > 0, INSIDE)
