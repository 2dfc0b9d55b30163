"""Accuracy of the vectorized elementary functions, in ULP, over the full range of each dtype."""

import numpy as np
import pytest

from hadamard.backend import Options
from hadamard.program import Field, Outputs, Program
from hadamard_numpy import create

FUNCTION_NAMES = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "sqrt")
MAX_ULPS = 4


def apply_all_functions(xp, state, batch, scalars):
    return Outputs(rows={name: getattr(xp, name)(batch["x"]) for name in FUNCTION_NAMES})


def generate_inputs(dtype):
    rng, finfo = np.random.default_rng(0), np.finfo(dtype)
    random_bytes = rng.bytes(40_000 * finfo.bits // 8)
    log_max = np.log(float(finfo.max))
    with np.errstate(all="ignore"):
        samples = [
            np.frombuffer(random_bytes, dtype),
            rng.uniform(-1.1 * log_max, 1.1 * log_max, 40_000),
            rng.uniform(-2, 2, 40_000),
            log_max + np.linspace(-1, 1, 2_000),
            np.geomspace(1e-12, 1e10, 20_000),
            np.pi / 2 * rng.integers(1, 25_000, 20_000),  # worst case for range reduction
            1 + rng.uniform(-1e-4, 1e-4, 2_000),
            [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, finfo.max, -finfo.max, finfo.tiny],
        ]
        x = np.concatenate([np.asarray(sample, dtype) for sample in samples])
        return x[~(np.abs(x) < finfo.tiny) | (x == 0)]  # subnormal numbers may be flushed


def evaluate_all_functions(x):
    dtype = x.dtype.name
    backend = create(Options(dtype, threads=1))
    batch, scalars = (Field("x", (), dtype),), (Field("rows", (), dtype),)
    loop = backend.compile(Program(apply_all_functions, dtype, (), batch, scalars, len(x)))
    return loop(backend.store({}), [x], range(len(x)), np.array([[float(len(x))]])).rows


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_meet_ulp_bound(target, dtype):
    x = generate_inputs(dtype)
    actual = evaluate_all_functions(x)
    for name in FUNCTION_NAMES:
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            is_finite = np.isfinite(rounded)
            error = np.abs(actual[name] - exact)[is_finite]
            ulp_size = np.abs(rounded - np.nextafter(rounded, 0))[is_finite]
            ulp_errors = np.where(error <= np.finfo(dtype).tiny, 0, error / ulp_size)
        np.testing.assert_array_equal(actual[name][~is_finite], rounded[~is_finite], err_msg=name)
        assert ulp_errors.max() <= MAX_ULPS, (name, x[is_finite][ulp_errors.argmax()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sqrt_of_a_square_is_exact(target, dtype):
    roots = np.outer(np.arange(4096), 2.0 ** np.array([-62, -1, 0, 51])).ravel().astype(dtype)
    np.testing.assert_array_equal(evaluate_all_functions(roots**2)["sqrt"], roots)
