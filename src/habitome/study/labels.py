"""One lesion's habitats under every fold's model. It runs as a task, so it imports little."""

from collections.abc import Sequence

import numpy as np

from habitome.habitats.model import HabitatModel
from habitome.habitats.summaries import Summary
from habitome.preparation import Scans
from habitome.regions.habitat_maps import HabitatMaps


def label_under_each(
    scans: Scans,
    summaries: Sequence[Summary],
    models: Sequence[HabitatModel],
    summary_of: Sequence[int],
) -> HabitatMaps:
    """`summary_of` says which of the `summaries` each model reads."""
    boxes, rows = scans.mosaic.boxes, []
    for model, number in zip(models, summary_of, strict=True):
        labels = model.label(summaries[number])
        rows.append(np.concatenate([labels[box][scans.mask[box]] for box in boxes]))
    return HabitatMaps(tuple(scans.mosaic.volumes(scans.mask)), np.array(rows, np.uint8))
