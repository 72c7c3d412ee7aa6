"""The regression of `--regress-out`: its design matrix, least squares, and two ways to sum for it.

Each row carries one float64 for each covariate. That of a category is a hash of its name, so it is
the same in every job, whichever categories the job has met and in whatever order.

`JointReduction` sums the terms as further columns, so the regression needs no pass of its own: the
Gram matrix of the residuals is a Schur complement of the joint one. Where the residuals themselves
are needed, `RegressionReduction` sums the normal equations first.

With `--center-by`, the columns come centred within their groups. Fitting them on terms that are
centred likewise gives the coefficients of one fit with an indicator for each group (Frisch, Waugh
and Lovell), however many groups there are.

The complement cancels where the fit is far larger than what it leaves. The same reduction then sums
what the first fit leaves, in a second pass. That is a step of iterative refinement.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import starmap
from typing import Annotated, Any, NamedTuple

import numpy as np
import scipy

from streampca import wording
from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Reusable,
    Tile,
    as_dense,
    is_sparse,
    with_rows_scaled,
    worst_value,
    zeros,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import PanelMap
from streampca.core.kernels.libraries import single_thread
from streampca.core.reductions.moments import Moments, MomentsReduction, absorb, two_sum
from streampca.core.reductions.reduction import (
    Footprint,
    MissingValues,
    Reduction,
    Tally,
    pool_tallies,
    tally_of,
)
from streampca.errors import BadValueError, InputError
from streampca.options.table import FILLING, Missing
from streampca.stored import StoredAs

NUMBERS, TIMES, CATEGORIES = "numbers", "times", "categories"
MOST_TERMS = 1000

# A term is redundant if the terms before it leave less than this share of its squares.
_LEAST_SHARE = 1e-12
_FEW_CATEGORIES = 8  # for which the plain sum of a fit's parts is a close enough bound

JOINTLY = "jointly"  # the value of `options["regressed"]` in a model that was fitted so

# The field of a row's record with what rounding took from its covariates, as from times that are
# a millisecond apart. A job's records have it only if some row needs it.
FINE = "fine"

# The subtraction leaves an error of about this share of a column's squared reach.
CANCELLATION = 4 * float(np.finfo(np.float64).eps)
_LEAST_RESIDUAL = 64 * CANCELLATION  # as a share of the same

RESIDUALS_AT_ONCE = 1 << 13  # values of a second pass, whose temporaries then stay in the cache

_NO_GROUPS = np.zeros((0, 1, 1))
_VECTORS = ("shift", "remainder", "gaps")


def code_of(category: str) -> float:
    digest = hashlib.sha256(category.encode(errors="surrogatepass")).digest()
    return float(int.from_bytes(digest[:8]) >> 11)


class Covariate(NamedTuple):
    """One row label in a regression. It makes one term, or one for each of its categories."""

    name: str
    kind: str
    calendar: str = ""  # of times, which are counted in seconds; or units that name no dates
    categories: tuple[str, ...] = ()  # in sorted order
    origin: float = 0.0  # that is taken off its numbers

    @property
    def terms(self) -> tuple[str, ...]:
        return self.categories if self.kind == CATEGORIES else ("",)

    @property
    def holding(self) -> str:
        return f"{self.kind} ({self.calendar})" if self.calendar else self.kind

    def __str__(self) -> str:
        if self.kind == CATEGORIES:
            return f"the means of {wording.count(len(self.categories), 'group')} by {self.name}"
        return f"a linear trend in {self.name}"


@dataclass(frozen=True)
class Design:
    """The covariates of a regression, in the order in which each row carries them."""

    covariates: tuple[Covariate, ...]

    @classmethod
    def parsed(cls, text: str) -> "Design":
        """Make a design from the JSON of `text`."""
        listed = (Covariate(**each) for each in json.loads(text))
        return cls(tuple(each._replace(categories=tuple(each.categories)) for each in listed))

    @property
    def text(self) -> str:
        """The design as the JSON that files hold."""
        return json.dumps([each._asdict() for each in self.covariates])

    @cached_property
    def terms(self) -> list[tuple[int, str]]:
        """For each term, its covariate's position and any category."""
        return [(at, term) for at, each in enumerate(self.covariates) for term in each.terms]

    @property
    def are_categories(self) -> Array:
        """Whether each term stands for a category."""
        return np.array([self.covariates[at].kind == CATEGORIES for at, _ in self.terms], bool)

    def matrix(self, row_info: Array | None) -> Block:
        """Return each row's terms. Only a row that is to be dropped may have another category."""
        assert row_info is not None
        carried, fine = row_info["covariates"], _fine_parts(row_info)
        values, columns = np.ones(carried.shape), np.zeros(carried.shape, np.int32)
        for at, (covariate, (codes, positions)) in enumerate(
            zip(self.covariates, self._codes, strict=True)
        ):
            if covariate.kind == CATEGORIES:
                columns[:, at] = positions.take(codes.searchsorted(carried[:, at]), mode="clip")
            else:
                values[:, at], columns[:, at] = carried[:, at] - covariate.origin, positions[0]
                if fine is not None:
                    values[:, at] += fine[:, at]
        pointers = np.arange(0, carried.size + 1, carried.shape[1], dtype=np.int32)
        shape = len(carried), len(self.terms)
        return scipy.sparse.csr_array((values.ravel(), columns.ravel(), pointers), shape=shape)

    def roundings(self, row_info: Array) -> Floats:
        """Return what rounding takes from each value that `matrix` stores, by row and covariate."""
        origins, fine = np.array([each.origin for each in self.covariates]), _fine_parts(row_info)
        values, lost = two_sum(row_info["covariates"], -origins)
        if fine is not None:
            lost += two_sum(values, fine)[1]
        return lost * [each.kind != CATEGORIES for each in self.covariates]

    def about(self, origins: Floats) -> "Design":
        """Return the design whose numbers count from `origins`, which has one for each term."""
        by_term, moved = dict(zip(self.terms, origins.tolist(), strict=True)), []
        for at, each in enumerate(self.covariates):
            moved.append(each if each.kind == CATEGORIES else each._replace(origin=by_term[at, ""]))
        return Design(tuple(moved))

    def joined(self, other: "Design") -> "Design":
        """Return the design that has the categories of both, or refuse if they differ otherwise."""
        ours, theirs = (
            ", ".join(f"{each.name} as {each.holding}" for each in design.covariates)
            for design in (self, other)
        )
        if ours != theirs:
            raise InputError(
                f"Some of the rows were fitted with --regress-out on {ours}, and others on "
                f"{theirs}. Give every input the same labels, in the same order."
            )
        pairs = zip(self.covariates, other.covariates, strict=True)
        return Design(
            tuple(
                a._replace(categories=tuple(sorted({*a.categories, *b.categories})))
                for a, b in pairs
            )
        )

    def places_in(self, wider: "Design") -> Array:
        """Return the position of each of our terms among those of `wider`."""
        positions = {term: at for at, term in enumerate(wider.terms)}
        return np.array([positions[term] for term in self.terms], int)

    def with_only(self, is_met: Array) -> "Design":
        """Return the design without the categories whose terms are false in `is_met`."""
        met = {term for term, kept in zip(self.terms, is_met, strict=True) if kept}
        return Design(
            tuple(
                each._replace(categories=tuple(c for c in each.categories if (at, c) in met))
                for at, each in enumerate(self.covariates)
            )
        )

    @cached_property
    def _codes(self) -> list[tuple[Floats, Array]]:
        """Each covariate's codes in rising order, and the positions of their terms."""
        found, first = [], 0
        for each in self.covariates:
            codes = np.array([code_of(term) for term in each.terms])
            found.append((np.sort(codes), first + codes.argsort()))
            first += len(codes)
        return found


