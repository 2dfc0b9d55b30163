"""Graphs whose chains of nodes are longer than Python's recursion limit."""

import inspect
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import hadamard as hd
from hadamard.compiler import evaluate, make_plan, trace
from hadamard.program import Field, Outputs, Program

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 3)), RNG.normal(size=(16, 2))
DEPTH = 150


@contextmanager
def limit_stack(frame_count):
    """Allow `frame_count` more frames, so that a small graph exposes a recursive traversal."""
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frame_count)
    try:
        yield
    finally:
        sys.setrecursionlimit(previous_limit)


def create_networks(widths, **arguments):
    """Return a compiled network, and an equal one with jit=False."""
    arguments |= {"backend": "numpy", "dtype": "float64", "seed": 0}
    return [hd.Network(widths, jit=jit, **arguments) for jit in (True, False)]


def test_long_chain_is_traced_planned_printed_and_evaluated():
    length = 5 * sys.getrecursionlimit()

    def add_repeatedly(xp, state, batch, scalars):
        total = batch["x"]
        for _ in range(length):
            total = total + 1
        return Outputs({}, {"total": total}, {})

    batch_fields = (Field("x", (3,), "float64"),)
    scalar_fields = (Field("rows", (), "float64"),)
    graph = trace(Program(add_repeatedly, "float64", (), batch_fields, scalar_fields, capacity=16))
    assert str(graph).count("'add'") == length
    assert str(make_plan(graph)).count("stage") == 1
    np.testing.assert_allclose(
        evaluate(graph, {}, {"x": X}, {"rows": 16}).rows["total"], X + length
    )


def test_activation_of_thousands_of_operations_compiles():
    length = 2 * sys.getrecursionlimit()

    def scale_repeatedly(xp, z):
        for _ in range(length):
            z = z * 1.0001
        return z

    activation = hd.Activation("chain", scale_repeatedly, lambda xp, z, a: 0 * z + 1.0001**length)
    compiled, reference = create_networks([3, 4, 2], activation=activation)
    np.testing.assert_array_almost_equal(compiled.predict(X), reference.predict(X), 12)


@pytest.mark.parametrize("arguments", [{"l1": 1e-3, "l2": 1e-3}, {"residual": True}])
def test_deep_network_needs_no_stack_frame_per_layer(arguments):
    compiled, reference = create_networks([3] * DEPTH + [2], activation="tanh", **arguments)

    def collect_outputs(net):
        loss = net.step(X, Y, optimizer=hd.SGD(0.01), clip_norm=0.1, clip_value=1.0)
        speeds = [layer.learning_speed for layer in net.diagnose(X, Y).layers]
        return [loss, net.cost(X, Y), *speeds, *net.jacobian(X).flat]

    expected = collect_outputs(reference)
    with limit_stack(DEPTH - 30):
        actual = collect_outputs(compiled)
    np.testing.assert_allclose(actual, expected, rtol=1e-7)
