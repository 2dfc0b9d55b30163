"""Adam and SOAP in JAX. An entire run is one jitted call. Shuffling the rows is not timed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from threadpoolctl import threadpool_limits

from bench.accuracy import jax_soap
from bench.accuracy.numpy_model import Parameters
from bench.accuracy.problems import Problem
from bench.accuracy.runs import LEARNING_RATES, Run, measure_best_rate
from bench.implementations.jax_model import Arrays, Model
from bench.timing import find_fastest
from bench.workloads import generate_parameters

type _Carry = tuple[Arrays, Any]  # the parameters and the optimizer's state

_TUNING_STEP_COUNT = 600


class _Variant(NamedTuple):
    """Options that affect only the speed."""

    inputs_first: bool = True
    unroll: int = 1


class _Steps(NamedTuple):
    """The traced inputs of the training steps. Both functions take a step index."""

    count: int
    compute_gradients: Callable[[Arrays, jax.Array], Arrays]
    get_lr: Callable[[jax.Array], jax.Array]


def measure_optimizer(
    problem: Problem, optimizer: str, epoch_counts: Sequence[int], tune: bool
) -> list[Run]:
    """Return the best run for each of `epoch_counts`. `optimizer` is "adam" or "soap"."""
    jax.config.update("jax_enable_x64", problem.workload.dtype == "float64")
    jnp.linalg.qr(jnp.eye(2))  # loads LAPACK, so that the thread limit applies to it
    with threadpool_limits(1, "blas"):  # its threads would spin, and slow down XLA's
        variant = _tune_variant(problem, optimizer) if tune else _Variant()
        runs = []
        for epochs in epoch_counts:
            rng, row_indices = np.random.default_rng(0), np.arange(len(problem.x), dtype=np.int32)
            permutations = rng.permuted(np.tile(row_indices, (epochs, 1)), axis=1)
            train = compile_training(problem, optimizer, permutations, variant)
            runs.append(measure_best_rate(problem, epochs, train))
    return runs


def compile_training(
    problem: Problem, optimizer: str, row_indices: np.ndarray, variant: _Variant | None = None
) -> Callable[[float], Parameters]:
    """Return a function from the initial learning rate to the trained parameters."""
    inputs_first, unroll = variant or _Variant()
    model = Model(problem.workload, inputs_first=inputs_first)
    scan_steps = {"adam": _scan_adam, "soap": _scan_soap}[optimizer]

    def train(
        parameters: Arrays, arrays: Sequence[jax.Array], batches: jax.Array, lr: jax.Array
    ) -> Arrays:
        def compute_gradients(parameters: Arrays, step: jax.Array) -> Arrays:
            batch = (
                array.at[batches[step]].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for array in arrays
            )
            return jax.grad(model.compute_loss)(parameters, *batch)

        rates = lr * (1 + jnp.cos(jnp.pi * jnp.arange(len(batches)) / len(batches))) / 2
        steps = _Steps(len(batches), compute_gradients, lambda step: rates[step])
        return scan_steps(parameters, steps, unroll)

    initial = model.convert_layout(generate_parameters(problem.workload))
    batches = row_indices.reshape(-1, problem.workload.batch_size)
    arguments = jax.block_until_ready(jax.device_put((initial, (problem.x, problem.y), batches)))
    compiled = jax.jit(train).lower(*arguments, LEARNING_RATES[0]).compile()
    return lambda lr: model.convert_layout(compiled(*arguments, lr))


def _tune_variant(problem: Problem, optimizer: str) -> _Variant:
    """Select the faster weight layout, and then the fastest `unroll`."""
    size = _TUNING_STEP_COUNT * problem.workload.batch_size
    row_indices = np.random.default_rng(0).integers(len(problem.x), size=size, dtype=np.int32)
    fastest, calls = _Variant(), {}
    for field_name, values in {"inputs_first": (True, False), "unroll": (2, 4)}.items():
        for variant in (fastest._replace(**{field_name: value}) for value in values):
            train = compile_training(problem, optimizer, row_indices, variant)
            calls[variant] = partial(train, LEARNING_RATES[0])
        fastest = find_fastest(calls, rounds=2)
    return fastest


def _scan_adam(parameters: Arrays, steps: _Steps, unroll: int) -> Arrays:
    adam = optax.scale_by_adam()

    def run_step(step: jax.Array, carry: _Carry) -> _Carry:
        parameters, state = carry
        directions, state = adam.update(steps.compute_gradients(parameters, step), state)
        return _apply_directions(parameters, directions, steps.get_lr(step)), state

    carry = parameters, adam.init(parameters)
    return jax.lax.fori_loop(0, steps.count, run_step, carry, unroll=unroll)[0]  # lowers to a scan


def _scan_soap(parameters: Arrays, steps: _Steps, unroll: int) -> Arrays:
    """Scan over refresh intervals, so that a step contains no conditional."""
    interval = jax_soap.REFRESH_INTERVAL

    def run_step(step: jax.Array, carry: _Carry) -> _Carry:
        parameters, states = carry
        directions, next_states = {}, {}
        for name, gradient in steps.compute_gradients(parameters, step).items():
            directions[name], next_states[name] = jax_soap.compute_direction(
                gradient, states[name], step + 1
            )
        return _apply_directions(parameters, directions, steps.get_lr(step)), next_states

    def refresh_bases(carry: _Carry) -> _Carry:
        return carry[0], {name: jax_soap.refresh_bases(state) for name, state in carry[1].items()}

    def run_early_interval(carry: _Carry, bounds: jax.Array) -> tuple[_Carry, None]:
        return refresh_bases(jax.lax.fori_loop(bounds[0], bounds[1], run_step, carry)), None

    def run_interval(index: jax.Array, carry: _Carry) -> _Carry:
        def run_offset(offset: jax.Array, carry: _Carry) -> _Carry:
            return run_step(index * interval + offset, carry)

        return refresh_bases(jax.lax.fori_loop(0, interval, run_offset, carry, unroll=unroll))

    carry = parameters, {name: jax_soap.create_state(value) for name, value in parameters.items()}
    boundaries = np.minimum([0, *jax_soap.EARLY_REFRESH_STEPS, interval], steps.count)
    early_bounds = np.column_stack([boundaries[:-1], boundaries[1:]])
    carry, _ = jax.lax.scan(run_early_interval, carry, early_bounds)
    interval_count = max(1, steps.count // interval)
    carry = jax.lax.fori_loop(1, interval_count, run_interval, carry)
    return jax.lax.fori_loop(interval_count * interval, steps.count, run_step, carry)[0]


def _apply_directions(parameters: Arrays, directions: Arrays, lr: jax.Array) -> Arrays:
    return {name: value - lr * directions[name] for name, value in parameters.items()}
