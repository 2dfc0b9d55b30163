"""The `jit=False` backend, which runs a program eagerly on any Array API namespace."""

from collections.abc import Iterable, Sequence
from functools import partial

import array_api_compat
import numpy as np

from hadamard.backend.chunks import Loop, Result, RowIndices, State
from hadamard.backend.protocol import Backend, Transform
from hadamard.program import Array, Arrays, Namespace, Program


class DirectBackend(Backend):
    max_chunk_multiply_adds = 5e8

    def __init__(self, xp: Namespace, name: str) -> None:
        self.xp = array_api_compat.array_namespace(xp.asarray(0))
        self.name = name

    def store(self, values: Arrays) -> State:
        return {name: self.xp.asarray(np.array(value)) for name, value in values.items()}

    def fetch(self, state: State, names: Iterable[str]) -> dict[str, Array]:
        return {name: self.to_numpy(state[name]).copy() for name in names}

    def place(self, array: Array, dtype: str) -> Array | None:
        if self.is_native_array(array):
            return self.xp.astype(array, getattr(self.xp, dtype), copy=False)
        is_compatible = array.dtype == dtype and array.flags.c_contiguous
        return self.xp.asarray(array) if is_compatible else None

    def to_numpy(self, array: Array) -> Array:
        return np.from_dlpack(self.xp.asarray(array), device="cpu")

    def transform_state(self, state: State, names: Sequence[str], function: Transform) -> State:
        return {**state, **function(self.xp, state)}

    def compile(self, program: Program) -> Loop:
        return partial(self._run_loop, program)

    def _run_loop(
        self,
        program: Program,
        state: State,
        data: Sequence[Array],
        row_indices: RowIndices,
        scalar_table: Array,
    ) -> Result:
        xp = self.xp
        start = 0
        batch_rows, batch_totals = [], []
        # `Result.finite` reports divergence, so NumPy's floating-point warnings are redundant.
        with np.errstate(all="ignore"):
            for scalar_row in scalar_table:
                stop = start + int(scalar_row[0])
                indices = xp.asarray(np.asarray(row_indices[start:stop]))
                start = stop
                batch = {
                    field.name: xp.take(array, indices, axis=0)
                    for field, array in zip(program.batch, data, strict=True)
                }
                scalars = {
                    field.name: xp.asarray(np.asarray(value, field.dtype))
                    for field, value in zip(program.scalars, scalar_row, strict=True)
                }
                outputs = program.function(xp, state, batch, scalars)
                state = state | self._downcast_floats(outputs.state, program.dtype)
                batch_rows.append(self._downcast_floats(outputs.rows, program.dtype))
                batch_totals.append(self._downcast_floats(outputs.totals, program.dtype))

        rows, totals = {}, {}
        for name in outputs.rows:
            rows[name] = xp.concat([arrays[name] for arrays in batch_rows])
        for name in outputs.totals:
            totals[name] = self.to_numpy(xp.stack([arrays[name] for arrays in batch_totals]))
        is_finite = all(bool(xp.all(xp.isfinite(state[name]))) for name in outputs.state)
        return Result(state, rows, totals, is_finite)

    def _downcast_floats(self, arrays: Arrays, dtype: str) -> Arrays:
        """Cast float64 arrays to `dtype`. A constant in a user's function can promote them."""
        xp = self.xp
        target_dtype = getattr(xp, dtype)
        return {
            name: xp.astype(array, target_dtype, copy=False) if array.dtype == xp.float64 else array
            for name, array in arrays.items()
        }
