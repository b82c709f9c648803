"""Every stored PyRadiomics value."""

import json

import numpy as np
import pytest
import SimpleITK as sitk

import habitome
from habitome.texture import FEATURE_NAMES, Extractor, TextureSettings

pytestmark = pytest.mark.compiled


@pytest.mark.parametrize("case", ["brain1", "ibsi_digital_phantom", "ibsi_lung_ct_1mm", "sarcoma_008_ct"])
def test_pyradiomics_values(shared, case):
    folder = shared / "voxel-maps" / case
    image, mask = sitk.ReadImage(folder / "image.nii.gz"), sitk.ReadImage(folder / "mask.nii.gz")
    files = sorted(folder.glob("*.json"))
    assert len(files) >= 4
    for file in files:
        stored, reference = json.loads(file.read_text())["settings"], np.load(file.with_suffix(".npz"))
        settings = TextureSettings(
            radius=stored["kernelRadius"],
            bin_width=stored["binWidth"],
            masked_kernel=stored["maskedKernel"],
            plane=0 if stored["force2D"] else None,
        )
        names = list(reference["feature_names"])
        assert sorted(names) == sorted(FEATURE_NAMES)
        arrays = sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(mask) == 1
        found = Extractor(*arrays, settings, names, np.prod(image.GetSpacing())).values(reference["indices"])
        np.testing.assert_allclose(found.T, reference["values"], rtol=1e-6, atol=1e-6, err_msg=file.name)


def test_values_do_not_depend_on_the_number_of_threads():
    random = np.random.default_rng(0)
    image = random.normal(0, 40, (30, 40, 40))
    mask = random.random(image.shape) < 0.8
    one, three = (habitome.feature_maps(image, mask, jobs=jobs).values for jobs in (1, 3))
    np.testing.assert_array_equal(one, three)
