"""The routes from prepared rows to a model that pass over rows. `wide.py` has the one by columns.

`Covariance` takes one pass for the moments, and eigendecomposes their n × n covariance. If rounding
has cost the result too much, it plans again and takes a second pass.

`ExpectationMaximization` repeats that pass and solve until they settle. Its M step is an exact
eigensolve, which takes far fewer passes than the usual updates of probabilistic PCA.

`Iterative` is for data that is too large on both sides. It takes a survey, and then one pass for
each block product. `Search` takes it unasked, where that is cheaper and no moments are wanted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats, TileSize
from streampca.core.kernels.kernel import SPARSE_TILE_ROWS, passing_tile_rows
from streampca.core.model.affine import AffineMap, ProbabilisticPCA, map_tile_rows
from streampca.core.model.data import (
    SECOND_PASS,
    Model,
    cancellation_in,
    has_few_digits,
    imputer_of,
)
from streampca.core.needs import COUNT, COVARIANCE, ITERATIONS, MOMENTS, JobPart, Need
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import ColumnStep, Steps, deferred_kind
from streampca.core.reductions.moments import Moments, MomentsReduction, moments_tile_rows, to_solve
from streampca.core.reductions.reduction import Means
from streampca.core.reductions.regression import JOINTLY, JointMoments, JointReduction
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.covariance import (
    Basis,
    ExpectationReduction,
    RefiningReduction,
    first_basis,
    scaling_of,
    solve,
    solve_bytes,
)
from streampca.core.solve.iterative import (
    BlockLanczos,
    Product,
    ProductReduction,
    block_size,
    has_converged,
    lanczos_bytes,
)
from streampca.core.solve.scaling import Scaling, make_model, most_components
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.passes.summing import SumPass
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import BLAS_BUFFERS, Memory, Stage
from streampca.engine.runner import Runner
from streampca.io.sources.stack import BlockStream, Pieces, Stack, Uncounted
from streampca.options.table import FILLING, Role
from streampca.sizes import SIZES
from streampca.stored import MEANS_PASS, MOMENTS_PASS, pack, unpack

_EXACT_RESIDUAL = 1e-12  # of λ₁, which bounds the error of each variance
_OWN_RESIDUAL = 1e-10  # of that variance, which bounds the error of its component
_LEAST_SHARE = 1e-4  # of λ₁, below which rounding would keep a residual above that
_TELLING_PASSES, _USUAL_SEARCHING_PASSES, _MOST_SEARCHING_PASSES = 3, 40, 300

VECTOR_BYTES = 120  # for each column: a survey's or a model's vectors, and their temporaries


class Route(ABC):
    """One way to a model, which declares its stages and then runs them through a `Runner`."""

    name: ClassVar[str]
    numbers_passes: ClassVar[bool] = True  # which a route cannot if it repeats them
    flag: ClassVar[str | None] = None  # that asks for it, unless the data's shape does

    # What it asks of the rest of the job and does for it, as `core.needs` compares them.
    needs: ClassVar[Sequence[Need]] = ()
    provides: ClassVar[Sequence[Need]] = ()
    precludes: ClassVar[Mapping[Need, str]] = {}
    remedy: ClassVar[str] = ""

    rows_read = 0  # by its main pass, once it has run

    def __init__(self, rows: PreparedRows, row_count: int | None) -> None:
        """Make the route. `row_count` is how many rows the model is to have, if that is known."""
        self.rows, self.options, self.row_count = rows, rows.options, row_count
        self.columns = rows.own.columns

    @classmethod
    def as_part(cls, rows_name: str) -> JobPart:
        """Return its declarations, under its flag or else the name of the rows that call for it."""
        return JobPart(cls.flag or rows_name, cls.needs, cls.provides, cls.precludes, cls.remedy)

    @property
    @abstractmethod
    def planned_components(self) -> int:
        """Number of components, or a stand-in for it where the variances decide."""

    def model_bytes(self, n_components: int) -> int:
        """Return the size of the model, which is held for as long as scores are written."""
        return self.columns * (8 * n_components + VECTOR_BYTES)

    @abstractmethod
    def stages(self, n_components: int) -> list[Stage]:
        """Return its passes and its solve in order, for the plan."""

    @abstractmethod
    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        """Run the stages. `replan` plans the whole job again for a number of components."""


def passing_tiles(rows: Stack | Uncounted) -> TileSize:
    """Return the size of the tiles for a pass that makes no Gram matrix."""
    return rows.tiles(SPARSE_TILE_ROWS if rows.is_sparse else passing_tile_rows(rows.columns))


class Covariance(Route):
    """The exact route for tall data, and the only one whose models can be merged."""

    name = "covariance"

    def __init__(self, rows: PreparedRows, row_count: int | None) -> None:
        super().__init__(rows, row_count)
        self._most_rows = self.columns if row_count is None else row_count
        self._needs_means = self.options.missing in FILLING and rows.gap_fill is None
        self._refines = self.options.refine
        self._first_fit: RegressOut | None = None  # of a regression that needs a second pass

    @property
    def planned_components(self) -> int:
        return most_components(self._most_rows, self.columns, self.options)

    def model_bytes(self, n_components: int) -> int:
        return super().model_bytes(n_components) + 8 * self.columns**2

    def stages(self, n_components: int) -> list[Stage]:
        is_joint = _deferred(self.rows) is not None
        options = self.options.updated({"refine": True}) if self._refines else self.options
        solving = solve_memory(
            self.columns, solve_bytes(self._most_rows, self.columns, options, is_joint)
        )
        stages = [_moments_pass(self.rows), Stage(name="solve", held=solving)]
        if self._first_fit:
            held = {"first moments": 8 * self.columns**2}
            stages.append(self._residuals_pass(self._first_fit).holding(held))
        if self._refines:
            first = {"first moments and basis": 16 * self.columns**2}
            stages.append(self._refining_pass(self.columns).holding(first))
            stages.append(Stage(name="second solve", held=solving))
        if not self._needs_means:
            return stages
        means = {"column means": VECTOR_BYTES * self.columns}
        return [self._means_pass(), *(stage.holding(means) for stage in stages)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows = self.rows
        if self._needs_means:
            survey = runner.sum(self._means_pass())
            rows = rows.filling_gaps_with(survey, Means(survey.shift, survey.remainder))
        summing = _moments_pass(rows)
        was_kept = summing.key in runner.checkpoint.state.results  # for a second pass
        moments = runner.sum(replace(summing, remembered=self._refines or was_kept))
        self.rows_read = runner.rows_read[MOMENTS_PASS]
        rows.whole.check_unchanged()
        model, facts = self._model_of(moments, rows.steps, runner), {}
        if reason := self._reason_for_second_pass(model):
            count, facts[SECOND_PASS] = model.n_components, reason
            del model  # the plan does not count it beside the pass
            runner.checkpoint.remember(summing.key, partial(pack, moments))
            runner.checkpoint.save(spans=())  # in case the budget is too small for what follows
            model = self._second_model(moments, runner, partial(replan, count))
        if rows.gap_fill_digest:
            facts["surveyed"] = rows.gap_fill_digest
        return replace(model, options={**model.options, **facts}) if facts else model

    def _model_of(self, moments: Moments, steps: Steps, runner: Runner) -> Model:
        scaling = scaling_of(moments, self.options, self.rows.own.name, self.rows.columns, steps)
        refinement = self._refinement(moments, scaling, runner) if self._refines else None
        with runner.observer.uninterruptible(self.columns):
            return solve(moments, scaling, self.options, refinement)

    def _reason_for_second_pass(self, model: Model) -> str | None:
        """Return the key of a finding if a second pass is needed, and can be had."""
        options, rows = self.options, self.rows
        is_pooled = self.row_count is None and not rows.uncounted  # with sums of absent rows
        if is_pooled or isinstance(rows.own, BlockStream):
            return None
        if isinstance(model.moments, JointMoments):
            return "second-pass.regression" if cancellation_in(model) else None
        is_ruled_out = options.shard or options.precision == "mixed" or options.missing == "em"
        if self._refines or is_ruled_out or self.columns > SIZES.most_graded_columns:
            return None
        return "second-pass.variances" if has_few_digits(model).any() else None

    def _second_model(self, first: Moments, runner: Runner, replan: Callable[[], object]) -> Model:
        """Pass over the rows again. The model keeps the `first` moments, since those merge."""
        if not isinstance(first, JointMoments):
            self._refines = True
            replan()
            return self._model_of(first, self.rows.steps, runner)
        step = self._first_fit = RegressOut.of_moments(first)
        replan()
        second = runner.sum(self._residuals_pass(step))
        self.rows.whole.check_unchanged()
        step, residuals = step.corrected_by(second), to_solve(second)
        del second
        model = self._model_of(residuals, self.rows.steps.plus(step), runner)
        return replace(model, moments=first, options={**model.options, "regressed": JOINTLY})

    def _residuals_pass(self, step: RegressOut) -> SumPass[JointMoments]:
        own, options = self.rows.own, self.options
        tiles = replace(own.tiles(moments_tile_rows(self.columns, sparse=False)), dense=True)
        plain = MomentsReduction(tiles, missing=options.missing, weighted=options.uses(Role.WEIGHT))
        assert self.rows.design is not None
        return SumPass(
            name="residuals",
            purpose="an extra pass, to sum what the first fit of --regress-out leaves",
            rows=own,
            reduction=JointReduction(tiles, plain, self.rows.design, step.write_residuals),
        )

    def _refinement(
        self, moments: Moments, scaling: Scaling, runner: Runner
    ) -> tuple[Basis, Moments]:
        # The checkpoint keeps the basis, since another kind of CPU might find another.
        with runner.observer.uninterruptible(self.columns):
            basis = runner.once(
                "basis", Basis, partial(first_basis, moments, scaling, self.options)
            )
        project = scaling.projection(basis.vectors, self.options)
        again = runner.sum(self._refining_pass(scaling.used.size, project))
        self.rows.whole.check_unchanged()
        return basis, again

    def _refining_pass(self, size: int, project: AffineMap | None = None) -> SumPass[Moments]:
        tiles = self.rows.own.tiles(moments_tile_rows(self.columns, sparse=False))
        return SumPass(
            name="refine",
            purpose="an extra pass, to sum the rows along the first solve's components",
            rows=self.rows.own,
            reduction=RefiningReduction(tiles, size, self.options.missing, project),
        )

    def _means_pass(self) -> SumPass[Survey]:
        return SumPass(
            name=MEANS_PASS,
            purpose=f"an extra pass, to find the column means for --missing {self.options.missing}",
            rows=self.rows.whole,
            reduction=SurveyReduction(passing_tiles(self.rows.whole), "mean"),
            remembered=True,
        )


def solve_memory(size: int, eigensolver_bytes: int) -> Memory:
    """Return the terms of an exact solve of a size × size Gram matrix."""
    terms = {"Gram matrix": 8 * size**2, "eigensolver": eigensolver_bytes}
    return Memory(terms | {BLAS_BUFFERS: blas_thread_bytes(size)})


def _deferred(rows: PreparedRows) -> type[ColumnStep] | None:
    """Return the class of a step that the rows still lack, to be learnt along with the moments."""
    kind = deferred_kind(rows.inputs.effective_options)
    return kind if kind and not rows.steps.get(kind) else None


def _moments_pass(rows: PreparedRows) -> SumPass[Moments]:
    own, options = rows.own, rows.options
    size = own.long_tiles if isinstance(own, Stack) else own.tiles
    tiles = size(moments_tile_rows(own.columns, own.is_sparse))
    fill = rows.gap_fill if options.missing in FILLING else None
    weighted = options.uses(Role.WEIGHT)
    plain = MomentsReduction(tiles, options.precision, options.missing, fill, weighted)
    step = _deferred(rows)
    reduction = step.with_moments(plain, rows.design) if step else plain
    return SumPass(name=MOMENTS_PASS, rows=own, reduction=reduction)


class ExpectationMaximization(Covariance):
    """The route of `--missing em`, which starts from the means and keeps no moments."""

    numbers_passes = False
    provides = (ITERATIONS,)

    def stages(self, n_components: int) -> list[Stage]:
        *before, solving = super().stages(n_components)
        held = {"models of the gaps": 48 * self.columns * (n_components + 2)}
        return [*before, self._expectation_pass().holding(held), solving.holding(held)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        options, change = self.options, np.inf
        if earlier := runner.checkpoint.recall("gap model"):
            with earlier as arrays:
                filler, done = unpack(ProbabilisticPCA, arrays), int(arrays["done"])
        else:
            model = replace(super().fit(runner, replan), moments=None)
            if not model.gaps[model.used].any():
                return self._finished(model, 0, 0.0)
            filler, done = imputer_of(model), 0
        while change > options.tolerance and done < options.max_passes:
            runner.checkpoint.remember("gap model", partial(_saved_imputer, filler, done), done)
            done += 1
            model = self._solved(runner.sum(self._expectation_pass(filler, done)), runner)
            filler, last = imputer_of(model), filler
            change = filler.distance_to(last)
            runner.observer.mention(f"Iteration {done}: a change of {change:.1e}")
        self.rows.whole.check_unchanged()
        return self._finished(model, done, change)

    def _solved(self, moments: Moments, runner: Runner) -> Model:
        return replace(self._model_of(moments, self.rows.steps, runner), moments=None)

    def _finished(self, model: Model, done: int, change: float) -> Model:
        recorded = {"tolerance": self.options.tolerance, "iterations": done, "last_change": change}
        return replace(model, options={**model.options, **recorded})

    def _expectation_pass(
        self, filler: ProbabilisticPCA | None = None, number: int | None = None
    ) -> SumPass[Moments]:
        own, options = self.rows.own, self.options
        tiles = own.tiles(moments_tile_rows(self.columns, own.is_sparse))
        weighted = options.uses(Role.WEIGHT)
        return SumPass(
            name="filled",
            title="Iteration",
            purpose=f"repeated until it converges, up to {options.max_passes:,} times",
            rows=own,
            reduction=ExpectationReduction(tiles, self.planned_components, weighted, filler),
            number=number,
        )


def _saved_imputer(filler: ProbabilisticPCA, done: int) -> dict[str, Array]:
    return {"done": np.array(done), **pack(filler)}


class Iterative(Route):
    """The route that finds a few components of data whose exact matrix would be too large."""

    name, numbers_passes = "iterative", False
    flag = "--solver iterative"
    needs, provides = (COUNT,), (ITERATIONS,)
    precludes: ClassVar = {COVARIANCE: "never forms it", MOMENTS: "gives no moments to merge"}

    @property
    def planned_components(self) -> int:
        assert isinstance(self.options.n_components, int)
        return self.options.n_components

    def stages(self, n_components: int) -> list[Stage]:
        searching, advancing = lanczos_bytes(self.columns, n_components)
        held = {
            "search basis": searching,
            "column statistics": VECTOR_BYTES * self.columns,
            BLAS_BUFFERS: blas_thread_bytes(0),
        }
        solving = Stage(name="solve", held=Memory({"eigensolver": advancing}))
        return [self._survey_pass(), self._product_pass().holding(held), solving.holding(held)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows, options, checkpoint = self.rows, self.options, runner.checkpoint
        survey = runner.sum(self._survey_pass())
        self.rows_read = runner.rows_read["survey"]
        sums = survey.shift, survey.remainder, survey.squares
        scaling = Scaling.of(survey, *sums, options, rows.own.name, rows.columns, rows.steps)

        search = BlockLanczos(scaling.used.size, self.planned_components, self._passes_an_iteration)
        done, passes = _resume_search(search, checkpoint)

        def times(vectors: Floats) -> Floats:
            nonlocal passes
            passes += 1
            multiplying = self._product_pass(scaling.projection(vectors, options), passes)
            product = runner.sum(multiplying).values[scaling.used]
            return product.T / (scaling.divisors * scaling.degrees)

        while len(search.block) and (done < options.max_passes or not search.has_estimates):
            checkpoint.remember("search", partial(_saved_search, search, done, passes), done)
            done += 1
            search.extend(times)
            search.advance()
            worst = search.residuals.max()
            runner.observer.mention(f"Iteration {done}: residuals of up to {worst:.1e}")
            if search.has_estimates and self._is_done(search.residuals, search.variances, done):
                break
        rows.whole.check_unchanged()
        model = make_model(scaling, *search.eigenpairs(), options, self.name)
        recorded = {"tolerance": options.tolerance, "iterations": done}
        return replace(model, residuals=search.residuals, options={**model.options, **recorded})

    @property
    def _passes_an_iteration(self) -> int:
        return 1

    def _is_done(self, residuals: Floats, variances: Floats, iterations: int) -> bool:
        return has_converged(residuals, variances, self.options.tolerance)

    def _survey_pass(self) -> SumPass[Survey]:
        return SumPass(
            name="survey",
            title="Survey",
            purpose="the columns' means and variances",
            rows=self.rows.own,
            reduction=SurveyReduction(passing_tiles(self.rows.own), self.options.missing),
            remembered=True,
        )

    def _product_pass(
        self, project: AffineMap | None = None, number: int | None = None
    ) -> SumPass[Product]:
        own, vectors = self.rows.own, block_size(self.columns, self.planned_components)
        tiles = own.tiles(map_tile_rows(self.columns, vectors, own.is_sparse))
        return SumPass(
            name="product",
            title="Iteration",
            purpose=f"repeated until it converges, up to {self.options.max_passes:,} times",
            rows=own,
            reduction=ProductReduction(tiles, vectors, self.options.missing, project),
            number=number,
        )


class SearchFailedError(Exception):
    """The end of a `Search` that has not kept the promise of the exact routes."""


class Search(Iterative):
    """The iterative route in place of an exact one that would cost more, and as accurate.

    It gives up once it has cost as much, or if some variance is too small for it.
    """

    def __init__(self, rows: PreparedRows, row_count: int | None, passes: int) -> None:
        super().__init__(rows, row_count)
        self.options = self.options.updated({"tolerance": _EXACT_RESIDUAL, "max_passes": passes})

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        if earlier := runner.checkpoint.recall("no search"):
            with earlier:
                raise SearchFailedError
        model = super().fit(runner, replan)
        assert model.residuals is not None
        if not self._is_exact(model.residuals, model.explained_variance):
            runner.checkpoint.remember("no search", dict)
            runner.observer.tell("The search for a few components gives way to an exact solve.")
            raise SearchFailedError
        return model

    @property
    def _passes_an_iteration(self) -> int:
        """Narrow ones take less arithmetic, which is most of a pass over sparse rows in memory."""
        own = self.rows.own
        return 4 if own.is_sparse and _is_held(own) and not own.steps else 1

    def _is_done(self, residuals: Floats, variances: Floats, iterations: int) -> bool:
        is_hopeless = iterations >= _TELLING_PASSES and variances[-1] < _LEAST_SHARE * variances[0]
        return is_hopeless or self._is_exact(residuals, variances)

    @staticmethod
    def _is_exact(residuals: Floats, variances: Floats) -> bool:
        """Tell whether each residual is small beside λ₁, and beside its own variance too."""
        shares = variances / (variances[0] or np.inf)
        allowed = np.minimum(_EXACT_RESIDUAL, _OWN_RESIDUAL * shares)
        return bool(shares[-1] >= _LEAST_SHARE and (residuals <= allowed).all())


def passes_worth_searching(rows: Stack, n_components: int) -> int:
    """Return how many iterations cost as much as an exact route, or 0 if they would hardly do.

    It goes by shapes and types alone, so that no result depends on the machine. Costs are in the
    time of one of the dense kernel's multiply-adds.
    """
    size, longer = sorted((rows.rows, rows.columns))
    vectors = block_size(rows.columns, n_components)
    is_held = _is_held(rows)
    is_plain = all(each.is_plain and not (each.chunks or each.is_remote) for each in rows.sources)
    reading = 600 if rows.steps or not (is_held or is_plain) else 0 if is_held else 60
    if rows.is_sparse:
        stored = sum(piece.source.most_values(piece.rows) for piece in rows.pieces)
        is_tall = rows.rows >= rows.columns  # or the wide route makes its tiles dense
        summing = 25 * stored**2 / longer if is_tall else longer * size**2 / 2
        one_pass = stored * (8 * vectors + 150 + reading)
    else:
        summing, one_pass = longer * size**2 / 2, size * longer * (2 * vectors + 40 + reading)
    solving = size**2 * (200 * vectors if size > SIZES.largest_direct_solve else 8 * size)
    passes = int((summing + solving) / (one_pass + 70 * rows.columns * vectors**2 + 5e8))
    return min(passes, _MOST_SEARCHING_PASSES) if passes >= _USUAL_SEARCHING_PASSES else 0


def _is_held(rows: Pieces) -> bool:
    """Tell whether the rows are in memory."""
    return all(each.address is None and not each.chunks for each in rows.sources)


def _saved_search(search: BlockLanczos, done: int, passes: int) -> dict[str, Array]:
    return {"counts": np.array([done, passes, search.size, search.step]), **search.state()}


def _resume_search(search: BlockLanczos, checkpoint: Checkpoint) -> tuple[int, int]:
    """Start the search, or take it up from the checkpoint. Return its iterations and passes."""
    earlier = checkpoint.recall("search")
    if earlier is None:
        search.advance()
        return 0, 0
    with earlier as arrays:
        done, passes, search.size, search.step = arrays["counts"].tolist()
        for name, view in search.state().items():
            view[...] = arrays[name]
        return done, passes
