"""The options of every job, checked once at the edge for the command line and Python alike."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)

from streampca.errors import InputError

Precision = Literal["float64", "mixed"]

CLUSTERS = ("scheduler", "cluster", "client")
# Which options each part of a job takes. A job accepts those of its parts.
SOLVING = ("n_components", "center", "standardize", "whiten", "ddof")
ACCUMULATING = ("precision",)
READING = ("dataset", "workers", "checkpoint_every", *CLUSTERS, "cluster_timeout")
SHARING = ("shard",)
WRITING = ("dtype",)
RUNNING = ("memory", "overwrite", "quiet", "dry_run")


def _count_or_fraction(value: object) -> int | float | None:
    if isinstance(value, str):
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


def _dtype_name(value: object) -> object:
    """Let `np.float32` and `np.dtype("float32")` stand for their name."""
    return None if value is None else getattr(value, "__name__", str(value))


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


class Options(BaseModel):
    """Each description completes the sentence "Give ..." in the message for a bad value."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    n_components: Annotated[int | float | None, PlainValidator(_count_or_fraction)] = Field(
        None, description="a count such as 32, or a fraction of the variance below 1 such as 0.95"
    )
    center: bool = True
    standardize: bool = False
    whiten: bool = False
    ddof: int = Field(1, ge=0, le=1, description="0 or 1")
    precision: Precision = Field("float64", description="float64 or mixed")
    dataset: str | None = Field(None, description="the name of an array in the file")
    dtype: Annotated[
        Literal["float16", "float32", "float64"] | None, BeforeValidator(_dtype_name)
    ] = Field(None, description="float16, float32 or float64")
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
    quiet: bool = False
    dry_run: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], accepted: Collection[str]) -> Self:
        """Validate keywords. `None` means "not given", so the default applies."""
        values = {name: value for name, value in given.items() if value is not None}
        if "no_center" in values:  # the flag's own spelling
            values["center"] = not values.pop("no_center")
        for name in values:
            if name not in accepted:
                raise InputError(_not_accepted(name, accepted))
        if len(ways := [flag(name) for name in CLUSTERS if name in values]) > 1:
            raise InputError(f"{' and '.join(ways)} each name a cluster. Give just one.")
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted = cls.model_fields[name].description or "True or False"
            raise InputError(f"{flag(name)} cannot be {values[name]!r}. Give {wanted}.") from None


def flag(name: str) -> str:
    return "-k" if name == "n_components" else "--" + name.replace("_", "-")


def _not_accepted(name: str, accepted: Collection[str]) -> str:
    known = name in Options.model_fields
    nearest = [] if known else get_close_matches(name, list(accepted), n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(accepted)}."
    return f"This job has no option {name!r}. {remedy}"
