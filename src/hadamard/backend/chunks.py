"""The arguments and the result of one call of a compiled loop."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hadamard.program import Array, Arrays

# A dict of arrays in a representation that is private to the backend.
type State = Any
# The data rows of a chunk's batches, concatenated: a range, or a contiguous NumPy array of int64
# indices. See also `Backend.evaluates_epoch_orders`.
type RowIndices = range | Array


def to_index_array(row_indices: RowIndices) -> Array:
    """Return `row_indices` as a NumPy array."""
    if type(row_indices) is range:
        return np.arange(row_indices.start, row_indices.stop)
    return row_indices


class Result(NamedTuple):
    """The return value of a loop, which ran a program on consecutive batches.

    Attributes
    ----------
    state : State
        The state after the last batch.
    rows : mapping of str to array
        `Outputs.rows` of every batch, concatenated along axis 0, as the backend's arrays.
    totals : mapping of str to numpy.ndarray
        `Outputs.totals` of every batch, stacked along a new axis 0.
    finite : bool
        Whether every state entry that the program writes is finite after the last batch.
    """

    state: State
    rows: Arrays
    totals: Arrays
    finite: bool


# (state, data, row_indices, scalar_table) -> Result. `Backend.compile` gives the contract.
type Loop = Callable[[State, Sequence[Array], RowIndices, Array], Result]


class Chunk(NamedTuple):
    """A loop, and the arguments of one call of it."""

    loop: Loop
    state: State
    data: Sequence[Array]
    row_indices: RowIndices
    scalar_table: Array


# A training run. It yields each chunk to run, and receives the result through `send`.
type Job = Generator[Chunk, Result, None]
