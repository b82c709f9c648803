import tarfile

import numpy as np
import pytest
from pydicom import uid
from scan_files import SECRETS, dataset, enhanced, placed, saved_series, slices, voxels

from habitome import InputError
from habitome.imaging.lesion import cut_lesion, open_pair
from habitome.imaging.masks import read_region
from habitome.imaging.regular import on_regular_grid
from habitome.imaging.sources import open_source

IMAGE, MASK = voxels()
HALF_LIFE = 6586.2
USUAL = {
    "Modality": "PT",
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 80,
    "PatientSize": 1.8,
    "SeriesDate": "20250301",
    "SeriesTime": "110000",
    "AcquisitionDate": "20250301",
    "AcquisitionTime": "110200",
    "ActualFrameDuration": 600_000,
}
TRACER = {"RadionuclideTotalDose": 4e8, "RadionuclideHalfLife": HALF_LIFE, "RadiopharmaceuticalStartTime": "100000"}


def pet(private=(), **fields):
    tracer = TRACER | {name: fields.pop(name) for name in list(fields) if name.startswith("Radio")}
    headers = slices(IMAGE, **USUAL | fields, RadiopharmaceuticalInformationSequence=[dataset(**tracer)])
    for header in headers:
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # private fields then have no type
        for field in private:
            header.add_new(*field)
    return headers


def after(seconds, half_life=HALF_LIFE):
    """SUV for 1 Bq/ml, that long after the injection."""
    return 80_000 / (4e8 * 2 ** (-seconds / half_life))


def mean_over(start):
    """The same for a frame of ten minutes that is not corrected for decay, by averaging the decay."""
    return 1 / np.mean(1 / after(start + np.arange(0.05, 600, 0.1)))


PHILIPS, GE = (0x70530010, "LO", "Philips PET Private Group"), (0x00090010, "LO", "GEMS_PETD_01")
MIDNIGHT = {"SeriesTime": "003000", "AcquisitionTime": "003200", "RadiopharmaceuticalStartTime": "233000"}
STAMP = "RadiopharmaceuticalStartDateTime"
# The masses are worked out by hand for 80 kg and 180 cm.
MASSES = {
    "LBM": (64.296296, 56.365432),
    "LBMJAMES128": (62.716049, 56.365432),
    "LBMJANMA": (61.731410, 50.092264),
    "IBW": (77.68, 70.98),
}
CONVERTED = {
    "start": ({}, after(3600)),
    "injection": ({"DecayCorrection": "ADMIN", "RadiopharmaceuticalStartTime": None}, after(0)),
    "no correction": ({"DecayCorrection": "NONE"}, mean_over(3720)),
    "grams": ({"PatientWeight": 80_000}, after(3600)),
    "MBq": ({"RadionuclideTotalDose": 400}, after(3600)),
    "date and time first": ({STAMP: "20250301103000.00"}, after(1800)),
    "date without time": ({STAMP: "20250301"}, after(3600)),
    "other zone": ({STAMP: "20250301090000+0000", "TimezoneOffsetFromUTC": "+0100"}, after(3600)),
    "dates shifted apart": ({STAMP: "19991224100000"}, after(3600)),
    "midnight": (MIDNIGHT, after(3600)),
    "midnight with dates": (MIDNIGHT | {STAMP: "20250228233000"}, after(3600)),
    "midnight within the scan": (
        MIDNIGHT | {"SeriesTime": "235900", "SeriesDate": None, "AcquisitionDate": None},
        after(29 * 60),
    ),
    "scan starts first": ({"RadiopharmaceuticalStartTime": "110010"}, after(-10)),
    "zirconium": ({STAMP: "20250226110000", "RadionuclideHalfLife": 282_240}, after(3 * 86_400, 282_240)),
    "later series": ({"SeriesTime": "150000", "FrameReferenceTime": 400_000}, mean_over(3720 - 400)),
    "series of the next day": (
        {"SeriesDate": "20250302", "SeriesTime": "080000", "FrameReferenceTime": 400_000},
        mean_over(3720 - 400),
    ),
    "GE": ({"private": [GE, (0x0009100D, "DT", "20250301105000.00")]}, after(3000)),
    "GE without creator": ({"private": [(0x0009100D, "DT", "20250301105000.000")]}, after(3000)),
    "not GE": ({"private": [(0x00090010, "LO", "OTHER"), (0x0009100D, "DT", "20250301105000")]}, after(3600)),
    "SUV": ({"Units": "GML", "PatientWeight": None}, 1),
    "SUV by weight": ({"Units": "GML", "SUVType": "BW"}, 1),
    "surface": ({"Units": "CM2ML"}, 80_000 / 19_964.21),
    "height in cm": ({"Units": "CM2ML", "PatientSize": 180}, 80_000 / 19_964.21),
    "counts to SUV": ({"Units": "CNTS", "private": [PHILIPS, (0x70531000, "DS", 5e-4), (0x70531009, "DS", 3)]}, 5e-4),
    "counts to Bq/ml": ({"Units": "CNTS", "private": [(0x70531000, "DS", 0), (0x70531009, "DS", 3)]}, 3 * after(3600)),
    **{
        f"{kind} {sex}": ({"Units": "GML", "SUVType": kind, "PatientSex": sex}, 80 / mass)
        for kind, (man, woman) in MASSES.items()
        for sex, mass in (("M", man), ("F", woman), ("O", (man + woman) / 2))
    },
}


