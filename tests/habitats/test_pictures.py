"""The viewer's slices show the patient as a radiologist expects, however the scan is stored."""

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from habitome import fit_habitats


def two_foci(folder, spacing=(1, 1, 3), stored="LPS"):
    """A ball at the origin that is 60 HU brighter to the left and 30 behind or below, and a small one 90 mm above."""
    sides = [np.arange(-30, end, step) for end, step in zip((30, 30, 120), spacing, strict=True)]
    z, y, x = np.meshgrid(*sides[::-1], indexing="ij")
    mask = (x**2 + y**2 + z**2 < 14**2) | (x**2 + y**2 + (z - 90) ** 2 < 8**2)
    for name, array in {"image": 20 + 60 * (x > 0) + 30 * (y > 0 if spacing[2] > 1 else z < 0), "mask": mask}.items():
        image = sitk.GetImageFromArray(array.astype(np.int16))
        image.SetSpacing(spacing)
        image.SetOrigin((-30, -30, -30))
        sitk.WriteImage(sitk.DICOMOrient(image, stored), folder / f"{name}.nii")
    row = {"subject": "A", "modality": "CT", "image": folder / "image.nii", "mask": folder / "mask.nii"}
    return pd.DataFrame([row])


@pytest.mark.parametrize(
    ("spacing", "stored", "sides", "ends"),
    [((1, 1, 3), "LPS", "ALPR", "IS"), ((1, 1, 3), "SRA", "ALPR", "IS"), ((1, 3, 1), "RAS", "SLIR", "AP")],
)
def test_slices_are_the_scan_s_own_and_face_the_usual_way(spacing, stored, sides, ends, tmp_path):
    result = fit_habitats(two_foci(tmp_path, spacing, stored), intensity=True, habitats=4, stability=False, jobs=1)
    large, small = result.views["A"]
    assert "".join(large.sides) == sides
    assert large.positions == tuple(f"{ends[mm >= 0]}: {abs(mm)}.0 mm" for mm in range(-12, 13, 3))
    assert small.labels().any()
    scan, labels = large.scans[0], large.labels()[4]
    assert np.count_nonzero(labels) * large.pixel_mm**2 == pytest.approx(np.pi * 14**2, rel=0.08)
    near, far = (large.pixels // 2 + round(mm / large.pixel_mm) for mm in (-6, 6))
    quadrants = np.ix_([near, far], [near, far])
    values = scan.level + scan.width * (scan.windowed()[4][quadrants] / 255 - 0.5)
    np.testing.assert_allclose(values, [[20, 80], [50, 110]], atol=3)
    assert (scan.units, labels[quadrants].tolist()) == ("HU", [[1, 3], [2, 4]])
