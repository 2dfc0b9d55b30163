"""The compiled and the eager implementation of `Backend` on JAX."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from hadamard.backend import (
    Backend,
    Combination,
    DirectBackend,
    Job,
    Loop,
    Options,
    Result,
    RowIndices,
    State,
    Transform,
    run_in_lockstep,
)
from hadamard.program import Array, Arrays, Namespace, Program, Shape
from hadamard_jax.data_source import DataSource
from hadamard_jax.devices import choose_devices
from hadamard_jax.kernels import get_kernels
from hadamard_jax.loop import JaxLoop
from hadamard_jax.scopes import (
    check_not_forked,
    enter_backend_scope,
    has_default_settings,
    set_matmul_precision,
)
from hadamard_jax.state import JaxState
from hadamard_jax.vmap import run_chunks


class JaxBackend(Backend):
    name = "jax"

    def __init__(self, options: Options) -> None:
        self.dtype, self.precision = options.dtype, options.precision
        with enter_backend_scope(self.dtype):
            self.devices = choose_devices(options.devices)
            self._sharding = _get_main_memory_sharding(self.devices.primary_device)
        self.max_chunk_multiply_adds = 2e10 if self.devices.is_cpu else 2e12
        self.inference_batch_size = 4096 if self.devices.is_cpu else 65536

    def store(self, values: Arrays) -> State:
        copies = {name: np.array(value) for name, value in values.items()}  # JAX may alias them
        with enter_backend_scope(self.dtype):
            return JaxState(jax.device_put(copies, self.devices.primary_device))

    def fetch(self, state: State, names: Iterable[str]) -> dict[str, Array]:
        with enter_backend_scope(self.dtype):
            return state.fetch(names)

    def copy_state(self, state: State) -> State | None:
        """Share the arrays, which are immutable, if they are on this backend's device."""
        arrays = state.arrays
        return JaxState(arrays) if all(map(self._is_on_primary_device, arrays.values())) else None

    def place(self, array: Array, dtype: str) -> Array:
        return DataSource(array, dtype, self.devices)

    def compile(self, program: Program) -> Loop:
        # JAX compiles each batch size on first use, so `capacity` is excluded from the cache key.
        program = replace(program, capacity=0)
        return JaxLoop(get_kernels(program, self.precision, self.devices))

    def transform_state(self, state: State, names: Sequence[str], function: Transform) -> State:
        with enter_backend_scope(self.dtype), set_matmul_precision("full"):
            changes = _apply_transform(function, dict(state.get_replicated_arrays(self.devices)))
            return state.replace_arrays(changes, self.devices)

    def combine_states(
        self,
        state: State,
        source: State,
        names: Sequence[str],
        count: int,
        function: Combination,
        fraction: float,
    ) -> State:
        with enter_backend_scope(self.dtype):
            arrays = (each.get_replicated_arrays(self.devices) for each in (state, source))
            leading_arrays = ({name: each[name] for name in names[:count]} for each in arrays)
            changes = _combine_arrays(function, *leading_arrays, fraction)
            return state.replace_arrays(changes, self.devices)

    def write_inputs(self, state: State, names: Sequence[str], values: Arrays) -> State:
        if self.devices.is_multi_device:
            return super().write_inputs(state, names, values)
        return JaxState({**state.arrays, **values})  # a jitted call transfers them fastest

    def record_native_function(
        self, function: Callable[..., Array], widths: Sequence[int]
    ) -> Callable[..., Array]:
        """Trace `function` on one row and vmap it over the batch, as a jaxpr has static shapes."""
        with enter_backend_scope(self.dtype), set_matmul_precision(self.precision):
            example_rows = [np.zeros((1, width) if width else (), self.dtype) for width in widths]
            compute_row = jaxpr_as_fun(jax.make_jaxpr(partial(function, jnp))(*example_rows))

        def replay_trace(xp: Namespace, *arrays: Array) -> Array:
            compute_rows = jax.vmap(compute_row, tuple(0 if width else None for width in widths))
            [result] = compute_rows(*(array[:, None] if array.ndim else array for array in arrays))
            if result.ndim == 1:  # the function returned a scalar
                return jnp.broadcast_to(result[:, None], arrays[0].shape)
            return result[:, 0]

        return replay_trace

    def is_native_array(self, array: object) -> bool:
        return self._can_stay_on_device(array) and self._is_on_primary_device(array)

    def can_import(self, value: object) -> bool:
        return self._can_stay_on_device(value) and not self._is_on_primary_device(value)

    def import_array(self, value: Any) -> Array:
        # Given a bare device, `device_put` keeps the memory kind and the explicit mesh axes.
        return jax.device_put(value, self._sharding)

    def allocate_rows(self, shape: Shape, like: Array) -> Array | None:
        if isinstance(like, np.ndarray):
            return super().allocate_rows(shape, like)
        return jnp.empty(shape, like.dtype, device=self._sharding)

    def write_rows(self, target: Array, start: int, rows: Array) -> Array:
        if isinstance(target, np.ndarray):
            return super().write_rows(target, start, rows)
        # Without the wait, later chunks would be dispatched and allocated while this one is alive.
        return _update_rows(target, start, rows).block_until_ready()

    def to_numpy(self, array: Array) -> Array:
        return array if type(array) is np.ndarray else np.array(array)

    def run_job_batch(self, jobs: Sequence[Job]) -> None:
        if self.devices.is_multi_device:  # each network already uses all the devices
            super().run_job_batch(jobs)
        else:
            run_in_lockstep(jobs, run_chunks)

    @property
    def is_primary_process(self) -> bool:
        return not self.devices.is_multi_process or jax.process_index() == 0

    def _can_stay_on_device(self, array: object) -> bool:
        if (
            type(array) is np.ndarray
            or not isinstance(array, jax.Array)
            or self.devices.is_multi_device
        ):
            return False
        check_not_forked()
        # Outside the backend, the library processes inputs and results with the caller's settings.
        if not has_default_settings():
            return False
        return jax.enable_x64.value or (self.dtype == "float32" and array.dtype.itemsize <= 4)

    def _is_on_primary_device(self, array: Any) -> bool:
        return getattr(array, "sharding", None) == self._sharding  # a tracer has no sharding


