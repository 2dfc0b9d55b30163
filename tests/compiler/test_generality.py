"""Programs that no network generates, compared with the interpreter on every backend."""

import numpy as np
import pytest

from hadamard.program import Outputs
from tests.compiler.cases import ProgramCase, generate_normal


def compute_gradients(xp, state, batch):
    hidden = xp.tanh(batch["x"] @ state["first"].mT + state["bias"])
    residual = hidden @ state["second"].mT - batch["y"]
    hidden_gradient = (residual @ state["second"]) * (1 - hidden * hidden)
    return residual, {
        "first": hidden_gradient.mT @ batch["x"],
        "bias": xp.sum(hidden_gradient, axis=0),
        "second": residual.mT @ hidden,
    }


def run_sgd_step(xp, state, batch, scalars):
    residual, gradients = compute_gradients(xp, state, batch)
    new_state = {
        name: state[name] - scalars["lr"] * gradient for name, gradient in gradients.items()
    }
    return Outputs(state=new_state, totals={"squares": xp.sum(residual * residual)})


def run_normalized_step(xp, state, batch, scalars):
    _, gradients = compute_gradients(xp, state, batch)
    norm = xp.sqrt(sum(xp.sum(gradient * gradient) for gradient in gradients.values()))
    new_state = {name: state[name] - scalars["lr"] * gradients[name] / norm for name in gradients}
    return Outputs(state=new_state, totals={"norm": norm})


def run_centered_step(xp, state, batch, scalars):
    hidden = batch["x"] @ state["first"].mT
    mean = xp.mean(hidden, axis=0)
    residual = xp.tanh(hidden - mean) @ state["second"].mT - batch["y"]
    new_state = state["second"] - scalars["lr"] * (residual.mT @ xp.tanh(hidden - mean))
    return Outputs(state={"second": new_state, "bias": mean}, rows={"residual": residual})


def create_step_case(function, **options):
    return ProgramCase(
        function,
        state={
            "first": generate_normal(19, 5),
            "bias": generate_normal(19),
            "second": generate_normal(3, 19) / 4,
        },
        batch={"x": generate_normal(61, 5), "y": generate_normal(61, 3)},
        scalars={"lr": [0.01, 0.02, 0.005]},
        batch_sizes=[37, 1, 23],
        **options,
    )


@pytest.mark.parametrize(
    ("function", "stage_count"),
    [(run_sgd_step, 2), (run_centered_step, 4), (run_normalized_step, 5)],
)
def test_stage_count_depends_on_batch_reductions(function, stage_count):
    assert create_step_case(function).stage_count == stage_count


@pytest.mark.parametrize("function", [run_sgd_step, run_centered_step, run_normalized_step])
def test_training_step_matches_interpreter(network_factory, function):
    create_step_case(function).check_backend(network_factory)


def test_rows_are_gathered_in_index_order(network_factory):
    row_indices = np.random.default_rng(0).integers(61, size=61)
    create_step_case(run_centered_step, row_indices=row_indices, dtype="float32").check_backend(
        network_factory
    )


def test_row_range_with_nonzero_start(network_factory):
    def double_rows(xp, state, batch, scalars):
        return Outputs(rows={"twice": 2 * batch["x"]})

    ProgramCase(
        double_rows,
        batch={"x": generate_normal(20, 3)},
        row_indices=range(7, 18),
        batch_sizes=[8, 3],
    ).check_backend(network_factory)


def compute_hash(xp, state, batch, scalars):
    row_indices, column_indices = (
        xp.arange(length, dtype=xp.uint32) for length in batch["x"].shape
    )
    bits = ((row_indices + batch["row_offset"])[:, None] ^ scalars["key"]) + (column_indices << 20)
    for factor in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 15)) * xp.asarray(factor, dtype=xp.uint32)
    halves = {"high": bits >> 16, "low": bits & 0xFFFF}
    return Outputs(rows={name: xp.astype(half, batch["x"].dtype) for name, half in halves.items()})


def create_hash_case(dtype):
    return ProgramCase(
        compute_hash,
        batch={
            "x": generate_normal(70, 21),
            "row_offset": np.uint32(2**32 - 1) - np.arange(70, dtype="uint32"),
        },
        scalars={"key": np.array([0xFFFFFFF1, 12345], "uint32")},
        batch_sizes=[67, 3],
        dtype=dtype,
    )


def test_hash_fuses_into_one_stage():
    assert create_hash_case("float32").stage_count == 1


def test_hash_is_bit_exact(network_factory):
    case = create_hash_case("float32")  # the key does not fit a float32
    actual, expected = case.run_compiled(network_factory), case.run_on_numpy()
    for name, half in expected.rows.items():
        np.testing.assert_array_equal(actual.rows[name], half)
    case.assert_results_close(case.run_interpreted(), expected)


