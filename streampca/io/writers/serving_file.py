"""The writers of a model's whole transform: as `.npz`, or as an ONNX graph in float64."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streampca.core.prepare.column_steps import OVERDISPERSION
from streampca.errors import InputError, missing_extra
from streampca.version import __version__

SUFFIXES = (".npz", ".onnx")

_OPSET, _IR_VERSION = 17, 8  # which onnxruntime has run since 1.12
_MOST_ONNX_BYTES = 2_000_000_000
_LEAST_SPREAD = 4 * np.finfo(np.float64).eps  # of its mean, for a row that is not flat


def write_npz(arrays: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **arrays)


def write_onnx(arrays: Mapping[str, Any], dtype: str, path: Path) -> None:
    """Write a graph from `rows` to `scores`, which are both of `dtype`."""
    try:
        from onnx import helper
    except ImportError:
        raise missing_extra("ONNX", "onnx") from None
    if arrays["matrix"].nbytes > _MOST_ONNX_BYTES:
        raise InputError("The model is over the 2 GB that ONNX can hold. Export it as .npz.")
    graph, kind = _Graph(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    scores = _scores(graph, _prepared(graph, graph.in_float64("rows"), arrays), arrays)
    graph.nodes.append(helper.make_node("Cast", [scores], ["scores"], to=kind))
    widths = {"rows": arrays["input_columns"], "scores": len(arrays["bias"])}
    given, made = (helper.make_tensor_value_info(n, kind, ["n", w]) for n, w in widths.items())
    model = helper.make_model(
        helper.make_graph(graph.nodes, "streampca", [given], [made], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="streampca",
        producer_version=__version__,
    )
    inputs = arrays.keys() & {"input_names", "input_index", "input_alleles"}
    about = {name: json.dumps(arrays[name].tolist()) for name in sorted(inputs)}
    helper.set_model_props(model, {"model_id": arrays["model_id"], **about})
    path.write_bytes(model.SerializeToString())


class _Graph:
    """The nodes and constants of a graph. Each method adds some, and names their result."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Apply an operator to earlier results, or to values."""
        from onnx import helper, numpy_helper

        names = []
        for each in inputs:
            if not isinstance(each, str):
                name = f"constant{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(np.asarray(each), name))
                each = name
            names.append(each)
        self.nodes.append(
            helper.make_node(operator, names, [result := f"value{len(self.nodes)}"], **attributes)
        )
        return result

    def in_float64(self, values: str) -> str:
        from onnx import TensorProto

        return self("Cast", values, to=TensorProto.DOUBLE)

    def are_present(self, values: str) -> str:
        return self("Equal", values, values)

    def row_sums(self, values: str) -> str:
        """Sum each row, to which a gap adds nothing."""
        return self(
            "ReduceSum",
            self("Where", self.are_present(values), values, 0.0),
            np.array([1], np.int64),
        )

    def lengths(self, values: str) -> str:
        return self("Sqrt", self.row_sums(self("Mul", values, values)))

    def divided(self, values: str, divisors: Any, otherwise: float = 1.0) -> str:
        """Divide by the divisors that are above zero, and elsewhere by `otherwise`."""
        return self(
            "Div", values, self("Where", self("Greater", divisors, 0.0), divisors, otherwise)
        )

    def clipped(self, values: str, low: Any, high: Any) -> str:
        values = self("Where", self("Less", values, low), low, values)  # which keeps a gap
        return self("Where", self("Greater", values, high), high, values)


def _prepared(graph: _Graph, rows: str, arrays: Mapping[str, Any]) -> str:
    """Add the row steps, the choice of columns and the column steps."""
    if total := arrays["normalize_total"]:
        rows = graph.divided(rows, graph("Div", graph.row_sums(rows), float(total)))
    if arrays["log1p"]:
        rows = graph("Log", graph("Add", rows, 1.0))
    if arrays["snv"]:
        counts = graph.row_sums(graph.in_float64(graph.are_present(rows)))
        rows = graph("Sub", rows, means := graph.divided(graph.row_sums(rows), counts))
        spreads = graph.divided(graph.lengths(rows), graph("Sqrt", graph("Sub", counts, 1.0)))
        least = graph("Mul", graph("Abs", means), graph("Mul", counts, _LEAST_SPREAD))
        rows = graph("Div", rows, graph("Where", graph("Greater", spreads, least), spreads, np.inf))
    if arrays["normalize_l2"]:
        rows = graph.divided(rows, graph.lengths(rows))
    if not np.array_equal(arrays["columns"], range(arrays["input_columns"])):
        rows = graph("Gather", rows, arrays["columns"].astype(np.int64), axis=1)
    if "poisson_totals" in arrays:
        rows = graph.divided(rows, graph("Sqrt", graph.row_sums(rows)))
        rows = graph.divided(rows, np.sqrt(arrays["poisson_totals"]), np.inf)
    if "pearson_shares" in arrays:
        expected, limit = (
            graph("Mul", graph.row_sums(rows), arrays["pearson_shares"]),
            arrays["pearson_limit"],
        )
        spreads = graph(
            "Mul", expected, graph("Add", graph("Div", expected, float(OVERDISPERSION)), 1.0)
        )
        rows = graph.divided(graph("Sub", rows, expected), graph("Sqrt", spreads), np.inf)
        rows = graph.clipped(rows, -limit, limit)
    if "kept" in arrays:
        rows = graph("Gather", rows, arrays["kept"].astype(np.int64), axis=1)
    if "clip_low" in arrays:
        rows = graph.clipped(rows, arrays["clip_low"], arrays["clip_high"])
    if "fill" in arrays:
        rows = graph("Where", graph.are_present(rows), rows, arrays["fill"])
    return rows


def _scores(graph: _Graph, rows: str, arrays: Mapping[str, Any]) -> str:
    if arrays["mean"].any():
        rows = graph("Sub", rows, arrays["mean"])
    scores = graph("Add", graph("MatMul", rows, arrays["matrix"]), arrays["bias"])
    return graph.divided(scores, graph.lengths(scores)) if arrays["normalize_scores"] else scores
