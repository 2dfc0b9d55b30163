"""Runs one chunk of each of many networks under `jax.vmap`, with states stacked along axis 0."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from hadamard.backend import Chunk, Result, run_chunk, run_in_groups
from hadamard.program import Array, Arrays
from hadamard_jax.data_source import DataSource, DeferredGather
from hadamard_jax.kernels import Kernels
from hadamard_jax.loop import BatchGroup, concatenate_outputs, group_batches
from hadamard_jax.scopes import enter_backend_scope
from hadamard_jax.state import JaxState, copy_arrays

_get_chunk_kernels = attrgetter("loop.kernels")


class StackedState:
    """The states of several networks. Axis 0 of each array is the network."""

    def __init__(self, arrays: Arrays, dtype: str) -> None:
        self.arrays = arrays
        self.dtype = dtype
        self.views: WeakSet[StateView] = WeakSet()


class StateView(JaxState):
    """One network's state within a `StackedState`. Its arrays are copied out on first access."""

    def __init__(self, stacked_state: StackedState, index: int) -> None:
        super().__init__({})
        self.stacked_state: StackedState | None = stacked_state
        self.index = index
        stacked_state.views.add(self)

    @property
    def arrays(self) -> Arrays:
        stacked_state = self.stacked_state
        if stacked_state and not self._arrays:
            with enter_backend_scope(stacked_state.dtype):
                self._arrays = _take_networks(stacked_state.arrays, np.int32(self.index))
        return self._arrays

    def detach_state(self) -> None:
        """Copy the arrays out, so that a finished network does not keep the stacked state alive."""
        self._arrays = self.arrays
        self.stacked_state = None


def run_chunks(chunks: list[Chunk]) -> list[Result]:
    """Run `chunks`, whose loops are `JaxLoop`s. Those that share their kernels run vmapped."""
    return run_in_groups(chunks, _get_chunk_kernels, _run_chunk_group)


def _run_chunk_group(chunks: list[Chunk]) -> list[Result]:
    if len(chunks) == 1:
        return [run_chunk(chunks[0])]
    kernels: Kernels = _get_chunk_kernels(chunks[0])
    with enter_backend_scope(kernels.program.dtype):
        return _run_vmapped(kernels, chunks)


def _run_vmapped(kernels: Kernels, chunks: Sequence[Chunk]) -> list[Result]:
    read_only_state = _stack_states([chunk.state for chunk in chunks], kernels)
    stack_size = _get_stack_size(read_only_state)  # at least `len(chunks)`
    written_state = {name: read_only_state.pop(name) for name in kernels.info.written_names}
    data = [chunks[index % len(chunks)].data for index in range(stack_size)]
    scalar_count = len(kernels.program.scalars)
    queues = [group_batches(chunk.row_indices, chunk.scalar_table) for chunk in chunks]
    block_totals: list[Arrays] = []
    step_masks: list[Array] = []
    while any(queues):
        # The longest queue sets the batch size, so full batches run before final partial ones. A
        # network whose next batch has another size runs 0 steps in this iteration.
        batch_size = max(queues, key=len)[0].batch_size
        groups = [
            queue.pop(0) if queue and queue[0].batch_size == batch_size else None
            for queue in queues
        ]
        max_steps = max(len(group.scalar_table) for group in groups if group)
        steps_per_block = kernels.get_steps_per_block(batch_size, data[0], stack_size)
        for first_step in range(0, max_steps, steps_per_block):
            block_groups = [
                group.slice_steps(first_step, steps_per_block) if group else None
                for group in groups
            ]
            block_groups += [block_groups[0]] * (stack_size - len(block_groups))
            step_counts = [len(group.scalar_table) if group else 0 for group in block_groups]
            indices, scalar_table = _stack_batches(
                block_groups, batch_size, steps_per_block, scalar_count
            )
            block = [
                _gather_stacked_block(sources, indices, steps_per_block)
                for sources in zip(*data, strict=True)
            ]
            # With a scalar step count, no step needs a select between the old and the new state.
            is_uniform = len(set(step_counts)) == 1
            written_state, totals, is_finite = kernels.run_vmapped_steps(
                batch_size,
                written_state,
                read_only_state,
                block,
                kernels.convert_scalars(scalar_table),
                np.array(step_counts[0] if is_uniform else step_counts, np.int32),
            )
            # Wait for the previous block, so that gathering runs at most one block ahead.
            jax.block_until_ready(block_totals[-1:])  # type: ignore[no-untyped-call]
            block_totals.append(totals)
            step_masks.append(np.arange(steps_per_block) < np.array(step_counts)[:, None])

    stacked_state = StackedState({**read_only_state, **written_state}, kernels.program.dtype)
    is_finite = np.asarray(is_finite)
    step_mask = np.concatenate(step_masks, axis=1)
    padded_totals = concatenate_outputs(block_totals, axis=1)
    results = []
    for index in range(len(chunks)):
        totals = {name: total[index][step_mask[index]] for name, total in padded_totals.items()}
        results.append(Result(StateView(stacked_state, index), {}, totals, bool(is_finite[index])))
    return results


