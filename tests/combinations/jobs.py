"""Jobs that use every option between them, and how each is put to a door."""

from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from zlib import crc32

import numpy as np

from tests.combinations.doors import COLUMN_LABELS, GAPS, NAMES, PATH, ROW_LABELS, STREAM, Sample
from tests.helpers import sample

ROWS, COLUMNS, KEPT = 36, 56, 3
ROUTES = ("covariance", "wide", "iterative")
MARKER, ABSENT = 9999, 5  # a stored value that stands for a gap, and a column that an input lacks
PER_ROW = ("row_mask", "weights", "center_by", "top_variable_by")


@dataclass(frozen=True)
class Job:
    """Options with labels by name and columns by place, and the data that they are for."""

    options: dict
    flaw: str | None = None  # of the data: gaps, markers, an infinity or an absent column
    inputs: int = 1
    suffix: str = "parquet"  # of the scores
    routes: tuple = ROUTES
    refused_by: tuple = ()  # the verbs that cannot do it, through any door
    tolerance: float = 1e-9


def job(flaw=None, inputs=1, suffix="parquet", routes=ROUTES, refused_by=(), within=1e-9, **given):
    return Job({"n_components": KEPT} | given, flaw, inputs, suffix, routes, refused_by, within)


COVARIANCE = ROUTES[:1]
INVERSES = ("inverse", "Model.inverse_transform")

JOBS = {
    "plain": job(id_column="id", suffix="csv", scaling="covariance"),
    "selected": job(
        where=["site=north,east", "column!=g3,g7"],
        normalize_total=100,
        id_column="id",
        carry=["site", "dose"],
        diagnostics=True,
        confidence=0.9,
    ),
    "weighted": job(
        row_mask="kept",
        weights="times",
        column_mask="chosen",
        standardize=True,
        ddof=0,
        scaling="correlation",
        suffix="zarr",
    ),
    "cells": job(
        normalize_total="median",
        log1p=True,
        top_variable=44,
        standardize=True,
        clip=1.5,
        carry=["row_total"],
        suffix="h5",
    ),
    "batches": job(
        log1p=True, top_variable=44, top_variable_by="batch", center_by="day.month", whiten=True
    ),
    "regressed": job(
        regress_out=["dose", "batch"], exclude=[0, 9], rotate="varimax", carry=["site"], inputs=2
    ),
    "based": job(center_by="batch", baseline=["row_nonzero>45"], where=["column_mean>1.5"]),
    "ranked": job(top_variable=44, top_variable_flavor="seurat_v3", log1p=True),
    "refined": job(
        regress_out=["dose"],
        normalize="snv",
        refine=True,
        unfold=True,
        suffix="nc",
        routes=COVARIANCE,
        refused_by=("shards", "run"),
    ),
    "embeddings": job(
        normalize_l2=True,
        center=False,
        normalize_scores=True,
        moments=False,
        dtype="float32",
        queries=9,
        seed=1,
        suffix="npy",
        refused_by=(*INVERSES, "merge", "run"),
        within=1e-6,
    ),
    "pearson": job(normalize="pearson", where=["row_total>0"], columns=list(range(4, COLUMNS))),
    "poisson": job(
        normalize="poisson", center_by="batch", n_components=0.5, solver="exact", routes=ROUTES[:2]
    ),
    "marked": job("markers", na_values=[MARKER], missing="mean", diagnostics=True, suffix="h5"),
    "dropped": job("gaps", missing="drop", id_column="id", weights="times", center_by="batch"),
    "thinned": job("gaps", missing="drop-columns", log1p=True, column_weights="trust"),
    "estimated": job(
        "gaps",
        missing="em",
        max_passes=3,
        tolerance=1e-10,
        routes=COVARIANCE,
        refused_by=("merge", "shards", "run"),
    ),
    "absent": job("absent", inputs=2, absent_columns="zero", id_column="id"),
    "mixed": job(precision="mixed", row_mask="kept", routes=COVARIANCE, within=1e-4),
    "coloured": job(color_by="site", report="report.html", routes=COVARIANCE),
}
# No door may take these. Each is known by some words of its refusal.
REFUSED = {
    "is missing": job("gaps"),
    "is inf": job("infinity", missing="mean"),
    "0 or more": job(weights="dose"),
    "colour": job(where=["colour=red"]),
    "row_total": job(where=["row_total<0"]),
    "99": job(columns=[1, 2, 3, 99]),
    "57": job(n_components=COLUMNS + 1),
}


