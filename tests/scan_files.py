"""Small scans and masks, written as hospitals and segmentation tools write them, by other libraries than ours."""

from copy import deepcopy
from itertools import permutations, product

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid

SHAPE = (7, 13, 15)
SPACING = (0.75, 1.25, 2.5)
ORIGIN = (-20.5, 31.25, 100.0)
SECRETS = ("Zebulon", "19470321", "MRN778899")
ORIENTATIONS = list(product(permutations(range(3)), product((False, True), repeat=3)))


def voxels():
    """A noisy image, and a lesion that no flip or turn maps onto itself."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[1:5, 3:9, 4:8] = 1
    mask[2:4, 3:5, 8:12] = 1
    mask[1, 8, 4] = 0
    return np.random.default_rng(0).integers(-200, 300, SHAPE).astype(np.int16), mask


def placed(array, spacing=SPACING, origin=ORIGIN, turn=0.0):
    image = sitk.GetImageFromArray(array, isVector=array.ndim == 4)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(sitk.VersorTransform((1, 2, 2), turn).GetMatrix())
    return image


def reoriented(image, order, flips):
    return sitk.Flip(sitk.PermuteAxes(image, order), flips)


def saved(image, path, compressed=True):
    sitk.WriteImage(image, str(path), compressed)
    return path


def whole(lesion):
    """A lesion's mask on the whole scan's grid."""
    mask = np.zeros(lesion.scan_grid.shape, np.uint8)
    mask[lesion.scan_grid.box_of(lesion.image.grid)] = lesion.mask
    return mask


def dataset(**fields):
    header = Dataset()
    header.update(fields)
    return header


def _of_patient(kind, **fields):
    header = dataset(
        SOPClassUID=kind,
        SOPInstanceUID=uid.generate_uid(),
        PatientName=f"{SECRETS[0]}^Quux",
        PatientBirthDate=SECRETS[1],
        PatientID=SECRETS[2],
        PatientSex="O",
        SeriesDescription=f"{SECRETS[0]} follow-up",
        StudyInstanceUID="1.2.3",
        StudyID="1",
        StudyDate="20200101",
        StudyTime="120000",
        AccessionNumber="1",
        FrameOfReferenceUID="1.2.3.9",
    )
    header.update(fields)
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return header


def slices(array, series=1, **fields):
    """One CT slice for each plane of `array`, each stored with an intercept of its own."""
    headers = []
    for index, plane in enumerate(array):
        header = _of_patient(
            uid.CTImageStorage,
            Modality="CT",
            SeriesInstanceUID=f"1.2.3.{series}",
            SeriesNumber=series,
            InstanceNumber=1,
            ImagePositionPatient=[*ORIGIN[:2], ORIGIN[2] + index * SPACING[2]],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[SPACING[1], SPACING[0]],
            SliceThickness=4,
            RescaleSlope=1,
            RescaleIntercept=-1000 - index,
        )
        header.set_pixel_data((plane + 1000 + index).astype(np.uint16), "MONOCHROME2", 16)
        header.update(fields)
        headers.append(header)
    return headers


def enhanced(headers):
    """The slices as the frames of one file."""
    together = deepcopy(headers[0])
    together.set_pixel_data(np.array([header.pixel_array for header in headers]), "MONOCHROME2", 16)
    together.PerFrameFunctionalGroupsSequence = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=header.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                dataset(RescaleSlope=header.get("RescaleSlope"), RescaleIntercept=header.get("RescaleIntercept"))
            ],
        )
        for header in headers
    ]
    return together


def saved_series(headers, folder):
    """Under names without an extension, whose order is not the slices'."""
    folder.mkdir(parents=True, exist_ok=True)
    for header, name in zip(headers, np.random.default_rng(1).permutation(len(headers)), strict=True):
        header.save_as(folder / f"IM{name}", enforce_file_format=True)
    return folder


def outline(z, rows, columns):
    """A closed contour in the patient, from fractional indices of the usual grid."""
    points = np.transpose([columns, rows, np.broadcast_to(z, len(rows))]) * SPACING + ORIGIN
    return dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(6).ravel().tolist())


def rectangle(z, top, bottom, left, right):
    """The contour around the voxels [top:bottom, left:right] of slice z."""
    return outline(z, np.array([top, top, bottom, bottom]) - 0.5, np.array([left, right, right, left]) - 0.5)


def saved_structures(structures, path, preamble=True, **fields):
    header = _of_patient(uid.RTStructureSetStorage, Modality="RTSTRUCT", SeriesInstanceUID="1.2.3.77", **fields)
    numbered = list(enumerate(structures.items(), 5))
    header.StructureSetROISequence = [dataset(ROINumber=number, ROIName=name) for number, (name, _) in numbered]
    header.ROIContourSequence = [dataset(ReferencedROINumber=n, ContourSequence=drawn) for n, (_, drawn) in numbered]
    if not preamble:
        del header.file_meta
    pydicom.dcmwrite(path, header, enforce_file_format=preamble, implicit_vr=not preamble)
    return path


def saved_segments(segments, sources, path, kind="BINARY"):
    import highdicom as hd
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")
    described = [hd.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(segments, 1)]
    layers = np.stack(list(segments.values()), axis=-1)
    made_by = dict.fromkeys(
        ["manufacturer", "manufacturer_model_name", "software_versions", "device_serial_number"], "1"
    )
    hd.seg.Segmentation(sources, layers, kind, described, hd.UID(), 9, hd.UID(), 1, **made_by).save_as(path)
    return path
