"""The iterative route's pass multiplies a block of vectors by the covariance, never forming it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Floats, zeros
from streampca.core.blocks import Tile
from streampca.core.kernels.gram import PanelMap
from streampca.core.model.affine import AffineMap, map_working_bytes
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.options.table import Missing


@dataclass(frozen=True, eq=False)
class Product:
    """This is AᵀAV over some rows, of shape (columns, vectors)."""

    values: Floats


@dataclass(frozen=True, eq=False)
class ProductReduction(Reduction[Product]):
    """This reduction sums AᵀAV for the shifted rows A, which `project` takes to AV."""

    vectors: int
    missing: Missing
    project: AffineMap | None = None  # not needed for planning

    result_type = Product

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Product]:
        project = self.project
        assert project is not None
        scratch = project.new_scratch(self.tiles)

        def product(tiles: Iterable[Tile]) -> Product:
            total = zeros(project.matrix.shape)
            for tile in tiles:
                mapped = project.map(tile.values, scratch)
                if tile.weights is not None:
                    mapped.result[...] *= tile.weights[:, None]
                if mapped.dropped is not None:
                    mapped.result[mapped.dropped] = 0
                mapped.shifted.add_transposed_times(mapped.result, total)
            return Product(total)

        return product

    @staticmethod
    def merge(first: Product, second: Product) -> Product:
        return Product(np.add(first.values, second.values, out=second.values))

    @property
    def footprint(self) -> Footprint:
        block = 8 * self.tiles.columns * self.vectors
        tiles = map_working_bytes(self.tiles, self.vectors, self.missing)
        return Footprint(block, {"tiles": tiles, "products": 2 * block}, shared=block)

    @property
    def least_segment_rows(self) -> int:
        return 4 * self.tiles.rows if not self.tiles.dense else 16 * self.vectors
