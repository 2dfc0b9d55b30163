"""Reduces the Array API to three kinds of operation: elementwise, linear and bilinear.

Where the branches of a piecewise function meet, `maximum` and `minimum` follow their first operand,
and `abs` follows its positive branch. A smooth function that is written with them therefore keeps
its derivatives at that point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from hadamard.equations.autodiff.array import HINT, WrappedArray, is_variable, is_wrapped, unwrap
from hadamard.equations.autodiff.rules import PARTIALS, PIECEWISE_CONSTANT_FUNCTIONS, Partial
from hadamard.program import Array, Arrays, Namespace
from hadamard.utils.indexing import expand_ellipsis
from hadamard.utils.scatter import scatter_add

type Axis = int | tuple[int, ...] | None
type Product = Literal["multiply", "matmul"]


class LinearMap(NamedTuple):
    """How a result depends on `operand`. Both functions act on the wrapped namespace's arrays.

    A mode broadcasts the result of `apply`, and sums that of `transpose` over broadcast axes.
    """

    operand: Any
    apply: Callable[[Array], Array]
    transpose: Callable[[Array], Array]


def _create_diagonal_map(operand: Any, apply: Callable[[Array], Array] = lambda x: x) -> LinearMap:
    return LinearMap(operand, apply, apply)


class DifferentiatingNamespace(ABC):
    """An Array API namespace of `WrappedArray`s. A subclass implements one mode."""

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.has_branches = False  # whether `where` has selected a variable

    @abstractmethod
    def _create_elementwise(
        self, value: Array, partials: Sequence[Partial], operands: Sequence[Any]
    ) -> WrappedArray: ...

    @abstractmethod
    def _create_linear(self, value: Array, maps: Sequence[LinearMap]) -> WrappedArray: ...

    @abstractmethod
    def _create_product(self, name: Product, x: WrappedArray, y: WrappedArray) -> WrappedArray:
        """Both operands are variables. For "matmul" they are matrices."""

    def create_constant(self, value: Array) -> WrappedArray:
        return WrappedArray(self, value)

    def create_constants(self, arrays: Arrays) -> dict[str, Array]:
        return {name: self.create_constant(value) for name, value in arrays.items()}

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.xp, name)
        if isinstance(attribute, type) or not callable(attribute):
            return attribute
        if name in PARTIALS:
            return lambda *operands: self._apply_primitive(name, operands)
        return partial(self._apply_constant_function, name)

    def apply_with_partials(
        self, function: Callable[..., Array], partials: Sequence[Partial], operands: Sequence[Any]
    ) -> WrappedArray:
        """Return the elementwise `function(xp, *operands)`, whose derivatives are `partials`."""
        value = function(self.xp, *map(unwrap, operands))
        if not any(map(is_variable, operands)):
            return self.create_constant(value)
        return self._create_elementwise(value, partials, operands)

    def asarray(self, values: Any, *, dtype: Any = None, **options: Any) -> WrappedArray:
        if is_wrapped(values):
            return values if dtype is None else self.astype(values, dtype)
        return self.create_constant(self.xp.asarray(values, dtype=dtype, **options))

    def astype(self, x: Any, dtype: Any, *, copy: bool = True) -> WrappedArray:
        value = self.xp.astype(unwrap(x), dtype)
        if "float" not in str(value.dtype):
            return self.create_constant(value)
        return self._apply_linear(value, _create_diagonal_map(x))

    def positive(self, x: Any) -> Any:
        return x

    def negative(self, x: Any) -> WrappedArray:
        return self._apply_linear(-unwrap(x), _create_diagonal_map(x, self.xp.negative))

    def add(self, x: Any, y: Any) -> WrappedArray:
        value = unwrap(x) + unwrap(y)
        return self._apply_linear(value, _create_diagonal_map(x), _create_diagonal_map(y))

    def subtract(self, x: Any, y: Any) -> WrappedArray:
        maps = _create_diagonal_map(x), _create_diagonal_map(y, self.xp.negative)
        return self._apply_linear(unwrap(x) - unwrap(y), *maps)

    def multiply(self, x: Any, y: Any) -> WrappedArray:
        if is_variable(x) and is_variable(y):
            return self._create_product("multiply", x, y)
        left, right = unwrap(x), unwrap(y)
        left_map = _create_diagonal_map(x, lambda tangent: tangent * right)
        right_map = _create_diagonal_map(y, lambda tangent: left * tangent)
        return self._apply_linear(left * right, left_map, right_map)

    def divide(self, x: Any, y: Any) -> WrappedArray:
        if is_variable(y):
            return self.multiply(x, self.reciprocal(y))
        divisor = unwrap(y)
        linear_map = _create_diagonal_map(x, lambda tangent: tangent / divisor)
        return self._apply_linear(unwrap(x) / divisor, linear_map)

    def remainder(self, x: Any, y: Any) -> WrappedArray:
        return self.subtract(x, self.multiply(y, self.floor_divide(x, y)))

    def pow(self, x: Any, exponent: Any) -> WrappedArray:
        if not isinstance(exponent, Real):
            dtype = (x if is_wrapped(x) else exponent).dtype
            operands = [self.asarray(operand, dtype=dtype) for operand in (x, exponent)]
            return self._apply_primitive("pow", operands)
        if exponent in (0, 1):
            return x if exponent else self.ones_like(x)
        partials = [lambda xp, result, base: exponent * base ** (exponent - 1)]
        return self.apply_with_partials(lambda xp, base: base**exponent, partials, [x])

    def where(self, condition: Any, x: Any, y: Any) -> WrappedArray:
        self.has_branches |= is_variable(x) or is_variable(y)
        condition = unwrap(condition)
        return self._select(self.xp.where(condition, unwrap(x), unwrap(y)), condition, x, y)

    def maximum(self, x: Any, y: Any) -> WrappedArray:
        return self._select(self.xp.maximum(unwrap(x), unwrap(y)), unwrap(x) >= unwrap(y), x, y)

    def minimum(self, x: Any, y: Any) -> WrappedArray:
        return self._select(self.xp.minimum(unwrap(x), unwrap(y)), unwrap(x) <= unwrap(y), x, y)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def abs(self, x: Any) -> WrappedArray:
        xp, value = self.xp, unwrap(x)
        linear_map = _create_diagonal_map(x, lambda tangent: xp.where(value < 0, -tangent, tangent))
        return self._apply_linear(xp.abs(value), linear_map)

    def matmul(self, x: Any, y: Any) -> WrappedArray:
        dtype = (x if is_wrapped(x) else y).dtype
        x, y = (item if is_wrapped(item) else self.asarray(item, dtype=dtype) for item in (x, y))
        if y.ndim == 1:
            return self.vecdot(x, y)
        if x.ndim == 1:
            return self.sum(x[:, None] * y, axis=0)
        if is_variable(x) and is_variable(y):
            return self._create_product("matmul", x, y)
        left, right = x.value, y.value
        left_map = LinearMap(x, lambda tangent: tangent @ right, lambda adjoint: adjoint @ right.mT)
        right_map = LinearMap(y, lambda tangent: left @ tangent, lambda adjoint: left.mT @ adjoint)
        return self._apply_linear(left @ right, left_map, right_map)

    def vecdot(self, x: Any, y: Any, *, axis: int = -1) -> WrappedArray:
        return self.sum(self.multiply(x, y), axis=axis)

    def matrix_transpose(self, x: Any) -> WrappedArray:
        return self._apply_unary(x, lambda tangent: tangent.mT, lambda adjoint: adjoint.mT)

    def sum(self, x: Any, *, axis: Axis = None, keepdims: bool = False) -> WrappedArray:
        xp, kept_shape = self.xp, _get_kept_shape(x, axis)
        return self._apply_unary(
            x,
            lambda tangent: xp.sum(tangent, axis=axis, keepdims=keepdims),
            lambda adjoint: xp.broadcast_to(xp.reshape(adjoint, kept_shape), x.shape),
        )

    def mean(self, x: Any, *, axis: Axis = None, keepdims: bool = False) -> WrappedArray:
        return self.sum(x, axis=axis, keepdims=keepdims) / self._count_elements(x, axis)

    def var(
        self, x: Any, *, axis: Axis = None, correction: float = 0, keepdims: bool = False
    ) -> WrappedArray:
        squares = self.square(x - self.mean(x, axis=axis, keepdims=True))
        divisor = self._count_elements(x, axis) - correction
        return self.sum(squares, axis=axis, keepdims=keepdims) / divisor

    def std(self, x: Any, **options: Any) -> WrappedArray:
        return self.sqrt(self.var(x, **options))

    def max(self, x: Any, *, axis: Axis = None, keepdims: bool = False) -> WrappedArray:
        return self._select_extremum(self.xp.max, x, axis, keepdims)

    def min(self, x: Any, *, axis: Axis = None, keepdims: bool = False) -> WrappedArray:
        return self._select_extremum(self.xp.min, x, axis, keepdims)

    def broadcast_to(self, x: Any, shape: Sequence[Any]) -> WrappedArray:
        return self._apply_linear(self.xp.broadcast_to(unwrap(x), shape), _create_diagonal_map(x))

    def reshape(self, x: Any, shape: Sequence[Any]) -> WrappedArray:
        return self._apply_reshape(x, lambda tangent: self.xp.reshape(tangent, shape))

    def expand_dims(self, x: Any, axis: int = 0) -> WrappedArray:
        return self._apply_reshape(x, lambda tangent: self.xp.expand_dims(tangent, axis=axis))

    def squeeze(self, x: Any, axis: int) -> WrappedArray:
        return self._apply_reshape(x, lambda tangent: self.xp.squeeze(tangent, axis=axis))

    def subscript(self, x: Any, index: Any) -> WrappedArray:
        items = expand_ellipsis(index, x.ndim)
        transpose = partial(_transpose_subscript, self.xp, x.shape, items)
        return self._apply_unary(x, lambda tangent: tangent[tuple(map(unwrap, items))], transpose)

    def concat(self, arrays: Sequence[Any], *, axis: int = 0) -> WrappedArray:
        xp, values = self.xp, [unwrap(array) for array in arrays]
        result = xp.concat(values, axis=axis)
        leading_slices = (slice(None),) * (axis % result.ndim)

        def create_map(index: int, start: int, stop: int) -> LinearMap:
            def apply(tangent: Array) -> Array:
                zeros = [xp.zeros_like(value) for value in values]
                return xp.concat([*zeros[:index], tangent, *zeros[index + 1 :]], axis=axis)

            subscript = (*leading_slices, slice(start, stop), ...)
            return LinearMap(arrays[index], apply, lambda adjoint: adjoint[subscript])

        bounds = np.cumsum([0, *(value.shape[axis] for value in values)]).tolist()
        maps = [create_map(index, *bounds[index : index + 2]) for index in range(len(values))]
        return self._apply_linear(result, *maps)

    def stack(self, arrays: Sequence[Any], *, axis: int = 0) -> WrappedArray:
        return self.concat([self.expand_dims(array, axis) for array in arrays], axis=axis)

    def take_along_axis(self, x: Any, indices: Any, *, axis: int = -1) -> WrappedArray:
        xp, indices = self.xp, unwrap(indices)

        def transpose(adjoint: Array) -> Array:
            if x.ndim != 2 or axis not in (0, -2):
                raise TypeError(f"take_along_axis is differentiable only for axis=0. {HINT}")
            return scatter_add(xp, xp.broadcast_to(indices, adjoint.shape), adjoint, x.shape[0])

        return self._apply_unary(
            x, lambda tangent: xp.take_along_axis(tangent, indices, axis=axis), transpose
        )

    def scatter_add_rows(self, indices: Any, updates: Any, length: int) -> WrappedArray:
        """Implement `hadamard.utils.scatter.scatter_add`."""
        xp, indices = self.xp, unwrap(indices)
        return self._apply_unary(
            updates,
            lambda tangent: scatter_add(xp, indices, tangent, length),
            lambda adjoint: xp.take_along_axis(adjoint, indices, axis=0),
        )

    def _apply_primitive(self, name: str, operands: Sequence[Any]) -> WrappedArray:
        return self.apply_with_partials(
            lambda xp, *values: getattr(xp, name)(*values), PARTIALS[name], operands
        )

    def _apply_constant_function(self, name: str, *arguments: Any, **options: Any) -> Any:
        if name not in PIECEWISE_CONSTANT_FUNCTIONS and any(map(is_variable, arguments)):
            raise TypeError(f"`xp.{name}` has no automatic derivative. {HINT}")
        result = getattr(self.xp, name)(*map(unwrap, arguments), **options)
        return self.create_constant(result) if hasattr(result, "ndim") else result

    def _apply_linear(self, value: Array, *maps: LinearMap) -> WrappedArray:
        variable_maps = [linear_map for linear_map in maps if is_variable(linear_map.operand)]
        if not variable_maps:
            return self.create_constant(value)
        return self._create_linear(value, variable_maps)

    def _apply_unary(
        self, x: Any, apply: Callable[[Array], Array], transpose: Callable[[Array], Array]
    ) -> WrappedArray:
        return self._apply_linear(apply(unwrap(x)), LinearMap(x, apply, transpose))

    def _apply_reshape(self, x: Any, apply: Callable[[Array], Array]) -> WrappedArray:
        return self._apply_unary(x, apply, lambda adjoint: self.xp.reshape(adjoint, x.shape))

    def _select(self, value: Array, condition: Array, x: Any, y: Any) -> WrappedArray:
        """Return `value`, which is `x` where `condition` holds, and `y` elsewhere."""
        xp = self.xp
        return self._apply_linear(
            value,
            _create_diagonal_map(x, lambda tangent: xp.where(condition, tangent, 0.0)),
            _create_diagonal_map(y, lambda tangent: xp.where(condition, 0.0, tangent)),
        )

    def _select_extremum(
        self, reduce: Callable[..., Array], x: Any, axis: Axis, keepdims: bool
    ) -> WrappedArray:
        """Equal extrema share the derivative."""
        xp, value = self.xp, unwrap(x)
        extremum = reduce(value, axis=axis, keepdims=True)
        mask = xp.astype(value == extremum, value.dtype)
        weights = mask / xp.sum(mask, axis=axis, keepdims=True)
        linear_map = LinearMap(
            x,
            lambda tangent: xp.sum(tangent * weights, axis=axis, keepdims=keepdims),
            lambda adjoint: xp.reshape(adjoint, extremum.shape) * weights,
        )
        return self._apply_linear(reduce(value, axis=axis, keepdims=keepdims), linear_map)

    def _count_elements(self, x: Any, axis: Axis) -> Any:
        count: Any = 1
        for index in _list_axes(x, axis):
            length = x.shape[index]  # symbolic for the batch axis of a traced array
            count = count * (length if isinstance(length, int) else self.asarray(length))
        return count


def _list_axes(x: Any, axis: Axis) -> Sequence[int]:
    return range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)


def _get_kept_shape(x: Any, axis: Axis) -> tuple[Any, ...]:
    """Return the shape of a reduction of `x` with `keepdims=True`."""
    axes = _list_axes(x, axis)
    return tuple(1 if index in axes else length for index, length in enumerate(x.shape))


def _transpose_subscript(
    xp: Namespace, shape: tuple[Any, ...], items: list[Any], adjoint: Array
) -> Array:
    """Return zeros of `shape`, with `adjoint` in the columns that the subscript `items` selects."""
    *row_items, column_item = [item for item in items if item is not None] or [slice(None)]
    is_basic = all(isinstance(item, int | slice) for item in (*row_items, column_item))
    if not is_basic or any(item != slice(None) for item in row_items):
        raise TypeError(f"Automatic differentiation can index only columns, as `a[:, 0]`. {HINT}")
    if column_item == slice(None):
        return xp.reshape(adjoint, shape)
    all_columns = np.arange(shape[-1])
    selection = np.atleast_1d(all_columns[column_item])[:, None] == all_columns
    adjoint = xp.reshape(adjoint, (*shape[:-1], len(selection)))
    if len(selection) == 1:
        return xp.where(xp.asarray(selection[0]), adjoint, 0.0)
    return adjoint @ xp.asarray(selection, dtype=adjoint.dtype)
