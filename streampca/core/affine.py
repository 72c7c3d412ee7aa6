"""The inner loop of pass 2: one affine map, for projecting rows and for restoring them."""

from dataclasses import dataclass

import numpy as np

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats, as_matrix, carve, order_of, subtract_row, zeros
from streampca.core.blas_threads import single_thread
from streampca.core.gram import tile_rows, tiles
from streampca.errors import BadValueError


@dataclass(frozen=True, eq=False)
class AffineMap:
    """rows ↦ (rows − shift) @ matrix + bias, in float64, with `ignored_columns` taken as zero.

    The shift is not folded into the bias, because at a large offset that would cancel.
    """

    shift: Floats
    matrix: Floats
    bias: Floats
    ignored_columns: Array

    @property
    def tile_rows(self) -> int:
        return map_tile_rows(*self.matrix.shape)

    def new_scratch(self) -> Floats:
        return zeros((self.tile_rows * sum(self.matrix.shape),))

    @np.errstate(all="ignore")  # the results are checked instead
    def apply_to_tile(self, values: Array, out: Array, scratch: Floats) -> None:
        """Map at most `tile_rows` rows into `out`, which may be of any float type."""
        tile = carve(scratch, values.shape, np.float64, order_of(values))
        subtract_row(values, self.shift, tile)
        if self.ignored_columns.size:
            tile[:, self.ignored_columns] = 0
        product = np.matmul(tile, self.matrix, out=carve(scratch[tile.size :], out.shape, "f8"))
        if not np.isfinite(product).all():
            raise bad_values.worst_value(values, self.ignored_columns)
        np.add(product, self.bias, out=out)
        if np.isinf(out).any():
            row, column = np.argwhere(np.isinf(out))[0]
            culprit = np.abs(tile[row] * self.matrix[:, column]).argmax()
            raise BadValueError(
                int(row),
                int(culprit),
                f"leads to a result of {product[row, column] + self.bias[column]:.3g}, which "
                f"{out.dtype} cannot hold. Choose a wider --dtype.",
            )

    def apply(self, rows: Array, place: str = "The array") -> Floats:
        rows = as_matrix(rows, place)
        out = np.empty((len(rows), len(self.bias)))
        scratch = self.new_scratch()
        with single_thread():
            for tile in tiles(0, len(rows), self.tile_rows):
                try:
                    self.apply_to_tile(rows[tile], out[tile], scratch)
                except BadValueError as error:
                    raise error.moved(tile.start, place) from None
        return out


def map_tile_rows(columns_in: int, columns_out: int) -> int:
    return tile_rows(max(columns_in, columns_out))


def map_working_bytes(columns_in: int, columns_out: int) -> int:
    """The scratch of one worker, and the masks of its checks."""
    return map_tile_rows(columns_in, columns_out) * (8 * columns_in + 10 * columns_out)
