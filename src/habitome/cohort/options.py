"""The keywords that every cohort stage takes."""

from dataclasses import dataclass
from pathlib import Path

from habitome.cohort.manifest import Manifest, ManifestSource, read_manifest
from habitome.errors import InputError
from habitome.parallel import thread_count
from habitome.preparation import Preparation


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """How a cohort is read, prepared and run.

    Parameters
    ----------
    spacing : the voxel size to resample to, in mm. Default 1.
    normalise : put each scan's intensities on one scale.
    label : the lesion's number or name, in masks that hold several.
    encoding : the text encoding of the tables, if it is misjudged.
    jobs : the cores to use. Default: all.
    scheduler : the address of a Dask scheduler to run the lesions on.
    keep : a folder for finished steps, from which a later run resumes.
    """

    spacing: float | None = None
    normalise: bool = False
    label: str | int | None = None
    encoding: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    keep: str | Path | None = None

    def __post_init__(self) -> None:
        thread_count(self.jobs)

    def read_manifest(self, source: ManifestSource) -> Manifest:
        return read_manifest(source, encoding=self.encoding, label=self.label)

    def preparation(self, saved: Preparation | None = None) -> Preparation:
        """What the keywords ask for. A screen or a model brings its own, which they must not contradict."""
        if saved is None:
            return Preparation(1.0 if self.spacing is None else self.spacing, self.normalise)
        if self.spacing not in (None, saved.spacing) or (self.normalise and not saved.normalise):
            raise InputError(
                f"The saved features are for {saved.spacing:g} mm, {'' if saved.normalise else 'not '}normalised. "
                "Leave out --spacing and --normalise, or screen and fit again with them."
            )
        return saved
