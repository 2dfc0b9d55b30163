"""Automatic derivatives of random expressions and of each primitive, against finite differences."""

import array_api_strict
import numpy as np
import pytest

from hadamard.compiler.recording import record_function
from hadamard.equations.autodiff.reverse import TapeNamespace
from hadamard.equations.autodiff.rules import PARTIALS
from hadamard.equations.autodiff.taylor import TaylorNamespace, get_derivative
from hadamard.equations.autodiff.transforms import AutomaticGradient, differentiate_elementwise
from tests.helpers import assert_close

WIDTH = 3
MATRIX = np.random.default_rng(1).normal(size=(WIDTH, WIDTH))


def squash(xp, x):
    """Return values from 0.1 to 0.9, which are in the domain of every function but acosh."""
    return 0.5 + 0.4 * xp.tanh(x)


def apply_primitive(name):
    def apply(xp, x, y):
        operands = [squash(xp, x) + float(name == "acosh"), squash(xp, y)]
        return getattr(xp, name)(*operands[: len(PARTIALS[name])])

    return apply


# Each maps two arrays of shape (rows, WIDTH) to one.
OPERATIONS = {name: apply_primitive(name) for name in PARTIALS} | {
    "arithmetic": lambda xp, x, y: (x - 2 * y) * x / (2 + xp.cos(y)) - (-x),
    "powers": lambda xp, x, y: xp.sin(x) ** 3 + squash(xp, y) ** -1.5 + 2.0 ** xp.sin(y) + x**0,
    "abs": lambda xp, x, y: xp.abs(x - 0.3) * y,
    "extrema": lambda xp, x, y: xp.maximum(x, 0.9 * y + 0.1) * xp.minimum(y, 0.2),
    "clip": lambda xp, x, y: xp.clip(x, -0.5, 0.55) * y,
    "where": lambda xp, x, y: xp.where(x > 0.12, x * y, xp.sin(y)),
    "steps": lambda xp, x, y: xp.floor(x + 0.05) * y + xp.remainder(x + 0.01, 0.7),
    "sum": lambda xp, x, y: x * xp.sum(xp.sin(y), axis=1, keepdims=True),
    "mean": lambda xp, x, y: x - xp.mean(y * y, axis=1)[:, None],
    "std": lambda xp, x, y: y * xp.std(x + xp.arange(WIDTH, dtype=x.dtype), axis=1, keepdims=True),
    "max": lambda xp, x, y: xp.max(x, axis=1, keepdims=True) * y + xp.min(y, axis=-1)[:, None],
    "matmul": lambda xp, x, y: xp.sin(x) @ xp.asarray(MATRIX).mT + y,
    "vecdot": lambda xp, x, y: xp.expand_dims(xp.vecdot(xp.sin(x), y), axis=1) + x,
    "columns": lambda xp, x, y: xp.concat([x[:, 1:] * y[:, :1], y[:, 2:]], axis=1),
    "stack": lambda xp, x, y: xp.stack([x[:, 2], x[:, 0] * y[:, 1], y[:, -1]], axis=1),
    "broadcast": lambda xp, x, y: xp.broadcast_to(xp.reshape(x[:, 0], (-1, 1)), y.shape) * y,
}
NOT_TRACEABLE = {"atan2", "hypot"}


def create_expression(names, rng):
    """Return a function in which each operation reads the last result, and a random one."""
    operand_indices = [rng.integers(count + 1) for count in range(len(names))]

    def evaluate(xp, x):
        results = [x]
        for name, index in zip(names, operand_indices, strict=True):
            results.append(OPERATIONS[name](xp, results[-1], 0.7 * results[index]))
        return results[-1]

    return evaluate


def compute_derivative(function, x, index):
    taylor = TaylorNamespace(np)
    derivative = get_derivative(function(taylor, taylor.create_input(x)), index)
    return np.zeros_like(x) if derivative is None else derivative


def check_expression(names, rng):
    function, (x, weights) = create_expression(names, rng), rng.normal(size=(2, 5, WIDTH))
    index = ()
    for column in rng.integers(WIDTH, size=4).tolist():  # each order against the previous one
        step = 1e-6 * np.eye(WIDTH)[column]
        upper, lower = (compute_derivative(function, x + sign * step, index) for sign in (1, -1))
        index = tuple(sorted((*index, column)))
        assert_close(compute_derivative(function, x, index), (upper - lower) / 2e-6, 1e-6, index)

    slopes = [compute_derivative(function, x, (column,)) for column in range(WIDTH)]
    expected = np.stack([np.sum(slope * weights, axis=1) for slope in slopes], axis=1)
    gradient = AutomaticGradient(lambda xp, a, y: xp.sum(function(xp, a) * y, axis=1))
    assert_close(gradient(np, x, weights), expected, 1e-12)
    strict = array_api_strict
    assert_close(gradient(strict, strict.asarray(x), strict.asarray(weights)), expected, 1e-12)
    if NOT_TRACEABLE.isdisjoint(names):
        recording = record_function(gradient, (WIDTH, WIDTH), "float64")
        assert_close(recording(np, x, weights), expected, 1e-10)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(name):
    check_expression([name], np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(40))
def test_random_expression(seed):
    rng = np.random.default_rng(seed)
    check_expression(rng.choice(list(OPERATIONS), 5).tolist(), rng)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_smooth_function_of_kinks_is_exact_at_the_kink(order):
    def stable_softplus(xp, z):
        return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))

    derivative = differentiate_elementwise(np, stable_softplus, np.zeros(1), order)
    assert derivative.item() == pytest.approx([0.5, 0.25, 0, -0.125][order - 1], abs=1e-15)


def test_branch_that_is_not_selected_adds_no_nan():
    gradient = AutomaticGradient(lambda xp, a, y: xp.where(a > 0, xp.sqrt(a), 2 * a)[:, 0])
    a = np.array([[-1.0], [0.0], [4.0]])
    with np.errstate(all="ignore"):
        assert gradient(np, a, a).tolist() == [[2.0], [2.0], [0.25]]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.sort(a),
        lambda xp, a: np.tanh(a),
        lambda xp, a: a.sum(),
        lambda xp, a: a[0],
        lambda xp, a: xp.linalg.vector_norm(a),
    ],
    ids=["sort", "numpy", "method", "row", "linalg"],
)
def test_unsupported_operation_is_an_error(function):
    tape = TapeNamespace(np)
    variable = tape.create_variable(np.ones((2, 2)))
    with pytest.raises((TypeError, AttributeError), match=r"derivative by hand"):
        result = function(tape, variable)
        tape.compute_adjoints(result, np.ones(result.shape), [variable])
