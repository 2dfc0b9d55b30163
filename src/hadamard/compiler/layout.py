"""The storage layout of a graph's state and totals.

A matrix is stored transposed, so that `x @ matrix.mT` reads contiguous rows. A matrix with one row
is not transposed: every vector of static length is stored with shape (1, n).
"""

from hadamard.compiler.graph import Shape2D
from hadamard.program import Array, Shape


def is_transposed(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] > 1


def get_storage_shape(shape: Shape) -> Shape2D:
    row_count, column_count = (1, 1, *shape)[-2:]
    return (column_count, row_count) if is_transposed(shape) else (row_count, column_count)


def to_storage_layout(array: Array) -> Array:
    """Return a two-dimensional view of the NumPy array `array`, in the storage layout."""
    return array.T if is_transposed(array.shape) else array.reshape(get_storage_shape(array.shape))


def from_storage_layout(array: Array, shape: Shape) -> Array:
    """Invert `to_storage_layout` on the last two axes of `array`, giving them `shape`."""
    return array.mT if is_transposed(shape) else array.reshape(array.shape[:-2] + shape)
