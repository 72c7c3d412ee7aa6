"""The options of every job, checked once at the edge for the command line and Python alike."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)

from streampca.errors import InputError
from streampca.option_names import CLUSTERS, PER_ROW

_NAMES_OR_VALUES = (*PER_ROW, "column_weights")

Precision = Literal["float64", "mixed"]
Missing = Literal["error", "drop", "drop-columns", "mean"]


def _count_or_fraction(value: object) -> int | float | str | None:
    if isinstance(value, str):
        if value == "mle":
            return value
        value = int(value) if value.isdecimal() else float(value)
    if value is None:
        return None
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise ValueError(value)


def _share(value: Any) -> tuple[int, int]:
    index, count = map(int, value if isinstance(value, tuple | list) else str(value).split("/"))
    if not 0 <= index < count:
        raise ValueError(value)
    return index, count


def _items(value: Any) -> tuple[int | str, ...]:
    """Text is split at its commas. From Python, each item of a sequence stands as it is."""
    if isinstance(value, str):
        return (
            (value,) if value.startswith("@") else tuple(part.strip() for part in value.split(","))
        )
    items: list[int | str] = []
    for item in [value] if isinstance(value, Integral | slice) else _iterable(value):
        if isinstance(item, slice):
            ends = (item.start, item.stop, item.step)
            items.append(":".join("" if end is None else str(end) for end in ends))
        elif isinstance(item, Integral | str) and not isinstance(item, bool):
            items.append(str(item) if isinstance(item, str) else int(item))
        else:
            raise ValueError(item)
    if not items:
        raise ValueError(value)
    return tuple(items)


def _iterable(value: Any) -> Iterable[Any]:
    if not isinstance(value, Iterable):
        raise ValueError(value)
    return value


def _delimiter(value: object) -> object:
    return "\t" if value in ("\\t", "tab") else value


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(name) from None
    return name


def _dtype_name(value: object) -> object:
    """Let `np.float32` and `np.dtype("float32")` stand for their name."""
    return None if value is None else getattr(value, "__name__", str(value))


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _name_or_values(value: Any) -> Any:
    if isinstance(value, Mapping) or not len(value if isinstance(value, Sized) else ""):
        raise ValueError(value)
    return value


def _total(value: Any) -> float | str:
    if value != "median" and not (isinstance(value, str | Real) and 0 < float(value) < 1e100):
        raise ValueError(value)
    if isinstance(value, bool):
        raise ValueError(value)
    return value if value == "median" else float(value)


NameOrValues = Annotated[Any, PlainValidator(_name_or_values)]
Items = Annotated[tuple[int | str, ...] | None, PlainValidator(_items)]


class Options(BaseModel):
    """Each description completes the sentence "Give ..." in the message for a bad value."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    n_components: Annotated[
        int | float | Literal["mle"] | None, PlainValidator(_count_or_fraction)
    ] = Field(
        None,
        description="a count such as 32, a fraction of the variance below 1 such as 0.95, or mle",
    )
    center: bool = True
    standardize: bool = False
    whiten: bool = False
    ddof: int = Field(1, ge=0, le=1, description="0 or 1")
    precision: Precision = Field("float64", description="float64 or mixed")
    solver: Literal["exact", "iterative"] = Field("exact", description="exact or iterative")
    tolerance: float = Field(1e-8, ge=1e-13, lt=1, description="a number from 1e-13 to below 1")
    max_passes: int = Field(100, ge=1, description="a whole number, 1 or more")
    dataset: str | None = Field(None, description="the name of an array in the file")
    sample_axes: Items = Field(None, description="axes by number or name, such as 0,1 or time")
    columns: Items = Field(None, description="names or ranges such as 0:10, or @FILE")
    exclude: Items = Field(None, description="names or ranges such as 0:10, or @FILE")
    column_mask: str | None = Field(None, description="the name of a boolean array in the file")
    id_column: str | None = Field(None, description="the name of a column")
    row_mask: NameOrValues = Field(None, description="the name of a boolean array or column")
    weights: NameOrValues = Field(None, description="the name of an array or column of weights")
    center_by: NameOrValues = Field(None, description="a row label such as time.month or obs/batch")
    normalize_total: Annotated[float | Literal["median"] | None, PlainValidator(_total)] = Field(
        None, description="a positive number such as 10000, or median"
    )
    log1p: bool = False
    normalize_l2: bool = False
    top_variable: int | None = Field(None, ge=1, description="a number of columns, such as 2000")
    clip: float | None = Field(None, gt=0, lt=1e100, description="a positive number such as 10")
    column_weights: NameOrValues = Field(None, description="coslat, or the name of an array")
    missing: Missing = Field("error", description="error, drop, drop-columns or mean")
    absent_columns: Literal["error", "zero", "mean"] = Field(
        "error", description="error, zero or mean"
    )
    delimiter: Annotated[str | None, BeforeValidator(_delimiter)] = Field(
        None, pattern=r"^[\t -~]$", description="one character, or tab"
    )
    decimal: Literal[".", ","] = Field(".", description="a point or a comma")
    encoding: Annotated[str, AfterValidator(_encoding)] = Field(
        "utf-8", description="an encoding such as cp1252 or utf-16"
    )
    header: bool | None = None
    skip_rows: int | None = Field(None, ge=0, description="a number of lines, 0 or more")
    na_values: Items = Field(None, description="what stands for a gap, such as -999,n.d.")
    dtype: Annotated[
        Literal["float16", "float32", "float64"] | None, BeforeValidator(_dtype_name)
    ] = Field(None, description="float16, float32 or float64")
    diagnostics: bool = False
    confidence: float = Field(0.99, ge=0.5, lt=1, description="a probability such as 0.99")
    report: Annotated[str | None, BeforeValidator(_path_as_text)] = Field(
        None, min_length=1, description="the path of an HTML file"
    )
    memory: ByteSize | None = Field(None, gt=0, description="a size such as 500MB or 2GiB")
    workers: int | None = Field(None, ge=1, description="a whole number, 1 or more")
    shard: Annotated[tuple[int, int] | None, PlainValidator(_share)] = Field(
        None, description="I/N with I counted from 0, such as 0/8 up to 7/8"
    )
    scheduler: Annotated[str | None, BeforeValidator(_path_as_text)] = Field(
        None, min_length=1, description="local, a scheduler's address, or a scheduler file"
    )
    cluster: Path | None = Field(None, description="the path of a TOML file")
    client: Any = None
    cluster_timeout: float | None = Field(None, gt=0, description="a number of seconds")
    checkpoint_every: float = Field(60, ge=0, description="a number of seconds, 0 or more")
    overwrite: bool = False
    accept: bool = False
    quiet: bool = False
    dry_run: bool = False

    @classmethod
    def parse(
        cls,
        given: Mapping[str, Any],
        accepted: Collection[str],
        spell: Callable[[str], str] | None = None,
    ) -> Self:
        """Validate keywords. `None` means "not given". `spell` names one in a message."""
        spell = spell or flag
        values = {name: value for name, value in given.items() if value is not None}
        if "no_center" in values:  # the flag's own spelling
            values["center"] = not values.pop("no_center")
        for name in values:
            if name not in accepted:
                raise InputError(_not_accepted(name, accepted))
        if len(ways := [spell(name) for name in CLUSTERS if name in values]) > 1:
            raise InputError(f"{' and '.join(ways)} each name a cluster. Give just one.")
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted = cls.model_fields[name].description or "True or False"
            raise InputError(f"{spell(name)} cannot be {values[name]!r}. Give {wanted}.") from None

    @property
    def normalizes(self) -> bool:
        return self.normalize_total is not None or self.normalize_l2

    @property
    def learns_count(self) -> bool:
        """Whether the eigenvalues decide how many components there are."""
        return isinstance(self.n_components, float | str)

    def name_in(self, option: str) -> str | None:
        """What an option names, unless it holds the values themselves."""
        value = getattr(self, option)
        return value if isinstance(value, str) else None

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of `names` that were set, as JSON holds them. Arrays are left out."""
        return {
            name: list(value) if isinstance(value := getattr(self, name), tuple) else value
            for name in names
            if name in self.model_fields_set
            and (name not in _NAMES_OR_VALUES or self.name_in(name))
        }

    def only(self, names: Collection[str]) -> Self:
        """With the others at their defaults, and so without a client that cannot be pickled."""
        return self.parse(self.given(names), names)


def flag(name: str) -> str:
    return "-k" if name == "n_components" else "--" + name.replace("_", "-")


def _not_accepted(name: str, accepted: Collection[str]) -> str:
    known = name in Options.model_fields
    nearest = [] if known else get_close_matches(name, list(accepted), n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(accepted)}."
    return f"This job has no option {name!r}. {remedy}"