def test_reductions(network_factory):
    def compute_reductions(xp, state, batch, scalars):
        x, matrix, vector = batch["x"], state["matrix"], state["vector"]
        totals, rows = {}, {}
        for name in ("sum", "max", "min"):
            reduce = getattr(xp, name)
            rows[name] = reduce(x, axis=1)
            totals[f"{name} of columns"] = reduce(x, axis=0)
            totals[f"{name} of all"] = reduce(x)
            totals[f"{name} of matrix columns"] = reduce(matrix, axis=0)
            totals[f"{name} of matrix rows"] = reduce(matrix, axis=1, keepdims=True)
            totals[f"{name} of vector"] = reduce(vector)
        # A zero in a padding SIMD lane would become the maximum or minimum, or add 1 to the sum.
        rows["negative"] = xp.max(-1 - x * x, axis=1, keepdims=True)
        totals["positive"] = xp.min(1 + x * x, axis=0)
        totals["exponentials"] = xp.sum(xp.exp(x)) + xp.sum(xp.exp(matrix))
        return Outputs(rows=rows, totals=totals)

    state = {"matrix": generate_normal(7, 18), "vector": generate_normal(35)}
    ProgramCase(
        compute_reductions,
        state=state,
        batch={"x": generate_normal(44, 19)},
        batch_sizes=[41, 1, 2],
    ).check_backend(network_factory)


def test_transposed_and_untransposed_operands(network_factory):
    def combine_transposes(xp, state, batch, scalars):
        tall, wide, square, x = state["tall"], state["wide"], state["square"], batch["x"]
        return Outputs(
            state={"square": square.mT + 0.5 * square, "tall": tall * wide.mT},
            rows={"sum": x @ (tall + wide.mT), "transposed": (wide @ x.mT).mT},
            totals={"transposed": wide.mT, "scaled": tall * xp.sum(x, axis=0)[:, None]},
        )

    state = {
        "tall": generate_normal(17, 3),
        "wide": generate_normal(3, 17),
        "square": generate_normal(9, 9),
    }
    ProgramCase(
        combine_transposes, state=state, batch={"x": generate_normal(10, 17)}, batch_sizes=[7, 3]
    ).check_backend(network_factory)


def test_matmul_of_state_arrays(network_factory):
    def multiply_matrices(xp, state, batch, scalars):
        tall, square, vector, x = state["tall"], state["square"], state["vector"], batch["x"]
        return Outputs(
            state={"square": xp.tanh(square @ square)},
            rows={"chained": x @ (tall @ square), "matrix vector": x @ vector},
            totals={
                "inner": tall.mT @ tall,
                "outer": tall @ tall.mT,
                "transposed": square.mT @ tall.mT,
                "vector matrix": vector @ tall,
                "vector outer": vector[:, None] @ vector[None, :],
                "covariance": (x.mT @ x) @ tall,
            },
        )

    state = {
        "tall": generate_normal(18, 5),
        "square": generate_normal(5, 5),
        "vector": generate_normal(18),
    }
    ProgramCase(
        multiply_matrices, state=state, batch={"x": generate_normal(9, 18)}, batch_sizes=[5, 4]
    ).check_backend(network_factory)


def test_state_entries_can_be_swapped(network_factory):
    def swap_entries(xp, state, batch, scalars):
        new_state = {
            "a": state["b"],
            "b": state["a"],
            "u": state["v"],
            "v": state["u"] + state["v"],
        }
        new_state["count"] = state["count"] + scalars["rows"]
        return Outputs(
            state=new_state, rows={"product": batch["x"] @ state["a"].mT + state["count"]}
        )

    state = {
        "a": generate_normal(4, 6),
        "b": 1 - generate_normal(4, 6),
        "u": generate_normal(5),
        "v": 2 * generate_normal(5),
    }
    state |= {"count": 0.0, "unused": generate_normal(3, 2)}
    ProgramCase(
        swap_entries, state=state, batch={"x": generate_normal(6, 6)}, batch_sizes=[2, 3, 1]
    ).check_backend(network_factory)


def test_constant_arrays(network_factory):
    def apply_constants(xp, state, batch, scalars):
        x = batch["x"]
        vector, matrix = (
            xp.asarray(generate_normal(*shape), dtype=x.dtype) for shape in ((19,), (19, 4))
        )
        mask = xp.asarray(generate_normal(19) > 0)
        return Outputs(
            rows={"product": (x * vector) @ matrix, "masked": xp.where(mask, x, -0.0)},
            totals={"vector": vector, "matrix": matrix * xp.sum(x), "one": xp.ones(())},
        )

    ProgramCase(
        apply_constants, batch={"x": generate_normal(5, 19)}, dtype="float32"
    ).check_backend(network_factory)


def test_column_indexing_and_concatenation(network_factory):
    def rearrange_columns(xp, state, batch, scalars):
        x = batch["x"]
        rows = {"one": x[:, 2], "last": x[:, -1:], "slice": x[:, 1:4], "reversed": x[:, ::-2]}
        rows["concatenated"] = xp.concat([x[:, 3:], 2 * x[:, :1], x], axis=1)
        rows["stacked"] = xp.stack([x[:, 1], x[:, 0] * batch["weight"]], axis=1)
        return Outputs(rows=rows, totals={"tail": xp.sum(x, axis=0)[2:]})

    ProgramCase(
        rearrange_columns, batch={"x": generate_normal(11, 6), "weight": generate_normal(11)}
    ).check_backend(network_factory)


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_state_is_reported(network_factory, non_finite_value):
    case = create_step_case(run_sgd_step)
    case.batch["y"][-1, -1] = non_finite_value
    assert not case.run_compiled(network_factory).finite
