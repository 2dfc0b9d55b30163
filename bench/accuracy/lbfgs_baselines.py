"""L-BFGS in Optax and in SciPy, in float64. Both use a jitted gradient of one flat vector."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from bench.accuracy.numpy_model import Parameters
from bench.accuracy.problems import Problem
from bench.accuracy.runs import HISTORY_SIZE, Run, measure_minimization
from bench.implementations.jax_model import Model
from bench.timing import find_fastest
from bench.workloads import generate_parameters


class _Objective(NamedTuple):
    initial_vector: jax.Array
    compute_loss: Callable[[jax.Array], jax.Array]
    compute_loss_and_gradient: Callable[[Any], tuple[jax.Array, jax.Array]]  # jitted
    convert_vector: Callable[[Any], Parameters]


def measure_optax(problem: Problem, iteration_count: int) -> Run:
    objective, solver = _create_fastest_objective(problem), optax.lbfgs(memory_size=HISTORY_SIZE)
    evaluate = optax.value_and_grad_from_state(objective.compute_loss)  # reuses the line search's

    def iterate(_: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        vector, state = carry
        loss, gradient = evaluate(vector, state=state)
        update, state = solver.update(
            gradient, state, vector, value=loss, grad=gradient, value_fn=objective.compute_loss
        )
        return vector + update, state

    @jax.jit
    def run_loop(vector: jax.Array, count: int) -> jax.Array:
        return jax.lax.fori_loop(0, count, iterate, (vector, solver.init(vector)))[0]

    def run_iterations(count: int) -> tuple[Parameters, int]:
        return objective.convert_vector(run_loop(objective.initial_vector, count)), count

    run_iterations(2)  # compiles
    return measure_minimization(problem, partial(run_iterations, iteration_count))


def measure_scipy(problem: Problem, iteration_count: int) -> Run:
    objective = _create_fastest_objective(problem)

    def evaluate(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective.compute_loss_and_gradient(vector)
        return float(loss), np.asarray(gradient)

    def run_iterations(count: int) -> tuple[Parameters, int]:
        options = {"maxiter": count, "maxfun": np.inf, "maxcor": HISTORY_SIZE, "ftol": 0, "gtol": 0}
        result = minimize(
            evaluate, objective.initial_vector, jac=True, method="L-BFGS-B", options=options
        )
        return objective.convert_vector(result.x), result.nit

    with threadpool_limits(1, "blas"):  # its threads would spin, and slow down XLA's
        run_iterations(2)  # compiles
        return measure_minimization(problem, partial(run_iterations, iteration_count))


def _create_fastest_objective(problem: Problem) -> _Objective:
    """Return the objective in the weight layout that has the faster gradient."""
    jax.config.update("jax_enable_x64", True)
    objectives = [_create_objective(problem, inputs_first) for inputs_first in (True, False)]

    def evaluate(objective: _Objective) -> None:
        jax.block_until_ready(objective.compute_loss_and_gradient(objective.initial_vector))

    calls = {index: partial(evaluate, objective) for index, objective in enumerate(objectives)}
    return objectives[find_fastest(calls)]


def _create_objective(problem: Problem, inputs_first: bool) -> _Objective:
    model = Model(problem.workload, inputs_first=inputs_first)
    vector, unravel = ravel_pytree(model.convert_layout(generate_parameters(problem.workload)))

    def compute_loss(vector: jax.Array) -> jax.Array:
        return model.compute_loss(unravel(vector), problem.x, problem.y)

    return _Objective(
        vector,
        compute_loss,
        jax.jit(jax.value_and_grad(compute_loss)),
        lambda vector: model.convert_layout(unravel(vector)),
    )
