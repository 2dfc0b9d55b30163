"""Fuzz tests: random compositions of elementwise operations, reductions, transposes and matmuls."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

from hadamard.program import Outputs
from tests.compiler.cases import ProgramCase, generate_normal

# A shape is written with one character for each axis: r (the batch axis), n, m or 1.
STATE_AXES = {
    "first": "nm",
    "second": "mn",
    "square": "nn",
    "u": "n",
    "v": "m",
    "tall": "n1",
    "s": "",
}
BATCH_AXES = {"x": "rn", "y": "rm", "weight": "r"}
VALUE_COUNT = 44  # in each program, including its inputs


class Value(NamedTuple):
    axes: str
    array: Any


# Each of the next five functions returns a new value, or None if the operands' shapes are invalid.
def apply_binary(xp, rng, left, right):
    ndim = max(len(left.axes), len(right.axes))
    axes = ""
    padded_axes = zip(left.axes.rjust(ndim, "1"), right.axes.rjust(ndim, "1"), strict=True)
    for left_axis, right_axis in padded_axes:
        if left_axis != right_axis and "1" not in (left_axis, right_axis):
            return None
        axes += right_axis if left_axis == "1" else left_axis
    if "r" in axes[1:]:
        return None
    operation = rng.choice([xp.add, xp.subtract, xp.multiply, xp.maximum])
    return Value(axes, operation(left.array, right.array))


def apply_unary(xp, rng, value, _):
    operation = rng.choice([xp.tanh, xp.sin])
    return Value(value.axes, operation(value.array))


def apply_reduction(xp, rng, value, _):
    if not value.axes:
        return None
    axis = rng.randrange(len(value.axes))
    keepdims = rng.choice([False, True])
    reduce = rng.choice([xp.mean, xp.mean, xp.max, xp.min])
    axes = value.axes[:axis] + ("1" if keepdims else "") + value.axes[axis + 1 :]
    return Value(axes, reduce(value.array, axis=axis, keepdims=keepdims))


def apply_transpose(xp, rng, value, _):
    if len(value.axes) == 1:
        return Value(value.axes + "1", value.array[:, None])
    if not value.axes or "r" in value.axes:
        return None
    return Value(value.axes[::-1], value.array.mT)


def apply_matmul(xp, rng, left, right):
    if len(left.axes) == 2 and right.axes.startswith("r"):
        left = Value(left.axes[::-1], left.array.mT)
    if not left.axes or not right.axes or left.axes[-1] != right.axes[0]:
        return None
    product = (left.array @ right.array) / left.array.shape[-1]
    return Value(left.axes[:-1] + right.axes[1:], xp.tanh(product))


OPERATIONS = (
    [apply_binary] * 4 + [apply_matmul] * 6 + [apply_unary, apply_reduction, apply_transpose]
)


@dataclass(frozen=True)
class RandomFunction:
    seed: int

    def __call__(self, xp, state, batch, scalars):
        rng = random.Random(self.seed)
        values = [Value(axes, state[name]) for name, axes in STATE_AXES.items()]
        values += [Value(axes, batch[name]) for name, axes in BATCH_AXES.items()] * 2
        values.append(Value("", scalars["rate"]))
        while len(values) < VALUE_COUNT:
            operation = rng.choice(OPERATIONS)
            candidate_count = rng.choice([8, VALUE_COUNT])  # recent operands make longer chains
            operands = rng.sample(values[-candidate_count:], 2)
            result = operation(xp, rng, *operands)
            if result is not None:
                values.append(result)

        new_state, rows, totals = {}, {}, {}
        for index, value in enumerate(values):
            if rng.random() < 0.25:
                outputs = rows if "r" in value.axes else totals
                outputs[str(index)] = value.array
        for name, axes in STATE_AXES.items():
            new_state[name] = rng.choice([value.array for value in values if value.axes == axes])
        return Outputs(new_state, rows, totals)


def create_random_case(seed, widths=(1, 2, 3, 8, 17, 33), max_batch_size=35):
    n, m = random.Random(seed).sample(widths, 2)
    axis_lengths = {"r": max_batch_size + 10, "n": n, "m": m, "1": 1}

    def generate_arrays(axes_by_name):
        arrays = {}
        for index, (name, axes) in enumerate(axes_by_name.items()):
            shape = [axis_lengths[axis] for axis in axes]
            arrays[name] = np.tanh(generate_normal(*shape) + index / 9)
        return arrays

    return ProgramCase(
        RandomFunction(seed),
        state=generate_arrays(STATE_AXES),
        batch=generate_arrays(BATCH_AXES),
        scalars={"rate": [0.5, -0.25, 0.75]},
        batch_sizes=[max_batch_size, 1, 9],
    )


@pytest.mark.parametrize("seed", range(100))
def test_interpreter_matches_numpy(seed):
    case = create_random_case(seed)
    case.assert_results_close(case.run_interpreted(), case.run_on_numpy())


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 80))]
)
def test_backend_matches_interpreter(network_factory, seed):
    create_random_case(seed).check_backend(network_factory)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 124))
def test_backend_matches_interpreter_on_partitioned_kernels(network_factory, seed):
    create_random_case(seed, (3, 64, 131, 270), max_batch_size=[301, 5003][seed % 2]).check_backend(
        network_factory
    )
