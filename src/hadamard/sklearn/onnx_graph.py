"""Builds the ONNX nodes that preprocess raw columns, and that extrapolate a regressor."""

from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hadamard.program import Array
from hadamard.sklearn.categories import CategoryEncoder
from hadamard.sklearn.cycles import Cycle
from hadamard.sklearn.extrapolation import MAX_EXTRA_SHIFT, Boundaries, ExtrapolationBound
from hadamard.sklearn.piecewise_linear import (
    MAX_SCALED_VALUE,
    SOFT_CLIP_LIMIT,
    PiecewiseLinearEncoder,
)

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2  # for LabelEncoder


class GraphBuilder:
    """Collects ONNX nodes. Each method returns the name of the ONNX value that it adds."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def emit(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Add a node. An operand is the name of a value, or else a constant."""
        names = [each if isinstance(each, str) else self._emit_constant(each) for each in operands]
        output = output or f"estimator/{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def emit_cast(self, value: str, dtype: Any, output: str = "") -> str:
        tensor_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.emit("Cast", value, output=output, to=tensor_type)

    def emit_clip(self, value: str, minimum: float, maximum: float) -> str:
        return self.emit("Min", self.emit("Max", value, float(minimum)), float(maximum))

    def emit_standardization(self, value: str, center: Array, scale: Array) -> str:
        return self.emit("Div", self.emit("Sub", value, center), scale)

    def _emit_constant(self, values: Any) -> str:
        name = f"estimator/constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def emit_category_features(graph: GraphBuilder, encoder: CategoryEncoder, column: str) -> str:
    """Encode `column`, strings of shape `(rows, 1)`, as float64 features."""
    indices = graph.emit(
        "LabelEncoder",
        column,
        domain=ML_DOMAIN,
        keys_strings=list(encoder.feature_indices),
        values_int64s=list(encoder.feature_indices.values()),
        default_int64=encoder.unseen_index,
    )
    if not encoder.table_size:
        indices = graph.emit("Equal", indices, np.arange(encoder.feature_count, dtype=np.int64))
    return graph.emit_cast(indices, np.float64)


def emit_numeric_features(
    graph: GraphBuilder, encoder: PiecewiseLinearEncoder, column: str, dates: str
) -> str:
    """Encode `column`, float64 of shape `(rows, 1)`. The cycles are computed from `dates`."""
    is_missing = graph.emit("IsNaN", column)
    numbers = graph.emit("Where", is_missing, float(encoder.center), column)
    blocks = [_emit_monotonic_features(graph, encoder, numbers)]
    for cycle in encoder.cycles:
        blocks.append(graph.emit("Where", is_missing, 0.0, _emit_cycle(graph, cycle, dates)))
    if encoder.has_missing_indicator:
        blocks.append(graph.emit_cast(is_missing, np.float64))
    return graph.emit("Concat", *blocks, axis=1)


def emit_secants(
    graph: GraphBuilder, columns: dict[int, str], boundaries: dict[int, Boundaries]
) -> tuple[dict[int, str], str]:
    """Return columns with twice the rows, and each row's distance in secant lengths.

    The first half has the clipped rows of `extrapolate_outputs`, and the second its inner rows.
    """
    excesses = {
        index: [_emit_excess(graph, boundary, columns[index]) for boundary in pair]
        for index, pair in boundaries.items()
    }
    secant_counts = graph.emit("Max", *chain.from_iterable(excesses.values()))
    distances = {}
    for index, pair in boundaries.items():
        sides = []
        for boundary, excess in zip(pair, excesses[index], strict=True):
            shift = graph.emit("Min", secant_counts, graph.emit("Add", excess, MAX_EXTRA_SHIFT))
            shift = graph.emit("Where", graph.emit("Greater", excess, 0.0), shift, 0.0)
            sides.append(graph.emit("Mul", shift, boundary.secant))
        distances[index] = graph.emit("Add", *sides)
    divisor = graph.emit("Max", secant_counts, np.finfo(np.float64).tiny)
    stacked_columns = {}
    for index, column in columns.items():
        clipped = inner = column
        if index in distances:
            clipped = graph.emit("Sub", column, distances[index])
            inner = graph.emit("Sub", clipped, graph.emit("Div", distances[index], divisor))
        stacked_columns[index] = graph.emit("Concat", clipped, inner, axis=0)
    return stacked_columns, secant_counts


def emit_extrapolation(
    graph: GraphBuilder, stacked_outputs: str, secant_counts: str, *, is_poisson: bool
) -> str:
    """Add the trend, given the network's outputs for the rows of `emit_secants`."""
    row_count = graph.emit("Shape", secant_counts, end=1)
    outputs = graph.emit("Slice", stacked_outputs, np.array([0], np.int64), row_count)
    stacked_row_count = graph.emit("Add", row_count, row_count)
    inner_outputs = graph.emit("Slice", stacked_outputs, row_count, stacked_row_count)
    trend = graph.emit("Mul", graph.emit("Sub", outputs, inner_outputs), secant_counts)
    if not is_poisson:
        return graph.emit("Add", outputs, trend)
    divisor = graph.emit("Max", outputs, float(np.finfo(np.float32).tiny))
    decay = graph.emit("Exp", graph.emit("Div", graph.emit("Min", trend, 0.0), divisor))
    return graph.emit("Add", graph.emit("Mul", outputs, decay), graph.emit("Max", trend, 0.0))


def _emit_excess(graph: GraphBuilder, boundary: ExtrapolationBound, column: str) -> str:
    numbers = graph.emit("Where", graph.emit("IsNaN", column), boundary.value, column)
    excess = graph.emit_standardization(numbers, boundary.value, boundary.secant)
    remainder = graph.emit("Sub", 2 * boundary.max_excess, excess)
    return graph.emit("Max", graph.emit("Min", excess, remainder), 0.0)


def _emit_monotonic_features(
    graph: GraphBuilder, encoder: PiecewiseLinearEncoder, numbers: str
) -> str:
    scaled = graph.emit_standardization(numbers, float(encoder.center), float(encoder.scale))
    scaled = graph.emit_clip(scaled, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
    ratio = graph.emit("Div", scaled, SOFT_CLIP_LIMIT)
    divisor = graph.emit("Sqrt", graph.emit("Add", graph.emit("Mul", ratio, ratio), 1.0))
    blocks = [graph.emit("Div", scaled, divisor)]
    if len(encoder.bin_means):
        positions = graph.emit_standardization(numbers, encoder.knots[:-1], np.diff(encoder.knots))
        centered = graph.emit("Sub", graph.emit_clip(positions, 0, 1), encoder.bin_means)
        blocks.append(graph.emit("Mul", centered, encoder.bin_gain))
    if encoder.linear:
        minimum, maximum, mean, std = encoder.linear
        clipped = graph.emit_clip(numbers, minimum, maximum)
        blocks.append(graph.emit_standardization(clipped, mean, std))
    return graph.emit("Concat", *blocks, axis=1)


def _emit_cycle(graph: GraphBuilder, cycle: Cycle, seconds: str) -> str:
    ticks = graph.emit("Floor", graph.emit("Div", seconds, float(cycle.resolution)))
    turns = graph.emit("Mul", ticks, cycle.resolution / cycle.period)
    phase = graph.emit("Sub", turns, graph.emit("Floor", turns))
    angles = graph.emit("Mul", phase, cycle.frequencies)
    # Some runtimes have no float64 kernel for Cos.
    shifted_angles = graph.emit("Add", angles, np.pi / 2)
    return graph.emit("Sin", graph.emit("Concat", angles, shifted_angles, axis=1))
