"""The last steps for a lesion under a cohort's model: its pictures, and the agreement with its retest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from habitome.arrays import Array
from habitome.habitats.dice import mean_dice
from habitome.habitats.division import divide
from habitome.habitats.model import HabitatModel
from habitome.habitats.pictures import Pictures, pictures_of
from habitome.habitats.recipe import Channel
from habitome.habitats.summaries import Summary, summarise
from habitome.preparation import Rescan, Scans, retest_scans


@dataclass(frozen=True, eq=False)
class RetestSummary:
    """The retest as a new patient would be summarised. It depends on no model.

    Supervoxel `first[i]` of the first scan and `second[i]` of the retest, both from 0, share `voxels[i]` voxels.
    """

    summary: Summary
    first: Array
    second: Array
    voxels: Array


def paint_supervoxels(scans: Scans, supervoxels: Array, labels: Array, shown: bool) -> Pictures:
    """`labels` has each supervoxel's habitat."""
    return pictures_of(scans, np.insert(labels, 0, 0)[supervoxels], shown)


def summarise_retest(
    scans: Scans,
    supervoxels: Array,
    rescans: Sequence[Rescan | None],
    channels: Sequence[Channel],
    seed: int,
    jobs: int,
) -> RetestSummary:
    retest = retest_scans(scans, rescans, seed)
    redivided = divide(retest)
    count = np.int64(redivided.max())
    pair_codes = (supervoxels[scans.mask] - 1) * count + redivided[scans.mask] - 1
    pairs, voxels = np.unique(pair_codes, return_counts=True)
    first, second = np.divmod(pairs, count)
    return RetestSummary(summarise(retest, redivided, channels, jobs), first, second, voxels)


def retest_dice(labels: Array, retest: RetestSummary, model: HabitatModel) -> float:
    return mean_dice(labels[retest.first], model.label(retest.summary)[retest.second], voxels=retest.voxels)
