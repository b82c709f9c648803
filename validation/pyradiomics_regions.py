"""Makes pyradiomics_regions.npz: PyRadiomics' own region features of synthetic lesions, under many settings.

Run it with PyRadiomics 3.0.1 installed: `python validation/pyradiomics_regions.py [COUNT FILE]`.
COUNT adds that many random combinations of the settings. tests/regions/test_parameter_files.py compares every value.
"""

import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import SimpleITK as sitk

CLASSES = dict.fromkeys(["shape", "firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm"])
FEW = {"firstorder": ["Mean", "Minimum", "Entropy"], "glcm": ["Contrast"], "glszm": ["ZoneEntropy"]}
POINTWISE = {name: {} for name in ("Square", "SquareRoot", "Logarithm", "Exponential", "Gradient")}
FILTERS = {"Wavelet": {}, "LoG": {"sigma": [1, 2.5]}, **POINTWISE}
FLAT = {"shape2D": None, "firstorder": ["TotalEnergy"], "glrlm": None}


def case(setting=None, types=None, classes=CLASSES, **scan):
    params = {"setting": setting or {}, "imageType": types or {"Original": {}}, "featureClass": classes}
    return {"params": {name: section for name, section in params.items() if section}, "scan": scan}


CASES = {
    "distances": case({"distances": [1, 3]}),
    "only far neighbours": case({"distances": [2], "force2D": True, "force2Ddimension": 2}),
    "asymmetric": case({"symmetricalGLCM": False}),
    "tolerance": case({"gldm_a": 2, "binWidth": 10}),
    **{norm: case({"weightingNorm": norm}) for norm in ("manhattan", "euclidean", "infinity", "no_weighting")},
    "all at once": case({"distances": [1, 2], "symmetricalGLCM": False, "weightingNorm": "euclidean", "gldm_a": 1}),
    "many levels": case({"binWidth": 0.4}, classes={**FEW, "glrlm": None}, dtype="float64"),
    "edges of single precision": case({"binWidth": 0.1}, classes=FEW, dtype="float32", rounded=0.1, gain=0.02),
    "edges of a count": case({"binCount": 50}, classes=FEW),
    "flat": case({"binCount": 8}, gain=0),
    "specks": case(share=0.03),
    "ragged": case(share=0.5),
    "redundant": case(
        classes={
            "shape": ["Compactness1", "Compactness2", "SphericalDisproportion"],
            "firstorder": ["StandardDeviation"],
        }
    ),
    "shape cut by resegmentation": case({"resegmentRange": [130, 400]}),
    "resegmented by sigma": case({"resegmentRange": [-1, 1], "resegmentMode": "sigma"}, FILTERS, FEW, dtype="float32"),
    **{f"filters of {dtype}": case({}, FILTERS, FEW, dtype=dtype) for dtype in ("int16", "float32", "float64")},
    "filters at the border": case({}, FILTERS, FEW, border=True),
    "filters without padding": case({"preCrop": True, "padDistance": 0}, FILTERS, FEW),
    "filters after resampling": case(
        {"resampledPixelSpacing": [1.5, 1.5, 0], "normalize": True, "binCount": 16}, FILTERS, FEW
    ),
    "filters in a plane": case({"force2D": True, "force2Ddimension": 1}, FILTERS, FEW),
    "settings of one type": case({}, {"Original": {"binWidth": 5}, "Wavelet": {"binCount": 8, "force2D": True}}, FEW),
    "further levels": case({}, {"Wavelet": {"level": 2, "start_level": 1}}, FEW, border=True),
    **{name: case({"wavelet": name}, {"Wavelet": {}}, FEW, dtype="float32") for name in ("haar", "db3", "bior1.3")},
    "gradient per voxel": case({}, {"Gradient": {"gradientUseSpacing": False}}, FEW),
    "a sigma too large": case({}, {"LoG": {"sigma": [2.0, 30.0]}}, FEW),
    "one slice": case({"force2D": True}, classes=None, slices=1, share=0.8),
    "one slice, in 3-D": case(slices=1),
    "a 2-D image": case({"resampledPixelSpacing": [1, 1]}, {"Original": {}, **FILTERS}, {**FEW, **FLAT}, flat=True),
    "layers": case({"label_channel": 1, "label": 2}, classes=FEW, layers=True),
}


def write_files(scan, folder):
    """A lesion in noise, with the changes that `scan` names."""
    random = np.random.RandomState(scan.get("seed", 0))
    z, y, x = np.indices((11, 19, 22))
    mask = ((z - 5.4) / 3.2) ** 2 + ((y - 9) / 5) ** 2 + ((x - 11.3 + z / 3) / 6.5) ** 2 < 1
    image = 60 * mask + 30 * np.sin(x / 2) * np.cos(y / 3) + random.normal(20, 25, mask.shape)
    image = np.round(image * scan.get("gain", 1) / scan.get("rounded", 0.001)) * scan.get("rounded", 0.001)
    mask &= (random.random_sample(mask.shape) < scan.get("share", 1)) & (z == 5 if "slices" in scan else True)
    part = (5,) if scan.get("flat") else np.s_[4:, :12, 7:] if scan.get("border") else ()
    image, mask = image.astype(scan.get("dtype", "int16"))[part], mask.astype(np.uint8)[part]
    if scan.get("layers"):
        mask = np.stack([2 * np.roll(mask, 3, axis=2), 2 * mask], axis=-1)
    paths = [str(Path(folder, name)) for name in ("image.nrrd", "mask.nrrd")]
    for array, path in zip((image, mask), paths, strict=True):
        volume = sitk.GetImageFromArray(array)
        volume.SetSpacing((0.75, 0.875, 1.25)[: image.ndim])
        sitk.WriteImage(volume, path)
    return paths


def random_case(seed):
    random = np.random.default_rng(seed)
    named = [one for name, one in CASES.items() if not {"flat", "layers", "gain"} & one["scan"].keys()]
    parts = [named[place] for place in random.choice(len(named), 3)]
    setting = {name: value for part in parts for name, value in part["params"].get("setting", {}).items()}
    scan = {name: value for part in parts for name, value in part["scan"].items()}
    setting["binWidth"] = max(setting.get("binWidth", 25), 5)
    return case(setting, {"Original": {}, **parts[0]["params"]["imageType"]}, **scan, seed=seed)


def main(count=0, file=Path(__file__).with_suffix(".npz")):  # noqa: B008
    from radiomics import featureextractor, setVerbosity

    setVerbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    index, stored = {}, {}
    for name, one in {**CASES, **{f"random {seed}": random_case(seed) for seed in range(int(count))}}.items():
        extractor = featureextractor.RadiomicsFeatureExtractor(one["params"], additionalInfo=False)
        with tempfile.TemporaryDirectory() as folder:
            try:
                features = extractor.execute(*write_files(one["scan"], folder))
            except ValueError as refusal:
                print(f"{name}: {refusal}")
                continue
        index[name], stored[name] = {**one, "features": list(features)}, np.array(list(features.values()), float)
    np.savez_compressed(file, cases=json.dumps(index), **stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
