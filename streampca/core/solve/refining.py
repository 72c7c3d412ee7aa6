"""`--refine` sums the moments again, in the basis of a first solve.

Nearly collinear columns lose their small variances in the rounding of their own products. In that
basis they are nearly uncorrelated and merely differ in scale, which the graded solve copes with.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.blocks import Tile, TileSize
from streampca.core.kernels.gram import PanelMap
from streampca.core.model.affine import AffineMap, map_working_bytes
from streampca.core.reductions.moments import Moments, MomentsReduction, absorb
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.options.table import Missing


@dataclass(frozen=True, eq=False)
class Basis:
    """These are all the eigenvectors that a first solve found, as rows."""

    vectors: Floats


@dataclass(frozen=True, eq=False)
class Refinement:
    """These are the moments of the prepared rows, taken along `basis`."""

    basis: Basis
    moments: Moments


@dataclass(frozen=True, eq=False)
class RefiningReduction(Reduction[Moments]):
    """This reduction sums the moments of the rows as `project` gives them, in `size` columns."""

    size: int
    missing: Missing
    project: AffineMap | None = None  # not needed for planning

    result_type = Moments
    merge = staticmethod(absorb)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Moments]:
        project, moments_of = self.project, self._summing.reducer(panel_map)
        assert project is not None
        scratch = project.new_scratch(self.tiles)

        def projected(tiles: Iterable[Tile]) -> Iterator[Tile]:
            for tile in tiles:
                mapped = project.map(tile.values, scratch)
                kept = slice(None) if mapped.dropped is None else np.flatnonzero(~mapped.dropped)
                if len(values := mapped.result[kept]):
                    yield Tile(values, None if tile.weights is None else tile.weights[kept])

        return lambda tiles: moments_of(projected(tiles))

    @property
    def footprint(self) -> Footprint:
        summing, tiles = self._summing.footprint, self.tiles
        mapping = map_working_bytes(tiles, self.size, self.missing) + 8 * tiles.rows * self.size
        working = {**summing.working, "projected tiles": mapping}
        return summing._replace(working=working, shared=8 * tiles.columns * self.size)

    @property
    def gram_size(self) -> int:
        return self.size

    @cached_property
    def _summing(self) -> MomentsReduction:
        return MomentsReduction(TileSize(self.tiles.rows, self.size))
