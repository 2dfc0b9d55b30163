"""The tracing namespace: the part of the Array API standard that can be compiled.

Column indexing and concatenation are lowered to masks and matrix products, not to new node types.
"""

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hadamard.compiler.elementwise import ElementwiseNamespace, broadcast_shapes
from hadamard.compiler.graph import ROWS, Node, Shape2D, SparseGather, SparseScatter, get_base_node
from hadamard.compiler.tracer import BATCH, BatchSize, Tracer, TracerShape
from hadamard.utils.indexing import expand_ellipsis

type Axis = int | tuple[int, ...] | None


def get_node_shape(shape: TracerShape) -> Shape2D:
    """Return the two-dimensional shape of the node that represents an array of `shape`."""
    if len(shape) > 2:
        raise TypeError(f"A compiled function's arrays have at most two axes, not shape {shape}.")
    lengths = [
        ROWS if isinstance(length, BatchSize) else operator.index(length) for length in shape
    ]
    if lengths == [ROWS]:
        return ROWS, 1
    row_count, column_count = (1, 1, *lengths)[-2:]
    return row_count, column_count


class TracingNamespace(ElementwiseNamespace):
    def arange(self, *bounds: Any, dtype: Any = None, device: None = None) -> Tracer:
        if len(bounds) == 1 and (bounds[0] is BATCH or isinstance(bounds[0], int)):
            length = bounds[0] if isinstance(bounds[0], int) else ROWS
            indices = self.wrap(self.builder.create_iota(length), bounds)
            return self.astype(indices, dtype or self.builder.dtype)
        return self.asarray(np.arange(*bounds), dtype=dtype)

    def linspace(
        self, *bounds: Any, dtype: Any = None, device: None = None, **options: Any
    ) -> Tracer:
        return self.asarray(np.linspace(*bounds, **options), dtype=dtype)

    def broadcast_to(self, x: Tracer, shape: TracerShape) -> Tracer:
        shape = tuple(shape)
        if broadcast_shapes(x.shape, shape) != shape:
            raise ValueError(f"Shape {x.shape} does not broadcast to {shape}.")
        if x.shape == shape:
            return x
        if BATCH in shape[1:]:
            raise TypeError(
                f"In a compiled function, the batch axis must be axis 0, but shape is {shape}."
            )
        return self.wrap(self.builder.copy(x.node, get_node_shape(shape)), shape)

    def full(self, shape: Any, fill_value: Any, **options: Any) -> Tracer:
        shape = shape if isinstance(shape, tuple | list) else (shape,)
        return self.broadcast_to(self.asarray(fill_value, **options), shape)

    def zeros(self, shape: Any, **options: Any) -> Tracer:
        return self.full(shape, 0, **options)

    def ones(self, shape: Any, **options: Any) -> Tracer:
        return self.full(shape, 1, **options)

    def full_like(
        self, x: Tracer, fill_value: Any, *, dtype: Any = None, device: None = None
    ) -> Tracer:
        return self.full(x.shape, fill_value, dtype=dtype or x.dtype)

    def zeros_like(self, x: Tracer, **options: Any) -> Tracer:
        return self.full_like(x, 0, **options)

    def ones_like(self, x: Tracer, **options: Any) -> Tracer:
        return self.full_like(x, 1, **options)

    def matrix_transpose(self, x: Tracer) -> Tracer:
        if x.ndim != 2:
            raise ValueError(f"Only a matrix can be transposed, not an array of shape {x.shape}.")
        return self.wrap(self.builder.transpose(x.node), x.shape[::-1])

    def reshape(self, x: Tracer, shape: TracerShape) -> Tracer:
        """Add or remove axes of length 1. No other reshape can be compiled."""
        non_unit_lengths = [length for length in x.shape if length != 1]
        inferred_length: int | BatchSize = 1
        for length in non_unit_lengths:
            if non_unit_lengths.count(length) > shape.count(length):
                inferred_length = length
                break
        shape = tuple(inferred_length if length == -1 else length for length in shape)
        if [length for length in shape if length != 1] != non_unit_lengths:
            raise TypeError(
                f"A compiled function cannot reshape {x.shape} to {shape}. It can only add or "
                "remove axes of length 1."
            )
        return self._wrap_reshaped(x.node, shape)

    def expand_dims(self, x: Tracer, axis: int = 0) -> Tracer:
        axis %= x.ndim + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Tracer, axis: int) -> Tracer:
        axis %= x.ndim
        return self.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])

    def matmul(self, x: Any, y: Any) -> Tracer:
        x, y = (self.asarray(operand, dtype=self.builder.dtype) for operand in (x, y))
        if not x.ndim or not y.ndim or x.shape[-1] != y.shape[0]:
            raise ValueError(f"Shapes {x.shape} and {y.shape} are incompatible for matmul.")
        if x.shape[:-1] == y.shape[1:] == (BATCH,):
            raise TypeError(
                f"The product of shapes {x.shape} and {y.shape} has two batch axes, "
                "which a compiled function does not support."
            )
        left = x if x.ndim == 2 else self.expand_dims(x, 0)
        right = y if y.ndim == 2 else self.expand_dims(y, 1)
        product = self.builder.matmul(left.node, right.node)
        return self._wrap_reshaped(product, x.shape[:-1] + y.shape[1:])

    def sum(self, x: Tracer, **options: Any) -> Tracer:
        return self._reduce_axes("add", x, **options)

    def max(self, x: Tracer, **options: Any) -> Tracer:
        return self._reduce_axes("maximum", x, **options)

    def min(self, x: Tracer, **options: Any) -> Tracer:
        return self._reduce_axes("minimum", x, **options)

    def any(self, x: Tracer, **options: Any) -> Tracer:
        return self.max(x != 0, **options) > 0

    def all(self, x: Tracer, **options: Any) -> Tracer:
        return self.min(x != 0, **options) > 0

    def mean(self, x: Tracer, *, axis: Axis = None, **options: Any) -> Tracer:
        return self.sum(x, axis=axis, **options) / self._count_elements(x, axis)

    def var(self, x: Tracer, *, axis: Axis = None, correction: float = 0, **options: Any) -> Tracer:
        squares = self.square(x - self.mean(x, axis=axis, keepdims=True))
        return self.sum(squares, axis=axis, **options) / (
            self._count_elements(x, axis) - correction
        )

    def std(self, x: Tracer, **options: Any) -> Tracer:
        return self.sqrt(self.var(x, **options))

    def vecdot(self, x: Any, y: Any, *, axis: int = -1) -> Tracer:
        return self.sum(self.multiply(x, y), axis=axis)

    def take_along_axis(self, x: Any, indices: Tracer, *, axis: int = -1) -> Tracer:
        x = self.asarray(x, dtype=self.builder.dtype)
        is_table = x.ndim == 2 and axis in (0, -2) and BATCH not in x.shape
        if not (is_table and indices.ndim == 2 and indices.shape[0] is BATCH):
            raise TypeError(
                "A compiled function can take only from axis 0 of a matrix of static shape, with "
                f"indices for each row of the batch, but axis is {axis} and the shapes are "
                f"{x.shape} and {indices.shape}."
            )
        if indices.dtype != "uint32":
            raise TypeError(f"indices must be uint32, not {indices.dtype}. Use xp.astype.")
        shape = (BATCH, x.shape[1])
        if x.shape[0] == 1:
            return self.broadcast_to(x, shape)
        return self.wrap(self.builder.gather(x.node, self.broadcast_to(indices, shape).node), shape)

    def scatter_add_rows(self, indices: Tracer, updates: Tracer, length: int) -> Tracer:
        """Implement `hadamard.utils.scatter.scatter_add`."""
        if length == 1:
            return self.sum(updates, axis=0, keepdims=True)
        node = self.builder.scatter_add(indices.node, updates.node, length)
        return self.wrap(node, (length, updates.shape[1]))

    def gather_sparse_rows(self, indices: Tracer, values: Tracer, table: Tracer) -> Tracer:
        """Implement `hadamard.utils.sparse.multiply_sparse`."""
        operands, width = (indices.node, values.node, table.node), table.node.shape[1]
        node = self.builder.create_node(SparseGather, operands, (ROWS, width), table.dtype)
        return self.wrap(node, (BATCH, width))

    def scatter_sparse_rows(
        self, indices: Tracer, values: Tracer, rows: Tracer, length: int
    ) -> Tracer:
        """Implement `hadamard.utils.sparse.multiply_sparse_transposed`."""
        operands, shape = (indices.node, values.node, rows.node), (length, rows.node.shape[1])
        return self.wrap(
            self.builder.create_node(SparseScatter, operands, shape, rows.dtype), shape
        )

    def subscript(self, x: Tracer, index: Any) -> Tracer:
        """Return `x[index]`. `index` can add axes, and select columns with an int or a slice."""
        items = expand_ellipsis(index, x.ndim)
        axis_indices = [item for item in items if item is not None]
        if not _selects_only_columns(axis_indices, x.shape):
            raise TypeError("A compiled function can index only columns, as in `a[:, 0]`.")
        if axis_indices and axis_indices[-1] != slice(None):
            columns = np.arange(x.node.shape[1])[axis_indices[-1]]
            x = self._take_columns(x, np.atleast_1d(columns))
        input_lengths = iter(x.shape)
        shape = []
        for item in items:
            length = 1 if item is None else next(input_lengths)
            if not isinstance(item, int):
                shape.append(length)
        return self.reshape(x, tuple(shape))

    def concat(self, arrays: Sequence[Tracer], *, axis: int = 0) -> Tracer:
        if any(axis % x.ndim != x.ndim - 1 or x.shape[-1] is BATCH for x in arrays):
            raise TypeError(
                f"A compiled function can concatenate only columns (axis=-1), but axis is {axis} "
                f"and the shapes are {[x.shape for x in arrays]}."
            )
        widths = [x.node.shape[1] for x in arrays]
        total_width = sum(widths)
        column_indices = self.arange(total_width)
        result = self.asarray(0.0)
        offset = 0
        for x, width in zip(arrays, widths, strict=True):
            shifted = x if x.shape[-1] == 1 else x @ np.eye(width, total_width, offset)
            result = self.where(column_indices >= offset, shifted, result)
            offset += width
        return result

    def stack(self, arrays: Sequence[Tracer], *, axis: int = 0) -> Tracer:
        return self.concat([self.expand_dims(x, axis) for x in arrays], axis=axis)

    def _take_columns(self, x: Tracer, columns: Any) -> Tracer:
        width = x.node.shape[1]
        if len(columns) == 1:
            masked = self.where(self.arange(width) == int(columns[0]), x, 0.0)
            return self.sum(masked, axis=-1, keepdims=True)
        selection_matrix = np.arange(width)[:, None] == columns
        # Mask first: a NaN in an unselected column would propagate through the matrix product.
        masked = self.where(selection_matrix.any(axis=1), x, 0.0)
        return masked @ selection_matrix

    def _count_elements(self, x: Tracer, axis: Axis) -> Tracer:
        lengths = [self.asarray(x.shape[index]) for index in _normalize_axes(x, axis)]
        if not lengths:
            return self.asarray(1)
        return math.prod(lengths[1:], start=lengths[0])

    def _reduce_axes(
        self, operation: str, x: Tracer, *, axis: Axis = None, keepdims: builtins.bool = False
    ) -> Tracer:
        axes = _normalize_axes(x, axis)
        node = self.astype(x, self.builder.dtype).node
        if len(axes) == x.ndim:
            node = self.builder.reduce(operation, get_base_node(node), 1)
            node = self.builder.reduce(operation, node, 0)
        elif axes:
            node = self.builder.reduce(operation, node, axes[0])
        if keepdims:
            shape = [1 if index in axes else length for index, length in enumerate(x.shape)]
        else:
            shape = [length for index, length in enumerate(x.shape) if index not in axes]
        return self._wrap_reshaped(node, tuple(shape))

    def _wrap_reshaped(self, node: Node, shape: TracerShape) -> Tracer:
        """Wrap `node` as an array of `shape`. Adding or removing an axis can transpose a vector."""
        if node.shape != get_node_shape(shape):
            node = self.builder.transpose(node)
        return self.wrap(node, shape)


def _selects_only_columns(axis_indices: list[Any], shape: TracerShape) -> bool:
    """Return whether `axis_indices` restricts at most the last axis, and not the batch axis."""
    if len(axis_indices) != len(shape):
        return False
    if not all(isinstance(item, int | slice) for item in axis_indices):
        return False
    row_axis_indices = axis_indices if shape[-1:] == (BATCH,) else axis_indices[:-1]
    return all(item == slice(None) for item in row_axis_indices)


def _normalize_axes(x: Tracer, axis: Axis) -> list[int]:
    if axis is None:
        return list(range(x.ndim))
    return list(np.lib.array_utils.normalize_axis_tuple(axis, x.ndim))
