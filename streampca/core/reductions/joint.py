"""`--regress-out` needs no pass of its own if the covariates are summed as further columns.

The Gram matrix of the residuals is then a Schur complement of the joint one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
from scipy.sparse import hstack

from streampca.core.arrays import Array, Floats, Reusable, zeros
from streampca.core.blocks import Tile, is_sparse
from streampca.core.design import Design
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.kernels.choosing import new_kernel
from streampca.core.kernels.gram import PanelMap
from streampca.core.least_squares import LeastSquares, least_squares
from streampca.core.reductions.gaps import Tally, pool_tallies
from streampca.core.reductions.moments import Moments, MomentsReduction, absorb
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.stored import StoredAs

JOINTLY = "jointly"  # the value of `options["regressed"]` in a model that was fitted so

# The subtraction leaves an error of about this share of a column's squared reach.
CANCELLATION = 4 * float(np.finfo(np.float64).eps)
_LEAST_RESIDUAL = 64 * CANCELLATION  # as a share of the same


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JointMoments(Moments):
    """These are the moments of n columns, with those of q terms and the products between them."""

    design_text: Annotated[str, StoredAs("design")]
    terms: Annotated[Moments, StoredAs("terms")]
    cross: Annotated[Floats, StoredAs("cross")]  # (q, n), about the means

    @property
    def design(self) -> Design:
        return Design.parsed(self.design_text)

    @cached_property
    def fit(self) -> LeastSquares:
        return least_squares(self.terms.gram[..., None], self.cross)

    def residuals(self) -> Moments:
        """Return the moments of what the fit leaves, which is nothing if it is only rounding."""
        gram, zero = zeros(self.gram.shape), np.zeros(self.columns)
        gram[...] = self.gram
        with single_thread():
            new_kernel().add_gram(gram, self.fit.explained, sign=-1)
        is_explained = gram.diagonal() < _LEAST_RESIDUAL * self.fit.reach**2
        gram[is_explained] = gram[:, is_explained] = 0
        tally = _fields_of(Tally, self)
        return Moments(**tally, shift=zero, remainder=zero, gram=gram, mixed=False)

    def _absorbing(self, other: Moments) -> "JointMoments":
        assert isinstance(other, JointMoments)
        design = self.design.joined(other.design)
        first, second = self._with_terms_of(design), other._with_terms_of(design)
        parts = [
            each
            for each, counts in zip((first, second), pool_tallies(first, second)[1:], strict=True)
            if counts
        ]
        terms, cross = (parts or [second])[0].terms, (parts or [second])[0].cross
        if parts[1:]:
            share = first.weight * (second.weight / (first.weight + second.weight))
            between = np.outer(_step(first.terms, second.terms) * share, _step(first, second))
            terms, cross = first.terms + second.terms, first.cross + second.cross + between
        pooled = _fields_of(Moments, absorb(first, second))
        return JointMoments(**pooled, design_text=design.text, terms=terms, cross=cross)

    def _with_terms_of(self, design: Design) -> "JointMoments":
        """Return the same sums for more terms, which are zero in all these rows."""
        places, size = self.design.places_in(design), len(design.terms)
        placed = partial(_placed, places=places, size=size)
        vectors: dict[str, Any] = {name: placed(getattr(self.terms, name)) for name in _VECTORS}
        terms = replace(self.terms, gram=placed(placed(self.terms.gram).T).T.copy(), **vectors)
        return replace(self, terms=terms, cross=placed(self.cross))


def to_solve(moments: Moments) -> Moments:
    """Return the moments whose components are wanted, which may be those of the residuals."""
    return moments.residuals() if isinstance(moments, JointMoments) else moments


def absorb_any(first: Moments, second: Moments) -> Moments:
    """Do as `absorb`, for two plain moments or two joint ones."""
    return first._absorbing(second)


_VECTORS = ("shift", "remainder", "gaps")


def _fields_of(kind: Any, record: Tally) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(kind)}


def _step(first: Moments, second: Moments) -> Floats:
    return (second.shift - first.shift) + (second.remainder - first.remainder)


def _placed(values: Array, places: Array, size: int) -> Array:
    wide = np.zeros((size, *values.shape[1:]), values.dtype)
    wide[places] = values
    return wide


def _part(moments: Moments, columns: Array | slice, gram: Floats) -> Moments:
    return replace(
        moments, gram=gram, **{name: getattr(moments, name)[columns] for name in _VECTORS}
    )


@dataclass(frozen=True, eq=False)
class JointReduction(Reduction[JointMoments]):
    """This reduction sets each tile's terms beside its columns, and has `plain` sum them all."""

    plain: MomentsReduction
    design: Design

    result_type = JointMoments

    @staticmethod
    def merge(first: JointMoments, second: JointMoments) -> JointMoments:
        return first._absorbing(second)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], JointMoments]:
        moments_of, scratch, width = self._wider.reducer(panel_map), Reusable(), self.tiles.columns
        design = self.design.about(np.zeros(len(self.design.terms)))  # as any other job has them

        def widened(tile: Tile) -> Tile:
            terms = design.matrix(tile.row_info)
            if is_sparse(tile.values):
                return replace(tile, values=hstack([tile.values, terms], "csr"))
            both = scratch.array((terms.shape[0], width + terms.shape[1]), np.float64)
            both[:, :width], both[:, width:] = tile.values, terms.toarray()
            return replace(tile, values=both)

        return lambda tiles: _parted(moments_of(map(widened, tiles)), design, width)

    @property
    def footprint(self) -> Footprint:
        """Parting the sums copies them, and pooling takes a few copies of those with the terms."""
        wider, tiles, terms = self._wider.footprint, self._wider.tiles, len(self.design.terms)
        beside = 8 * tiles.rows * (tiles.columns + terms) if tiles.dense else 0
        working = {
            "covariates": beside + 24 * (tiles.sparse_values or 0) + 64 * terms * tiles.columns,
            "parted moments": wider.result,
        }
        return wider._replace(working={**wider.working, **working})

    @property
    def least_segment_rows(self) -> int:
        return self.plain.least_segment_rows

    @property
    def gram_size(self) -> int:
        return self.plain.gram_size

    @cached_property
    def _wider(self) -> MomentsReduction:
        tiles, added = self.tiles, self.tiles.rows * len(self.design.covariates)
        size = replace(
            tiles,
            columns=tiles.columns + len(self.design.terms),
            sparse_values=None if tiles.sparse_values is None else tiles.sparse_values + added,
            small_integers=False,
            itemsize=8,
        )
        return replace(self.plain, tiles=size)


def _parted(wide: Moments, design: Design, width: int) -> JointMoments:
    """Part the sums of the columns from those of the terms, without categories that no row has."""
    is_met = ~design.are_categories | (wide.shift[width:] > 0)
    met, gram = width + np.flatnonzero(is_met), zeros((width, width))
    gram[...] = wide.gram[:width, :width]
    return JointMoments(
        **_fields_of(Moments, _part(wide, slice(width), gram)),
        design_text=design.with_only(is_met).text,
        terms=replace(_part(wide, met, wide.gram[np.ix_(met, met)]), missing="error"),
        cross=np.ascontiguousarray(wide.gram[:width, met].T),
    )
