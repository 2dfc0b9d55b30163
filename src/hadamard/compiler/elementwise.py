"""The elementwise functions of the tracing namespace, with constants and type promotion."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hadamard.compiler.builder import Builder
from hadamard.compiler.graph import SCALAR, Input, Node
from hadamard.compiler.operations import BITWISE, FLOATING, OPERATIONS, SHIFTS
from hadamard.compiler.tracer import BATCH, Tracer, TracerShape
from hadamard.program import Namespace

_PROMOTION_RANK = {"bool": 0, "uint32": 1, "float32": 2, "float64": 2}
_ASYMPTOTIC_THRESHOLD = 1e9  # above it, x * x + 1 == x * x even in float64


def _asinh(xp: Namespace, x: Tracer) -> Tracer:
    magnitude = abs(x)
    square = magnitude * magnitude
    exact_form = xp.log1p(magnitude + square / (1 + xp.sqrt(1 + square)))
    return xp.sign(x) * xp.where(
        magnitude > _ASYMPTOTIC_THRESHOLD, xp.log(magnitude) + math.log(2), exact_form
    )


def _acosh(xp: Namespace, x: Tracer) -> Tracer:
    exact_form = xp.log1p(x - 1 + xp.sqrt(x - 1) * xp.sqrt(x + 1))
    return xp.where(x > _ASYMPTOTIC_THRESHOLD, xp.log(x) + math.log(2), exact_form)


def _atan(xp: Namespace, x: Tracer) -> Tracer:
    """Refine an estimate, accurate to 0.06, by adding tan(error). This converges cubically."""
    x = xp.clip(x, -(_ASYMPTOTIC_THRESHOLD**2), _ASYMPTOTIC_THRESHOLD**2)
    angle = x / xp.sqrt(1 + (2 / math.pi * x) ** 2)
    for _ in range(3):
        sine, cosine = xp.sin(angle), xp.cos(angle)
        angle = angle + (x * cosine - sine) / (cosine + x * sine)
    return angle


def _floor_divide(xp: Namespace, x: Tracer, y: Tracer) -> Tracer:
    if x.dtype == "uint32":  # a floating-point quotient would lose the low bits
        raise TypeError("A compiled function cannot divide uint32 values. Use `>>` and `&`.")
    return xp.floor(x / y)


def _round(xp: Namespace, x: Tracer) -> Tracer:
    """Round to the nearest integer, with ties to even."""
    floor = xp.floor(x)
    fraction = x - floor
    is_above_half = fraction > 0.5
    is_odd_tie = (fraction == 0.5) & (floor % 2 == 1)
    return floor + (is_above_half | is_odd_tie)


def _logaddexp(xp: Namespace, x: Tracer, y: Tracer) -> Tracer:
    distance = xp.where(x == y, 0.0, abs(x - y))  # inf - inf would be NaN
    return xp.maximum(x, y) + xp.log1p(xp.exp(-distance))


# The Array API's other elementwise functions, composed from the primitives in `OPERATIONS`.
_COMPOSITE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "acos": lambda xp, x: 2 * xp.atan(xp.sqrt((1 - x) / (1 + x))),
    "acosh": _acosh,
    "asin": lambda xp, x: xp.atan(x / xp.sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": _atan,
    "atanh": lambda xp, x: 0.5 * (xp.log1p(x) - xp.log1p(-x)),
    "ceil": lambda xp, x: -xp.floor(-x),
    "cosh": lambda xp, x: 0.5 * (xp.exp(x) + xp.exp(-x)),
    "floor_divide": _floor_divide,
    "greater": lambda xp, x, y: xp.less(y, x),
    "greater_equal": lambda xp, x, y: xp.less_equal(y, x),
    "isfinite": lambda xp, x: abs(x) < math.inf,
    "isinf": lambda xp, x: abs(x) == math.inf,
    "isnan": lambda xp, x: x != x,
    "log2": lambda xp, x: xp.log(x) / math.log(2),
    "log10": lambda xp, x: xp.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "logical_and": lambda xp, x, y: x & y,
    "logical_not": lambda xp, x: ~x,
    "logical_or": lambda xp, x, y: x | y,
    "logical_xor": lambda xp, x, y: x ^ y,
    "positive": lambda xp, x: x,
    "reciprocal": lambda xp, x: 1 / x,
    "remainder": lambda xp, x, y: x - y * (x // y),
    "round": _round,
    "sign": lambda xp, x: xp.where(x > 0, 1.0, xp.where(x < 0, -1.0, x)),
    "sinh": lambda xp, x: 0.5 * (xp.expm1(x) - xp.expm1(-x)),
    "square": lambda xp, x: x * x,
    "tan": lambda xp, x: xp.sin(x) / xp.cos(x),
    "trunc": lambda xp, x: xp.where(x < 0, xp.ceil(x), xp.floor(x)),
}


class ElementwiseNamespace:
    bool = "bool"
    uint32 = "uint32"
    float32 = "float32"
    float64 = "float64"
    e = math.e
    inf = math.inf
    nan = math.nan
    pi = math.pi
    newaxis = None

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Callable[..., Tracer]:
        if name in OPERATIONS:
            return lambda *operands: self._apply_primitive(name, *operands)
        if name in _COMPOSITE_FUNCTIONS:
            return lambda *operands: _COMPOSITE_FUNCTIONS[name](
                self, *self._promote_operands(*operands)
            )
        raise AttributeError(
            f"`xp.{name}` cannot be compiled. Write it with other functions, or pass jit=False."
        )

    def wrap(self, node: Node, shape: TracerShape) -> Tracer:
        return Tracer(self, node, shape)

    def asarray(self, values: Any, *, dtype: Any = None, device: None = None) -> Tracer:
        if values is BATCH:
            node = self.builder.create_node(
                Input, (), SCALAR, self.builder.dtype, "scalars", "rows"
            )
            values = self.wrap(node, ())
        if isinstance(values, Tracer):
            return values if dtype is None else self.astype(values, dtype)
        array = np.asarray(values)
        if array.ndim > 2 or not array.size:
            raise TypeError(
                "A compiled function's arrays must be non-empty and have at most two axes, but a "
                f"constant has shape {array.shape}."
            )
        if dtype is None:
            dtype = array.dtype if array.dtype in ("bool", "uint32") else self.builder.dtype
        return self.wrap(
            self.builder.create_constant(array, self._canonicalize_dtype(dtype)), array.shape
        )

    def astype(self, x: Tracer, dtype: Any, *, copy: builtins.bool = True) -> Tracer:
        dtype = self._canonicalize_dtype(dtype)
        if dtype == x.dtype:
            return x
        return self.wrap(self.builder.apply_elementwise("astype", x.node, dtype=dtype), x.shape)

    def finfo(self, type: Any) -> Any:
        return np.finfo(self._canonicalize_dtype(type.dtype if isinstance(type, Tracer) else type))

    def where(self, condition: Any, x: Any, y: Any) -> Tracer:
        return self._apply_elementwise(
            "where", self.asarray(condition, dtype="bool"), *self._promote_operands(x, y)
        )

    def clip(self, x: Tracer, min: Any = None, max: Any = None) -> Tracer:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def pow(self, x: Any, exponent: Any) -> Tracer:
        if not isinstance(exponent, Tracer) and np.ndim(exponent) == 0:
            if exponent == 0.5:
                return self.sqrt(x)
            if exponent < 0:
                return 1 / self.pow(x, -exponent)
            if exponent == 1:
                return x
            if exponent > 0 and exponent % 1 == 0:
                half_power = self.pow(x, exponent // 2)
                return half_power * half_power * x if exponent % 2 else half_power * half_power
        x, exponent = self._promote_operands(x, exponent)
        magnitude = self.exp(exponent * self.log(abs(x)))
        is_even = self.floor(exponent / 2) == exponent / 2
        integer_power = self.where(is_even, magnitude, -magnitude)
        is_integer = self.floor(exponent) == exponent
        negative_base_power = self.where(is_integer, integer_power, math.nan)
        return self.where(exponent == 0, 1.0, self.where(x < 0, negative_base_power, magnitude))

    def _canonicalize_dtype(self, dtype: Any) -> str:
        name = np.dtype(dtype).name
        if name not in _PROMOTION_RANK:
            raise TypeError(
                f"A compiled function supports float32, float64, bool and uint32, not {name}."
            )
        return self.builder.dtype if name.startswith("float") else name

    def _promote_operands(self, *operands: Any) -> list[Tracer]:
        """Convert `operands` to a common dtype. A Python int is uint32 only with a uint32 array."""
        dtypes = {self.asarray(x).dtype for x in operands if type(x) is not int}
        if any(type(x) is int for x in operands) and "uint32" not in dtypes:
            dtypes.add(self.builder.dtype)
        dtype = max(dtypes, key=_PROMOTION_RANK.__getitem__)
        return [self.asarray(x, dtype=dtype) for x in operands]

    def _apply_primitive(self, operation: str, *operands: Any) -> Tracer:
        arrays = self._promote_operands(*operands)
        dtype = arrays[0].dtype
        if operation in BITWISE | SHIFTS and dtype == self.builder.dtype:
            raise TypeError(f"`{operation}` requires integer or boolean operands, not {dtype}.")
        if operation in FLOATING or (dtype == "bool" and operation not in BITWISE):
            arrays = [self.astype(x, self.builder.dtype) for x in arrays]
        return self._apply_elementwise(operation, *arrays)

    def _apply_elementwise(self, operation: str, *arrays: Tracer) -> Tracer:
        shape = broadcast_shapes(*(x.shape for x in arrays))
        return self.wrap(
            self.builder.apply_elementwise(operation, *(x.node for x in arrays)), shape
        )


def broadcast_shapes(*shapes: TracerShape) -> TracerShape:
    """Return the broadcast shape. A vector along the batch axis cannot broadcast with a matrix."""
    ndim = max(map(len, shapes))
    padded_shapes = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    axis_lengths = [set(lengths) - {1} for lengths in zip(*padded_shapes, strict=True)]
    has_mismatch = any(len(lengths) > 1 for lengths in axis_lengths)
    moves_batch_axis = ndim == 2 and (BATCH,) in shapes
    if has_mismatch or moves_batch_axis:
        raise ValueError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast row by row.")
    return tuple(lengths.pop() if lengths else 1 for lengths in axis_lengths)
