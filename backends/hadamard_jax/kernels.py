"""A program under `jax.jit`: for one batch, for a block of batches, and for many networks."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hadamard.program import Array, Arrays, Outputs, Program, Shape
from hadamard_jax.analysis import analyze_program
from hadamard_jax.data_source import DataSource, DeferredGather
from hadamard_jax.devices import Devices
from hadamard_jax.scopes import enter_backend_scope, set_matmul_precision

# The scalar table in the program's dtype, and its uint32 columns, which float32 cannot represent.
# This and the results of the jitted functions are plain tuples, because constructing a NamedTuple
# would add a Python call to each step.
type Scalars = tuple[Array, Array | None]
# For each batch field, the data of consecutive steps.
type Block = Sequence[Array | DeferredGather]

_MAX_PADDED_ROWS = 1 << 16
_MAX_STEPS_PER_BLOCK = 1024
_CPU_BLOCK_BYTES = 4 << 20  # fits in cache
_ACCELERATOR_BLOCK_BYTES = 64 << 20
# Steps in one `lax.scan`. A GPU synchronizes with the host at each iteration of a loop with a
# dynamic trip count, so there the body of that loop is a scan of static length.
_CPU_SCAN_LENGTH = 1
_ACCELERATOR_SCAN_LENGTH = 16
_SCAN_UNROLL = 4


class _LoopCarry(NamedTuple):
    written_state: Arrays
    totals: Arrays  # axis 0 is the step


class Kernels:
    """The jitted functions `run_step`, `run_steps` and `run_vmapped_steps` of one program."""

    def __init__(self, program: Program, precision: str, devices: Devices) -> None:
        self.program = program
        self.precision = precision
        with enter_backend_scope(program.dtype):
            self.info = analyze_program(program)
        # A read-only program runs on one device.
        self.devices = devices if self.info.written_names else Devices((devices.primary_device,))
        self._scan_length = _CPU_SCAN_LENGTH if devices.is_cpu else _ACCELERATOR_SCAN_LENGTH
        self._block_bytes = _CPU_BLOCK_BYTES if devices.is_cpu else _ACCELERATOR_BLOCK_BYTES
        self._integer_columns = [
            column for column, field in enumerate(program.scalars) if field.dtype == "uint32"
        ]
        state_elements = sum(math.prod(field.shape) for field in program.state)
        self._state_bytes = state_elements * np.dtype(program.dtype).itemsize
        options: dict[str, Any] = {"static_argnums": 0}
        if devices.is_cpu:  # by default, XLA uses 256-bit vectors even with AVX-512
            options["compiler_options"] = {"xla_cpu_prefer_vector_width": 512}
        elif self.info.has_scatter:  # by default, a GPU adds its terms in a varying order
            options["compiler_options"] = {"xla_gpu_exclude_nondeterministic_ops": True}
        if self.devices.is_multi_device:
            options["out_shardings"] = self.devices.replicated_sharding
        self.run_step = jax.jit(self._run_step, **options)
        self.run_steps = jax.jit(self._run_steps, donate_argnums=1, **options)
        self.run_vmapped_steps = jax.jit(self._run_vmapped_steps, donate_argnums=1, **options)

    def can_pad(self, batch_size: int) -> bool:
        """Return whether `run_step` ignores any rows after the scalar "rows"."""
        ignores_padding = bool(self.program.weight_field) or not self.info.reduces_batch
        is_small = batch_size <= _MAX_PADDED_ROWS
        return ignores_padding and is_small and not self.devices.is_multi_device

    def convert_scalars(self, scalar_table: Array) -> Scalars:
        integers = None
        if self._integer_columns:
            integers = scalar_table[..., self._integer_columns].astype(np.uint32)
        # A learning rate that overflows float32 is reported as a divergence.
        with np.errstate(over="ignore"):
            return scalar_table.astype(self.program.dtype), integers

    def get_steps_per_block(
        self, batch_size: int, data: Sequence[DataSource], network_count: int = 1
    ) -> int:
        """Return the number of batches in a block, which amortizes one pass over the state."""
        available_bytes = max(self._block_bytes // network_count, self._state_bytes)
        batch_bytes = batch_size * sum(source.get_bytes_per_row() for source in data)
        return max(1, min(_MAX_STEPS_PER_BLOCK, available_bytes // batch_bytes))

    def _call_function(
        self,
        batch_size: int,
        state: Arrays,
        batch: Sequence[Array],
        scalars: Scalars,
        may_be_padded: bool = False,
    ) -> Outputs:
        if self.devices.is_multi_device:  # remove the padding rows that made the shards equal
            batch = [array[:batch_size] for array in batch]
            sharding = self.devices.get_batch_sharding(0)
            batch = lax.with_sharding_constraint(batch, sharding)  # type: ignore[no-untyped-call]
        floats, integers = scalars
        fields = self.program.scalars
        named_scalars = {field.name: floats[column] for column, field in enumerate(fields)}
        if integers is not None:
            for index, column in enumerate(self._integer_columns):
                named_scalars[fields[column].name] = integers[index]
        # Data on the device is converted one batch at a time, to avoid a full copy.
        named_batch = {
            field.name: array.astype(field.dtype)
            for field, array in zip(self.program.batch, batch, strict=True)
        }
        if may_be_padded and (name := self.program.weight_field):
            is_valid = jnp.arange(batch_size) < named_scalars["rows"]
            weights = jnp.where(is_valid, named_batch.get(name, 1), 0)
            named_batch[name] = weights.astype(self.program.dtype)
        with set_matmul_precision(self.precision):
            outputs = self.program.function(jnp, state, named_batch, named_scalars)
        # A user's function may have promoted the state to a wider dtype.
        written_state = {
            name: array.astype(self.program.dtype) for name, array in outputs.state.items()
        }
        return Outputs(written_state, dict(outputs.rows), dict(outputs.totals))

    def _run_step(
        self, batch_size: int, state: Arrays, batch: Sequence[Array], scalars: Scalars
    ) -> tuple[Arrays, Arrays, Arrays, Array | None]:
        """Run one batch. Return the written state, the rows, the totals and a finiteness flag.

        `state` is not donated, so the caller does not need to copy it.
        """
        outputs = self._call_function(batch_size, state, batch, scalars, self.can_pad(batch_size))
        is_finite = _is_all_finite(outputs.state) if outputs.state else None
        return outputs.state, outputs.rows, outputs.totals, is_finite

    def _run_steps(
        self,
        batch_size: int,
        written_state: Arrays,
        read_only_state: Arrays,
        block: Block,
        scalars: Scalars,
        step_count: Array,
    ) -> tuple[Arrays, Arrays, Array]:
        """Run the first `step_count` batches of `block`. `written_state` is donated.

        Return the written state, the totals of each step and a finiteness flag.
        """
        scan_length = self._scan_length

        def run_step(step: Array, carry: _LoopCarry) -> _LoopCarry:
            indexing: dict[str, Any] = {"index": step, "axis": 0, "allow_negative_indices": False}
            load_step = partial(lax.dynamic_index_in_dim, keepdims=False, **indexing)
            store_step = partial(lax.dynamic_update_index_in_dim, **indexing)
            batch = []
            for field_block, field in zip(block, self.program.batch, strict=True):
                if isinstance(field_block, DeferredGather):
                    gather = field_block._replace(row_offsets=load_step(field_block.row_offsets))
                    batch.append(gather.gather_rows(field.shape))
                else:
                    batch.append(load_step(field_block))
            state = {**carry.written_state, **read_only_state}
            step_scalars = jax.tree.map(load_step, scalars)
            outputs = self._call_function(batch_size, state, batch, step_scalars)
            return _LoopCarry(outputs.state, jax.tree.map(store_step, carry.totals, outputs.totals))

        def run_scan_step(carry: _LoopCarry, step: Array) -> tuple[_LoopCarry, None]:
            return run_step(step, carry), None

        def run_scan(iteration: Array, carry: _LoopCarry) -> _LoopCarry:
            steps = iteration * scan_length + jnp.arange(scan_length, dtype=iteration.dtype)
            carry, _ = lax.scan(run_scan_step, carry, steps, unroll=_SCAN_UNROLL)
            return carry

        floats, _ = scalars
        steps_per_block = floats.shape[0]
        totals = {
            name: jnp.zeros((steps_per_block, *total.shape), total.dtype)
            for name, total in self.info.abstract_totals.items()
        }
        carry = _LoopCarry(written_state, totals)
        first_step = jnp.zeros_like(step_count)
        if scan_length > 1:
            carry = lax.fori_loop(first_step, step_count // scan_length, run_scan, carry)
            first_step = step_count - step_count % scan_length
        carry = lax.fori_loop(first_step, step_count, run_step, carry)
        return carry.written_state, carry.totals, _is_all_finite(carry.written_state)

    def _run_vmapped_steps(
        self,
        batch_size: int,
        written_state: Arrays,
        read_only_state: Arrays,
        block: Block,
        scalars: Scalars,
        step_count: Array,
    ) -> tuple[Arrays, Arrays, Array]:
        """Map `_run_steps` over networks: axis 0 of the states, axis 1 of `block` and `scalars`.

        `step_count` is a scalar, or a vector with an element for each network.
        """
        block_axes = [
            DeferredGather(array=None, row_offsets=1)
            if isinstance(field_block, DeferredGather)
            else 1
            for field_block in block
        ]
        step_count_axis = 0 if step_count.ndim else None
        run_steps = jax.vmap(
            partial(self._run_steps, batch_size), in_axes=(0, 0, block_axes, 1, step_count_axis)
        )
        return run_steps(written_state, read_only_state, block, scalars, step_count)


# Networks with equal programs share their compiled functions.
get_kernels = lru_cache(maxsize=128)(Kernels)


def _is_all_finite(arrays: Arrays) -> Array:
    """XLA runs each reduction as a separate kernel, so arrays of one shape share one."""
    masks: dict[Shape, Array] = {}
    for array in arrays.values():
        masks[array.shape] = masks.get(array.shape, True) & jnp.isfinite(array)
    return jnp.all(jnp.array([jnp.all(mask) for mask in masks.values()]))