def _fine_parts(row_info: Array) -> Floats | None:
    return row_info[FINE] if FINE in (row_info.dtype.names or ()) else None


class LeastSquares(NamedTuple):
    """The fit of n columns on q terms."""

    coefficients: Floats  # (q, n), and zero for a redundant term
    explained: Floats  # (q, n): its Gram matrix is that of the fitted values
    reach: Floats  # (n,): the sum of the lengths of the fit's parts, which rounding goes by


@np.errstate(all="ignore")
def least_squares(products: Floats, cross: Floats, squares: Floats | None = None) -> LeastSquares:
    """Fit each column, given the terms' products with one another, and with the columns.

    `cross` is (q, n). `products` is (q, q, n), or (q, q, 1) if they serve for every column, and
    only its upper triangle is read. `squares` is its diagonal before any groups' means came off.

    It eliminates term by term and passes over redundant ones, with only elementwise arithmetic, so
    that the bits are the same on every CPU.
    """
    squares = products.diagonal().T if squares is None else squares
    products, cross = products.copy(), cross.copy()
    pivots = np.empty_like(squares)
    for at, row in enumerate(products):
        pivots[at] = np.where(row[at] > _LEAST_SHARE * squares[at], row[at], np.inf)
        factors = row[at + 1 :] / pivots[at]
        products[at + 1 :, at + 1 :] -= factors[:, None] * row[at + 1 :]
        cross[at + 1 :] -= factors * cross[at]
    explained = cross / np.sqrt(pivots)
    for at in reversed(range(len(cross))):
        cross[at] /= pivots[at]
        cross[:at] -= products[:at, at] * cross[at]
    return LeastSquares(cross, explained, (np.abs(cross) * np.sqrt(squares)).sum(axis=0))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NormalEquations(Tally):
    """The sums for `least_squares`, whose first term is the constant.

    They are about one of each column's values, not its mean. That is enough, since an error in the
    coefficients enters the residuals' covariance only as its square.
    """

    design_text: Annotated[str, StoredAs("design")]
    shift: Annotated[Floats, StoredAs("shift")]  # that came off the columns first
    products: Annotated[Floats, StoredAs("products")]
    cross: Annotated[Floats, StoredAs("cross")]

    # (groups, terms, as for `products`): each term's sum over each group, if there are any.
    by_group: Annotated[Floats, StoredAs("by_group")] = field(default_factory=lambda: _NO_GROUPS)

    _extensive = ("weight", "products", "cross", "by_group")

    def group_means(self) -> Floats:
        """Return `by_group` as means, which are zero where a group has no value in a column."""
        weights = self.by_group[:, :1]
        return self.by_group / np.where(weights > 0, weights, 1)

    def fit_within_groups(self) -> LeastSquares:
        """Fit columns that are centred within the groups on the other terms, centred likewise."""
        products, means = self.products.copy(), self.group_means()
        for at in range(1, len(products)):
            products[at, at:] -= (means[:, at, None] * self.by_group[:, at:]).sum(axis=0)
        cross = self.cross + self.products[0] * self.shift
        return least_squares(products[1:, 1:], cross[1:], self.products.diagonal().T[1:])


