"""`Tracer`, the array type that a function receives during tracing. It has no values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from hadamard.compiler.graph import Node
from hadamard.program import Namespace
from hadamard.utils.operators import NamespaceOperators


class BatchSize:
    """The symbolic batch size in a shape. It is not an int, so arithmetic on it raises."""

    def __repr__(self) -> str:
        return "rows"


BATCH = BatchSize()

type TracerShape = tuple[int | BatchSize, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Tracer(NamespaceOperators):
    """A symbolic array. Each operation on it adds nodes to the graph of `namespace`."""

    namespace: Namespace
    node: Node
    shape: TracerShape

    device = None

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A compiled function's arrays have no `.{name}`. Use the functions of `xp`, as in "
            "`xp.sum(a, axis=1)`, or pass jit=False."
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def _raise_concretization_error(self) -> NoReturn:
        raise TypeError(
            "A compiled function cannot read or modify an array's values. Use `xp.where` instead "
            "of `if` and item assignment, and the functions of `xp` instead of NumPy's."
        )
