"""A channel computed from other modalities of the lesion, such as a subtraction."""

from collections.abc import Sequence
from dataclasses import replace

from habitome.errors import InputError
from habitome.imaging.geometry import Volume
from habitome.imaging.resampling import sample
from habitome.preparation.formula import Formula
from habitome.preparation.prepared import Prepared
from habitome.preparation.scans import reference_of, require_lined_up

RATIO = "ratio"


def derive(name: str, formula: Formula, operands: Sequence[Prepared]) -> Prepared:
    """The formula on the voxels of one operand.

    `operands` are in the order of `formula.operands`.
    """
    if len(units := {operand.foci[0].units for operand in operands} - {None}) > 1:
        raise InputError(
            f"{formula} mixes {' and '.join(sorted(map(str, units)))}. Derive it from one series."
        )
    base = reference_of(operands)
    notes = tuple(note for operand in operands for note in operand.notes)
    notes += tuple(
        note for operand in operands for note in require_lined_up(base.foci, base, operand)
    )
    foci = []
    for focus in base.foci:
        grid = focus.image.grid
        sources = (operand.focus_under(grid).image for operand in operands)
        images = [(image if image.grid == grid else sample(image, grid)).array for image in sources]
        values = formula.evaluate(dict(zip(formula.operands, images, strict=True)), focus.mask)
        derived_units = RATIO if formula.denominator else focus.units
        foci.append(replace(focus, image=Volume(values, grid), units=derived_units, notes=notes))
    return Prepared(tuple(foci), name, base.placement)
