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

_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 3}, 9
_MISSING, _UNKNOWN = -1, -2


class Graph:
    """An ONNX graph that is being built.

    A call adds a node and returns its output's name. Any input but a name is a constant.
    """

    def __init__(self, taken: list[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        reserved = set(taken)
        self._names = (name for at in itertools.count() if (name := f"_{at}") not in reserved)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self._names)], **attributes))
        return str(self.nodes[-1].output[0])

    def columns(self, values: str, chosen: Any) -> str:
        return self("Gather", values, np.array(chosen, np.int64), axis=1)

    def number(self, flags: str) -> str:
        return self("Cast", flags, to=TensorProto.DOUBLE)

    def outside(self, values: str, low: Any, high: Any) -> str:
        return self("Or", self("Less", values, low), self("Greater", values, high))

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return str(self.constants[-1].name)


def to_onnx(saved: SavedModel) -> bytes:
    """The content of the model's .onnx file."""
    study, graph = saved.study, Graph(list(saved.study.features))
    columns, refused, inputs = [], list[str](), []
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
            refused = [graph("Or", *refused, invalid) if refused else invalid]
    risk = _risk(graph, saved, _terms(graph, saved, graph("Concat", *columns, axis=1)))
    if refused:
        risk = graph("Where", graph("Unsqueeze", *refused, np.array([1])), np.nan, risk)
    if (outputs := len(study.outcome.prediction_names)) == 1:
        graph("Squeeze", risk, np.array([1]))
    graph.nodes[-1].output[0] = name = "risk" + "_" * ("risk" in study.features)
    shape: list[str | int] = ["row", outputs] if outputs > 1 else ["row"]
    output = helper.make_tensor_value_info(name, TensorProto.DOUBLE, shape)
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
    """The values with NaN for missing, and which were invalid."""
    for code in (code for code in map(spelling, missing) if isinstance(code, float)):
        values = graph("Where", graph("Equal", values, code), np.nan, values)
    invalid = graph.outside(values, *map(float, feature.range))
    return graph("Where", invalid, np.nan, values), invalid


def _category(graph: Graph, cells: str, feature: Category, missing: list[Any]) -> tuple[str, str]:
    """As `_number`. ONNX cannot fold case without a locale, so the usual spellings are listed."""
    listed = [
        *((value, _MISSING) for value in ("", *missing)),
        *zip(feature.levels, itertools.count()),
    ]
    codes = {"nan": _MISSING}
    for value, code in listed:
        text, plain = label(value), spelling(value)
        forms = [text.lower(), text.upper(), text.title(), text.capitalize()]
        if isinstance(plain, float):
            forms += [repr(plain), repr(plain).removesuffix(".0")]
            forms += [
                case(str(bool(plain))) for case in (str, str.lower, str.upper) if plain in (0, 1)
            ]
        codes |= dict.fromkeys(forms, code)
    codes |= {label(value): code for value, code in listed}
    found = graph(
        "LabelEncoder",
        cells,
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=_UNKNOWN,
    )
    values = graph("Where", graph("Less", found, 0), np.nan, graph.number(found))
    return values, graph("Equal", found, _UNKNOWN)


def _terms(graph: Graph, saved: SavedModel, values: str) -> str:
    """As `Encoding.encode`."""
    encoding, rules, usable = saved.study.encoding, saved.study.preprocessing, values
    if rules.outliers:
        low, high = encoding.limits(saved.quantiles)
        for operator, limit in (("Less", low), ("Greater", high)):
            beyond = limit if rules.outlier_action == "clip" else np.nan
            usable = graph("Where", graph(operator, usable, limit), beyond, usable)
    terms, level = graph.columns(usable, encoding.source), np.array(encoding.level, float)
    indicators = _unless_missing(graph, terms, graph("Equal", terms, level))
    blocks = [graph("Where", level > 0, indicators, terms)]
    order, width = np.arange(len(level)), len(level)
    for curve in encoding.curves:
        at = curve.at(saved.quantiles)
        size, column = len(order[curve.terms]), graph.columns(usable, [curve.feature])
        if curve.is_spline:
            column = _imputed(graph, saved, column, [curve.start - 1])
        blocks.append(_curve(graph, column, curve, at))
        order[curve.terms], width = width + np.arange(size), width + size
    parts = [terms := graph.columns(graph("Concat", *blocks, axis=1), order)]
    if encoding.products:
        sides = map(list, zip(*encoding.products, strict=True))
        factors = (_imputed(graph, saved, graph.columns(terms, side), side) for side in sides)
        parts.append(graph("Mul", *factors))
    if rules.missing_indicators:
        parts.append(graph.number(graph("IsNaN", values)))
    return graph("Concat", *parts, axis=1)


def _imputed(graph: Graph, saved: SavedModel, columns: str, terms: list[int]) -> str:
    if saved.imputes_built_terms:
        return columns
    return graph("Where", graph("IsNaN", columns), saved.mean[terms], columns)


def _curve(graph: Graph, column: str, curve: Curve, at: Array) -> str:
    if curve.is_spline:
        knots, unit, linear, cubic = splines.basis(at)
        beyond = graph("Div", graph("Sub", column, knots), unit)
        ramps = graph("Relu", beyond)
        cubes = graph("Mul", ramps, graph("Mul", ramps, ramps))
        line = graph("Add", graph("Mul", graph.columns(beyond, [0]), linear[1]), linear[0])
        return graph("Add", line, graph("MatMul", cubes, cubic))
    lower, upper = ("Greater", "LessOrEqual") if curve.is_learnt else ("GreaterOrEqual", "Less")
    inside = graph("And", graph(lower, column, at), graph(upper, column, np.append(at[1:], np.inf)))
    return _unless_missing(graph, column, inside)


def _unless_missing(graph: Graph, values: str, flags: str) -> str:
    return graph("Where", graph("IsNaN", values), np.nan, graph.number(flags))


def _risk(graph: Graph, saved: SavedModel, terms: str) -> str:
    inputs = graph("Mul", graph("Sub", terms, saved.mean), saved.factor)
    inputs = graph("Where", graph("IsNaN", inputs), 0.0, inputs)
    scores = saved.family.onnx_scores(graph, saved.study, saved.weights.astype(float), inputs)
    return saved.study.outcome.onnx_predictions(graph, scores)
