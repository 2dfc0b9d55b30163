"""Supported functions of the tracing namespace match NumPy, and unsupported ones raise."""

import math

import numpy as np
import pytest

from hadamard.compiler import make_plan, trace
from hadamard.compiler.elementwise import _COMPOSITE_FUNCTIONS
from hadamard.compiler.graph import MatMul
from hadamard.program import Outputs
from tests.compiler.cases import ProgramCase, generate_normal

BINARY_FUNCTIONS = {"floor_divide", "greater", "greater_equal", "logaddexp", "remainder"}
LOGICAL_FUNCTIONS = {name for name in _COMPOSITE_FUNCTIONS if name.startswith("logical")}
MAGNITUDES = [0, 1e-20, 1e-6, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 7, 40, 1e5, 1e12, 1e30, np.inf, np.nan]
VALUES = np.array([*MAGNITUDES, *np.negative(MAGNITUDES)])


def create_case(expression, x=None, dtype="float64"):
    def apply_expression(xp, state, batch, scalars):
        return Outputs(rows={"result": expression(xp, batch["x"])})

    return ProgramCase(
        apply_expression, batch={"x": generate_normal(7, 4) if x is None else x}, dtype=dtype
    )


def assert_matches_numpy(case):
    actual, expected = case.run_interpreted().rows["result"], case.run_on_numpy().rows["result"]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 64 * np.finfo(case.program.dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", sorted(set(_COMPOSITE_FUNCTIONS) - BINARY_FUNCTIONS - LOGICAL_FUNCTIONS)
)
def test_unary_functions(name, dtype):
    assert_matches_numpy(create_case(lambda xp, x: getattr(xp, name)(x), VALUES, dtype))


@pytest.mark.parametrize("name", sorted(BINARY_FUNCTIONS))
def test_binary_functions(name):
    values = VALUES if name == "logaddexp" else np.array([-7, -2.5, -0.25, 0.5, 2, 7])
    assert_matches_numpy(create_case(lambda xp, x: getattr(xp, name)(x[:, None], values), values))


@pytest.mark.parametrize("exponent", [-3, -0.5, 0, 0.5, 1, 1.5, 2, 2.0, 5, np.float64(3)])
def test_powers(exponent):
    assert_matches_numpy(
        create_case(lambda xp, x: x**exponent, np.array([-3, -0.5, 0, 0.1, 1, 7, np.nan]))
    )


