"""These are the arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from streampca.cli.options import flag_of

InputPaths = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="HDF5, h5ad, NetCDF, MATLAB, Zarr, .npy, Parquet or CSV: paths, quoted globs, or "
        "@FILE with one a line. Stacked by rows.",
    ),
]
ModelFile = Annotated[str, Argument(metavar="MODEL", help="A model file.")]
ArrayOutput = Annotated[
    str,
    Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Ends in .zarr, .h5, .nc, .npy, .parquet or .csv. With {stem} in its name, one for "
        "each input.",
    ),
]
ModelOutput = Annotated[str, Option("-o", "--output", metavar="MODEL", help="The model to write.")]
RequiredComponents = Annotated[str, flag_of("n_components")]
