"""A saved model as an ONNX graph, with its preprocessing inside.

There is one input for each feature, [row]: doubles for a number, with NaN for missing, and strings
for a category. The output "risk" is [row] or, with more than two classes, [row, class]. A graph
cannot refuse a row, so one that `predict` would refuse gets NaN.
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedcohort_core.arrays import Array
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.study import splines
from fedcohort_core.study.dictionary import Category, Number, label, spelling
from fedcohort_core.study.encoding import Curve

_OPSETS = {"": 20, "ai.onnx.ml": 3}
_IR_VERSION = 9
# A category's codes for cells that are no level.
_MISSING = -1
_UNKNOWN = -2


class Graph:
    """An ONNX graph that is being built.

    A call adds a node and returns its output's name. Any input but a name is a constant.
    """

    def __init__(self, taken: list[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        reserved = set(taken)
        self._names = (
            name for number in itertools.count() if (name := f"_{number}") not in reserved
        )

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self._names)], **attributes))
        return str(self.nodes[-1].output[0])

    def columns(self, values: str, chosen: Any) -> str:
        """Select the columns of `values` at the chosen positions."""
        return self("Gather", values, np.array(chosen, np.int64), axis=1)

    def number(self, flags: str) -> str:
        """Turn true and false into 1 and 0."""
        return self("Cast", flags, to=TensorProto.DOUBLE)

    def outside(self, values: str, low: Any, high: Any) -> str:
        """Flag the values that are below `low` or above `high`."""
        return self("Or", self("Less", values, low), self("Greater", values, high))

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return str(self.constants[-1].name)


def to_onnx(saved: SavedModel) -> bytes:
    """Build the content of the model's .onnx file."""
    study = saved.study
    graph = Graph(list(study.features))
    inputs = []
    columns = []
    refused: str | None = None
    for name, feature in study.features.items():
        missing = [*study.missing, *feature.missing]
        if isinstance(feature, Number):
            column, invalid = _number(graph, name, feature, missing)
        else:
            column, invalid = _category(graph, name, feature, missing)
        kind = TensorProto.DOUBLE if isinstance(feature, Number) else TensorProto.STRING
        inputs.append(helper.make_tensor_value_info(name, kind, ["row"]))
        columns.append(graph("Unsqueeze", column, np.array([1])))
        if feature.invalid == "error":
            refused = graph("Or", refused, invalid) if refused else invalid
    values = graph("Concat", *columns, axis=1)
    risk = _risk(graph, saved, _terms(graph, saved, values))
    if refused:
        risk = graph("Where", graph("Unsqueeze", refused, np.array([1])), np.nan, risk)
    outputs = len(study.outcome.prediction_names)
    if outputs == 1:
        graph("Squeeze", risk, np.array([1]))
    output_name = "risk_" if "risk" in study.features else "risk"
    graph.nodes[-1].output[0] = output_name
    shape: list[str | int] = ["row", outputs] if outputs > 1 else ["row"]
    output = helper.make_tensor_value_info(output_name, TensorProto.DOUBLE, shape)
    model = helper.make_model(
        helper.make_graph(graph.nodes, saved.name, inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="fedcohort",
    )
    helper.set_model_props(model, {"study": study.canonical})
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _number(graph: Graph, values: str, feature: Number, missing: list[Any]) -> tuple[str, str]:
    """Add the nodes that read a number. Returns its values, NaN if missing, and invalid flags."""
    for code in map(spelling, missing):
        if isinstance(code, float):
            values = graph("Where", graph("Equal", values, code), np.nan, values)
    invalid = graph.outside(values, *map(float, feature.range))
    return graph("Where", invalid, np.nan, values), invalid


def _category(graph: Graph, cells: str, feature: Category, missing: list[Any]) -> tuple[str, str]:
    """Add the nodes that read a category. Returns its codes, NaN if missing, and invalid flags."""
    listed = [
        *((value, _MISSING) for value in ("", *missing)),
        *zip(feature.levels, itertools.count()),
    ]
    codes = {"nan": _MISSING}
    for value, code in listed:
        codes |= dict.fromkeys(_usual_spellings(value), code)
    codes |= {label(value): code for value, code in listed}
    encoded = graph(
        "LabelEncoder",
        cells,
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=_UNKNOWN,
    )
    values = graph("Where", graph("Less", encoded, 0), np.nan, graph.number(encoded))
    return values, graph("Equal", encoded, _UNKNOWN)


def _usual_spellings(value: Any) -> list[str]:
    """List the ways in which a value is often written. ONNX cannot fold case without a locale."""
    text = label(value)
    spellings = [text.lower(), text.upper(), text.title(), text.capitalize()]
    number = spelling(value)
    if isinstance(number, float):
        spellings += [repr(number), repr(number).removesuffix(".0")]
        if number in (0, 1):
            boolean = str(bool(number))
            spellings += [boolean, boolean.lower(), boolean.upper()]
    return spellings


def _terms(graph: Graph, saved: SavedModel, values: str) -> str:
    """Add the nodes that turn the features' values into terms, as `Encoding.encode` does."""
    encoding = saved.study.encoding
    rules = saved.study.preprocessing
    usable = values
    if rules.outliers:
        low, high = encoding.limits(saved.quantiles)
        for operator, limit in (("Less", low), ("Greater", high)):
            replacement = limit if rules.outlier_action == "clip" else np.nan
            usable = graph("Where", graph(operator, usable, limit), replacement, usable)
    terms = graph.columns(usable, encoding.source)
    level = np.array(encoding.level, float)
    indicators = _unless_missing(graph, terms, graph("Equal", terms, level))
    blocks = [graph("Where", level > 0, indicators, terms)]
    # A graph cannot assign to columns, so each curve's block is appended and then gathered.
    order = np.arange(len(level))
    width = len(level)
    for curve in encoding.curves:
        column = graph.columns(usable, [curve.feature])
        if curve.is_spline:
            column = _imputed(graph, saved, column, [curve.start - 1])
        blocks.append(_curve(graph, column, curve, curve.at(saved.quantiles)))
        term_count = len(order[curve.terms])
        order[curve.terms] = width + np.arange(term_count)
        width += term_count
    terms = graph.columns(graph("Concat", *blocks, axis=1), order)
    parts = [terms]
    if encoding.products:
        sides = map(list, zip(*encoding.products, strict=True))
        factors = (_imputed(graph, saved, graph.columns(terms, side), side) for side in sides)
        parts.append(graph("Mul", *factors))
    if rules.missing_indicators:
        parts.append(graph.number(graph("IsNaN", values)))
    return graph("Concat", *parts, axis=1)


def _imputed(graph: Graph, saved: SavedModel, columns: str, terms: list[int]) -> str:
    """Add the nodes that fill the gaps in those terms' columns, before others are built on them."""
    if saved.imputes_built_terms:
        return columns
    return graph("Where", graph("IsNaN", columns), saved.mean[terms], columns)


def _curve(graph: Graph, column: str, curve: Curve, points: Array) -> str:
    """Add the nodes for a number's spline or bins. points: its knots or cuts."""
    if curve.is_spline:
        knots, span, linear, cubic = splines.basis(points)
        distances = graph("Div", graph("Sub", column, knots), span)
        ramps = graph("Relu", distances)
        cubes = graph("Mul", ramps, graph("Mul", ramps, ramps))
        line = graph("Add", graph("Mul", graph.columns(distances, [0]), linear[1]), linear[0])
        return graph("Add", line, graph("MatMul", cubes, cubic))
    above = "Greater" if curve.is_learnt else "GreaterOrEqual"
    below = "LessOrEqual" if curve.is_learnt else "Less"
    upper_cuts = np.append(points[1:], np.inf)
    inside = graph("And", graph(above, column, points), graph(below, column, upper_cuts))
    return _unless_missing(graph, column, inside)


def _unless_missing(graph: Graph, values: str, flags: str) -> str:
    return graph("Where", graph("IsNaN", values), np.nan, graph.number(flags))


def _risk(graph: Graph, saved: SavedModel, terms: str) -> str:
    """Add the nodes that standardise and impute the terms, and turn them into predictions."""
    inputs = graph("Mul", graph("Sub", terms, saved.mean), saved.factor)
    inputs = graph("Where", graph("IsNaN", inputs), 0.0, inputs)
    scores = saved.family.onnx_scores(graph, saved.study, saved.weights.astype(float), inputs)
    return saved.study.outcome.onnx_predictions(graph, scores)
