"""Each pass of `--missing em` sums the moments that the rows would be expected to have if whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.core.arrays import Array, Floats, zeros
from streampca.core.blocks import Tile
from streampca.core.kernels.choosing import new_kernel
from streampca.core.kernels.gram import PanelMap
from streampca.core.model.conditional import GapModel, filling_bytes
from streampca.core.reductions.gaps import Gaps, gap_bytes
from streampca.core.reductions.moments import Moments, MomentsReduction, absorb
from streampca.core.reductions.reduction import Footprint, Reduction


@dataclass(frozen=True, eq=False)
class FillingReduction(Reduction[Moments]):
    """This reduction sums the moments of the filled rows, plus the gaps' conditional covariance."""

    n_components: int
    weighted: bool
    model: GapModel | None = None  # not needed for planning

    result_type = Moments
    merge = staticmethod(absorb)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Moments]:
        model, columns = self.model, self.tiles.columns
        assert model is not None
        moments_of, kernel = self._summing.reducer(panel_map), new_kernel(panel_map)

        def expected_moments(tiles: Iterable[Tile]) -> Moments:
            covariance, gaps = zeros((columns, columns)), np.zeros(columns, np.int64)

            def filled(tile: Tile) -> Tile:
                def add(rows: Array, factors: Floats, sizes: Floats) -> None:
                    weights = np.ones(len(rows)) if tile.weights is None else tile.weights[rows]
                    factors *= np.sqrt(weights)[:, None, None]
                    kernel.add_gram(covariance, factors.reshape(-1, columns))
                    covariance.flat[:: columns + 1] += weights @ sizes**2

                gaps[...] += Gaps(tile.values).counts
                return replace(tile, values=model.filled(tile.values, add))

            moments = moments_of(map(filled, tiles))
            moments.gram[...] += covariance
            return replace(moments, gaps=gaps, missing="em")

        return expected_moments

    @property
    def footprint(self) -> Footprint:
        summing, columns = self._summing.footprint, self.tiles.columns
        working = {
            "missing values": gap_bytes(self.tiles) + filling_bytes(columns, self.n_components),
            "conditional covariance": summing.result,
        }
        shared = 8 * columns * (self.n_components + 2)
        return Footprint(summing.result, {**summing.working, **working}, shared)

    @property
    def gram_size(self) -> int:
        return self.tiles.columns

    @cached_property
    def _summing(self) -> MomentsReduction:
        tiles = replace(self.tiles, small_integers=False, itemsize=8)
        return MomentsReduction(tiles, weighted=self.weighted)