EXPRESSIONS = {
    "logic": lambda xp, x: xp.logical_xor(
        xp.logical_and(x > 0, x < 1), xp.logical_or(xp.logical_not(x > -1), x > 0.5)
    ),
    "array exponents": lambda xp, x: x ** np.array([-1.0, 0.0, 2.0, 3.0]) + 2**x,
    "reflected operators": lambda xp, x: (1 - x) * (2 / x) + 7 % abs(x) + 7 // x,
    "NumPy on the left": lambda xp, x: np.float64(2) ** x - (np.arange(4.0) < x) * np.ones(4) / x,
    "clip": lambda xp, x: xp.clip(x, -0.5, 0.5) + xp.clip(x, min=0.0) + xp.clip(x, max=x[:, :1]),
    "where with scalars": lambda xp, x: xp.where(x > 0, 1, -2.5),
    "finfo": lambda xp, x: xp.log(xp.maximum(x, xp.finfo(x.dtype).eps)),
    "mean": lambda xp, x: x - xp.mean(x, axis=-1, keepdims=True) + xp.mean(x) + xp.mean(xp.max(x)),
    "var": lambda xp, x: x / xp.var(x, axis=0) + xp.std(x, axis=1, correction=1, keepdims=True),
    "any and all": lambda xp, x: xp.any(x > 1, axis=1) ^ xp.all(x > -1, axis=1),
    "counting": lambda xp, x: xp.sum(x > 0, axis=1) / x.shape[0],
    "no axes": lambda xp, x: xp.sum(x, axis=()),
    "vecdot": lambda xp, x: xp.vecdot(x, xp.linspace(0, 1, 4)),
    "creation functions": lambda xp, x: (
        xp.zeros_like(x, device=x.device) + xp.ones(4) + xp.full((x.shape[0], 1), 3.0)
    ),
    "arange": lambda xp, x: xp.arange(x.shape[0])[:, None] + xp.arange(4) * xp.arange(1, 9, 2),
    "axes of length 1": lambda xp, x: xp.squeeze(
        xp.reshape(xp.expand_dims(x[:, 0], axis=1), (-1, 1)), 1
    ),
    "square reshape": lambda xp, x: x @ xp.reshape(xp.ones((4, 4)), (-1, 4)),
    "ellipsis": lambda xp, x: x[..., 1] + x[..., -2:][:, 0],
    "NaN in an unselected column": lambda xp, x: xp.sqrt(abs(x) * np.array([-1, 1, 1, 1]))[:, 1:],
    "concat of one column": lambda xp, x: xp.concat([x[:, :1]], axis=-1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name):
    assert_matches_numpy(create_case(EXPRESSIONS[name]))


def assign_in_place(xp, x):
    x[x < 0] = 0


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        (lambda xp, x: x if xp.sum(x) > 0 else -x, TypeError, "`xp.where` instead of `if`"),
        (assign_in_place, TypeError, "assignment"),
        (lambda xp, x: np.tanh(x), TypeError, "instead of NumPy's"),
        (lambda xp, x: np.where(x > 0, x, 0), TypeError, "functions of `xp`"),
        (lambda xp, x: math.exp(x), TypeError, "cannot read or modify an array's values"),
        (lambda xp, x: x.sum(axis=1), AttributeError, r"no `\.sum`.*xp\.sum"),
        (lambda xp, x: xp.sort(x), AttributeError, "`xp.sort` cannot be compiled.*jit=False"),
        (lambda xp, x: x[0], TypeError, "only columns"),
        (lambda xp, x: x[x > 0], TypeError, "can index only"),
        (lambda xp, x: x[:, 2:2], TypeError, "must be non-empty"),
        (lambda xp, x: x[:, :, None], TypeError, "at most two axes"),
        (lambda xp, x: xp.reshape(x, (-1, 2)), TypeError, "cannot reshape"),
        (lambda xp, x: x.mT + xp.ones((4, 1)), TypeError, "`add` has the batch axis as axis 1"),
        (lambda xp, x: x @ x.mT, TypeError, "two batch axes"),
        (lambda xp, x: x @ xp.ones((3, 2)), ValueError, "incompatible for matmul"),
        (lambda xp, x: x[:, 0].mT, ValueError, "Only a matrix"),
        (lambda xp, x: x + xp.ones(3), ValueError, "do not broadcast"),
        (lambda xp, x: x[:, :1] - x[:, 0], ValueError, "row by row"),
        (lambda xp, x: xp.ones((2, x.shape[0])), TypeError, "batch axis must be axis 0"),
        (lambda xp, x: xp.concat([x, x]), TypeError, "concatenate only columns"),
        (lambda xp, x: xp.astype(x, np.int64), TypeError, "not int64"),
        (lambda xp, x: xp.astype(x, xp.uint32) % 3, TypeError, "cannot divide uint32"),
        (lambda xp, x: x & x, TypeError, "requires integer or boolean operands"),
        (lambda xp, x: xp.sum(x), ValueError, r"Outputs.rows\['result'\] has shape \(\)"),
    ],
)
def test_unsupported_operation_raises(expression, error, message):
    with pytest.raises(error, match=message):
        trace(create_case(expression).program)


def test_dead_nodes_and_common_subexpressions_are_eliminated():
    def compute_redundant_products(xp, x):
        x @ generate_normal(4, 9)
        return x @ generate_normal(4, 3) + x @ generate_normal(4, 3)

    assert (
        sum(
            isinstance(node, MatMul)
            for node in trace(create_case(compute_redundant_products).program).nodes
        )
        == 1
    )


def test_positive_and_negative_zero_constants_are_not_merged():
    assert_matches_numpy(
        create_case(lambda xp, x: xp.minimum(abs(x) / 0.0, 1) + xp.maximum(abs(x) / -0.0, -2))
    )


def test_graph_and_plan_format_as_text():
    graph = trace(create_case(lambda xp, x: xp.tanh(x)).program)
    assert str(graph).splitlines()[1] == "%1: float64[rows, 4] = elementwise('tanh', %0)"
    assert str(make_plan(graph)) == "stage 0, rows: reads %0; computes %1; writes %2"
