"""Steps, routes and options declare what they need, and one check words every refusal."""

import re

import numpy as np
import pytest

import streampca
from streampca import InputError
from streampca.core.needs import COVARIANCE, Need
from streampca.core.prepare.column_steps import CenterBy
from streampca.core.prepare.row_steps import Log1p, NormalizeL2
from streampca.fitting.routes import Covariance

COUNTS = np.random.default_rng(0).poisson(5, (40, 6))
SORTED = Need("needs sorted rows", "Sort them.", by_default=False)


def refusal(data=COUNTS, **options):
    with pytest.raises(InputError) as caught:
        streampca.fit(data, **options)
    return str(caught.value)


def test_a_new_need_is_one_declaration(monkeypatch):
    monkeypatch.setattr(Log1p, "needs", (SORTED,))
    assert refusal(log1p=True) == "log1p needs sorted rows. Sort them."
    assert streampca.fit(COUNTS).rows == 40


@pytest.mark.parametrize("provider", [NormalizeL2, Covariance])
def test_a_new_provision_is_one_declaration(monkeypatch, provider):
    monkeypatch.setattr(Log1p, "needs", (SORTED,))
    options = {"log1p": True, "normalize_l2": True}
    assert "needs sorted rows" in refusal(**options)
    monkeypatch.setattr(provider, "provides", (SORTED,))
    assert streampca.fit(COUNTS, **options).rows == 40


def test_a_declared_need_is_held_against_every_route_and_option(monkeypatch):
    monkeypatch.setattr(CenterBy, "needs", (COVARIANCE,))
    options = {"center_by": np.arange(40) % 2, "n_components": 2}
    assert streampca.fit(COUNTS, **options).rows == 40
    assert "center_by cannot go with solver" in refusal(**options, solver="iterative")
    assert "center_by cannot go with precision" in refusal(**options, precision="mixed")
    assert "far more columns than rows" in refusal(np.eye(40, 5000), **options)


def test_a_refusal_names_every_step_that_is_in_the_way():
    message = refusal(normalize="pearson", normalize_total=10, log1p=True)
    assert re.fullmatch(
        r'normalize="pearson" cannot go with (normalize_total and log1p)\. It needs the raw '
        r'counts, and \1 would change them first\. Drop normalize="pearson", or drop \1\.',
        message,
    )
