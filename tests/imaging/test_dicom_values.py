import struct

import numpy as np
import pytest
from pydicom import uid
from scan_files import SECRETS, dataset, enhanced, placed, saved_series, slices, voxels, whole

from habitome import InputError
from habitome.imaging import load_lesion
from habitome.imaging.sources import open_source
from habitome.imaging.stored import Acquisition

IMAGE, MASK = voxels()
STORED = IMAGE + 200


def series(stored=STORED, **fields):
    """Slices that hold `stored` as it is."""
    headers = slices(IMAGE)
    for header, plane in zip(headers, stored, strict=True):
        del header.RescaleSlope, header.RescaleIntercept
        header.set_pixel_data(plane.astype(np.int16 if stored.min() < 0 else np.uint16), "MONOCHROME2", 16)
        header.update(fields)
    return headers


def read(headers, folder):
    return load_lesion(saved_series(headers, folder), placed(MASK), margin=100)


def mapping(code, slope=None, intercept=0.0, ends=(), **fields):
    units = dataset(CodeValue=code, CodingSchemeDesignator="UCUM", CodeMeaning=SECRETS[0])
    item = dataset(MeasurementUnitsCodeSequence=[units], **fields)
    if slope:
        item.RealWorldValueSlope, item.RealWorldValueIntercept = slope, intercept
    for name, end in zip(("First", "Last"), ends, strict=False):
        item.add_new(f"RealWorldValue{name}ValueMapped", "US", end)
    return item


def mapped(*items, modality="MR", **fields):
    return {"Modality": modality, "RealWorldValueMappingSequence": list(items), **fields}


RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -7}
VALUES = {
    "mapping": (mapped(mapping("um2/s", 2.5, 1.0)), 2.5 * STORED + 1, "um2/s"),
    "mapping replaces rescale": (mapped(mapping("mm2/s", 1e-6), **RESCALE), 1e-6 * STORED, "mm2/s"),
    "mapping without units": (mapped(mapping("1", 1.5)), 1.5 * STORED, None),
    "mapping in rare units": (mapped(mapping("/min", 0.5)), 0.5 * STORED, "/min"),
    "mapping in pieces": (
        mapped(mapping("ms", 1.0, 0.0, (0, 99)), mapping("ms", 3.0, -200.0, (100, 600))),
        np.where(STORED < 100, STORED, 3 * STORED - 200),
        "ms",
    ),
    "mapping by table": (
        mapped(mapping("ms", ends=(0, 499), RealWorldValueLUTData=np.sqrt(np.arange(500)).tolist())),
        np.sqrt(STORED.astype(float)),
        "ms",
    ),
    "alternative mappings": (
        mapped(mapping("mg/ml", 0.1), mapping("[hnsf'U]", 1.0, -1024.0), modality="CT"),
        STORED - 1024,
        "HU",
    ),
    "iodine map": (mapped(mapping("mg/ml", 0.1), modality="CT", **RESCALE), 0.1 * STORED, "mg/ml"),
    "SPECT": (mapped(mapping("Bq/ml", 40.0), modality="NM"), 40 * STORED, "Bq/ml"),
    "PET keeps its Units": (
        mapped(mapping("g/ml{SUVbw}", 0.01), modality="PT", Units="BQML", **RESCALE),
        2 * STORED - 7,
        "Bq/ml",
    ),
    "dose": ({"Modality": "RTDOSE", "DoseUnits": "GY", "DoseGridScaling": 0.01}, 0.01 * STORED, "Gy"),
    "effective Z": ({"RescaleType": "Z_EFF", **RESCALE}, 2 * STORED - 7, "effective Z"),
    "derived, unspecified": ({"RescaleType": "US", "ImageType": ["DERIVED", "SECONDARY"]}, STORED, None),
    "original, unspecified": ({"RescaleType": "US", "ImageType": ["ORIGINAL", "PRIMARY"]}, STORED, "HU"),
    "free text": ({"RescaleType": SECRETS[0]}, STORED, None),
}


@pytest.mark.parametrize("case", VALUES)
def test_values_and_units(tmp_path, case):
    fields, expected, units = VALUES[case]
    lesion = read(series(**fields), tmp_path)
    np.testing.assert_allclose(lesion.image.array, expected, rtol=1e-12)
    assert lesion.units == units
    assert any("not stated to be in HU" in note for note in lesion.notes) == (lesion.modality == "CT" and units != "HU")


def test_each_frame_of_an_enhanced_object_has_its_own_mapping(tmp_path):
    header = enhanced(series(Modality="MR"))
    for z, groups in enumerate(header.PerFrameFunctionalGroupsSequence):
        groups.RealWorldValueMappingSequence = [mapping("ms", z + 1.0)]
    assert np.array_equal(read([header], tmp_path).image.array, STORED * np.arange(1, 8)[:, None, None])


