"""Gather and scatter-add, on every backend."""

import numpy as np
import pytest

from hadamard.compiler import trace
from hadamard.compiler.graph import ScatterAdd
from hadamard.program import Outputs
from hadamard.utils.scatter import scatter_add
from tests.compiler.cases import ProgramCase, generate_normal


def update_table(xp, state, batch, scalars):
    table, first, second = state["table"], batch["first"], batch["second"]
    rows = xp.take_along_axis(table, first, axis=0) * xp.take_along_axis(table, second, axis=0)
    sums = scatter_add(xp, first, xp.tanh(rows), table.shape[0])
    sums = sums + scatter_add(xp, second, batch["x"], table.shape[0])
    return Outputs(state={"table": table - 0.01 * sums}, rows={"rows": rows})


def create_case(length, width, batch_sizes, dtype="float64"):
    shape = (sum(batch_sizes), width)
    first, second = np.random.default_rng(0).integers(length, size=(2, *shape), dtype=np.uint32)
    return ProgramCase(
        update_table,
        state={"table": generate_normal(length, width)},
        batch={"first": first, "second": second, "x": generate_normal(*shape)},
        batch_sizes=batch_sizes,
        dtype=dtype,
    )


@pytest.mark.parametrize(
    ("length", "width", "batch_sizes", "dtype"),
    [
        (7, 5, [9, 9, 2], "float32"),
        (2500, 16, [1100, 3], "float64"),
        (3, 1, [300, 1], "float64"),
        (1, 4, [5], "float32"),
    ],
)
def test_gather_and_scatter(network_factory, length, width, batch_sizes, dtype):
    create_case(length, width, batch_sizes, dtype).check_backend(network_factory)


def test_scatter_matches_a_loop():
    indices, updates = np.array([[0, 2], [0, 1], [1, 2]], np.uint32), generate_normal(3, 2)
    expected = np.zeros((4, 2))
    for (row, column), index in np.ndenumerate(indices):
        expected[index, column] += updates[row, column]
    np.testing.assert_array_equal(scatter_add(np, indices, updates, 4), expected)


def test_sum_of_scatters_is_one_node():
    nodes = trace(create_case(7, 5, [9]).program).nodes
    assert [len(node.operands) for node in nodes if isinstance(node, ScatterAdd)] == [4]


def test_generated_kernels_clamp_indices(network_factory, backend):
    if not backend.startswith(("fused", "emulated", "cupy")) or "direct" in backend:
        pytest.skip("this backend generates no kernels")
    case = create_case(7, 5, [9])
    case.batch["first"][2, 3], case.batch["second"][8, 4] = 7, 2**32 - 1
    case.assert_results_close(case.run_compiled(network_factory), case.run_interpreted())
