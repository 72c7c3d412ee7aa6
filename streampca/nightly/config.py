"""A job's TOML file, which is loaded and checked in full before any input is read."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from streampca import wording
from streampca.core.prepare.steps import needs_survey
from streampca.credentials import redacted
from streampca.errors import InputError
from streampca.options.parsing import as_keys, parse_options
from streampca.options.readers import PathLike
from streampca.options.table import CONFIG_KEYS, ROWS, Options, accepted_by
from streampca.storage import paths
from streampca.storage.paths import read_toml
from streampca.storage.places import is_url
from streampca.storage.urls import Url, storable_location

Job = PathLike | Mapping[str, Any]  # a TOML file, or what one would hold

FROM_A_DICT = Path("The config")  # stands for a file in the working directory
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(s|m|h|d|w|sec|min|(second|minute|hour|day|week)s?)")
_FOR_A_FIT = ("keep_missing", "align", "half_life", "calibrate")


def _seconds(value: Any) -> Any:
    """Convert a duration such as "36h" to seconds. Anything else is left for pydantic to check."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    found = _DURATION.fullmatch(value.strip()) if isinstance(value, str) else None
    return float(found[1]) * _SECONDS[found[2][0]] if found else value


def _time(value: Any) -> Any:
    """Convert text such as "30d" to a length of time. A bare number stays a number."""
    seconds = _seconds(value) if isinstance(value, str) else None
    return (
        timedelta(seconds=seconds) if isinstance(seconds, float) and 0 < seconds < 1e12 else value
    )


_Extent = Annotated[Annotated[int, Field(ge=1)] | timedelta | None, BeforeValidator(_time)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _format(value: Any) -> Any:
    return value.lower().removeprefix(".") if isinstance(value, str) else value


class _Section(BaseModel):
    """Table of the config file. Each field's description completes the sentence "Give ..."."""

    model_config = ConfigDict(frozen=True, strict=True)


class Alerts(_Section):
    """Limits in the `[alerts]` table. None means that there is no limit."""

    max_angle: float | None = Field(None, ge=0, lt=90, description="degrees, from 0 to below 90")
    max_outlier_fraction: float | None = Field(
        None, ge=0, lt=1, description="a fraction below 1, such as 0.05"
    )
    max_input_age: Annotated[float | None, BeforeValidator(_seconds)] = Field(
        None, gt=0, description='a time such as "36h" or "2d", or a number of seconds'
    )
    repeat: bool = True


class Settings(_Section):
    """Keys that only a nightly job has, as opposed to the verbs' options."""

    inputs: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        min_length=1, description='paths or globs, such as ["data/day-*.h5"]'
    )
    output: str = Field(min_length=1, description='a folder, such as "out"')
    model: str | None = Field(None, min_length=1, description="the path of a model file")
    window: _Extent = Field(
        None, description='a number of inputs, 1 or more, or a time such as "30d"'
    )
    half_life: Annotated[timedelta | None, BeforeValidator(_time)] = Field(
        None, description='a time such as "7d"'
    )
    calibrate: _Extent = Field(None, description='a number of inputs, or a time such as "14d"')
    keep: int = Field(30, ge=1, description="a number of models, 1 or more")
    keep_missing: bool = False
    append_only: bool = False
    align: Literal["signs", "rotate"] = Field("signs", description='"signs" or "rotate"')
    scores_format: Annotated[
        Literal["zarr", "h5", "h5ad", "nc", "npy", "parquet", "csv", "none"],
        BeforeValidator(_format),
    ] = Field("zarr", description='"zarr", "h5", "nc", "npy", "parquet", "csv" or "none"')
    rescore: bool = False
    on_error: Literal["fail", "skip"] = Field("fail", description='"fail" or "skip"')
    hold_on_alert: bool = True
    skip: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        [], description='partitions, such as ["dt=2026-12-03"]'
    )


