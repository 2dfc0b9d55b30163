"""Runs one network's chunk: a fit's batches of equal size in blocks, and others one by one."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hadamard.backend import Result, RowIndices, to_index_array
from hadamard.program import Array, Arrays
from hadamard.utils.indexing import round_up
from hadamard_jax.data_source import DataSource
from hadamard_jax.kernels import Kernels
from hadamard_jax.scopes import enter_backend_scope
from hadamard_jax.state import JaxState, copy_arrays


class BatchGroup(NamedTuple):
    """Consecutive batches of equal size."""

    batch_size: int
    row_indices: RowIndices
    scalar_table: Array

    def slice_steps(self, first_step: int, max_steps: int) -> "BatchGroup":
        stop_step = first_step + max_steps
        row_indices = self.row_indices[first_step * self.batch_size : stop_step * self.batch_size]
        return BatchGroup(self.batch_size, row_indices, self.scalar_table[first_step:stop_step])

    def get_index_matrix(self) -> Array:
        """Return the row indices as an array of shape (step count, batch size)."""
        return to_index_array(self.row_indices).reshape(len(self.scalar_table), self.batch_size)


def group_batches(row_indices: RowIndices, scalar_table: Array) -> list[BatchGroup]:
    """Split a chunk at each change of batch size."""
    if len(scalar_table) == 1:  # the fast path of `step`, and of `predict` on one batch
        return [BatchGroup(len(row_indices), row_indices, scalar_table)]
    groups = []
    first_step = first_row = 0
    for size, steps in groupby(scalar_table[:, 0].tolist()):
        batch_size = int(size)
        step_count = len(list(steps))
        stop_step = first_step + step_count
        stop_row = first_row + step_count * batch_size
        group_indices = row_indices[first_row:stop_row]
        groups.append(BatchGroup(batch_size, group_indices, scalar_table[first_step:stop_step]))
        first_step, first_row = stop_step, stop_row
    return groups


class JaxLoop:
    """The `Loop` of one program."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.info = kernels.info
        self.devices = kernels.devices
        self._accessed_names = (*self.info.written_names, *self.info.read_only_names)
        # XLA may round differently in a block, so a program that runs in blocks always does.
        self._runs_blocks = bool(self.info.written_names) and not (
            self.info.returns_rows or kernels.program.is_single_batch
        )

    def __call__(
        self,
        state: JaxState,
        data: Sequence[DataSource],
        row_indices: RowIndices,
        scalar_table: Array,
    ) -> Result:
        with enter_backend_scope(self.kernels.program.dtype):
            all_arrays = state.get_replicated_arrays(self.devices)
            if self.devices.is_multi_process:
                self.devices.check_equal_across_processes(
                    "the batches", [to_index_array(row_indices), scalar_table]
                )
            arrays = {name: all_arrays[name] for name in self._accessed_names}
            if self._runs_blocks:  # they donate the written state
                arrays |= copy_arrays({name: arrays[name] for name in self.info.written_names})
            row_outputs: list[Arrays] = []
            total_outputs: list[Arrays] = []
            is_finite = None
            for group in group_batches(row_indices, scalar_table):
                if self._runs_blocks:
                    is_finite = self._run_blocks(arrays, data, group, total_outputs)
                else:
                    is_finite = self._run_batches(arrays, data, group, row_outputs, total_outputs)
            if self.info.written_names:
                written_state = {name: arrays[name] for name in self.info.written_names}
                state = state.replace_arrays(written_state, self.devices)
            rows: Arrays = {}
            if self.info.returns_rows:
                rows = _concatenate_rows(row_outputs, data[0].is_on_host)
            totals = concatenate_outputs(total_outputs)
            return Result(state, rows, totals, is_finite is None or bool(is_finite))

    def _run_batches(
        self,
        arrays: dict[str, Array],
        data: Sequence[DataSource],
        group: BatchGroup,
        row_outputs: list[Arrays],
        total_outputs: list[Arrays],
    ) -> Array | None:
        """Call `run_step` for each batch. Update `arrays`, and append to the two output lists.

        Return whether the written state is finite, or None for a read-only program.
        """
        padded_size = batch_size = group.batch_size
        if self.kernels.can_pad(batch_size) and all(source.is_on_host for source in data):
            padded_size = _get_bucket_size(batch_size)
        pending_outputs = []  # dispatch every step before a transfer waits for the first
        for step, scalar_row in enumerate(group.scalar_table):
            row_indices = group.row_indices[step * batch_size : (step + 1) * batch_size]
            if self.devices.is_multi_device:
                batch = [source.gather_sharded(to_index_array(row_indices)) for source in data]
            else:
                batch = [source.gather_batch(row_indices, padded_size) for source in data]
            written_state, rows, totals, is_finite = self.kernels.run_step(
                padded_size, arrays, batch, self.kernels.convert_scalars(scalar_row)
            )
            arrays.update(written_state)
            pending_outputs.append((rows, totals))
        for rows, totals in pending_outputs:
            if padded_size > batch_size:
                rows = {name: np.asarray(array)[:batch_size] for name, array in rows.items()}
            row_outputs.append(rows)
            total_outputs.append({name: np.asarray(total)[None] for name, total in totals.items()})
        return is_finite

    def _run_blocks(
        self,
        arrays: dict[str, Array],
        data: Sequence[DataSource],
        group: BatchGroup,
        total_outputs: list[Arrays],
    ) -> Array:
        """Call `run_steps` for each block. Update `arrays`, and append to `total_outputs`.

        Return whether the written state is finite.
        """
        kernels = self.kernels
        step_count, scalar_count = group.scalar_table.shape
        steps_per_block = kernels.get_steps_per_block(group.batch_size, data)
        is_sharded = self.devices.is_multi_device
        gather = DataSource.gather_sharded if is_sharded else DataSource.gather_or_defer_block
        written_state = {name: arrays[name] for name in self.info.written_names}
        read_only_state = {name: arrays[name] for name in self.info.read_only_names}
        block_totals: list[Arrays] = []
        for first_step in range(0, step_count, steps_per_block):
            block_group = group.slice_steps(first_step, steps_per_block)
            indices = block_group.get_index_matrix()
            scalar_table = np.zeros((steps_per_block, scalar_count))
            scalar_table[: len(indices)] = block_group.scalar_table
            block = [gather(source, indices, steps_per_block) for source in data]
            written_state, totals, is_finite = kernels.run_steps(
                group.batch_size,
                written_state,
                read_only_state,
                block,
                kernels.convert_scalars(scalar_table),
                np.int32(len(indices)),
            )
            # Wait for the previous block, so that gathering runs at most one block ahead.
            jax.block_until_ready(block_totals[-1:])  # type: ignore[no-untyped-call]
            block_totals.append(totals)
        arrays.update(written_state)
        padded_totals = concatenate_outputs(block_totals)
        total_outputs.append({name: total[:step_count] for name, total in padded_totals.items()})
        return is_finite


def concatenate_outputs(outputs: Sequence[Arrays], axis: int = 0) -> dict[str, Array]:
    """Concatenate the arrays of each name into a new NumPy array."""
    concatenated = {}
    for name in outputs[0]:
        concatenated[name] = np.concatenate([np.asarray(arrays[name]) for arrays in outputs], axis)
    return concatenated


def _concatenate_rows(outputs: Sequence[Arrays], is_on_host: bool) -> Arrays:
    if is_on_host:
        return concatenate_outputs(outputs)
    if len(outputs) == 1:
        return outputs[0]
    concatenated = {}
    for name in outputs[0]:
        concatenated[name] = jnp.concatenate([arrays[name] for arrays in outputs])
    return concatenated


@lru_cache(maxsize=1024)  # a cache hit makes no Python call
def _get_bucket_size(batch_size: int) -> int:
    """Round `batch_size` up to limit recompilation: to a power of 2, or above 64 by at most 25%."""
    power_of_two = 1 << (batch_size - 1).bit_length()
    return power_of_two if power_of_two <= 64 else round_up(batch_size, power_of_two // 8)
