"""A fitted model's data, the affine maps that apply it, and the rounding error in its variances."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streampca import wording
from streampca.core.arrays import Array, Floats, zeros
from streampca.core.kernels.compiled import is_compiled, new_kernel
from streampca.core.kernels.libraries import single_thread
from streampca.core.labels.columns import Columns
from streampca.core.model.affine import AffineMap, ProbabilisticPCA
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import NO_STEPS, ColumnStep, Steps
from streampca.core.reductions.moments import Moments
from streampca.core.reductions.reduction import Means
from streampca.core.reductions.regression import CANCELLATION, JOINTLY
from streampca.findings import DOUBTS_OF_READING
from streampca.options.table import ALWAYS_RECORDED, Missing
from streampca.stored import StoredAs, values_digest
from streampca.version import __version__

EPSILON = float(np.finfo(np.float64).eps)

# Values of `options["solved"]`, which a model has only if it was solved so.
GRADED, REFINED = "graded", "refined"

# The key in its options for a pass that was taken unasked. The value is the key of that finding.
SECOND_PASS = "second_pass"

FEWEST_GOOD_DIGITS = 3
_MIXED_ERROR = 1e-8  # of λ₁
_ERROR_PROMISED, _OWN_ERROR_PROMISED = 1e-12, 1e-9  # as shares of λ₁, and of a variance itself


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Rows `start` up to `stop` of a stored array, as a model found them."""

    path: Annotated[str, StoredAs("path")]
    dataset: Annotated[str | None, StoredAs("dataset")]
    start: Annotated[int, StoredAs("start")]
    stop: Annotated[int, StoredAs("stop")]
    fingerprint: Annotated[str, StoredAs("fingerprint")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A fitted model's data. `streampca.Model` describes the fields, and adds methods with I/O."""

    components: Floats
    explained_variance: Floats
    explained_variance_ratio: Floats
    mean: Floats
    mean_remainder: Floats
    scale: Floats
    data_mean: Floats  # also without centring; it fills missing values and absent columns
    selection: Columns  # those that were read, and that `gaps` and `moments` span
    used: Array  # the positions among them of the n columns
    gaps: NDArray[np.int64]
    rows: int
    rows_dropped: int = 0
    rows_masked: int = 0
    steps: Steps = NO_STEPS
    total_variance: float
    total_weight: float  # of the rows
    spectrum: Floats
    squared_variances: float | None = None  # Σ(λ / λ₁)², even where the spectrum is cut short
    column_variances: Floats | None = None  # as the columns enter the covariance
    rounding_floor: float
    options: Mapping[str, Any]
    moments: Moments | None = None
    residuals: Floats | None = None
    rotation: Floats | None = None  # of the scores, onto an earlier model's
    varimax: Floats | None = None  # the rotation of the whitened scores
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    version: str = __version__

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def input_columns(self) -> int:
        return self.selection.total

    @property
    def column_index(self) -> NDArray[np.int64]:
        return self.selection.places[self.used].astype(np.int64)

    @cached_property
    def column_names(self) -> tuple[str, ...] | None:
        return self.selection.only(self.used).names

    @property
    def column_weights(self) -> Floats | None:
        return None if self.selection.weights is None else self.selection.weights[self.used]

    @property
    def rotated_variance(self) -> Floats | None:
        """Variance of each score after `--rotate`, or None without it."""
        return None if self.varimax is None else self.explained_variance @ self.varimax**2

    @property
    def below_floor(self) -> NDArray[np.bool_]:
        """Whether each component's variance is only rounding noise."""
        return self.explained_variance <= self.rounding_floor

    @property
    def sampling_error(self) -> Floats:
        """Standard error of each variance, for independent rows (North et al., 1982)."""
        return self.explained_variance * np.sqrt(2 / sample_size(self))  # type: ignore[no-any-return]

    @property
    @np.errstate(invalid="ignore", divide="ignore")
    def separation(self) -> Floats:
        """Distance from each variance to its nearer neighbour, in sampling errors.

        It is zero below the rounding floor, and NaN for the last if the next variance is not known.
        """
        zeros_follow = len(self.spectrum) < len(self.mean)
        beyond = (0 if zeros_follow else -np.inf) if knows_spectrum(self) else np.nan
        drops = -np.diff(self.spectrum, prepend=np.inf, append=beyond)
        nearest = np.minimum(drops[:-1], drops[1:])[: self.n_components]
        return np.where(self.below_floor, 0, nearest / self.sampling_error)

    @property
    def separated(self) -> NDArray[np.bool_]:
        return self.separation > 1

    @cached_property
    def id(self) -> str:
        """Digest of all that decides the scores. Scores files carry it."""
        return id_of(self)

    def __repr__(self) -> str:
        return (
            f"<Model: {wording.count(self.n_components, 'component')} of "
            f"{wording.shape((self.rows, len(self.mean)))}, "
            f"{self.explained_variance_ratio.sum():.1%} of the variance>"
        )


def id_of(model: Model) -> str:
    parts: list[object] = [model.components, model.mean, model.scale, model.column_index]
    parts.append(score_spreads(model))
    if model.column_names:
        parts.append(json.dumps(model.column_names))
    parts += [each for each in (model.column_weights, model.rotation) if each is not None]
    if model.steps.flags():
        parts.append(model.steps.digest())
    if model.varimax is not None:
        parts += ["varimax", model.varimax, model.explained_variance]
    if model.options.get("normalize_scores"):
        parts.append("normalized scores")
    if spanned := model.selection.spanned:
        parts += ["spanned", spanned.places.astype(np.int64), json.dumps(spanned.names)]
    if model.selection.alleles:
        parts += ["alleles", json.dumps(model.selection.alleles)]
    return values_digest(parts)


def sample_size(model: Model) -> float:
    """Return the number of independent rows that the model stands for."""
    if effective := model.options.get("effective_rows"):  # as where older rows weigh less
        return float(effective)
    return rows_that_count(model.rows, model.total_weight, model.options["ddof"])


def rows_that_count(rows: int, weight: float, ddof: int) -> float:
    """Return the sample size of `rows` rows whose weights add up to `weight`.

    Weights count as rows, unless `ddof` is 0 or they add up to fewer than there are.
    """
    return max(weight, rows) if ddof else rows


def knows_spectrum(model: Model) -> bool:
    """Tell whether the model holds every eigenvalue that can be above zero."""
    return len(model.spectrum) >= min(model.rows, len(model.mean))


def axis_variances(model: Model) -> Floats:
    """Return the variance that each score stands for, which a rotation redistributes."""
    turn = model.rotation if model.varimax is None else model.varimax
    return model.explained_variance if turn is None else model.explained_variance @ turn**2


def axis_shares(model: Model) -> Floats:
    """Return `axis_variances` as shares of the total."""
    return axis_variances(model) / (model.total_variance or 1)


def projection(model: Model, missing: Missing) -> AffineMap:
    """Return the map from the selected columns to scores."""
    spreads, width, used = score_spreads(model), len(model.selection), model.used
    gains = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
    matrix = widened(model.components.T, used, width)
    matrix /= widened(model.scale, used, width, 1.0)[:, None]
    matrix *= gains
    if model.column_weights is not None:
        matrix *= widened(model.column_weights, used, width)[:, None]
    remainder, kernel = widened(model.mean_remainder, used, width), new_kernel()
    with nullcontext() if is_compiled() else single_thread():
        if mixing := score_mixing(model):
            matrix = kernel.times(matrix, mixing.forward)
        bias = -kernel.times(remainder, matrix)
    return AffineMap(
        shift=widened(model.mean, used, width),
        matrix=matrix,
        bias=bias,
        ignored=widened(np.zeros(len(used)), used, width, 1.0).astype(bool),
        missing=missing,
        means=Means(widened(model.data_mean, used, width), remainder),
        filler=imputer_of(model) if missing == "em" else None,
    )


def imputer_of(model: Model) -> ProbabilisticPCA:
    """Return the imputer for the selected columns. It gives a constant column its value."""
    wide = partial(widened, places=model.used, width=len(model.selection))
    gains, variances = column_gains(model), model.column_variances
    gains = gains if variances is None else np.where(variances > model.rounding_floor, gains, 0)
    mean, vectors = wide(np.where(gains > 0, model.mean, model.data_mean)), wide(model.components.T)
    return ProbabilisticPCA.of(
        mean, wide(gains), vectors, model.explained_variance, model.total_variance
    )


def column_gains(model: Model) -> Floats:
    """Return the factor by which each centred column enters the covariance."""
    return (1 if model.column_weights is None else model.column_weights) / model.scale


def reconstruction(model: Model, labelled: Collection[str], count: int) -> AffineMap:
    """Return the map from scores back to `restored_columns`. Rows that were dropped stay NaN.

    `labelled` has the options, such as `center_by`, whose labels are known for the scores. Only
    the first `count` components are used.
    """
    width, positions = len(restored_columns(model)), restored_places(model)
    factors = model.scale * unweighting(model)
    matrix = widened(model.components.T, positions, width)
    matrix *= widened(np.nan_to_num(factors), positions, width)[:, None]
    matrix *= score_spreads(model)
    matrix[:, count:] = 0
    if mixing := score_mixing(model):
        with single_thread():
            matrix = new_kernel().times(matrix, mixing.dual)
    undoing = model.steps.undoable(labelled).rearranged(
        lambda table: widened(table.T[model.used], positions, width).T
    )
    return AffineMap(
        shift=np.zeros(model.n_components),
        matrix=matrix.T,
        bias=widened(np.where(np.isnan(factors), np.nan, model.mean), positions, width, np.nan),
        ignored=np.zeros(model.n_components, bool),
        missing="drop",
        then_undo=undoing,
    )


def unweighting(model: Model) -> Floats:
    """Return the factors that undo the column weights, with NaN where a weight was zero."""
    if (weights := model.column_weights) is None:
        return np.ones(len(model.mean))
    return 1 / np.where(weights > 0, weights, np.nan)


def restored_columns(model: Model) -> Columns:
    """Return the columns that an inverse transform gives.

    They are the selected ones if those have names, and otherwise all, so that each keeps its place.
    """
    columns = model.selection
    return columns if columns.names else Columns(columns.total, grid=columns.grid)


def restored_places(model: Model) -> Array:
    """Return the positions of the model's columns among `restored_columns`."""
    return model.used if model.selection.names else model.column_index


def score_names(n_components: int) -> tuple[str, ...]:
    return tuple(f"PC{number}" for number in range(1, n_components + 1))


def widened(values: Floats, places: Array, width: int, elsewhere: float = 0.0) -> Floats:
    """Return a new array of length `width` that has `values` at `places` along its first axis."""
    wide = zeros((width, *values.shape[1:]))
    if elsewhere:
        wide[...] = elsewhere
    wide[places] = values
    return wide


class Mixing(NamedTuple):
    """A rotation of the scores: each row is multiplied by `forward`, and `dual.T` undoes that."""

    forward: Floats
    dual: Floats


def score_mixing(model: Model, whitened: bool | None = None) -> Mixing | None:
    """Return what a rotated model does to its scores last. `whitened` overrides its own choice."""
    if model.varimax is None:
        return None if model.rotation is None else Mixing(model.rotation, model.rotation)
    if model.options["whiten"] if whitened is None else whitened:
        return Mixing(model.varimax, model.varimax)
    before = np.where(model.below_floor, 1.0, model.explained_variance)  # noise is not rotated
    after = (before[:, None] * model.varimax**2).sum(axis=0)
    ratios = np.sqrt(after) / np.sqrt(before)[:, None]
    return Mixing(model.varimax * ratios, model.varimax / ratios)


def score_spreads(model: Model) -> Floats:
    """Return what each score is divided by, or zero where whitening would only amplify noise."""
    if not model.options["whiten"]:
        return np.ones(model.n_components)
    return np.where(model.below_floor, 0.0, np.sqrt(model.explained_variance))


def variances_drawn_on(components: Floats, column_variances: Floats) -> Floats:
    """Return what each component's variance would be if the columns were uncorrelated.

    Rounding errs by a share of that, however much of it the correlations then cancel.
    """
    return np.einsum("kn,kn,n->k", components, components, column_variances)  # type: ignore[no-any-return]


def rounding_errors(model: Model) -> Floats:
    """Return the typical rounding error in each of the model's variances."""
    solved, variances = model.options.get("solved"), model.explained_variance
    if not solved:
        share = _MIXED_ERROR if model.options["precision"] == "mixed" else 2 * EPSILON
        return np.full_like(variances, share * model.spectrum[0])
    assert model.column_variances is not None
    drawn_on = variances_drawn_on(model.components, model.column_variances)
    return 2 * EPSILON * (np.sqrt(drawn_on) * np.sqrt(variances) if solved == REFINED else drawn_on)


def has_few_digits(model: Model) -> Array:
    """Tell which variances are above the rounding floor, but not far above their own error."""
    least = 10**FEWEST_GOOD_DIGITS * rounding_errors(model)
    return np.asarray((model.explained_variance < least) & ~model.below_floor)


class Cancellation(NamedTuple):
    """What the subtraction in a joint regression has cost each column's variance, at worst."""

    errors: Floats  # zero where it is `explained`
    explained: NDArray[np.bool_]  # whether rounding is all that was left of it
    breaks_promise: bool  # by the `errors`


@np.errstate(all="ignore")
def cancellation_in(model: Model) -> Cancellation | None:
    """Return what rounding has cost a regression that was summed along with the moments, if any."""
    step, variances = model.steps.get(RegressOut), model.column_variances
    is_joint = model.options.get("regressed") == JOINTLY and SECOND_PASS not in model.options
    if not (step and is_joint) or variances is None:
        return None
    errors = CANCELLATION * (step.reach[model.used] * column_gains(model)) ** 2
    errors[explained := (variances == 0) & (errors > 0)] = 0
    is_broken = bool(
        errors.sum() > _ERROR_PROMISED * model.spectrum[0]
        or (errors > _OWN_ERROR_PROMISED * variances).any()
    )
    return Cancellation(errors, explained, is_broken) if is_broken or explained.any() else None


def residual_floor(model: Model) -> float:
    """Return the rounding floor of what is left of a row once its components are taken off.

    That is a difference of large numbers, however well the small components are known.
    """
    return max(model.rounding_floor, len(model.mean) * EPSILON * float(model.spectrum[0]))


def check_consistent(model: Model) -> None:
    """Raise `ValueError` with a clause on the first part that does not fit the others.

    A model is checked so when it is saved or loaded.
    """
    columns, moments = model.selection, model.moments
    (count, size), width = model.components.shape, len(columns)
    shapes: dict[str, tuple[Any, tuple[int, ...]]] = {
        name: (getattr(model, name), shape)
        for shape, names in (
            ((count,), ("explained_variance", "explained_variance_ratio", "residuals")),
            ((size,), ("mean", "mean_remainder", "scale", "data_mean", "column_variances", "used")),
            ((count, count), ("rotation", "varimax")),
            ((width,), ("gaps",)),
        )
        for name in names
    }
    shapes["selection/weights"] = columns.weights, (width,)
    shapes["spectrum"] = model.spectrum[:count], (count,)
    for name, (array, shape) in shapes.items():
        _check_numbers(name, array, shape)

    tables = (part for step in model.steps.of_kind(ColumnStep) for part in vars(step).values())
    widths = [table.shape[-1] for table in tables if isinstance(table, np.ndarray)]
    widths += [
        len(each) for each in (columns.names, columns.ids, columns.alleles) if each is not None
    ]
    if set(widths) - {width} or (columns.grid and math.prod(columns.grid.shape) != columns.total):
        raise ValueError("its parts disagree on the number of columns")
    if moments:
        check_moments(moments, width, model.rows, model.total_weight)
    if lacking := [name for name in ALWAYS_RECORDED if name not in model.options]:
        raise ValueError(f"its options lack {lacking[0]}")


def check_moments(moments: Moments, columns: int, rows: int, weight: float) -> None:
    """Do as `check_consistent` for the moments of a model of this size."""
    _check_numbers("moments/gram", moments.gram, (columns, columns))
    for name in ("shift", "remainder", "gaps"):
        _check_numbers(f"moments/{name}", getattr(moments, name), (columns,))
    if (moments.count, moments.weight) != (rows, weight):
        raise ValueError("its count of rows is not that of its moments")


def _check_numbers(name: str, array: Array | None, shape: tuple[int, ...]) -> None:
    if array is not None and (array.shape != shape or array.dtype.kind not in "fiu"):
        raise ValueError(f"its {name} is not {shape} numbers")


@dataclass(frozen=True)
class InputRecord:
    """The facts that binding an input has settled. Its field names are a stored format.

    A model file keeps them among its options, where they are not at their defaults.
    """

    variables: tuple[str, ...] = ()  # that were set side by side
    column_conditions: tuple[str, ...] = ()  # those of `--where` that chose columns
    turned_table: bool = False  # whether it was a table whose samples are its columns
    carried: tuple[str, ...] = ()  # a table's labels, which must stay out of a row's total
    row_grid: str | None = None  # the sample axes, if several, as `grid_text` spells them
    measured_columns: int | None = None  # behind any computed labels that steps go by
    normalized_columns: int | None = None  # in a row's total or norm, if a step takes that
    dataset: str | None = None  # the array's name, if all the inputs had the same
    revised: int | None = None  # the `READING_REVISION` that changed how they are read, since 0.1
    oldest_revision: int | None = None  # that read some of a merge's rows, if it is not the latest

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """Read the record from a model's options."""
        found = {each.name: options[each.name] for each in fields(cls) if options.get(each.name)}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in found.items()})  # type: ignore[arg-type]

    def as_options(self) -> dict[str, Any]:
        """Return the facts that are set, as JSON holds them."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items() if v}


def input_record(model: Model) -> InputRecord:
    """Return what a model has recorded of how its input was read."""
    return InputRecord.among(model.options)


def predates_doubts(model: Model) -> bool:
    """Tell whether a model is from before there were doubts, and so gives what it gave unasked."""
    return model.version.startswith("0.1.")


def answers_of(model: Model) -> frozenset[str]:
    """Return the names of the doubts that are settled for a model."""
    implied = DOUBTS_OF_READING if predates_doubts(model) else ()
    return frozenset([*model.options.get("allow", ()), *implied])
