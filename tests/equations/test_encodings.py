"""`Sine`, `LayerNorm`, `FourierFeatures`, `Embedding` and `HashGrid`."""

import itertools
import math

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import (
    assert_close,
    assert_same_parameters,
    assert_trains_like_direct,
    perturb_parameters,
)

RNG = np.random.default_rng(0)
COORDINATES, Y = RNG.random((50, 3)), RNG.normal(size=(50, 2))
MIXED = np.column_stack([RNG.integers(1000, size=50), RNG.integers(3, size=50), COORDINATES[:, 0]])
GRID = hd.HashGrid(3, 3, 2, table_size=64, min_resolution=2, max_resolution=18)
CASES = {
    "sine": ([hd.Dense(3, 5), hd.Sine(4), hd.Dense(5, 2)], COORDINATES),
    "layer_norm": ([hd.Dense(3, 5), hd.LayerNorm(5), "tanh", hd.Dense(5, 2)], COORDINATES),
    "fourier": ([hd.Dense(3, 2), hd.FourierFeatures(2, 6, 0.5), hd.Dense(6, 2)], COORDINATES),
    "embedding": ([hd.Embedding(1000, 4), hd.Dense(4, 2)], MIXED[:, :1]),
    "embeddings": ([hd.Embedding((1000, 3), 2, numeric_inputs=1), hd.Dense(5, 2)], MIXED),
    "hash_grid": ([GRID, hd.Dense(6, 2)], COORDINATES),
    "warped_grid": ([hd.Dense(3, 3), "sigmoid", GRID, hd.Dense(6, 2)], COORDINATES),
}
each_case = pytest.mark.parametrize(("layers", "x"), CASES.values(), ids=CASES)


@each_case
def test_trains_like_direct(network_factory, layers, x):
    training = {"epochs": 2, "batch_size": 16, "optimizer": hd.SGD(0.05)}
    assert_trains_like_direct(network_factory, layers, x, Y, training)


@each_case
def test_gradients(layers, x):
    net = perturb_parameters(hd.Network(layers, dtype="float64", jit=False, seed=0))
    assert hd.check_gradients(net, x, Y) < 1e-6
    per_sample = net.gradients(x, Y, per_sample=True)
    means = {key: gradient.mean(axis=0) for key, gradient in per_sample.items()}
    assert_close(means, net.gradients(x, Y), 1e-12)


@each_case
def test_resumes_from_a_file_and_exports(layers, x, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    net = hd.Network(layers, standardize=True, jit=False, seed=0)
    net.fit(x, Y, epochs=2)
    net.save(tmp_path / "net")
    loaded = hd.load(tmp_path / "net")
    assert repr(loaded) == repr(net)
    for each in (net, loaded):
        each.fit(x, Y, epochs=2)
    assert_same_parameters(loaded, net)
    net.export_onnx(tmp_path / "net.onnx")
    evaluator = reference.ReferenceEvaluator(str(tmp_path / "net.onnx"))
    assert_close(evaluator.run(None, {"input": x.astype(np.float32)})[0], net.predict(x), 1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"layers": [3, 5, 2], "activation": hd.Sine(4), "layer_norm": True},
        {"layers": [hd.Dense(3, 2), hd.Sine(4)]},
        {"layers": [hd.Dense(3, 2), hd.Sine(4), "tanh"]},
    ],
)
def test_sine_in_each_position_is_saved(arguments, tmp_path):
    net = hd.Network(**arguments, jit=False)
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(
        hd.load(tmp_path / "net").predict(COORDINATES), net.predict(COORDINATES)
    )


def test_siren_initialization():
    parameters = hd.Network([2, 256, 256, 64], activation=hd.Sine(30), seed=0).parameters
    hidden_bound = math.sqrt(6 / 256) / 30
    for number, bound in enumerate([1 / 2, hidden_bound, hidden_bound], start=1):
        assert np.abs(parameters[f"dense{number}.weight"]).max() == pytest.approx(bound, rel=0.02)
    assert np.abs(parameters["dense2.bias"]).max() == pytest.approx(1 / 16, rel=0.05)


