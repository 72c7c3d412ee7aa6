"""Outputs that the release wrote, one for each input, still count as finished."""

from pathlib import Path

import pyarrow.parquet
import pytest
import zarr

from tests.helpers import contents, succeed
from tests.released.cases import MAPPINGS, stored, unpack

# Of each command's outputs, in the order of their names.
INPUT_IDS = {
    "plain-{stem}.zarr": ["94c2e814724e9426", "94c2e814724e9426"],
    "stores-{stem}.h5": ["1e5c38cb61dbcdc4", "5f805e3af98c9f73"],
    "masked-{stem}.h5": ["b31db5a65a37e27b", "df19aa280abbbd2e"],
    "grouped-{stem}.nc": ["5a3693ed7cfd509d", "5a3693ed7cfd509d"],
    "judged-{stem}.zarr": ["21dbdb58f28f6585", "9389ef61153fb659"],
    "parsed-{stem}.parquet": ["135e8fb28ccdd127", "850ca3baaf7e21fb"],
    "lagged-{stem}.h5": ["882c2ed27e91aca9"],
    "rows-{stem}.h5": ["28832905e3143d35", "28832905e3143d35"],
}


def input_ids(output):
    def input_id(path):
        if path.suffix == ".zarr":
            return zarr.open_group(path, mode="r").attrs["input_id"]
        if path.suffix == ".parquet":
            return pyarrow.parquet.read_metadata(path).metadata[b"input_id"].decode()
        return stored(path)["@input_id"].astype(str).item()

    return [input_id(path) for path in sorted(Path().glob(output.format(stem="*")))]


@pytest.fixture(autouse=True)
def _released_files(_in_a_scratch_folder):
    unpack("models")
    unpack("scores")


@pytest.mark.parametrize("output", MAPPINGS)
def test_the_same_command_skips_every_output(output):
    before = contents()
    summary = succeed(f"{MAPPINGS[output]} -o {output}")
    assert (summary["outputs_skipped"], summary["rows_written"]) == (len(INPUT_IDS[output]), 0)
    assert contents() == before


@pytest.mark.parametrize("output", MAPPINGS)
def test_an_output_that_is_written_now_has_the_same_input_id(output):
    succeed(f"{MAPPINGS[output]} -o new-{output}")
    assert input_ids(f"new-{output}") == input_ids(output) == INPUT_IDS[output]