@dataclass(frozen=True)
class Config:
    """A job's checked config, with the caller's options laid over it."""

    path: Path
    settings: Settings
    alerts: Alerts
    options: Options  # with their paths resolved
    as_written: Mapping[str, Any]
    overridden: Collection[str]  # the options that the caller gave instead

    def spelt(self, message: str) -> str:
        """Respell the options in an error's message as this file's keys."""
        return as_keys(message, set(CONFIG_KEYS) - set(self.overridden), self.settings.inputs)

    @cached_property
    def folder(self) -> str:
        """The absolute path at which its relative ones start."""
        return os.fspath(self.path.absolute().parent)

    @property
    def output(self) -> str:
        return resolved(self.settings.output, self.path)

    @property
    def storable_inputs(self) -> list[str]:
        """The `inputs` as they may be stored. They identify the job, whatever their signatures."""
        return list(map(storable_location, self.settings.inputs))

    def patterns(self) -> list[str]:
        """Return the inputs' paths and globs.

        Relative ones start at the config's folder, even those in a list file.
        """
        names: list[str] = []
        for name in self.settings.inputs:
            is_list = name.startswith("@")
            names += paths.lines_of(resolved(name[1:], self.path), "inputs") if is_list else [name]
        return [
            whole
            if Path(whole := resolved(name, self.path)).exists()
            else resolved(name, Path(glob.escape(str(self.path))))
            for name in names
        ]

    def options_for(self, verb: str) -> Options:
        """Return the options that `verb` takes, less those that only the job itself uses.

        Those are `report`, and `confidence` unless diagnostics are written.
        """
        unwanted = {"report"} if self.options.diagnostics else {"report", "confidence"}
        return self.options.only(set(accepted_by(verb)) - unwanted)


def load_config(job: Job, overrides: Mapping[str, Any]) -> Config:
    """Read and check a job's config.

    `overrides` are options from the command line, which the caller has checked.
    """
    path, given = _read(job)
    if not isinstance(alerts := given.pop("alerts", {}), Mapping):
        raise InputError(f"{path}: alerts is a table. Write [alerts], with its keys below it.")
    alerts = dict(alerts)
    if "hold_on_alert" in alerts:
        given["hold_on_alert"] = alerts.pop("hold_on_alert")
    top = [*Settings.model_fields, *CONFIG_KEYS, "no_center", "alerts"]
    _check_keys(path, given, top, Alerts.model_fields, "Move it below [alerts].")
    _check_keys(path, alerts, Alerts.model_fields, top, "Move it above [alerts].")
    settings = _validated(Settings, given, path)
    options = {key: value for key, value in given.items() if key not in Settings.model_fields}
    try:
        written = parse_options(options, CONFIG_KEYS).given(CONFIG_KEYS)
        parsed = parse_options(_with_paths(written, path) | dict(overrides), ROWS)
    except InputError as error:
        raise InputError(f"{path}: {as_keys(str(error), ROWS)}") from None
    if parsed.color_by:  # which `transform` does not know
        parsed = parsed.updated({"carry": (*(parsed.carry or ()), parsed.color_by)})
    config = Config(path, settings, _validated(Alerts, alerts, path), parsed, written, overrides)
    if conflict := _conflict(config):
        raise InputError(f"{path}: {conflict}.")
    return config


def _read(job: Job) -> tuple[Path, dict[str, Any]]:
    """Return a job's path, and its keys with the environment's variables put into their paths."""
    if isinstance(job, Mapping):
        path, given = FROM_A_DICT, {key: value for key, value in job.items() if value is not None}
    else:
        path = Path(os.path.expanduser(job))  # noqa: PTH111 (pathlib raises on an unknown user)
        if str(path).startswith(("~", "@")):  # which would mean something in the paths made from it
            path = path.absolute()
        given = read_toml(path)
        if "storage_options" in given:
            given["storage_options"] = _expanded_secrets(given["storage_options"], path)
    for key in given.keys() & {"inputs", "output", "model", "report", "cluster", "scheduler"}:
        given[key] = _expanded(given[key], path)
    return path, given


def _expanded(value: Any, config: Path) -> Any:
    """Substitute environment variables into a path, or into each path of a list."""
    if isinstance(value, list | tuple):
        return [_expanded(each, config) for each in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)

    def value_of(found: re.Match[str]) -> str:
        if glob.glob(glob.escape(resolved(text[: found.end()], config)) + "*"):  # noqa: PTH207
            return found[0]  # since it is a file's own name
        if not (value := os.environ.get(found[1] or found[2])):
            # It may be no variable at all, but part of a password.
            name = found[0] if found[0] in redacted(text) else f"A $variable in {redacted(text)}"
            raise InputError(f"{config}: {name} is not set in the environment. Set it.")
        return value

    return _VARIABLE.sub(value_of, text)


def _expanded_secrets(value: Any, config: Path, key: str = "storage_options") -> Any:
    """Put the environment's variables into a table of credentials, and never quote from it."""
    if isinstance(value, dict):
        return {name: _expanded_secrets(each, config, name) for name, each in value.items()}

    def value_of(found: re.Match[str]) -> str:
        if not (secret := os.environ.get(found[1] or found[2])):
            raise InputError(
                f"{config}: {key} names a variable that is not set in the environment. Set it. A "
                "secret with a $ of its own must come from a variable too."
            )
        return secret

    return _VARIABLE.sub(value_of, value) if isinstance(value, str) else value


