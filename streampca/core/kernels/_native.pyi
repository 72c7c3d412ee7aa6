"""The compiled extension. `c/kernels.h` says what the arguments mean."""

from streampca.core.arrays import Array, Floats

KERNELS: tuple[str, ...]  # that this CPU can run, the fastest first. `kernel` is a place in it.
PORTABLE_IS_FAST: bool  # whether the portable kernel's fused multiply-add is an instruction
SCRATCH_BYTES: int
IN_FLOAT64: int
IN_FLOAT32: int
IN_INTEGERS: int

def sum_columns(
    kernel: int,
    scratch: Array,
    values: Array,
    shift: Floats | None,
    weights: Floats | None,
    sums: Floats,
    /,
) -> None: ...
def add_gram(
    kernel: int,
    scratch: Array,
    values: Array,
    shift: Floats | None,
    weights: Floats | None,
    gram: Floats,
    sums: Floats,
    arithmetic: int,
    sign: int,
    /,
) -> None: ...
def subtract_means(
    kernel: int, scratch: Array, /, *values_centring_and_out: Array | None
) -> None: ...
def add_transposed_product(
    kernel: int,
    scratch: Array,
    values: Array,
    shift: Floats | None,
    weights: None,
    matrix: Floats,
    out: Floats,
    /,
) -> None: ...
def map_rows(
    kernel: int,
    scratch: Array,
    values: Array,
    matrix: Floats,
    shift: Floats | None,
    bias: Floats | None,
    ignored: Array | None,
    out: Array,
    squares: Floats | None,
    remainder: Floats | None,
    gains: Floats | None,
    /,
) -> bool: ...
def unshuffle(kernel: int, planes: Array, out: Array, size: int, /) -> None: ...
def measure_rows(kernel: int, rows: Floats, /, *shifts_remainders_and_squares: Floats) -> None: ...
def rescale_rows(kernel: int, rows: Floats, /, *shifts_remainders_and_divisors: Floats) -> None: ...
def widen(kernel: int, values: Array, out: Floats, /) -> None: ...
def add_upper_at(gram: Floats, more: Floats, columns: Array, /) -> None: ...

# A sparse tile is its pointers, indices, values and width. A split adds its dense columns and their
# values, flat. An index by column is its starts and its entries.
def count_by_column(*sparse_and_counts: Array | int) -> None: ...
def deal_columns(*sparse_places_and_split: Array | int) -> None: ...
def index_by_column(*sparse_and_index: Array | int) -> None: ...
def add_sparse_product(kernel: int, /, *sparse_turn_matrix_and_out: Array | int) -> None: ...
def add_sparse_gram(
    kernel: int, /, *split_index_gram_range_totals_and_products: Array | int
) -> None: ...