def test_values_that_a_mapping_does_not_cover_are_left_out(tmp_path):
    lesion = read(series(**mapped(mapping("ms", 2.0, ends=(50, 4095)))), tmp_path)
    assert np.array_equal(whole(lesion), MASK & (STORED >= 50))


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(("stored", "start", "kind"), [(STORED, 20, "OW"), (STORED, 20, "US"), (IMAGE, -100, "OW")])
def test_a_modality_lut_holds_its_end_values_beyond_its_range(tmp_path, syntax, stored, start, kind):
    table = np.arange(250) ** 2
    item = dataset(ModalityLUTType="HU")
    item.add_new("LUTDescriptor", "SS" if start < 0 else "US", [250, start, 16])
    item.add_new("LUTData", kind, table.astype("<u2").tobytes() if kind == "OW" else table.tolist())
    headers = series(stored, ModalityLUTSequence=[item])
    for header in headers:
        header.file_meta.TransferSyntaxUID = syntax
    assert np.array_equal(read(headers, tmp_path).image.array, table[(stored - start).clip(0, 249)])


@pytest.mark.parametrize(
    ("fill", "stated"),
    [(-2000, [("SS", -2000)]), (-2000, [("US", 63536)]), (-1990, [("SS", -1900), ("SS", -2000)])],
)
def test_padding_is_left_out_and_counted(tmp_path, fill, stated):
    stored = IMAGE.copy()
    stored[:, :, :5] = fill
    headers = series(stored)
    for header in headers:
        for name, (kind, value) in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), stated, strict=False):
            header.add_new(name, kind, value)
    lesion = read(headers, tmp_path)
    assert np.array_equal(lesion.missing, stored == fill)
    assert np.array_equal(lesion.mask, MASK & (stored != fill))
    assert lesion.notes == ("Left out 23 voxels of the lesion with NaN, infinity or DICOM padding.",)


@pytest.mark.parametrize(("modality", "stored"), [("CT", IMAGE), ("MR", STORED)])
def test_a_padding_value_that_is_also_measured_marks_nothing(tmp_path, modality, stored):
    stored = stored.copy()
    stored[2, 4, 4:7] = 0
    headers = series(stored, Modality=modality)
    for header in headers:
        header.add_new("PixelPaddingValue", "US", 0)
    assert np.array_equal(read(headers, tmp_path).image.array, stored)


def test_a_series_in_two_units_is_refused(tmp_path):
    headers = series(Modality="PT", Units="BQML")
    headers[3].Units = "CNTS"
    with pytest.raises(InputError, match="different units: Bq/ml and counts"):
        read(headers, tmp_path)


@pytest.mark.parametrize(
    ("fields", "is_map"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"]}, False),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "T1", "NONE"]}, False),
        ({"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"]}, False),
        (mapped(mapping("1", 2.0), RescaleType="normalized"), False),
        ({"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}, True),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED"]}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "T1 MAP"]}, True),
        ({"RescaleType": "10^-3 mm^2/s"}, True),
        (mapped(mapping("ms", 2.0)), True),
    ],
)
def test_maps_are_told_from_weighted_mr(tmp_path, fields, is_map):
    assert open_source(saved_series(series(**{"Modality": "MR", **fields}), tmp_path)).quantitative == is_map


@pytest.mark.parametrize("form", ["explicit", "bytes", "enhanced"])
def test_philips_series_can_be_put_on_one_scale(tmp_path, form):
    headers = series(Modality="MR", RescaleSlope=3, RescaleIntercept=0)
    assert open_source(saved_series(headers, tmp_path / "other")).on_shared_scale is None
    owners = headers
    if form == "enhanced":
        headers, owners = [enhanced(headers)], [dataset() for _ in headers]
        for groups, owner in zip(headers[0].PerFrameFunctionalGroupsSequence, owners, strict=True):
            groups.private_block(0x2005, "Philips MR Imaging DD 005", create=True).add_new(0x0F, "SQ", [owner])
    for owner in owners:
        if form == "bytes":
            owner.add_new(0x2005100E, "UN", struct.pack("<f", 0.25))
        else:
            owner.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(0x0E, "FL", 0.25)
    scan = open_source(saved_series(headers, tmp_path / "philips"))
    assert np.array_equal(list(scan.planes(range(7))), 3 * STORED)
    np.testing.assert_allclose(list(scan.on_shared_scale().planes(range(7))), STORED / 0.25)


def test_the_acquisition_is_described(tmp_path):
    fields = {"Manufacturer": "SIEMENS", "ManufacturerModelName": "Skyra", "StationName": SECRETS[0]}
    headers = series(**fields, MagneticFieldStrength=15000, ConvolutionKernel=["Br40d", "3"], SequenceName="*tfl3d1")
    described = open_source(saved_series(headers, tmp_path)).acquisition
    assert described == Acquisition("SIEMENS", "Skyra", 4.0, 1.5, "Br40d 3", "*tfl3d1")