@cache
def _get_main_memory_sharding(device: Any) -> Any:
    """Return the sharding of every native array."""
    return jax.device_put(0, device).sharding


@partial(jax.jit, donate_argnums=0)
def _update_rows(target: Array, start: int, rows: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(target, rows, start, axis=0)


@partial(jax.jit, static_argnums=0)
def _apply_transform(function: Transform, arrays: Arrays) -> Arrays:
    return function(jnp, arrays)


@partial(jax.jit, static_argnums=0)
def _combine_arrays(
    function: Combination, arrays: Arrays, source: Arrays, fraction: Array
) -> Arrays:
    return {name: function(jnp, array, source[name], fraction) for name, array in arrays.items()}


class EagerBackend(DirectBackend):
    """`jit=False`: the equations call `jax.numpy` one operation at a time."""

    def __init__(self, options: Options) -> None:
        with enter_backend_scope(options.dtype):
            super().__init__(jnp, "jax")
            self.options, self.devices = options, choose_devices(options.devices)
        if self.devices.is_multi_device:
            raise ValueError(
                f"jit=False supports one device, but devices has {len(self.devices.jax_devices)}. "
                "Pass devices=None or jit=True."
            )

    @contextmanager
    def _enter_scope(self) -> Iterator[None]:
        with (
            enter_backend_scope(self.options.dtype),
            set_matmul_precision(self.options.precision),
            jax.default_device(self.devices.primary_device),
        ):
            yield

    def store(self, values: Arrays) -> State:
        with self._enter_scope():
            return super().store(values)

    def transform_state(self, state: State, names: Sequence[str], function: Transform) -> State:
        with self._enter_scope():
            return super().transform_state(state, names, function)

    def place(self, array: Array, dtype: str) -> Array | None:
        with self._enter_scope():
            return super().place(array, dtype)

    def to_numpy(self, array: Array) -> Array:
        with enter_backend_scope(self.options.dtype):
            return np.array(array)

    def compile(self, program: Program) -> Loop:
        direct_loop = super().compile(program)

        def run_loop(
            state: State, data: Sequence[Array], row_indices: RowIndices, scalar_table: Array
        ) -> Result:
            with self._enter_scope():
                result = direct_loop(state, data, row_indices, scalar_table)
                return result._replace(rows=jax.tree.map(np.array, result.rows))

        return run_loop
