"""This module sizes the tiles and the panels, and takes a Gram product by panels with BLAS.

These sizes fix the order of every sum, so they depend on the width alone, never on the CPU, the
budget or the number of workers.
"""

from collections.abc import Callable, Iterable, Iterator

from streampca.core.arrays import Array
from streampca.core.kernels import blas
from streampca.sizes import SIZES

# This calls a function on each panel, in any order: the built-in `map`, or a thread pool's.
PanelMap = Callable[[Callable[[slice], None], Iterable[slice]], Iterable[None]]

_PANEL_COLUMNS, _STRIP_ROWS = 512, 256
_WIDEST_WITHOUT_PANELS = 1024
_TILE_VALUES = 1 << 19
_MOST_PASSING_VALUES = 1 << 22

SPARSE_TILE_ROWS = 2048


def tile_rows(columns: int) -> int:
    """Return how many rows to multiply at once.

    They are enough to hide the cost of a call, and few enough to stay in the cache.
    """
    return min(max(_TILE_VALUES // columns // 1024, 1) * 1024, SIZES.most_tile_rows)


def passing_tile_rows(columns: int) -> int:
    """Return the rows of a tile for a pass that makes no Gram matrix.

    Such a pass may meet millions of columns, so its tiles can be as short as one row.
    """
    return min(tile_rows(2 * columns), 4096, max(_MOST_PASSING_VALUES // columns, 1))


def tiles(start: int, stop: int, most_rows: int) -> Iterator[slice]:
    """Cut a range of rows evenly into the fewest tiles of at most `most_rows`."""
    rows = stop - start
    count = -(-rows // most_rows)
    for index in range(count):
        yield slice(start + rows * index // count, start + rows * (index + 1) // count)


def panels(columns: int) -> list[slice]:
    """Cut a Gram matrix's columns into ranges that threads can fill apart, the costliest first."""
    width = columns if columns <= _WIDEST_WITHOUT_PANELS else _PANEL_COLUMNS
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


def add_gram(
    gram: Array, rows: Array, *, sign: float = 1.0, keep: float = 1.0, panel_map: PanelMap = map
) -> None:
    """Set the upper triangle of the row-major `gram` to keep · gram + sign · rowsᵀ rows."""
    # BLAS sees its transpose. OpenBLAS fills a lower triangle 3 to 5% faster than an upper one.
    lower = gram.T

    def fill(panel: slice) -> None:
        blas.syrk(rows[:, panel], lower[panel, panel], sign, keep)
        if panel.stop < len(gram):
            below = slice(panel.stop, None)
            blas.gemm(rows[:, below], rows[:, panel], lower[below, panel], sign, keep)

    list(panel_map(fill, panels(len(gram))))


def add_upper(gram: Array, more: Array, panel_map: PanelMap = map) -> None:
    """Add `more` to `gram` in place, skipping most of the zeros below the diagonal."""

    def add(panel: slice) -> None:
        for first in range(panel.start, panel.stop, _STRIP_ROWS):
            strip = slice(first, min(first + _STRIP_ROWS, panel.stop)), slice(first, None)
            gram[strip] += more[strip]

    list(panel_map(add, panels(len(gram))))
