"""Makes pyradiomics_params.npz: PyRadiomics' own maps of a synthetic lesion, under several parameter files.

Run it with PyRadiomics 3.0.1 installed: `python validation/pyradiomics_params.py`.
tests/maps/test_parameters.py rebuilds each case from the stored arrays and compares every stored value.
"""

import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

SHAPE = (12, 22, 24)
KEPT_VOXELS = 12
PAPER = {"resampledPixelSpacing": [1, 1, 1], "interpolator": "sitkBSpline"}
FEW = {
    "firstorder": ["Mean", "Energy", "TotalEnergy", "Entropy"],
    "glcm": ["Contrast", "Idn"],
    "glszm": ["ZoneEntropy"],
}


def case(setting, voxel=None, *, spacing=(0.8, 0.8, 2.5), turn=0.0, mask_from=0, classes=FEW, types=None):
    params = {"setting": setting, "voxelSetting": {"voxelBatch": 1, **(voxel or {})}, "featureClass": classes}
    params |= {"imageType": types} if types else {}
    return {"params": params, "spacing": spacing, "turn": turn, "mask_from": mask_from}


EVERY_CLASS = dict.fromkeys(["firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm"])
CASES = {
    **{
        f"R{radius}B{width}": case({**PAPER, "binWidth": width}, {"kernelRadius": radius}, classes=EVERY_CLASS)
        for radius in (1, 3)
        for width in (12, 25)
    },
    "on voxel centres": case(PAPER, spacing=(1, 1, 3)),
    "between voxels": case({"resampledPixelSpacing": [2, 2, 2], "interpolator": "sitkLinear"}, spacing=(1, 1, 2)),
    "oblique": case(PAPER, turn=0.3),
    "oblique on voxel centres": case(PAPER, spacing=(1, 1, 3), turn=0.2),
    "cropped mask": case(PAPER, mask_from=3),
    "normalised": case(
        {**PAPER, "normalize": True, "normalizeScale": 100, "removeOutliers": 1.5, "voxelArrayShift": 300}
    ),
    "resegmented": case({**PAPER, "resegmentRange": [40, 130], "binCount": 16}),
    "resegmented by sigma": case({"resegmentRange": [-1.5, 1], "resegmentMode": "sigma"}),
    "resegmented by maximum": case({"resegmentRange": [0.4], "resegmentMode": "relative"}),
    "in slices": case({"resampledPixelSpacing": [1, 1, 0], "force2D": True}, {"kernelRadius": 2}),
    "coronal": case({"force2D": True, "force2Ddimension": 1}),
    "distances": case({"distances": [1, 2], "gldm_a": 1}, {"kernelRadius": 2}, classes=EVERY_CLASS),
    "asymmetric": case({"symmetricalGLCM": False}, {"kernelRadius": 2}, classes=EVERY_CLASS),
    "weighted": case({"weightingNorm": "euclidean"}, classes=EVERY_CLASS),
    "filtered": case({}, types={"Original": {}, "Wavelet": {}, "LoG": {"sigma": [2.0]}, "Square": {}, "Gradient": {}}),
    "unmasked": case({**PAPER, "padDistance": 1}, {"kernelRadius": 3, "maskedKernel": False}),
    "unmasked and cropped": case({"preCrop": True, "padDistance": 1}, {"kernelRadius": 2, "maskedKernel": False}),
}


def lesion():
    z, y, x = np.indices(SHAPE)
    mask = ((z - 5.4) / 1.9) ** 2 + ((y - 11) / 5) ** 2 + ((x - 11.3) / 4.5) ** 2 < 1
    image = 60 * mask + 30 * np.sin(x / 2) * np.cos(y / 3) + np.random.default_rng(0).normal(20, 25, SHAPE)
    return image.astype(np.int16), mask.astype(np.uint8)


def write_files(image, mask, case, folder):
    """The two arrays as NIfTI files with the case's geometry."""
    pair = [sitk.GetImageFromArray(array) for array in (image, mask)]
    for volume in pair:
        volume.SetSpacing(case["spacing"])
        volume.SetOrigin((-31.7, 12.25, 103.1))
        volume.SetDirection(sitk.VersorTransform((1, 2, 2), case["turn"]).GetMatrix())
    first = case["mask_from"]
    paths = [str(Path(folder, name)) for name in ("image.nii", "mask.nii")]
    sitk.WriteImage(pair[0], paths[0])
    sitk.WriteImage(pair[1][first:, first:, first:], paths[1])
    return paths


def main():
    from radiomics import featureextractor, setVerbosity

    setVerbosity(logging.ERROR)
    image, mask = lesion()
    stored, index = {"image": image, "mask": mask}, {}
    for name, one in CASES.items():
        extractor = featureextractor.RadiomicsFeatureExtractor(one["params"])
        extractor.settings["initValue"] = -1e30
        with tempfile.TemporaryDirectory() as folder:
            maps = extractor.execute(*write_files(image, mask, one, folder), voxelBased=True)
        maps = {feature: volume for feature, volume in maps.items() if not feature.startswith("diagnostics_")}
        mean = maps["original_firstorder_Mean"]
        voxels = np.argwhere(sitk.GetArrayViewFromImage(mean) != -1e30)
        kept = voxels[np.linspace(0, len(voxels) - 1, KEPT_VOXELS).astype(int)]
        points = [mean.TransformIndexToPhysicalPoint(voxel[::-1].tolist()) for voxel in kept]
        index[name] = {**one, "features": list(maps), "voxels": len(voxels), "points": points}
        values = np.array([sitk.GetArrayFromImage(volume)[tuple(voxels.T)] for volume in maps.values()])
        stored[name] = np.array([sitk.GetArrayFromImage(volume)[tuple(kept.T)] for volume in maps.values()])
        stored[f"{name} means"] = np.nanmean(values, axis=1)  # so that every voxel counts
    np.savez_compressed(Path(__file__).with_suffix(".npz"), cases=json.dumps(index), **stored)


if __name__ == "__main__":
    main()
