"""Exports a network to ONNX. It converts the traced graph, so it has no code for any one layer."""

import json
import os
from importlib.metadata import version
from typing import Any

import numpy as np

from hadamard.compiler import trace
from hadamard.compiler.graph import (
    ROWS,
    Constant,
    ElementwiseOp,
    Gather,
    Graph,
    Input,
    Iota,
    MatMul,
    Node,
    Output,
    Reduction,
    Transpose,
)
from hadamard.compiler.layout import to_storage_layout
from hadamard.equations.queries import Prediction
from hadamard.inputs.offsets import expand_target_offset
from hadamard.program import EMPTY, Array, Arrays, Field, Program
from hadamard.runtime.engine import Engine
from hadamard.storage.atomic import open_atomically

try:
    import onnx
    from onnx import helper, numpy_helper
except ImportError as error:
    raise ImportError(
        'export_onnx needs onnx. In a clone of hadamard, run: pip install ".[onnx]"'
    ) from error

# The oldest versions that have every operator below. Deployed runtimes lag onnx's defaults.
OPSET, IR_VERSION = 18, 8

_OPERATORS = {
    "abs": "Abs", "add": "Add", "bitwise_and": "BitwiseAnd", "bitwise_invert": "BitwiseNot",
    "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor", "cos": "Cos", "divide": "Div",
    "equal": "Equal", "exp": "Exp", "floor": "Floor", "less": "Less", "less_equal": "LessOrEqual",
    "log": "Log", "maximum": "Max", "minimum": "Min", "multiply": "Mul", "negative": "Neg",
    "sin": "Sin", "sqrt": "Sqrt", "subtract": "Sub", "tanh": "Tanh", "where": "Where",
}  # fmt: skip
_LOGICAL_OPERATORS = {
    "bitwise_and": "And",
    "bitwise_invert": "Not",
    "bitwise_or": "Or",
    "bitwise_xor": "Xor",
}
_REDUCTIONS = {"add": "ReduceSum", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_SHIFT_DIRECTIONS = {"bitwise_left_shift": "LEFT", "bitwise_right_shift": "RIGHT"}


def export_onnx(engine: Engine, path: str | os.PathLike[str]) -> None:
    train_state, dtype = engine.require_state(), engine.dtype
    model = train_state.spec.model
    state = tuple(Field(name, shape, dtype) for name, shape in model.shapes.items())
    batch = (Field("x", (model.inputs,), dtype),)
    scalars = (Field("rows", (), dtype),)
    try:
        graph = trace(Program(Prediction(model), dtype, state, batch, scalars, capacity=1))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            "This network cannot be exported, because one of its activations or layers cannot be "
            "traced. Write it with the functions of `xp` that run under jit=True."
        ) from error
    values = engine.fetch_values(train_state, model.shapes)
    offsets = dict(train_state.spec.offsets)
    if "y" in offsets:
        offsets["y"] = expand_target_offset(offsets["y"], model.output_units)
    onnx_model = convert_to_onnx(graph, values, offsets)
    if train_state.spec.columns:
        helper.set_model_props(onnx_model, {"columns": json.dumps(train_state.spec.columns)})
    with open_atomically(path) as file:
        file.write(onnx_model.SerializeToString())


def convert_to_onnx(graph: Graph, state: Arrays, offsets: Arrays = EMPTY) -> onnx.ModelProto:
    """Convert a `graph` with one batch field and one per-row output to an ONNX model.

    They are named `input` and `output`. The input is float64 if `offsets` has the key "x", and
    the output is float64 if it has the key "y".
    """
    writer = _GraphWriter(state, offsets)
    for node in graph.nodes:
        writer.value_names[node] = writer.convert_node(node)
    (input_field,) = graph.program.batch
    (output_node,) = graph.outputs
    input_type = _get_tensor_type("float64" if "x" in offsets else input_field.dtype)
    output_type = _get_tensor_type("float64" if "y" in offsets else output_node.dtype)
    inputs = [helper.make_tensor_value_info("input", input_type, ["rows", *input_field.shape])]
    outputs = [helper.make_tensor_value_info("output", output_type, ["rows", output_node.shape[1]])]
    return helper.make_model(
        helper.make_graph(writer.nodes, "network", inputs, outputs, writer.initializers),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="hadamard",
        producer_version=version("hadamard"),
    )