def test_hash_grid_matches_a_loop():
    net = perturb_parameters(hd.Network([GRID, hd.Dense(6, 2)], dtype="float64", jit=False))
    table = net.parameters["hash_grid1.weight"].reshape(64, 3, 2)
    points = np.array([[0.3, 0.9, 0.55], [0.0, 1.0, 1.0]])
    expected = np.zeros((2, 3, 2))
    for (row, point), (level, size) in itertools.product(enumerate(points), enumerate([2, 6, 18])):
        for vertex in itertools.product(range(size + 1), repeat=3):
            i, j, k = vertex
            index = i + 3 * j + 9 * k if size == 2 else (i ^ j * 2654435761 ^ k * 805459861) % 64
            weight = np.prod(np.maximum(0, 1 - np.abs(point * size - vertex)))
            expected[row, level] += weight * table[index, level]
    assert_close(net.predict(points, layer="hash_grid1"), expected.reshape(2, 6), 1e-12)


def test_table_sums_do_not_depend_on_the_thread_count():
    x, y = RNG.random((3000, 3)), RNG.normal(size=(3000, 2))
    nets = [hd.Network([GRID, hd.Dense(6, 2)], threads=count, seed=0) for count in (1, 3)]
    for net in nets:
        net.fit(x, y, epochs=2, batch_size=1500)
    assert_same_parameters(*nets)


@pytest.mark.parametrize("value", [-1, 1000, 2.5, 2**32 + 1])
@pytest.mark.parametrize("call", ["predict", "fit", "step", "cost", "jacobian"])
def test_invalid_index_is_an_error(value, call):
    net, x = hd.Network(CASES["embeddings"][0], jit=False), MIXED.copy()
    x[7, 0] = value
    with pytest.raises(ValueError, match=r"row 7, column 0.* from 0 to 999"):
        getattr(net, call)(x, *([] if call in ("predict", "jacobian") else [Y]))


def test_coordinate_out_of_bounds_is_an_error():
    with pytest.raises(ValueError, match=r"1\.5 at row 0, column 2.*bounds"):
        hd.Network(CASES["hash_grid"][0], jit=False).predict([[0, 1, 1.5]])


@pytest.mark.parametrize("standardize", [None, True])
def test_indices_and_coordinates_are_not_standardized(standardize):
    net = hd.Network(CASES["embeddings"][0], standardize=standardize, jit=False)
    net.fit(MIXED * [1, 0, 500], Y, epochs=1)
    assert net.parameters["input_scaling.mean"][:2].tolist() == [0, 0]
    assert net.parameters["input_scaling.deviation"][:2].tolist() == [1, 1]
    assert net.parameters["input_scaling.deviation"][2] > 100

    grid = hd.HashGrid(3, 2, table_size=64, bounds=(0, 500))
    net = hd.Network([grid, hd.Dense(4, 2)], standardize=standardize, jit=False)
    net.fit(COORDINATES * 500, Y * 500, epochs=1)
    assert net.parameters["input_scaling.deviation"].tolist() == [1, 1, 1]
    assert net.diagnose(COORDINATES * 500, Y * 500).findings == []


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: hd.Network([hd.Dense(1, 1), hd.Embedding(3, 2), hd.Dense(2, 1)]), "must be first"),
        (lambda: hd.Embedding(2**24 + 1, 2), "count"),
        (lambda: hd.HashGrid(5), "from 1 to 4"),
        (lambda: hd.HashGrid(2, table_size=1000), "power of 2"),
        (lambda: hd.HashGrid(2, bounds=(1, 0)), "bounds"),
        (lambda: hd.FourierFeatures(2, 5), "even"),
        (lambda: hd.Sine(0), "omega"),
        (lambda: hd.LayerNorm(1), "width of 2"),
        (lambda: hd.Network([1, 2, 1], batch_norm=True, layer_norm=True), "Choose one"),
    ],
)
def test_invalid_arguments(create, message):
    with pytest.raises(ValueError, match=message):
        create()
