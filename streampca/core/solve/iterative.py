"""Leading eigenpairs of a symmetric matrix that is known only by its products with vectors.

The method is block Lanczos with full reorthogonalisation and thick restarts, written as a Davidson
iteration: each step multiplies the residuals of the best vectors so far, which span the next Krylov
block. The products are kept beside the basis, so residuals cost no further one. `ProductReduction`
takes such a product with the covariance in one pass, without forming it.

Where a product costs little but its arithmetic, each block is built in several narrow steps, which
go deeper for the same work. Those cannot see more equal eigenvalues than they are wide.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from streampca.core.arrays import Floats, Tile, accumulator, carve, is_sparse, zeros
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import PanelMap, tiles
from streampca.core.kernels.libraries import single_thread, with_lapack
from streampca.core.model.affine import AffineMap, map_working_bytes
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.errors import BadValueError
from streampca.options.table import Missing

_SEED = 0
LEAST_RESIDUAL = 1e-13  # rounding is sure to allow one this small
_LEAST_RESIDUAL_TRIED = 1e-15  # and usually allows this, in a component far below the first
_EXTRA_VECTORS = 12  # beyond those wanted, so that a close neighbour does not slow the last down
_LANES = 4  # of a kernel, of which a narrow step is a multiple
_TIED = 1e-8  # of λ₁, and so far above the gaps that a converged search can miss
_BLOCKS_IN_THE_BASIS = 6
_BLOCKS_AFTER_A_RESTART = 3
_COLUMNS_AT_ONCE = 4096
_CACHED_ROWS = 256  # of a dense tile, which are multiplied twice
_LEAST_PIVOT = 1e-5  # of a Cholesky factor, below which its rounding could matter


def block_size(columns: int, n_components: int) -> int:
    """Return how many vectors the iteration multiplies in each step."""
    return min(n_components + _EXTRA_VECTORS, columns)


def has_converged(residuals: Floats, variances: Floats, tolerance: float) -> bool:
    """Tell whether every residual is within `tolerance`, or as small as rounding lets it be."""
    is_noise = variances <= LEAST_RESIDUAL / 10 * variances[0]
    least = np.where(is_noise, LEAST_RESIDUAL, _LEAST_RESIDUAL_TRIED)
    return bool((residuals <= np.maximum(residuals_allowed(variances, tolerance), least)).all())


def residuals_allowed(variances: Floats, tolerance: float) -> Floats:
    """Return the largest residual at which each component has converged.

    Residuals are shares of λ₁, so beside a vast λ₁ each must also be small against its own
    variance.
    """
    shares = variances / variances[0] if variances[0] > 0 else np.ones(len(variances))
    return np.minimum(tolerance, np.sqrt(tolerance) * shares)  # type: ignore[no-any-return]


def lanczos_bytes(columns: int, n_components: int) -> tuple[int, int]:
    """Return the memory that a `BlockLanczos` holds, and what one of its steps takes on top.

    It holds the basis and its images in float64. A step is allowed four blocks, seven matrices for
    the projected problem, and the strip of the basis that a restart recombines.
    """
    block = block_size(columns, n_components)
    basis = min(_BLOCKS_IN_THE_BASIS * block, columns)
    return 16 * basis * columns, 8 * (4 * block * columns + 7 * basis**2 + basis * _COLUMNS_AT_ONCE)


class BlockLanczos:
    """The Krylov basis so far, and its images under the matrix. Vectors are rows.

    Call `advance`, and then `extend` and `advance` in turn, until `residuals` are small. With
    several `steps`, `extend` takes about so many narrower products, for as long as that is safe.
    """

    def __init__(self, columns: int, n_components: int, steps: int = 1) -> None:
        self._wanted, self._block_size = n_components, block_size(columns, n_components)
        self.step = self._block_size  # the vectors in one product
        if steps > 1 and columns > _BLOCKS_IN_THE_BASIS * self._block_size:
            self.step = max(self._block_size // steps // _LANES, 1) * _LANES
        shape = min(_BLOCKS_IN_THE_BASIS * self._block_size, columns), columns
        self.basis, self.images = zeros(shape), zeros(shape)
        self._projected = np.zeros((shape[0],) * 2)  # the matrix in the basis, below the diagonal
        self.size = 0
        self.residuals = np.full(n_components, np.inf)  # ‖Cv − λv‖ / λ₁

    @property
    def block(self) -> Floats:
        """Vectors to multiply next. None are left once the basis spans everything."""
        return self.basis[self.size : self.size + self.step]

    @property
    def _growth(self) -> int:
        """The vectors that `extend` adds: a block, rounded up to whole steps."""
        return -(-self._block_size // self.step) * self.step

    def extend(self, times: Callable[[Floats], Floats]) -> None:
        """Take a block into the basis. `times` gives the products of vectors with the matrix."""
        for done in range(self._growth // self.step):
            if done:
                with single_thread():
                    self._choose_block(self._next_directions())
            new = slice(self.size, self.size + len(self.block))
            self.images[new], self.size = times(self.block), new.stop
            with single_thread():
                self._projected[new, : new.stop] = self.images[new] @ self.basis[: new.stop].T

    def state(self) -> dict[str, Floats]:
        """Return views of all that a later `advance` depends on, a block at a time."""
        blocks = {"block": self.block, "projected": self._projected}
        for start in range(0, self.size, self._block_size):
            rows = slice(start, min(start + self._block_size, self.size))
            blocks |= {f"basis{start}": self.basis[rows], f"images{start}": self.images[rows]}
        return blocks

    def advance(self) -> None:
        """Find the best vectors in the basis, and choose the next block."""
        with single_thread():
            if not self.size:
                return self._begin()
            directions = self._rayleigh_ritz()
            if self.step < self._block_size:
                if self._may_hide_ties():
                    self.step = self._block_size
                    return self._begin()
                if self.residuals.max() < LEAST_RESIDUAL:  # where rounding may stall narrow steps
                    self.step = self._block_size
                else:
                    directions = self._next_directions()
            room, columns = self.basis.shape
            if room < columns and self.size + self._growth > room:
                self._restart()
            return self._choose_block(directions)

    @property
    def variances(self) -> Floats:
        return self._values[: self._wanted]

    def eigenpairs(self) -> tuple[Floats, Floats]:
        """Return the best eigenvalues so far, with one more than is wanted, and the vectors."""
        with single_thread():
            vectors = self._mix[: self._wanted] @ self.basis[: self.size]
        # The next is only a lower bound, but tells whether the last is close to its neighbour.
        return self._values[: self._wanted + 1], vectors

    @property
    def has_estimates(self) -> bool:
        """Whether there are `eigenpairs`. A search that has just begun, or begun anew, has none."""
        return bool(self.size)

    def _begin(self) -> None:
        self.size, self.residuals[:] = 0, np.inf
        np.random.default_rng(_SEED).standard_normal(out=self.block)
        orthonormalise(self.block)

    def _rayleigh_ritz(self) -> Floats:
        """Solve the problem within the basis, and return the residuals of its best vectors."""
        basis, images = self.basis[: self.size], self.images[: self.size]
        values, vectors = np.linalg.eigh(self._projected[: self.size, : self.size])
        self._values, self._mix = values[::-1], vectors.T[::-1].copy()
        best = self._mix[: self._block_size]
        residuals: Floats = best @ images
        residuals -= (best * self._values[: len(best), None]) @ basis
        residuals /= self._values[0] if self._values[0] > 0 else 1
        self.residuals = np.sqrt(np.einsum("ij,ij->i", residuals, residuals))[: self._wanted]
        return residuals

    def _next_directions(self) -> Floats:
        """Return what the last narrow step's images add to the basis, as a share of about λ₁."""
        last, known = slice(self.size - self.step, self.size), slice(self.size)
        added = self.images[last] - self._projected[last, known] @ self.basis[known]
        return added / (self._projected.diagonal()[known].max() or 1)

    def _may_hide_ties(self) -> bool:
        """Tell whether as many eigenvalues in a row are equal as a step is wide."""
        values = self._values[: self._wanted + 1]
        firsts, lasts = values[: 1 - self.step], values[self.step - 1 :]
        return bool((firsts - lasts <= _TIED * values[0]).any())

    def _restart(self) -> None:
        """Shrink the basis to its best vectors, in place, to make room for further blocks."""
        kept = _BLOCKS_AFTER_A_RESTART * self._block_size
        for vectors in (self.basis, self.images):
            for columns in tiles(0, vectors.shape[1], _COLUMNS_AT_ONCE):
                vectors[:kept, columns] = self._mix[:kept] @ vectors[: self.size, columns]
        self.size, self._mix = kept, np.eye(kept)
        # Afresh, and not from the values, so that rounding in the recombination cannot build up.
        self._projected[:kept, :kept] = self.images[:kept] @ self.basis[:kept].T

    def _choose_block(self, residuals: Floats) -> None:
        """Fill `block` with the residuals, made orthonormal to the basis and to each other."""
        block, basis = self.block, self.basis[: self.size]
        if not len(block):
            return
        # A residual that has vanished gives way to noise, which is as good a direction as any.
        np.random.default_rng([_SEED, self.size]).random(out=block)
        block -= 0.5
        block *= np.finfo(np.float64).eps / np.sqrt(block.shape[1])
        block += residuals[: len(block)]
        for done in range(3):  # twice is enough, unless the first leaves mere rounding error
            block -= (overlaps := block @ basis.T) @ basis
            orthonormalise(block)
            if done and np.abs(overlaps).max() < 1e-3:
                break


