"""A scale for weighted MR, whose units are arbitrary: no signal is 0, and the body's bright tissue
is 1000.
"""

from dataclasses import dataclass, replace

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging.geometry import Grid, Volume
from habitome.imaging.resampling import sample
from habitome.preparation.bias import log_bias_field, why_not_correctable
from habitome.preparation.body import BRIGHT_PERCENTILE, Body

BRIGHT_VALUE = 1000.0
NORMALISED = "normalised"
NORMALISED_TO_LESION = "normalised to the lesion"


@dataclass(frozen=True, eq=False)
class Correction:
    """What is done to a scan's values. The phases of one series share one.

    The signal above `zero` is divided by the bias field, if there is one. A signal of `span` then
    becomes 1000.
    """

    zero: float = 0.0
    log_field: Volume | None = None
    span: float | None = None
    units: str | None = None
    notes: tuple[str, ...] = ()

    def field_on(self, grid: Grid) -> Array:
        if self.log_field is None:
            return np.ones(grid.shape, np.float32)
        field: Array = np.exp(sample(self.log_field, grid, interpolator="linear").array)
        return field

    def applied(self, image: Volume) -> Volume:
        if self.log_field is None and self.span is None:
            return image
        signal = (image.array.astype(float) - self.zero) / self.field_on(image.grid)
        values = signal + self.zero if self.span is None else signal / self.span * BRIGHT_VALUE
        return Volume(values.astype(np.float32), image.grid)


def correction_from(body: Body, name: str, *, bias: bool, normalise: bool) -> Correction:
    """Nothing is clipped.

    The scale starts at the zero. A low percentile in its place would follow how much air and bone a
    scan shows.
    """
    correction = Correction(body.zero)
    if bias and (obstacle := why_not_correctable(body)):
        correction = replace(
            correction, notes=(f"The bias field was not corrected, because {obstacle}.",)
        )
    elif bias:
        correction = replace(correction, log_field=log_bias_field(body))
    if not normalise:
        return correction
    tissue = correction.applied(body.image).array[body.tissue]
    span = float(np.percentile(tissue, BRIGHT_PERCENTILE)) - body.zero if tissue.size else 0.0
    if span <= 0:
        raise InputError(f"{name} shows no signal, so it cannot be normalised. Check it.")
    return replace(
        correction, span=span, units=NORMALISED_TO_LESION if body.blanked else NORMALISED
    )
