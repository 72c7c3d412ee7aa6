"""Files that are read in place are checked first, and compressed batches are planned for."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather

import streampca
from streampca.io.readers.ipc_sizes import unpacked_bytes
from tests.helpers import assert_exact, at_the_least_budget, sample, spawn

DATA = sample(60, 3)
TABLE = pa.table(list(DATA.T), list("abc"))


def flip(name, before, at):
    content = bytearray(Path(name).read_bytes())
    content[content.index(before) + at] ^= 16
    Path(name).write_bytes(content)


@pytest.mark.parametrize("damaged", ["X", "w"])
def test_a_flipped_bit_in_an_npz(damaged):
    arrays = {"X": DATA, "w": np.arange(1.0, 61)}
    np.savez("a.npz", **arrays)
    assert_exact(streampca.fit("a.npz", dataset="X"), DATA)
    flip("a.npz", arrays[damaged][5].tobytes(), 1)
    with pytest.raises(streampca.InputError, match="corrupt: Bad CRC"):
        streampca.fit("a.npz", dataset="X", weights="w", ddof=0)


WORDS = pa.array(["x", "y", "z"] * 20)
COLUMNS = {
    "text": (WORDS, [0, 1, 2, 3]),
    "a dictionary": (WORDS.dictionary_encode(), [0, 1, 2, 3]),
    "its indices": (WORDS.dictionary_encode(), [0, 1, 2, 0, 1, 2]),
    "lists": (pa.array(sample(60, 13).tolist()), [0, 13, 26]),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_a_damaged_offset_in_arrow(case):
    column, offsets = COLUMNS[case]
    table = TABLE.append_column("g", column)
    with pa.ipc.new_stream("a.arrows", table.schema) as writer:
        writer.write_table(table)
    flip("a.arrows", np.int32(offsets).tobytes(), 7)
    done = spawn(f"reduce a.arrows -k 2 -o s.parquet {'' if case == 'lists' else '--carry g'}")
    assert (done.returncode, "truncated or corrupt" in done.stderr) == (2, True)


@pytest.mark.parametrize("writer", ["file", "stream", "polars"])
def test_the_unpacked_sizes_are_those_that_arrow_then_holds(writer):
    rows = 5000
    columns = {
        "null": pa.nulls(rows),
        "view": pa.array(["a longer text than twelve bytes"] * rows, pa.string_view()),
        "codes": pa.array(["x", "y"] * (rows // 2)).dictionary_encode(),
        "lists": pa.array([[1.0, None, 3.0]] * rows),
        "pairs": pa.array([{"p": 1, "q": "r"}] * rows),
        "plain": np.zeros(rows),
    }
    table, file = pa.table(columns), io.BytesIO()
    if writer == "polars":
        pl.from_arrow(table).write_ipc(file, compression="zstd")
    else:
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with getattr(pa.ipc, f"new_{writer}")(file, table.schema, options=options) as own:
            own.write_table(table)
    stored = (pa.ipc.open_stream if writer == "stream" else pa.ipc.open_file)(file.getvalue())
    stored = stored.read_all()
    held = [each.get_total_buffer_size() for each in stored.columns]
    assert unpacked_bytes(file, stored.schema) == pytest.approx(held, rel=0, abs=128)


@pytest.mark.slow
@pytest.mark.parametrize("carried", ["", "--carry note"])
def test_a_long_compressed_batch_stays_in_the_budget(carried):
    rows = 1_000_000
    columns = {f"x{n}": np.arange(float(rows)) % (n + 2) for n in range(20)}
    table = pa.table({**columns, "note": pa.repeat("x" * 300, rows)})
    feather.write_feather(table, "a.arrow", "zstd", chunksize=rows)
    peak, _ = at_the_least_budget(f"reduce a.arrow -k 2 -o s.parquet {carried}")
    assert carried or peak < table.nbytes