def resolved(name: str, config: Path) -> str:
    """Return a URL as it is, and a path as seen from the folder of the file `config`."""
    if is_url(name):
        return name
    return str(config.parent / os.path.expanduser(name.removeprefix("file://")))  # noqa: PTH111


def _check_keys(
    path: Path, given: Collection[str], known: Collection[str], other: Collection[str], move: str
) -> None:
    """Refuse a key that is not `known`. If it belongs to the `other` table, advise `move`."""
    for key in (key for key in given if key not in known):
        spelt = {"k": "n_components"}.get(key, key.lower())
        remedy = wording.did_you_mean(spelt, [*known, *other]) or "docs/nightly.md lists the keys."
        if key in other:
            raise InputError(f"{path} has {key!r} in the wrong place. {move}")
        raise InputError(f"{path} has an unknown key {key!r}. {remedy}")


_AnySection = TypeVar("_AnySection", bound=_Section)


def _validated(kind: type[_AnySection], given: Mapping[str, Any], path: Path) -> _AnySection:
    try:
        return kind(**given)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        fault = f"{key} cannot be {given[key]!r}" if key in given else f"{key} is missing"
        wanted = kind.model_fields[key].description or "true or false"
        raise InputError(f"{path}: {fault}. Give {wanted}.") from None


def _with_paths(options: Mapping[str, Any], config: Path) -> dict[str, Any]:
    """Return the options with each path in them resolved against the folder of `config`."""
    found = dict(options)
    scheduler = found.get("scheduler", "local")
    is_file = scheduler != "local" and not scheduler.rpartition(":")[2].isdecimal()
    path_keys = {"cluster", "report", "scheduler"} if is_file else {"cluster", "report"}
    for key in found.keys() & path_keys:
        found[key] = resolved(str(found[key]), config)
    for key in found.keys() & {"columns", "exclude"}:
        found[key] = [
            "@" + resolved(item[1:], config) if str(item).startswith("@") else item
            for item in found[key]
        ]
    return found


def _conflict(config: Config) -> str | None:
    """Describe the first settings that cannot go together, with a remedy, or return None."""
    settings, options = config.settings, config.options
    if settings.model is not None:
        for_a_fit = sorted(
            config.as_written.keys() - {*accepted_by("transform"), "report", "color_by"}
        )
        for_a_fit += [key for key in _FOR_A_FIT if key in settings.model_fields_set]
        if config.alerts.max_angle is not None:
            for_a_fit.append("max_angle")
        if for_a_fit:
            keys = " and ".join(for_a_fit)
            return f"{keys} cannot apply to a frozen model. Take that out, or take out model"
    elif options.n_components is None:
        return "n_components is missing. Give it, or a model to score with"
    if options.rotate != "none" and settings.align == "rotate":
        return (
            'align = "rotate" would turn the scores away from those of rotate = "varimax". Give '
            "just one"
        )
    if options.solver == "iterative":
        return (
            "the iterative solver reads all the rows again and again, and keeps no moments. Take "
            "solver out"
        )
    if is_url(settings.output) and not Url(settings.output).is_s3:
        return "output needs a lock or conditional writes. Give a folder, or an s3:// URL"
    times = settings.window, settings.half_life, settings.calibrate
    if settings.append_only and any(isinstance(each, timedelta) for each in times):
        return "a growing array has no dates to go by. Give numbers of inputs, and no half_life"
    if settings.keep_missing and settings.append_only:
        return (
            "keep_missing is for files that get archived, and append_only for one that stays. Give "
            "just one"
        )
    if settings.skip and settings.append_only:
        return "skip is for partitions, and a growing array has none. Leave rows out with where"
    if settings.keep_missing and needs_survey(options):
        return (
            "keep_missing cannot go with an option that surveys all the rows, such as center_by or "
            'missing = "mean", since a new value would need the archived files. Give just one'
        )
    if options.diagnostics and settings.scores_format in ("npy", "none"):
        return (
            "diagnostics are written beside the scores. Give a scores_format that has room for them"
        )
    if options.unfold and settings.scores_format in ("parquet", "csv", "h5ad", "none"):
        return "unfold needs scores that are arrays. Give a scores_format such as zarr"
    if options.color_by and not options.report:
        return "color_by is for report. Give that too, or take it out"
    if (options.carry or options.color_by) and settings.scores_format in ("npy", "none"):
        return (
            "carry and color_by write labels beside the scores. Give a scores_format that has "
            "room for them"
        )
    if settings.rescore and settings.scores_format == "none":
        return "rescore needs scores. Give a scores_format"
    return None
