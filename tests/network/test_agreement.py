"""With equal seeds, fit_arguments on every backend matches the unfused equations."""

import numpy as np
import pytest

import hadamard as hd
from tests.backends import create_network_factory
from tests.helpers import (
    SMOOTH_ACTIVATIONS,
    TOLERANCES,
    assert_close,
    assert_trains_like_direct,
    generate_data,
)

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 13, 15, 16, 17, 31, 32, 33, 47, 64, 67]
LOSSES = ["quadratic", "cross_entropy", "binary_cross_entropy", "huber"]


def check_random_network(network_factory, seed, sizes, *, with_regularization=False):
    rng = np.random.default_rng(seed)

    def choose_randomly(choices):
        return choices[rng.integers(len(choices))]

    dtype = ["float64", "float32"][seed % 2]
    widths, loss = (
        [choose_randomly(sizes) for _ in range(rng.integers(2, 6))],
        choose_randomly(LOSSES),
    )
    widths[-1] += loss == "cross_entropy" and widths[-1] == 1
    batch_size = choose_randomly(sizes)
    arguments = {"activation": choose_randomly(SMOOTH_ACTIVATIONS), "loss": loss, "dtype": dtype}
    # Adam divides rounding errors by eps where a gradient is near zero.
    optimizers = [hd.SGD(2e-3), hd.SGD(1e-3, momentum=0.9), hd.Adam(2e-3, eps=1e-3)]
    fit_arguments = {
        "epochs": 3,
        "optimizer": choose_randomly(optimizers),
        "shuffle": choose_randomly([True, False]),
    }
    if with_regularization:
        widths.insert(1, widths[1])
        arguments |= {
            "batch_norm": choose_randomly([True, False]),
            "residual": choose_randomly([True, False]),
        }
        arguments |= {"dropout": choose_randomly([0, 0.2]), "l2": choose_randomly([0, 1e-2])}
        fit_arguments |= {
            "clip_norm": choose_randomly([None, 0.5]),
            "clip_value": choose_randomly([None, 0.1]),
        }
        batch_size += 8 * arguments["batch_norm"]
    row_count = batch_size * rng.integers(1, 4) + rng.integers(batch_size)
    print(widths, row_count, batch_size, arguments, fit_arguments)
    x, y = generate_data(widths, row_count, loss, seed)
    fit_arguments["batch_size"] = batch_size
    net, direct = assert_trains_like_direct(
        network_factory, widths, x, y, fit_arguments, **arguments
    )
    assert_close(net.predict(x), direct.predict(x), TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(2))
def test_random_network_matches_direct(network_factory, seed):
    check_random_network(network_factory, seed, SIZES)


@pytest.mark.parametrize("seed", range(2, 14))
def test_fused_equals_direct(seed):
    check_random_network(create_network_factory("fused"), seed, SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 160))
def test_large_random_network_matches_direct(network_factory, seed):
    sizes = [*SIZES, 97, 128, 129, 251, 256, 384]
    check_random_network(network_factory, seed, sizes, with_regularization=seed % 4 > 1)


@pytest.mark.parametrize(
    ("widths", "row_count", "batch_size", "dtype"),
    [
        ([1, 1], 1, 1, "float64"),
        ([1, 1, 1], 5, 2, "float32"),
        ([3, 1, 4], 7, 1, "float64"),
        ([211, 307, 130, 3], 41, 29, "float32"),
        ([3, 17, 2], 4099, 3001, "float64"),
        pytest.param([5, 33, 1], 20011, None, "float32", marks=pytest.mark.slow),
        pytest.param([784, 521, 300, 10], 2503, 2048, "float64", marks=pytest.mark.slow),
        pytest.param([1031, 1024, 2], 19, 8, "float32", marks=pytest.mark.slow),
        pytest.param([6, *[11] * 24, 2], 70, 32, "float64", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_extreme_shape_matches_direct(network_factory, widths, row_count, batch_size, dtype):
    x, y = generate_data(widths, row_count)
    fit_arguments = {"epochs": 2, "batch_size": batch_size, "optimizer": hd.SGD(0.01, momentum=0.5)}
    assert_trains_like_direct(
        network_factory, widths, x, y, fit_arguments, activation="tanh", dtype=dtype
    )


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_all_layer_and_training_options_combined(network_factory, dtype):
    widths = [5, 19, 19, 3]
    x, y = generate_data(
        widths, 49, "cross_entropy"
    )  # the last row is merged into the previous batch
    fit_arguments = {"epochs": 3, "batch_size": 16, "optimizer": hd.AdamW(0.01, eps=1e-4)}
    fit_arguments |= {"clip_norm": 0.5, "clip_value": 0.1, "sample_weight": np.arange(49.0)}
    arguments = {"batch_norm": True, "residual": True, "dropout": 0.25, "standardize": True}
    arguments |= {"l1": 1e-3, "l2": 1e-2, "activation": "elu", "loss": "cross_entropy"}
    assert_trains_like_direct(
        network_factory, widths, 3 * x + 1, y, fit_arguments, dtype=dtype, **arguments
    )
