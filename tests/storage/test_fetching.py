"""Planned requests and direct reads give a file's own bytes, and few requests are made."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError
from streampca.engine.passes.summing import MergeTree
from streampca.sizes import SIZES
from streampca.storage import fetching, uncached
from streampca.storage.fetching import Extent, RangeFile, fetching_joined, lanes_for
from tests.helpers import assert_exact, before_call, bits, sample, write_hdf5, write_npy

BYTES = np.random.default_rng(0).integers(0, 256, 12 << 20, "u1")
SPANS = st.lists(st.integers(0, len(BYTES)), unique=True, max_size=16).map(
    lambda ends: list(zip(sorted(ends)[::2], sorted(ends)[1::2], strict=False))
)


class Shelf:
    """The little of a place that fetching uses, which also lists its requests."""

    most_requests, copies = 8, 1

    def __init__(self):
        self.requests = []

    def read_range(self, start, size, buffer=None):
        self.requests.append((start, size))
        return BYTES[start : start + size]


@given(SPANS, st.integers(1, 4), st.randoms())
def test_streams_are_read_in_any_interleaving_and_nothing_is_fetched_twice(spans, count, random):
    step = -(-len(spans) // count) or 1
    streams = [spans[at : at + step] for at in range(0, len(spans), step)]
    with RangeFile(shelf := Shelf(), len(BYTES), lanes_for(streams)) as file:
        while streams := [each for each in streams if each]:
            start, stop = (stream := random.choice(streams)).pop(0)
            middle = min(start + random.randint(1, 1 << 20), stop)
            stream[:0] = [(middle, stop)] * (middle < stop)
            file.seek(start)
            assert file.read(middle - start) == BYTES[start:middle].tobytes()
    ends = [end for start, size in sorted(shelf.requests) for end in (start, start + size)]
    assert ends == sorted(ends)


@given(
    st.lists(st.tuples(st.integers(0, len(BYTES) + 9), st.integers(0, 3 << 20)), max_size=6), SPANS
)
def test_reads_that_were_not_planned_are_right_too(reads, planned):
    with RangeFile(Shelf(), len(BYTES), lanes_for([planned])) as file:
        for start, size in reads:
            file.seek(start)
            assert file.read(size) + file.read(size) == BYTES[start:][: 2 * size].tobytes()


def test_near_extents_share_a_request():
    shelf = Shelf()
    extents = [Extent(shelf, 1500 * at, 1000) for at in [*range(0, 300, 2), *range(1, 300, 2)]]
    extents += [None, Extent(shelf, 5 << 20, 10), None]
    with fetching_joined(extents, shelf, 1000) as answers:
        for extent, answer in zip(extents, answers, strict=True):
            expected = extent and BYTES[extent.offset :][: extent.size].tobytes()
            assert expected == (answer if answer is None else answer.tobytes())
    assert len(shelf.requests) == 2


@pytest.mark.xdist_group("s3")
class TestInABucket:
    DATA = sample(20_000, 30)

    def parts(self, bucket):
        Path("parts").mkdir()
        for at, rows in enumerate(np.split(self.DATA, 20)):
            table = pa.table(list(rows.T), [f"c{column}" for column in range(30)])
            pq.write_table(table, f"parts/{at:02}.parquet")
        address = bucket.put("parts")
        bucket.relay.requests.clear()
        return address

    def test_a_small_part_takes_two_requests_and_none_for_what_was_listed(self, bucket):
        assert_exact(streampca.fit(self.parts(bucket)), self.DATA)
        of_parts = [method for method, path in bucket.relay.requests if path.endswith(".parquet")]
        assert set(of_parts) == {"GET"}
        assert len(of_parts) <= 2 * 20 + 3

    def test_a_part_that_changes_after_it_was_read_is_noticed(self, bucket):
        address = self.parts(bucket)
        pq.write_table(pq.read_table("parts/00.parquet")[::-1], "parts/00.parquet")
        with (
            before_call(MergeTree, "finish", 1, lambda: bucket.put("parts")),
            pytest.raises(InputError, match="changed"),
        ):
            streampca.fit(address)

    def test_one_large_file_takes_a_request_for_megabytes(self, bucket):
        rows = sample(60_000, 48)
        pq.write_table(pa.table({"v": list(rows)}), "v.parquet", row_group_size=30_000)
        address = bucket.put("v.parquet")
        bucket.relay.requests.clear()
        assert_exact(streampca.fit(address), rows)
        assert len(bucket.relay.requests) < 20 + 2 * rows.nbytes / fetching.REQUEST_BYTES


@pytest.mark.parametrize("write", [write_hdf5, write_npy])
def test_direct_reads_give_the_same_bits(write, monkeypatch):
    rows = sample(30_001, 97, dtype="f4")
    path = write("data.npy" if write is write_npy else "data.h5", rows)
    with uncached.direct_reader(Path(path)) as reader:
        if reader is None:
            pytest.skip("this file system has no direct reads")
    expected, answers, real = bits(streampca.fit(path)), [], uncached.DirectReader.read
    monkeypatch.setattr(SIZES, "large_file_bytes", 0)
    monkeypatch.setattr(uncached, "is_uncached", lambda *_: True)
    monkeypatch.setattr(uncached, "_SLOW_READS", np.inf)
    monkeypatch.setattr(
        uncached.DirectReader, "read", lambda *its: answers.append(real(*its)) or answers[-1]
    )
    assert bits(streampca.fit(path)) == expected
    assert any(each is not None for each in answers)