def orthonormalise(vectors: Floats) -> None:
    """Make the rows of `vectors` orthonormal, in place and in order.

    Aᵀu magnifies u's rounding error along the leading components, and is only noise where there
    is no variance. Householder QR removes the first, and completes the basis for the second.
    Rows that are far from dependent go by their Cholesky factor, in a fifth of the time.
    """
    with with_lapack():
        if _orthonormalised_by_cholesky(vectors):
            return
        basis, _ = scipy.linalg.qr(vectors.T, overwrite_a=True, mode="economic", check_finite=False)
    if not np.shares_memory(basis, vectors):
        vectors[...] = basis.T


@np.errstate(all="ignore")
def _orthonormalised_by_cholesky(vectors: Floats) -> bool:
    """Try CholeskyQR, which is accurate once the rows that it starts from are nearly orthogonal."""
    for _ in range(3):
        products = vectors @ vectors.T
        lengths = np.sqrt(products.diagonal())
        cosines = products / lengths / lengths[:, None]
        factor, failed = scipy.linalg.lapack.dpotrf(cosines, lower=True)
        if failed or not (factor.diagonal().min() > _LEAST_PIVOT and lengths.min() > 1e-140):
            return False
        mix = scipy.linalg.lapack.dtrtri(factor, lower=True)[0] / lengths
        for columns in tiles(0, vectors.shape[1], _COLUMNS_AT_ONCE):
            vectors[:, columns] = mix @ vectors[:, columns]
        if np.linalg.norm(cosines - np.eye(len(cosines))) < 0.5:
            return True
    return False