@cache
def draw(name):
    """Draw a job's sample: whole numbers, which every format holds exactly."""
    flaw, random = (JOBS | REFUSED)[name].flaw, np.random.default_rng(crc32(name.encode()))
    rates = np.exp(sample(ROWS, COLUMNS, seed=random.integers(999)) + random.normal(1, 1, COLUMNS))
    values = random.poisson(rates).astype("f4")
    values[:3] += random.permuted(np.tile([[1], [2], [4]], COLUMNS), axis=0)  # so that all vary
    if name in ("selected", "pearson"):
        values[20] = 0
    if name == "batches":
        values[:, -1] = 2 + np.arange(ROWS) % 4 // 3  # so that the most variable stop short of it
    if flaw == "absent":
        values[ROWS // 2 :, ABSENT] = 0
    elif flaw:
        value = {"gaps": np.nan, "markers": MARKER, "infinity": np.inf}[flaw]
        values[random.integers(6, 12, 5), random.integers(0, COLUMNS, 5)] = value
    rows, columns = np.arange(ROWS), np.arange(COLUMNS)
    row_labels = {
        "id": np.array([f"r{row}" for row in rows]),
        "site": np.array(["north", "east", "north", "south", "east"])[rows % 5],
        "batch": np.array(["a", "b"])[rows % 2],
        "day": np.array([f"2001-0{1 + row % 3}-15" for row in rows]),
        "dose": random.normal(size=ROWS).round(2),
        "kept": (rows < 12) | (random.random(ROWS) < 0.8),
        "times": np.maximum(random.integers(0, 4, ROWS), rows < 12).astype("i4"),
    }
    column_labels = {"chosen": columns % 9 != 4, "trust": random.uniform(0.5, 2, COLUMNS)}
    return Sample(values, np.array([f"g{each}" for each in columns]), row_labels, column_labels)


def label(drawn, name):
    """Return a row label's values, also where streampca computes them."""
    if name == "row_total":
        return np.nansum(drawn.values, axis=1)
    if name == "day.month":
        return np.array([int(day[5:7]) for day in drawn.row_labels["day"]])
    return drawn.row_labels[name]


def selected(drawn, conditions):
    """Cut a sample as the jobs' conditions do."""
    if "site=north,east" in conditions:
        drawn = drawn.rows(label(drawn, "site") != "south")
    if "column!=g3,g7" in conditions:
        drawn = drawn.columns(~np.isin(drawn.names, ["g3", "g7"]))
    return drawn.rows(label(drawn, "row_total") > 0) if "row_total>0" in conditions else drawn


def carried(options):
    """List the row labels that a job asks to have beside its scores."""
    single = [options[name] for name in ("id_column", "color_by") if name in options]
    return [*single, *options.get("carry", ())]


def can_hold(door, job):
    if STREAM in door.has and job.inputs > 1:
        return False
    return GAPS in door.has or job.flaw not in ("gaps", "infinity")


@cache
def put(door, name):
    """Return a job's sample and options for a door, with values for the labels that it lacks."""
    drawn, options = draw(name), dict((JOBS | REFUSED)[name].options)
    if ROW_LABELS not in door.has:
        conditions = options.pop("where", [])
        on_labels = [each for each in conditions if each.startswith("site")]
        drawn = selected(drawn, on_labels)
        options["where"] = [each for each in conditions if each not in on_labels]
        options |= {key: label(drawn, options[key]) for key in PER_ROW if key in options}
        if "regress_out" in options:
            options["regress_out"] = {each: label(drawn, each) for each in options["regress_out"]}
        options["carry"] = [each for each in options.get("carry", ()) if each == "row_total"]
        options["id_column"] = options["color_by"] = None
    if COLUMN_LABELS not in door.has:
        if "column_mask" in options:
            mask = drawn.column_labels[options.pop("column_mask")]
            options["exclude"] = np.flatnonzero(~mask).tolist()
        if "column_weights" in options:
            options["column_weights"] = drawn.column_labels[options["column_weights"]]
    if NAMES in door.has:
        for key in {"columns", "exclude"} & set(options):
            options[key] = [f"g{place}" for place in options[key]]
    elif "where" in options:
        options["where"] = [each.replace("g3,g7", "3,7") for each in options["where"]]
    options = {key: value for key, value in options.items() if not _is_unset(value)}
    return _with_named_labels(drawn, options), options | door.options


def _is_unset(value):
    return value is None or (isinstance(value, list) and not value)


def _with_named_labels(drawn, options):
    """Drop the labels that no option names, since a table would take the numbers for data."""
    lists = (value if isinstance(value, list) else [value] for value in options.values())
    words = {word for items in lists for word in items if isinstance(word, str)}
    named = {word.split("=")[0].split(".")[0] for word in words}
    return replace(
        drawn,
        row_labels={key: each for key, each in drawn.row_labels.items() if key in named},
        column_labels={key: each for key, each in drawn.column_labels.items() if key in named},
    )


def make(door, job, drawn):
    """Make the input afresh, as some can be read only once."""
    parts = [drawn.rows(rows) for rows in np.split(np.arange(len(drawn.values)), job.inputs)]
    if job.flaw == "absent" and NAMES in door.has:
        parts[1] = parts[1].columns(np.arange(COLUMNS) != ABSENT)
    made, home = [], Path(mkdtemp(dir=Path().absolute()))
    for number, part in enumerate(parts):
        (folder := home / f"input-{number}").mkdir()
        with chdir(folder):
            each = door.make(part)
            if PATH in door.has:  # a nightly job tells inputs apart by their names
                each = str(Path(each).rename(f"{number}-{Path(each).name}").absolute())
        made.append(each)
    return made if job.inputs > 1 else made[0]
