"""`Program`, the interface between the equations, the compiler and the backends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

# The Array API standard defines no base class or protocol for arrays and namespaces.
type Array = Any
type Namespace = Any
type Arrays = Mapping[str, Array]
type Shape = tuple[int, ...]

EMPTY: Arrays = MappingProxyType({})


class Outputs(NamedTuple):
    """The return value of `Program.function` for one batch.

    Attributes
    ----------
    state : mapping of str to array, default: empty
        New values of state entries, which the next batch reads. Each keeps its shape. Entries
        that are omitted are unchanged.
    rows : mapping of str to array, default: empty
        Per-row results. Axis 0 of each array is the batch axis.
    totals : mapping of str to array, default: empty
        Per-batch results, such as the loss. They have no batch axis.
    """

    state: Arrays = EMPTY
    rows: Arrays = EMPTY
    totals: Arrays = EMPTY


# (xp, state, batch, scalars) -> Outputs. Functions that compare equal must compute equal results.
type Function = Callable[[Namespace, Arrays, Arrays, Arrays], Outputs]


class Field(NamedTuple):
    """The name, shape and dtype of one input of a `Program`.

    Attributes
    ----------
    name : str
        The input's key in the `state`, `batch` or `scalars` argument of `Program.function`.
    shape : tuple of int
        The input's shape. For a batch field, it excludes the batch axis. For a scalar, it is `()`.
    dtype : str
        `Program.dtype`, `"uint32"` or `"bool"`.
    """

    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Program:
    """A pure function of one batch, with the shapes and dtypes of its inputs.

    A program is the unit that a backend compiles. It is hashable, so it can be a cache key.

    Parameters
    ----------
    function : callable
        `function(xp, state, batch, scalars)` returns `Outputs`. `xp` is an Array API namespace,
        and the other arguments map field names to arrays.
    dtype : {"float32", "float64"}
        The dtype of every floating-point array. The only other dtypes are uint32 and bool.
    state : tuple of Field
        Every entry of the state, in order, including those that `function` does not read.
    batch : tuple of Field
        The data arrays from which each batch is gathered.
    scalars : tuple of Field
        The columns of the scalar table, which has one row for each batch. The first must be named
        `"rows"`, and holds the batch size.
    capacity : int
        The maximum batch size.
    weight_field : str, optional
        A field of row weights that `function` accepts, whether or not `batch` lists it. A row of
        weight 0 changes neither the state nor the totals, so a backend may pad a batch with such
        rows.
    is_single_batch : bool, default: False
        Whether every call of the loop has one batch. If not, the state after a sequence of batches
        must be bitwise independent of how they are divided into calls.

    Examples
    --------
    >>> import numpy as np
    >>> def accumulate(xp, state, batch, scalars):
    ...     return Outputs(state={"sum": state["sum"] + xp.sum(batch["x"], axis=0)})
    >>> program = Program(
    ...     accumulate,
    ...     dtype="float64",
    ...     state=(Field("sum", (2,), "float64"),),
    ...     batch=(Field("x", (2,), "float64"),),
    ...     scalars=(Field("rows", (), "float64"),),
    ...     capacity=32,
    ... )
    >>> program.function(np, {"sum": np.zeros(2)}, {"x": np.ones((3, 2))}, {"rows": 3}).state
    {'sum': array([3., 3.])}
    """

    function: Function
    dtype: str
    state: tuple[Field, ...]
    batch: tuple[Field, ...]
    scalars: tuple[Field, ...]
    capacity: int
    weight_field: str | None = None
    is_single_batch: bool = False
