"""The cases that fail today, which are expected to. Mending a fault takes it off the list."""

from tests.combinations.doors import DOORS, PATH, ROW_LABELS


def narrows_an_arrow_table(door, job, verb):
    """An Arrow table in memory cannot give a range of columns that is narrower than itself."""
    kind = door.removesuffix(" of vectors")
    is_lazy = kind in ("Polars lazy", "Arrow reader", "Arrow dataset", "DuckDB")
    is_held = kind in ("Polars", "Arrow table", "Arrow array") or (is_lazy and "labelled" in verb)
    jobs = ("pearson", "batches") + ("regressed",) * (door not in ("Polars", "Arrow table"))
    return is_held and job in jobs


def calibrates_on_some_rows(door, job, verb):
    """`calibrate` reads which rows of a file it selected after it has deleted that record."""
    is_stored = PATH in DOORS[door].has or door in ("h5py dataset", "zarr array")
    selects = job == "pearson" or (job == "selected" and ROW_LABELS in DOORS[door].has)
    return verb == "calibrate" and is_stored and selects


def carries_decimal_commas(door, job, verb):
    """A label of numbers with decimal commas goes to the scores as text."""
    is_read_back = {"regressed": ["inverse"], "selected": ["reduce", "command", "transform", "run"]}
    return door == "CSV in a dialect" and verb in is_read_back.get(job, ())


def carries_to_a_data_array(door, job, verb):
    """A labelled `DataArray` lacks a computed label that `carry` names."""
    is_xarray = door.startswith(("DataArray", "Dataset", "cube"))
    return is_xarray and (job, verb) == ("cells", "Model.transform labelled")


def prefers_numbers(door, job, verb):
    """Of a pandas frame's vectors and numbers, the numbers are taken where a file is refused."""
    return door in ("pandas", "Dask frame") and job == "vectors beside numbers"


FAULTS = [
    narrows_an_arrow_table,
    calibrates_on_some_rows,
    carries_decimal_commas,
    carries_to_a_data_array,
    prefers_numbers,
]
