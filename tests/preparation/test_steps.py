import numpy as np
import pytest
from screened_lesions import changed, lesion, stored

from habitome import InputError
from habitome.imaging import Grid, Volume
from habitome.preparation import Preparation, ScanFiles, prepare


def normalised(folder, image, mask, modality="MR"):
    row = stored(folder, "a", image, mask)
    return prepare(ScanFiles(row["image"], row["mask"], modality=modality), Preparation(normalise=True))


def test_normalising_undoes_gain_and_offset_and_ignores_the_field_of_view(tmp_path):
    image, mask = (np.pad(each.array, 6, mode="edge") for each in lesion())
    wider = np.pad(image * 3.7 + 40, 9, constant_values=9000), np.pad(mask, 9)
    first, second = (
        normalised(tmp_path, *(Volume(array, Grid(array.shape)) for array in pair)).lesion_values()
        for pair in ((image, mask), wider)
    )
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_ct_is_left_alone_and_a_flat_scan_is_refused(tmp_path):
    image, mask = lesion()
    np.testing.assert_array_equal(normalised(tmp_path, image, mask, "CT").lesion_values(), image.array[mask.array > 0])
    with pytest.raises(InputError, match="flat"):
        normalised(tmp_path, changed(image, np.zeros_like), mask)
    with pytest.raises(InputError, match="spacing"):
        Preparation(0)