@dataclass(frozen=True, eq=False)
class RegressionReduction(Reduction[NormalEquations]):
    """Reduction that sums each column's normal equations, over the rows that have it."""

    design: Design
    missing: Missing
    groups: int = 0  # that the columns are centred within

    result_type = NormalEquations

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], NormalEquations]:
        def summed(tiles: Iterable[Tile]) -> NormalEquations:
            size, columns = self._size, self.tiles.columns
            total = NormalEquations(
                **vars(Tally.blank(columns, self.missing)),
                design_text=self.design.text,
                shift=np.zeros(columns),
                products=np.zeros((size, size, self._patterns)),
                cross=np.zeros((size, columns)),
                by_group=np.zeros((self.groups, size, self._patterns)),
            )
            for own, met in map(self._of_tile, tiles):
                try:
                    total = _pooled(total, own, total.by_group, met)
                except BadValueError as error:
                    raise error.moved(-total.seen) from None
            return total

        return summed

    @staticmethod
    def merge(first: NormalEquations, second: NormalEquations) -> NormalEquations:
        return _pooled(first, second, first.by_group.copy(), slice(None))

    @property
    def parameters(self) -> object:
        return (self.design.text, "within groups") if self.groups else self.design.text

    @property
    def footprint(self) -> Footprint:
        """Memory: four float64 and two masks a value, and four results to merge."""
        size, tiles, stored = self._size, self.tiles, len(self.design.covariates) + 1
        result = 8 * (size * (size + self.groups) * self._patterns + (size + 2) * tiles.columns)
        pairs = 48 * tiles.rows * stored**2 + 8 * size * (size + min(self.groups, tiles.rows))
        return Footprint(
            result, {"tiles": 34 * tiles.rows * tiles.columns + pairs, "sums": 4 * result}
        )

    @property
    def least_segment_rows(self) -> int:
        return 4 * self.groups

    @property
    def _size(self) -> int:
        return len(self.design.terms) + 1

    @property
    def _patterns(self) -> int:
        """Sets of products needed: one a column, if each may lack other rows."""
        return self.tiles.columns if self.missing in FILLING else 1

    @np.errstate(all="ignore")  # the results are checked instead
    def _of_tile(self, tile: Tile) -> tuple[NormalEquations, Array]:
        """Return the sums of one tile, and the groups that its `by_group` is for."""
        values = as_dense(tile.values)
        gaps, rows, kernel = MissingValues(values), len(values), new_kernel()
        tally, kept = tally_of(values, gaps, self.missing, tile.weights)
        weights = np.ones(rows) if tile.weights is None else tile.weights
        if kept is not None:
            weights = np.where(np.isin(np.arange(rows), kept), weights, 0)
        ones = scipy.sparse.csr_array(np.ones((rows, 1)))
        terms = scipy.sparse.hstack([ones, self.design.matrix(tile.row_info)], "csr")
        shift = np.nan_to_num(np.fmax.reduce(values), posinf=0, neginf=0).astype(np.float64)
        filled = gaps.filled(shift)
        cross = kernel.times(with_rows_scaled(terms, weights).T.tocsr(), filled - shift)
        if not np.isfinite(cross).all():
            raise worst_value(filled)
        present = 1.0 - np.isnan(values) if self.missing in FILLING else np.ones((rows, 1))
        products = kernel.times(with_rows_scaled(_pairs(terms), weights).T.tocsr(), present)
        met, by_group, shape = np.zeros(0, int), _NO_GROUPS, (-1, self._size, self._patterns)
        if self.groups and tile.row_info is not None:
            met, groups = np.unique(tile.row_info["group"], return_inverse=True)
            places = terms.indices + np.repeat(groups * self._size, np.diff(terms.indptr))
            apart = scipy.sparse.csr_array(
                (terms.data, places, terms.indptr), (rows, len(met) * self._size)
            )
            sums = kernel.times(with_rows_scaled(apart, weights).T.tocsr(), present)
            by_group = sums.reshape(shape)
        own = NormalEquations(
            **vars(tally),
            design_text="",
            shift=shift,
            products=products.reshape(shape),
            cross=cross,
            by_group=by_group,
        )
        return own, met


