"""What every door is held to is what plain NumPy gives, from the formulas in the manual.

Two things are taken from the model, and checked elsewhere: which columns are the most variable, and
the varimax rotation. There is no closed form for `missing="em"`.
"""

import numpy as np
import pytest

from tests.combinations.doors import DOORS
from tests.combinations.jobs import JOBS, MARKER, draw, label, selected
from tests.combinations.verbs import VERBS, Trial
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


def divided(values, by):
    return values / np.where(by > 0, by, 1)


def normalised(values, fitted, options):
    """Take the steps that go by whole rows."""
    if total := options.get("normalize_total"):
        sums = np.nansum(values, axis=1, keepdims=True)
        total = np.median(sums[fitted][sums[fitted] > 0]) if total == "median" else total
        values = total * divided(values, sums)
    if "log1p" in options:
        values = np.log1p(values)
    if options.get("normalize") == "snv":
        values = (values - values.mean(1, keepdims=True)) / values.std(1, ddof=1, keepdims=True)
    if "normalize_l2" in options:
        values = divided(values, np.linalg.norm(values, axis=1, keepdims=True))
    return values


def adjusted(values, fitted, options, drawn):
    """Take the steps that are learnt from the chosen columns."""
    product = np.outer(values.sum(axis=1), values[fitted].sum(axis=0))
    if options.get("normalize") == "poisson":
        values = divided(values, np.sqrt(product))
    if options.get("normalize") == "pearson":
        means, limit = product / values[fitted].sum(), np.sqrt(len(fitted))
        values = divided(values - means, np.sqrt(means + means**2 / 100)).clip(-limit, limit)
    if "center_by" in options:
        groups, base = label(drawn, options["center_by"]), fitted
        if "row_nonzero>45" in options.get("baseline", ()):
            base = fitted[np.count_nonzero(drawn.values[fitted], axis=1) > 45]
            assert len(base) < len(fitted)
        values = values - [values[base[groups[base] == each]].mean(axis=0) for each in groups]
    if "regress_out" in options:
        labels = (label(drawn, name) for name in options["regress_out"])
        terms = [each == each[0] if each.dtype.kind == "U" else each for each in labels]
        design = np.column_stack([np.ones(len(values)), *terms])
        values = values - design @ np.linalg.lstsq(design[fitted], values[fitted])[0]
    mean = np.nanmean(values[fitted], axis=0) * options.get("center", True)
    values = np.nan_to_num(values - mean)
    if "standardize" in options:
        values /= values[fitted].std(axis=0, ddof=options.get("ddof", 1))
    if "clip" in options:
        values = values.clip(-options["clip"], options["clip"])
        values -= values[fitted].mean(axis=0)
    return values


def used_columns(drawn, options, model):
    places = np.array([int(name[1:]) for name in drawn.names])
    used = np.isin(places, options.get("columns", places))
    used &= ~np.isin(places, options.get("exclude", ()))
    if "column_mean>1.5" in options.get("where", ()):
        used &= drawn.values.mean(axis=0) > 1.5
    if "column_mask" in options:
        used &= drawn.column_labels[options["column_mask"]]
    if options.get("missing") == "drop-columns":
        used &= ~np.isnan(drawn.values).any(axis=0)
    if "top_variable" in options:
        used &= np.isin(places, model.column_index)
        assert options["top_variable"] <= used.sum() < len(used)
    np.testing.assert_array_equal(model.column_index, places[used])
    return used


@pytest.mark.parametrize("job", [job for job in JOBS if job not in ("estimated", "coloured")])
def test_an_array_gives_the_svd_of_the_prepared_rows(job):
    trial, options = Trial(DOORS["ndarray"], job), JOBS[job].options
    model, drawn = trial.model, selected(draw(job), options.get("where", ()))
    values = np.where(drawn.values == MARKER, np.nan, drawn.values).astype("f8")
    scored = label(drawn, "kept") if "row_mask" in options else np.ones(len(values), bool)
    if options.get("missing") == "drop":
        scored = scored & ~np.isnan(values).any(axis=1)
    times = label(drawn, "times") if "weights" in options else 1
    fitted = np.repeat(np.arange(len(values)), scored * times)

    used = used_columns(drawn, options, model)
    values = adjusted(normalised(values, fitted, options)[:, used], fitted, options, drawn)
    if "column_weights" in options:
        values *= drawn.column_labels[options["column_weights"]][used]
    values[~scored] = np.nan

    _, singular, vectors = np.linalg.svd(values[fitted], full_matrices=False)
    variances = singular**2 / (len(fitted) - options.get("ddof", 1))
    count = options["n_components"]
    if count < 1:
        count = np.searchsorted(variances.cumsum(), count * variances.sum()) + 1
    variances, vectors = variances[:count], vectors[:count]
    vectors *= np.sign(vectors[np.arange(count), np.abs(vectors).argmax(axis=1)])[:, None]
    along = values @ vectors.T
    scores = along / np.sqrt(variances) if {"whiten", "rotate"} & set(options) else along
    if "rotate" in options:
        scores = scores @ model.varimax * np.sqrt(model.rotated_variance)
    if "normalize_scores" in options:
        scores = scores / np.linalg.norm(scores, axis=1, keepdims=True)

    found = (
        VERBS["fit"](trial) | VERBS["Model.transform"](trial) | VERBS["Model.diagnostics"](trial)
    )
    assert found["rows"] == len(set(fitted))
    for name, wanted in {
        "explained_variance": variances,
        "components": vectors,
        "scores": scores,
        "t2": (along**2 / variances).sum(axis=1),
        "spe": ((values - along @ vectors) ** 2).sum(axis=1),
    }.items():
        assert_close(found[name], wanted, atol=trial.job.tolerance * np.nanmax(np.abs(wanted)))