def _get_tensor_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _GraphWriter:
    """Collects ONNX nodes. Each method returns the name of the ONNX value that it adds."""

    def __init__(self, state: Arrays, offsets: Arrays) -> None:
        self.state, self.offsets = state, offsets
        self.value_names: dict[Node, str] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def convert_node(self, node: Node) -> str:
        operands = [self.value_names[operand] for operand in node.operands]
        match node:
            case Input(role="state"):
                values = to_storage_layout(self.state[node.name])
                return self._emit_constant(values, node.dtype, node.name)
            case Input(role="batch") if "x" in self.offsets:
                offset = self._emit_constant(self.offsets["x"], "float64", "input_scaling.offset")
                return self._emit_cast(self._emit_node("Sub", "input", offset), node.dtype)
            case Input(role="batch"):
                return "input"
            case Input():
                return self._emit_cast(self._emit_shape((ROWS,)), node.dtype)
            case Constant():
                return self._emit_constant(node.values, node.dtype)
            case Iota():
                return self._emit_iota(node)
            case Transpose():
                return self._emit_node("Transpose", *operands, perm=[1, 0])
            case ElementwiseOp():
                return self._emit_elementwise(node, operands)
            case Reduction():
                axes = self._emit_constant([node.axis], "int64")
                return self._emit_node(_REDUCTIONS[node.operation], *operands, axes, keepdims=1)
            case MatMul():
                return self._emit_node("MatMul", *operands)
            case Gather():
                return self._emit_gather(operands[0], operands[1], node.operands[0].shape[1])
            case Output() if "y" in self.offsets:
                offset = self._emit_constant(self.offsets["y"], "float64", "target_scaling.offset")
                return self._emit_node(
                    "Add", self._emit_cast(operands[0], "float64"), offset, name="output"
                )
            case Output():
                return self._emit_node("Identity", *operands, name="output")
        raise TypeError(f"{type(node).__name__} has no ONNX equivalent.")

    def _emit_elementwise(self, node: ElementwiseOp, operands: list[str]) -> str:
        match node.operation:
            case "astype":
                cast = self._emit_cast(operands[0], node.dtype)
                if node.shape == node.operands[0].shape:
                    return cast
                return self._emit_node("Expand", cast, self._emit_shape(node.shape))
            case "not_equal":
                return self._emit_node("Not", self._emit_node("Equal", *operands))
            case "expm1":
                return self._emit_expm1(operands[0], node.dtype)
            case "log1p":
                return self._emit_log1p(operands[0], node.dtype)
            case shift if shift in _SHIFT_DIRECTIONS:
                return self._emit_node("BitShift", *operands, direction=_SHIFT_DIRECTIONS[shift])
            case logical if logical in _LOGICAL_OPERATORS and node.dtype == "bool":
                return self._emit_node(_LOGICAL_OPERATORS[logical], *operands)
            case "where" if not node.dtype.startswith("float"):
                # Runtimes implement Where for signed integers, but not for bool or uint32.
                branches = [self._emit_cast(operand, "int64") for operand in operands[1:]]
                return self._emit_cast(self._emit_node("Where", operands[0], *branches), node.dtype)
        return self._emit_node(_OPERATORS[node.operation], *operands)

    def _emit_gather(self, table: str, indices: str, length: int) -> str:
        last_index = self._emit_constant(length - 1, "int64")
        clamped = self._emit_node("Min", self._emit_cast(indices, "int64"), last_index)
        transposed_table = self._emit_node("Transpose", table, perm=[1, 0])
        return self._emit_node("GatherElements", transposed_table, clamped, axis=0)

    def _emit_expm1(self, x: str, dtype: str) -> str:
        """Emit expm1, which ONNX lacks, as tanh(x/2) · (eˣ + 1) to avoid cancellation."""
        tanh = self._emit_node("Tanh", self._emit_node("Mul", x, self._emit_constant(0.5, dtype)))
        factor = self._emit_node("Add", self._emit_node("Exp", x), self._emit_constant(1, dtype))
        return self._emit_node("Mul", tanh, factor)

    def _emit_log1p(self, x: str, dtype: str) -> str:
        """Emit log1p, which ONNX lacks, as ln u, corrected for the rounding of u = 1 + x."""
        one = self._emit_constant(1, dtype)
        total = self._emit_node("Add", one, x)
        logarithm = self._emit_node("Log", total)
        rounding_error = self._emit_node("Sub", x, self._emit_node("Sub", total, one))
        corrected = self._emit_node("Add", logarithm, self._emit_node("Div", rounding_error, total))
        is_small = self._emit_node("Less", self._emit_node("Abs", x), one)
        return self._emit_node("Where", is_small, corrected, logarithm)

    def _emit_iota(self, node: Iota) -> str:
        axis = 1 if node.shape[0] == 1 else 0
        length = self._emit_node("Squeeze", self._emit_shape((node.shape[axis],)))
        start, step = self._emit_constant(0, "int64"), self._emit_constant(1, "int64")
        indices = self._emit_cast(self._emit_node("Range", start, length, step), node.dtype)
        return self._emit_node("Reshape", indices, self._emit_shape(node.shape))

    def _emit_shape(self, shape: tuple[int, ...]) -> str:
        lengths = []
        for length in shape:
            if length == ROWS:
                lengths.append(self._emit_node("Shape", "input", end=1))
            else:
                lengths.append(self._emit_constant([length], "int64"))
        return self._emit_node("Concat", *lengths, axis=0)

    def _emit_cast(self, value: str, dtype: str) -> str:
        return self._emit_node("Cast", value, to=_get_tensor_type(dtype))

    def _emit_constant(self, values: Array, dtype: str, name: str | None = None) -> str:
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def _emit_node(
        self, operator: str, *operands: str, name: str | None = None, **attributes: Any
    ) -> str:
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name
