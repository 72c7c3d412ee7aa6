"""No test leans on a library's default tolerance, which float32 rounding would pass."""

import ast

from tests.helpers import ROOT

BOTH = {"rtol", "atol"}
MUST_STATE = {
    "allclose": BOTH,
    "approx": {"rel", "abs"},
    "assert_allclose": BOTH,
    "assert_almost_equal": {"decimal"},
    "assert_array_almost_equal": {"decimal"},
    "assert_frame_equal": BOTH,
    "assert_series_equal": BOTH,
    "isclose": BOTH,
}


def leans_on_a_default(call):
    name = ast.unparse(call.func).rpartition(".")[2]
    stated = {keyword.arg for keyword in call.keywords}
    return "check_exact" not in stated and not MUST_STATE.get(name, set()) <= stated


def test_every_comparison_states_its_tolerances():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in sorted(ROOT.glob("tests/**/*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and leans_on_a_default(node)
    ]
    assert found == [], "State both tolerances, or use tests.helpers.assert_close."
