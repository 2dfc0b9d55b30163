"""A sparse batch as the input of the first dense layer."""

from dataclasses import dataclass, replace
from typing import Self

from hadamard.program import Array, Arrays, Function, Namespace, Outputs
from hadamard.utils.sparse import multiply_sparse, multiply_sparse_transposed

INDICES_FIELD, VALUES_FIELD = "x.indices", "x.values"  # in place of the field "x"


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """The matrix (X − mean) / std for a sparse X. The scaling is applied to the other operand."""

    xp: Namespace
    indices: Array
    values: Array
    width: int
    mean: Array | None = None
    std: Array | None = None

    def standardize(self, mean: Array, std: Array) -> Self:
        return replace(self, mean=mean, std=std)

    def __matmul__(self, table: Array) -> Array:
        if self.mean is None or self.std is None:
            return multiply_sparse(self.xp, self.indices, self.values, table)
        table = table / self.std[:, None]
        return multiply_sparse(self.xp, self.indices, self.values, table) - self.mean @ table

    def multiply_transposed(self, rows: Array) -> Array:
        """Return `self.mT @ rows`."""
        product = multiply_sparse_transposed(self.xp, self.indices, self.values, rows, self.width)
        if self.mean is None or self.std is None:
            return product
        return (product - self.mean[:, None] * self.xp.sum(rows, axis=0)) / self.std[:, None]


@dataclass(frozen=True)
class SparseInput:
    """Calls `function` with a `SparseBatch` as the field "x"."""

    function: Function
    width: int

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        x = SparseBatch(xp, batch[INDICES_FIELD], batch[VALUES_FIELD], self.width)
        return self.function(xp, state, {**batch, "x": x}, scalars)