def _pooled(
    first: NormalEquations, second: NormalEquations, by_group: Floats, met: Array | slice
) -> NormalEquations:
    """Pool two results. `by_group` is that of `first`, to which `second` adds the groups `met`."""
    tally, first_counts, second_counts = pool_tallies(first, second)
    shift = np.where(first_counts & ~first.all_missing, first.shift, second.shift)
    moved = second.cross + second.products[0] * np.where(
        second.all_missing, 0, second.shift - shift
    )
    if first.count and not first_counts:
        by_group[...] = 0
    if second_counts and by_group.size:
        by_group[met] += second.by_group
    return NormalEquations(
        **vars(tally),
        design_text=first.design_text,
        shift=shift,
        products=first.products * first_counts + second.products * second_counts,
        cross=first.cross * first_counts + moved * second_counts,
        by_group=by_group,
    )


def _pairs(terms: Block) -> Block:
    """Return each row's products of two terms. Every row must store as many as the others."""
    rows, size = terms.shape
    values, columns = terms.data.reshape(rows, -1, 1), terms.indices.reshape(rows, -1, 1)
    positions: Array = size * columns + columns.transpose(0, 2, 1)
    products = values * values.transpose(0, 2, 1)
    return scipy.sparse.csr_array(
        (products.ravel(), positions.ravel(), terms.indptr * values.shape[1]), (rows, size**2)
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JointMoments(Moments):
    """The moments of n columns, with those of q terms and the products between them."""

    design_text: Annotated[str, StoredAs("design")]
    terms: Annotated[Moments, StoredAs("terms")]
    cross: Annotated[Floats, StoredAs("cross")]  # (q, n), about the means

    _extensive = ("weight", "gram", "cross", "terms")

    @property
    def design(self) -> Design:
        return Design.parsed(self.design_text)

    @cached_property
    def fit(self) -> LeastSquares:
        found, design = least_squares(self.terms.gram[..., None], self.cross), self.design
        if design.are_categories.sum() <= _FEW_CATEGORIES:
            return found
        # A covariate's categories have no row in common, so their parts add as squares.
        squares = found.coefficients**2 * self.terms.gram.diagonal()[:, None]
        firsts = np.unique([at for at, _ in design.terms], return_index=True)[1]
        return found._replace(reach=np.sqrt(np.add.reduceat(squares, firsts)).sum(axis=0))

    def _to_solve(self) -> Moments:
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
            between = np.outer(
                _mean_difference(first.terms, second.terms) * share, _mean_difference(first, second)
            )
            terms, cross = first.terms + second.terms, first.cross + second.cross + between
        pooled = _fields_of(Moments, absorb(first, second))
        return JointMoments(**pooled, design_text=design.text, terms=terms, cross=cross)

    def _with_terms_of(self, design: Design) -> "JointMoments":
        """Return the same sums for more terms, which are zero in all these rows."""
        positions, size = self.design.places_in(design), len(design.terms)
        placed = partial(_placed, places=positions, size=size)
        vectors: dict[str, Any] = {name: placed(getattr(self.terms, name)) for name in _VECTORS}
        terms = replace(self.terms, gram=placed(placed(self.terms.gram).T).T.copy(), **vectors)
        return replace(self, terms=terms, cross=placed(self.cross))


def _fields_of(kind: Any, record: Tally) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(kind)}