def _stack_states(states: Sequence[JaxState], kernels: Kernels) -> dict[str, Array]:
    """Return a stacked copy of `states`, possibly padded with copies of the first."""
    views = [state for state in states if isinstance(state, StateView)]
    stacked_state = views[0].stacked_state if len(views) == len(states) else None
    if stacked_state is None or any(view.stacked_state is not stacked_state for view in views):
        # Stack on the host, because a jitted function with this many arguments is slow to compile.
        arrays = {}
        for field in kernels.program.state:
            arrays[field.name] = np.stack([state.arrays[field.name] for state in states])
        return dict(copy_arrays(jax.device_put(arrays, kernels.devices.primary_device)))
    for view in set(stacked_state.views).difference(views):
        view.detach_state()
    # Each stack size needs a compilation, so shrink only when half of the networks have finished.
    padding_count = _get_stack_size(stacked_state.arrays) - len(views)
    if padding_count < len(views):
        views += [views[0]] * padding_count
    return _take_networks(stacked_state.arrays, np.array([view.index for view in views], np.int32))


def _stack_batches(
    groups: Sequence[BatchGroup | None], batch_size: int, steps_per_block: int, scalar_count: int
) -> tuple[Array, Array]:
    """Return row indices with axes (step, network, row), and scalars (step, network, column)."""
    max_steps = max(len(group.scalar_table) for group in groups if group)
    indices = np.zeros((max_steps, len(groups), batch_size), np.int64)
    scalar_table = np.zeros((steps_per_block, len(groups), scalar_count))
    for network_index, group in enumerate(groups):
        if group:
            step_count = len(group.scalar_table)
            indices[:step_count, network_index] = group.get_index_matrix()
            scalar_table[:step_count, network_index] = group.scalar_table
    return indices, scalar_table


def _gather_stacked_block(
    sources: Sequence[DataSource], indices: Array, steps_per_block: int
) -> Array | DeferredGather:
    """Return the block of one batch field, given each network's source. Axis 1 is the network."""
    if all(source is sources[0] for source in sources):
        return sources[0].gather_or_defer_block(indices, steps_per_block)
    blocks = [
        source.gather_block(indices[:, network_index], steps_per_block)
        for network_index, source in enumerate(sources)
    ]
    xp = np if isinstance(blocks[0], np.ndarray) else jnp
    return xp.stack(blocks, axis=1)


def _get_stack_size(arrays: Arrays) -> int:
    return next(iter(arrays.values())).shape[0]


@jax.jit
def _take_networks(arrays: Arrays, indices: Array) -> Any:
    return {name: jnp.take(array, indices, axis=0, mode="clip") for name, array in arrays.items()}
