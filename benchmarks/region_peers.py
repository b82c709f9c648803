"""The peers of `habitome features`, set up as favourably as we know. Each gives a function that measures one lesion.

As a program: `python region_peers.py PEER IMAGE MASK` prints the best CPU seconds for 107 and for 1,130 features.
"""

import logging
import os
import sys
import time

os.environ.update(NUMBA_NUM_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PICTOLOGICS_DISABLE_WARMUP="1")

SIGMAS = [1.0, 2.0, 3.0]


def parameters(filtered):
    types = {"Original": {}, "Wavelet": {}, "LoG": {"sigma": SIGMAS}} if filtered else {"Original": {}}
    classes = {name: [] for name in ("shape", "firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm")}
    return {"imageType": types, "featureClass": classes, "setting": {"binWidth": 25, "additionalInfo": False}}


def best_cpu_time(function, most_calls=30):
    """After a first call, which may compile. Calls are not repeated once three seconds have been spent."""
    function()
    times = []
    while len(times) < most_calls and sum(times) < 3:
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def pyradiomics(image, mask, filtered):
    import SimpleITK as sitk
    from radiomics.featureextractor import RadiomicsFeatureExtractor

    logging.disable(logging.WARNING)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    extractor, image, mask = (
        RadiomicsFeatureExtractor(parameters(filtered)),
        sitk.ReadImage(image),
        sitk.ReadImage(mask),
    )
    return lambda: extractor.execute(image, mask)


def pictologics(image, mask, filtered):
    """Its functions are called directly, which is quicker than its pipeline. It has no MCC, and merges directions."""
    from dataclasses import replace

    import numpy as np
    from pictologics import load_image
    from pictologics.features._utils import compute_nonzero_bbox
    from pictologics.features.intensity import calculate_intensity_features
    from pictologics.features.morphology import calculate_morphology_features
    from pictologics.features.texture import calculate_all_texture_features
    from pictologics.filters import laplacian_of_gaussian, wavelet_transform
    from pictologics.preprocessing import discretise_image

    scan, outline = np.ascontiguousarray(load_image(image).array), load_image(mask)
    outline = replace(outline, array=np.ascontiguousarray(outline.array > 0, np.uint8))
    box = compute_nonzero_bbox(outline.array)
    marks = np.ascontiguousarray(outline.array[box])
    near = np.ascontiguousarray(
        scan[tuple(slice(side.start - 3, side.stop + 3) for side in box)]
    )  # enough for wavelets
    inside, families = marks > 0, ("glcm", "glrlm", "glszm", "ngtdm", "ngldm")

    def features(array, box=box):
        array = np.ascontiguousarray(array[box])
        values = array[inside]
        calculate_intensity_features(values)
        levels = discretise_image(array, "FBS", roi_mask=marks, bin_width=25, min_val=float(values.min()))
        calculate_all_texture_features(levels, marks, int(np.ptp(values) // 25) + 1, families=families)

    def measure():
        calculate_morphology_features(outline)
        features(scan)
        for sigma in SIGMAS if filtered else ():
            features(laplacian_of_gaussian(scan, sigma, spacing_mm=(1.0, 1.0, 1.0)))
        for letters in ("LLL", "LLH", "LHL", "LHH", "HLL", "HLH", "HHL", "HHH") if filtered else ():
            features(wavelet_transform(near, "coif1", 1, letters, use_parallel=False), np.s_[3:-3, 3:-3, 3:-3])

    return measure


if __name__ == "__main__":
    peer, *files = sys.argv[1:]
    setup = {"PyRadiomics": pyradiomics, "pictologics": pictologics}[peer]
    print(*(best_cpu_time(setup(*files, filtered)) for filtered in (False, True)))
