from pathlib import Path
from typing import Annotated

import typer

from habitome.cli import options


def command(
    image: Annotated[
        Path,
        typer.Argument(
            metavar="IMAGE", help="NIfTI, NRRD or MetaImage file, or a folder of DICOM slices."
        ),
    ],
    mask: Annotated[
        Path,
        typer.Argument(
            metavar="MASK", help="The lesion, in any of these or as RTSTRUCT or DICOM-SEG."
        ),
    ],
    output: options.Output,
    radius: Annotated[
        int | None,
        typer.Option(metavar="N", help="Voxels from a kernel's centre to its faces.  [default: 1]"),
    ] = None,
    bin_width: Annotated[
        float | None,
        typer.Option(metavar="WIDTH", help="Width of a grey level.  [default: 25; 0.25 for SUV]"),
    ] = None,
    bin_count: options.BinCount = None,
    features: options.Features = None,
    filters: options.Filters = None,
    spacing: Annotated[
        float | None,
        typer.Option(metavar="MM", help="Resample to cubic voxels of this size first."),
    ] = None,
    label: options.Label = None,
    suv: Annotated[bool, typer.Option("--suv/--no-suv", help="Convert a DICOM PET to SUV.")] = True,
    masked_kernel: Annotated[
        bool | None,
        typer.Option(
            "--masked-kernel/--unmasked-kernel",
            help="Whether kernels hold only the lesion's voxels.  [default: masked]",
        ),
    ] = None,
    plane: Annotated[
        int | None,
        typer.Option(
            metavar="AXIS", help="Use 2-D kernels, flat along this axis: 0 (slices), 1 or 2."
        ),
    ] = None,
    intensity_shift: options.IntensityShift = None,
    params: options.Params = None,
    full_grid: Annotated[
        bool, typer.Option("--full-grid", help="Cover the whole scan, not only the lesion.")
    ] = False,
    jobs: options.Jobs = None,
) -> None:
    """Map radiomics features over one lesion, voxel by voxel."""
    from habitome.maps import FeatureMaps, feature_maps

    FeatureMaps.require_free(output)
    maps = feature_maps(
        image,
        mask,
        radius=radius,
        bin_width=bin_width,
        bin_count=bin_count,
        features=features,
        filters=filters,
        masked_kernel=masked_kernel,
        plane=plane,
        intensity_shift=intensity_shift,
        spacing=spacing,
        label=label,
        suv=suv,
        params=params,
        jobs=jobs,
    )
    typer.echo(f"{maps}\nMaps: {maps.save(output, full_grid)}")
