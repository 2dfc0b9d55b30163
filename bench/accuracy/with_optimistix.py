"""Optimistix's Levenberg–Marquardt, with two changes that make its iterations faster.

It solves the normal equations by Cholesky factorization instead of the default QR factorization.
Its Jacobian comes from per-row gradients instead of one forward-mode pass for each parameter.
"""

from typing import Any

import equinox as eqx
import jax
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree

from bench.accuracy.problems import Problem
from bench.accuracy.runs import ErrorRecorder, Run, trace_with_tuned_blas
from bench.implementations.jax_model import Model
from bench.workloads import generate_parameters


def trace_levenberg_marquardt(problem: Problem, target_error: float, timeout: float) -> list[Run]:
    """An iteration is one trial step, which the solver may reject."""
    jax.config.update("jax_enable_x64", True)
    model = Model(problem.workload)
    initial, unravel = ravel_pytree(model.convert_layout(generate_parameters(problem.workload)))

    def compute_residual(vector: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return (model.predict(unravel(vector), x) - y)[0]

    @jax.custom_jvp
    def compute_residuals(vector: jax.Array) -> jax.Array:
        return jax.vmap(compute_residual, (None, 0, 0))(vector, problem.x, problem.y)

    @compute_residuals.defjvp
    def compute_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        differentiate = jax.vmap(jax.value_and_grad(compute_residual), (None, 0, 0))
        residuals, jacobian = differentiate(primals[0], problem.x, problem.y)
        return residuals, jacobian @ tangents[0]

    def evaluate(vector: jax.Array, _: None) -> tuple[jax.Array, None]:
        return compute_residuals(vector), None

    solver = optx.LevenbergMarquardt(rtol=0, atol=0, linear_solver=lx.Normal(lx.Cholesky()))
    output_shapes = jax.eval_shape(evaluate, initial, None)
    initial_state = solver.init(evaluate, initial, None, {}, *output_shapes, frozenset())

    @eqx.filter_jit
    def iterate(vector: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return solver.step(evaluate, vector, None, {}, state, frozenset())[:2]

    def trace_iterations(timeout: float) -> list[Run]:
        vector, state = initial, initial_state
        recorder = ErrorRecorder(problem, target_error, timeout)
        while True:
            vector, state = jax.block_until_ready(iterate(vector, state))
            if recorder.record_iteration(model.convert_layout(unravel(vector))):
                return recorder.runs

    unravel(iterate(*iterate(initial, initial_state))[0])  # compiles
    return trace_with_tuned_blas(trace_iterations, timeout)
