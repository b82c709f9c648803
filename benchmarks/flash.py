"""flash-radiomics, set up as favourably as we know: on the CPU, with only the features asked for.

As a program: `python flash.py IMAGE MASK RADIUS BIN_WIDTH OUTPUT.h5 NAME...`, on all cores.
"""

import logging
import sys

from flash_radiomics.featureextractor import RadiomicsFeatureExtractor


def extractor(names, **settings):
    logging.disable(logging.WARNING)
    by_class = {}
    for name in names:
        _, feature_class, feature = name.split("_")
        by_class.setdefault(feature_class, []).append(feature)
    made = RadiomicsFeatureExtractor(backend="cpu", **settings)
    made.disableAllFeatures()
    made.enableFeaturesByName(**by_class)
    return made


def maps_on_one_core(image, mask, names, radius, bin_width):
    """The maps in memory, without the HDF5 file that `execute` always writes."""
    made = extractor(names, kernelRadius=radius, binWidth=bin_width, num_threads=1)
    maps = made.extract_from_preprocessed(made.preprocess_case(image, mask, label=1, spatialMode=True))
    computed = {name for name in maps if name.startswith("original_")}
    if computed != set(names):
        raise RuntimeError(f"flash-radiomics computed other features: {computed ^ set(names)}")


if __name__ == "__main__":
    image, mask, radius, bin_width, output, *names = sys.argv[1:]
    made = extractor(names, kernelRadius=int(radius), binWidth=float(bin_width))
    made.execute(image, mask, spatialMode=True, output_hdf5_path=output)