def assert_converts(headers, folder, factors):
    scan = open_source(saved_series(headers, folder))
    converted = scan.in_suv()
    assert converted.units == "SUV"
    np.testing.assert_allclose(list(converted.planes(range(7))), IMAGE * np.reshape(factors, (-1, 1, 1)), rtol=2e-6)
    assert np.array_equal(list(scan.planes(range(7))), IMAGE)


@pytest.mark.parametrize("case", CONVERTED)
def test_every_way_to_store_a_pet(tmp_path, case):
    fields, factor = CONVERTED[case]
    assert_converts(pet(**fields), tmp_path, factor)


def test_each_bed_position_has_its_own_decay(tmp_path):
    headers = pet(DecayCorrection="NONE")
    for z, header in enumerate(headers):
        header.AcquisitionTime = f"11{5 * z:02}00"
    assert_converts(headers, tmp_path, [mean_over(3600 + 300 * z) for z in range(7)])


def test_a_series_time_is_compared_with_the_first_bed_position(tmp_path):
    headers = pet(SeriesTime="112500")
    for z, header in enumerate(headers):
        header.AcquisitionTime, header.FrameReferenceTime = f"11{5 * z:02}00", 300_000 * z + 300_000
    assert_converts(headers, tmp_path, mean_over(3300))


def test_enhanced_pet(tmp_path):
    header = enhanced(pet(RadionuclideTotalDose=400, DecayCorrected="YES", DecayCorrectionDateTime="20250301104000"))
    del header.Units, header.DecayCorrection
    units = dataset(CodeValue="Bq/ml", CodingSchemeDesignator="UCUM")
    for z, groups in enumerate(header.PerFrameFunctionalGroupsSequence):
        line = {"RealWorldValueSlope": 1.0, "RealWorldValueIntercept": -1000.0 - z}
        groups.RealWorldValueMappingSequence = [dataset(MeasurementUnitsCodeSequence=[units], **line)]
    assert_converts([header], tmp_path, after(2400))


REFUSED = {
    "no weight": {"PatientWeight": 0},
    "no dose": {"RadionuclideTotalDose": None},
    "no half-life": {"RadionuclideHalfLife": None},
    "no time of injection": {"RadiopharmaceuticalStartTime": None},
    "no time of acquisition": {"DecayCorrection": "NONE", "AcquisitionTime": None},
    "no frame duration": {"DecayCorrection": "NONE", "ActualFrameDuration": None},
    "FrameReferenceTime": {"SeriesTime": "150000"},
    "DecayCorrection": {"DecayCorrection": None},
    "injection lies after the scan": {"RadiopharmaceuticalStartTime": "120000"},
    "day of injection": {"RadionuclideHalfLife": 282_240},
    "in counts, with no factor": {"Units": "CNTS"},
    "in proportional counts/s": {"Units": "PROPCPS"},
    "units are not stated": {"Units": None},
    "no height": {"Units": "CM2ML", "PatientSize": None},
    "no sex": {"Units": "GML", "SUVType": "LBM", "PatientSex": None},
    "SUVType": {"Units": "GML", "SUVType": "BSA"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_pet_that_cannot_be_converted_says_why(tmp_path, cause):
    scan = open_source(saved_series(pet(**REFUSED[cause]), tmp_path))
    with pytest.raises(InputError, match=f"cannot be converted to SUV: .*{cause}") as refused:
        scan.in_suv()
    assert not any(secret in str(refused.value) for secret in (*SECRETS, "20250301"))


def test_only_pet_offers_suv(tmp_path):
    assert open_source(saved_series(slices(IMAGE), tmp_path)).in_suv is None


@pytest.mark.parametrize("converted_first", [False, True])
def test_an_uneven_tilted_pet_converts_before_or_after_it_is_made_regular(tmp_path, converted_first):
    headers = pet()
    headers[6].ImagePositionPatient[2] += 2.5
    for header in headers:
        header.ImagePositionPatient[1] += (header.ImagePositionPatient[2] - 100) / 5
    scan, marks = open_pair(saved_series(headers, tmp_path), placed(MASK))
    region = read_region(marks, None, scan)
    converted = scan.in_suv() if converted_first else on_regular_grid(scan, region)[0].in_suv()
    own, suv = (cut_lesion(each, region, 5, 0) for each in (scan, converted))
    np.testing.assert_allclose(suv.image.array, own.image.array * after(3600), atol=1e-7)
    assert (suv.units, suv.notes) == ("SUV", own.notes)


def test_the_ibsi_reference_objects(shared, tmp_path):
    with tarfile.open(shared / "suv" / "objects.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = sorted(tmp_path.glob("DRO_*"))
    assert len(folders) == 12
    for folder in folders:
        scan, marks = open_pair(folder / "PT", folder / "mask" / "DRO_mask.nii.gz")
        lesion = cut_lesion(scan.in_suv(), read_region(marks, None, scan), 0, 0)
        values = np.percentile(lesion.image.array[lesion.mask], (0, 50, 100))
        expected, decimals = ([0.189, 0.985, 3.977], 3) if folder.name == "DRO_2_3" else ([0.2, 1, 4], 2)
        assert values.round(decimals).tolist() == expected, folder.name
