"""The sizes at which a job changes how it works, in one value that a test can shrink.

With small sizes, a few hundred rows go through the same tiles, segments and batches as billions.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Sizes:
    """Thresholds and block sizes. Read them from `SIZES` when they are used, never on import."""

    # These cut the rows, and so decide the last bits. A change needs a new `SIZES_REVISION`.
    tile_rows_cap: int = 1 << 62  # on any tile, sparse ones included
    most_tile_rows: int = 1 << 15
    most_tile_parts: int = 4  # of a long tile
    segment_values: int = 1 << 22
    shortest_wide_segment: int = 16_384  # in rows, for a Gram matrix that is costly to merge
    longest_wide_segment: int = 32_768  # so that an interruption loses minutes at most
    device_factor: int = 4  # on tiles and segments, since a GPU needs long ones to keep it busy
    shortest_search_segment: int = 1 << 14  # since each starts with no neighbours to beat
    sparse_chunks_a_band: int = 4  # a chunk that straddles two bands is decoded twice
    least_parquet_band_values: int = 1 << 24
    small_parquet_bytes: int = 1 << 21  # of a file that is read whole, and never in bands
    least_sparse_segment_tiles: int = 16  # since sparse rows are quicker to sum

    # These choose a method.
    most_columns_never_wide: int = 4096  # the covariance is cheap, and can be merged
    most_graded_columns: int = 2000  # where the sweeps take about half a minute
    largest_direct_solve: int = 4000  # at half this, searching a flat spectrum took twice as long
    least_device_solve: int = 1024
    most_varimax_iterations: int = 2000
    narrowest_blas_integers: int = 128  # so few rows at a time cost too much on narrower data
    most_median_bins: int = 1 << 17
    large_file_bytes: int = 1 << 27  # below which a file is always read through the page cache
    most_label_hashes: int = 1 << 17  # kept to find repeated rows

    # These bound what is held at once.
    output_chunk_bytes: int = 1 << 21
    # Older results wait on the disk to merge. Each is needed half as often as the next.
    waiting_result_bytes: int = 16_000_000
    waiting_device_result_bytes: int = 1_000_000_000  # since a GPU would outrun the disk
    most_task_doublings: int = 12  # of the segments in a cluster's task
    kept_dask_bytes: int = 16_000_000  # of shared results, without a cluster
    label_characters_at_once: int = 1 << 21
    arrow_batch_values: int = 1 << 19
    csv_batch_characters: int = 1 << 19
    market_entries_at_once: int = 1 << 20
    sparse_values_sorted_at_once: int = 1 << 20


SIZES = Sizes()