def _mean_difference(first: Moments, second: Moments) -> Floats:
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
    """Reduction that sets each tile's terms beside its columns, for `plain` to sum."""

    plain: MomentsReduction
    design: Design
    # For a second pass: writes what the first fit leaves of a tile into a dense array.
    write_residuals: Callable[[Tile, Floats], None] | None = None

    result_type = JointMoments

    @staticmethod
    def merge(first: JointMoments, second: JointMoments) -> JointMoments:
        return first._absorbing(second)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], JointMoments]:
        moments_of, scratch, width = self._wider.reducer(panel_map), Reusable(), self.tiles.columns
        design = self.design.about(np.zeros(len(self.design.terms)))  # as any other job has them

        def summed(tiles: Iterable[Tile]) -> JointMoments:
            origins, local = np.zeros(len(design.terms)), design

            def widened(number: int, tile: Tile) -> Tile:
                nonlocal local
                assert tile.row_info is not None
                if not number and _fine_parts(tile.row_info) is not None:
                    first = tile.row_info["covariates"][0, [at for at, _ in design.terms]]
                    origins[...] = np.where(design.are_categories, 0, first)
                    local = design.about(origins)  # which leaves room for the fine parts
                terms = local.matrix(tile.row_info)
                if is_sparse(tile.values) and not self.write_residuals:
                    return replace(tile, values=scipy.sparse.hstack([tile.values, terms], "csr"))
                both = scratch.array((terms.shape[0], width + terms.shape[1]), np.float64)
                both[:, width:] = terms.toarray()
                if self.write_residuals:
                    self.write_residuals(tile, both[:, :width])
                else:
                    both[:, :width] = tile.values
                return replace(tile, values=both)

            wide = moments_of(starmap(widened, enumerate(tiles)))
            if origins.any():
                wide.shift[width:], lost = two_sum(origins, wide.shift[width:])
                wide.remainder[width:] += lost
            return _split_joint(wide, design, width)

        return summed

    @property
    def footprint(self) -> Footprint:
        """Memory, with the copies that splitting and pooling the sums make."""
        wider, tiles, terms = self._wider.footprint, self._wider.tiles, len(self.design.terms)
        beside = 8 * tiles.rows * (tiles.columns + terms) if tiles.dense else 0
        working = {
            "covariates": beside + 24 * (tiles.sparse_values or 0) + 64 * terms * tiles.columns,
            "parted moments": wider.result,
        }
        if self.write_residuals:
            by_rows = 80 * tiles.rows * len(self.design.covariates)
            working["residuals"] = 128 * max(RESIDUALS_AT_ONCE, tiles.columns) + by_rows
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


def _split_joint(wide: Moments, design: Design, width: int) -> JointMoments:
    """Split the sums of the columns from those of the terms, less categories that no row has."""
    is_met = ~design.are_categories | (wide.shift[width:] > 0)
    met, gram = width + np.flatnonzero(is_met), zeros((width, width))
    gram[...] = wide.gram[:width, :width]
    return JointMoments(
        **_fields_of(Moments, _part(wide, slice(width), gram)),
        design_text=design.with_only(is_met).text,
        terms=replace(_part(wide, met, wide.gram[np.ix_(met, met)]), missing="error"),
        cross=np.ascontiguousarray(wide.gram[:width, met].T),
    )