@dataclass(frozen=True, eq=False)
class Product:
    """AᵀAV over some rows, of shape (columns, vectors)."""

    values: Floats


@dataclass(frozen=True, eq=False)
class ProductReduction(Reduction[Product]):
    """Reduction that sums AᵀAV for the shifted rows A, which `project` takes to AV."""

    vectors: int
    missing: Missing
    project: AffineMap | None = None  # not needed for planning

    result_type = Product

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Product]:
        project = self.project
        assert project is not None
        scratch, kernel, plain = project.new_scratch(self.tiles), new_kernel(), project.plain

        def add_at_once(tile: Tile, total: Floats) -> bool:
            """Add complete dense rows as they are stored, or return False for any others."""
            if plain is None or is_sparse(tile.values):
                return False
            scores = carve(scratch, (len(tile.values), total.shape[1]), np.float64)
            if not kernel.map_at_once(tile.values, plain, scores):
                return False
            if tile.weights is not None:
                scores *= tile.weights[:, None]
            kernel.add_transposed_product(tile.values, scores, total, project.shift)
            return True

        def add_step_by_step(tile: Tile, total: Floats) -> None:
            mapped = project.map(tile.values, scratch)
            if tile.weights is not None:
                mapped.result[...] *= tile.weights[:, None]
            if mapped.dropped is not None:
                mapped.result[mapped.dropped] = 0
            mapped.shifted.add_transposed_times(mapped.result, total)

        def product(given: Iterable[Tile]) -> Product:
            total = accumulator(project.matrix.shape)
            resident = kernel.resident(total) if self.tiles.dense else None
            for tile in given:
                rows, is_dense = tile.values.shape[0], not is_sparse(tile.values)
                if (
                    is_dense
                    and plain
                    and kernel.add_round_trip(tile.values, plain, tile.weights, resident)
                ):
                    continue
                for cut in tiles(0, rows, _CACHED_ROWS if is_dense else rows):
                    weights = None if tile.weights is None else tile.weights[cut]
                    part = replace(tile.part(cut), weights=weights)
                    try:
                        if not add_at_once(part, total):
                            add_step_by_step(part, total)
                    except BadValueError as error:
                        raise error.moved(cut.start) from None
            total = total if resident is None else kernel.collected(resident)
            total[project.ignored] = 0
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
        """Enough that a result is small beside the products behind it."""
        if self.tiles.dense:
            return 16 * self.vectors
        count = 32 * self.tiles.columns // max(self.tiles.sparse_values or 0, 1)
        return self.tiles.rows * min(max(count, 1), 4)
