"""Files to checked values: a scan and its mask, aligned in the patient and cut to the lesion."""

from habitome.imaging.geometry import Grid, Volume, bounding_box
from habitome.imaging.lesion import Lesion, canonical, load_lesion
from habitome.imaging.nifti import write_planes, write_volume
from habitome.imaging.resampling import resample, sample
from habitome.imaging.sources import Source, scan_digest

__all__ = [
    "Grid",
    "Lesion",
    "Source",
    "Volume",
    "bounding_box",
    "canonical",
    "load_lesion",
    "resample",
    "sample",
    "scan_digest",
    "write_planes",
    "write_volume",
]
