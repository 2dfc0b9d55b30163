"""Every scalar operation, on ordinary values and on the special values that fast-math breaks."""

import itertools

import numpy as np
import pytest

from hadamard.compiler import trace
from hadamard.compiler.graph import ElementwiseOp
from hadamard.compiler.operations import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    FLOATING,
    OPERATIONS,
)
from hadamard.program import Outputs
from tests.compiler.cases import ProgramCase, generate_normal

FLOATS = [0.0, -0.0, 1e-9, -1e-9, 0.3, -0.7, 1.0, -1.0, 2.5, -6.0, 30.0, -30.0, 1e3, -1e3]
FLOATS += [np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, 2, 3, 7, 31, 255, 2**16, 2**16 + 1, 2**24 + 1, 0x12345678, 0x9E3779B9]
INTEGERS += [2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1]


def apply_all_operations(xp, state, batch, scalars):
    x, y, u, v = (batch[name] for name in "xyuv")
    floats = {name: getattr(xp, name)(x) for name in sorted(FLOATING - {"divide"})}
    floats |= {name: getattr(xp, name)(x, y) for name in sorted(ARITHMETIC | {"divide"})}
    floats |= {"where": xp.where(x < y, x, y), "times zero": x * 0, "minus itself": x - x}
    floats["converted"] = xp.astype(u, x.dtype)

    integers = {name: getattr(xp, name)(u, v) for name in sorted(ARITHMETIC)}
    integers |= {"and": u & v, "or": u | v, "xor": u ^ v, "not": ~u, "where": xp.where(x < y, u, v)}
    integers |= {
        "left": u << (v & 31),
        "right": u >> (v & 31),
        "from bool": xp.astype(x < y, xp.uint32),
    }
    integers["truncated"] = xp.astype(
        xp.where(xp.abs(x) < 1e4, xp.abs(x) * 2.0**22, 0.0), xp.uint32
    )

    p, q = x < y, u < v
    booleans = []
    for name in sorted(COMPARISONS):
        booleans += [getattr(xp, name)(x, y), getattr(xp, name)(u, v)]
    booleans += [getattr(xp, name)(p, q) for name in sorted(BITWISE - {"bitwise_invert"})]
    booleans += [~p, p == q, p != q, xp.where(x > 0, p, q)]
    booleans += [xp.astype(x, xp.bool), xp.astype(u, xp.bool)]

    # float32 represents a boolean, and each 16-bit half of a uint32, exactly.
    exact_outputs = {f"boolean {index}": value for index, value in enumerate(booleans)}
    exact_outputs |= {f"{name}, high": integer >> 16 for name, integer in integers.items()}
    exact_outputs |= {f"{name}, low": integer & 0xFFFF for name, integer in integers.items()}
    floats |= {f"exact {name}": xp.astype(value, x.dtype) for name, value in exact_outputs.items()}
    return Outputs(rows=floats)


def create_all_pairs_case(dtype):
    x, y = np.meshgrid(FLOATS, FLOATS)
    u, v = np.meshgrid(*[np.array(INTEGERS, "uint32")] * 2)
    return ProgramCase(apply_all_operations, batch={"x": x, "y": y, "u": u, "v": v}, dtype=dtype)


def test_case_covers_all_operations():
    nodes = trace(create_all_pairs_case("float32").program).nodes
    assert {node.operation for node in nodes if isinstance(node, ElementwiseOp)} == OPERATIONS


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_operations_match_numpy(network_factory, dtype):
    case = create_all_pairs_case(dtype)
    actual = case.check_backend(network_factory)
    relative_tolerance = 16 * np.finfo(dtype).eps
    for name, expected in case.run_on_numpy().rows.items():
        tolerance = 0 if name.startswith("exact") else relative_tolerance
        np.testing.assert_allclose(actual.rows[name], expected, tolerance, 1e-37, err_msg=name)


def test_non_finite_values_propagate_only_to_dependent_outputs(network_factory):
    def compute_reductions(xp, state, batch, scalars):
        x = batch["x"]
        reductions = {name: getattr(xp, name) for name in ("sum", "max", "min")}
        rows = {name: reduce(x, axis=1) for name, reduce in reductions.items()}
        totals = {name: reduce(x, axis=0) for name, reduce in reductions.items()}
        return Outputs(rows=rows | {"product": x @ state["matrix"]}, totals=totals)

    x = generate_normal(24, 19)
    columns_and_values = itertools.product([0, 9, 18], [np.nan, np.inf, -np.inf])
    for row, (column, value) in enumerate(columns_and_values):
        x[2 * row, column] = value
    # The second batch is shorter and finite, so stale rows of the first would change its totals.
    ProgramCase(
        compute_reductions,
        state={"matrix": generate_normal(19, 3)},
        batch={"x": x},
        batch_sizes=[21, 3],
    ).check_backend(network_factory)
