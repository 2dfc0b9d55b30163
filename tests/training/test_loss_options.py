"""A loss's run-time parameters and output units, and the two losses that use them."""

import math
import pickle

import numpy as np
import pytest

import hadamard as hd

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (2000, 1))
STD = 300 * np.exp(X[:, 0])
NOISY_Y = 5e4 + 2000 * X[:, 0] + STD * RNG.normal(size=2000)
WEIGHTED_LOSS = hd.Loss(
    "weighted", lambda xp, a, y, k: k * xp.sum((a - y) ** 2, axis=1) / 2, parameters={"k": 1}
)


def test_parameter_acts_as_a_factor_of_the_learning_rate(network_factory):
    net, expected = network_factory([1, 1], loss=WEIGHTED_LOSS), network_factory([1, 1])
    x, y, options = X[:64], X[:64] ** 2, {"epochs": 2, "batch_size": 16}
    net.fit(x, y, optimizer=hd.SGD(1), loss_parameters={"k": hd.Cosine(0.5, final=0.1)}, **options)
    expected.fit(x, y, optimizer=hd.SGD(hd.Cosine(0.5, final=0.1)), **options)
    compile_count = net._engine.compile.cache_info().misses
    net.fit(x, y, loss_parameters={"k": lambda step: 1 / step}, **options)
    expected.fit(x, y, optimizer=hd.SGD(lambda step: 1 / step), **options)
    assert net._engine.compile.cache_info().misses == compile_count
    net.step(x, y, loss_parameters={"k": 0.25})
    net.step(x, y)
    for _ in range(2):
        expected.step(x, y, optimizer=hd.SGD(0.25))
    np.testing.assert_allclose(net.predict(x), expected.predict(x), atol=1e-5)
    assert net.parameters["loss.k"] == 0.25
    assert net.cost(x, y) == pytest.approx(expected.cost(x, y) / 4, rel=1e-5)


def test_parameter_is_saved_and_works_with_full_batch_optimizers(tmp_path):
    net = hd.Network([1, 1], loss=WEIGHTED_LOSS, seed=0)
    net.fit(X, X**2, optimizer=hd.LBFGS(), loss_parameters={"k": 3})
    net.save(tmp_path / "net")
    loaded = hd.load(tmp_path / "net", custom=[WEIGHTED_LOSS])
    assert loaded.cost(X, X**2) == pytest.approx(1.5 * np.var(X**2), rel=0.01)
    assert hd.check_gradients(loaded, X[:9], X[:9]) < 1e-6
    with pytest.raises(ValueError, match="must be a number, not a schedule"):
        net.fit(X, X, loss_parameters={"k": hd.Cosine(1)})
    with pytest.raises(ValueError, match=r"has the key 'q', but .* are \['k'\]"):
        net.step(X, X, loss_parameters={"q": 1})


def test_parameter_of_a_loss_that_calls_jax():
    jnp = pytest.importorskip("jax.numpy")
    loss = hd.Loss(
        "native",
        lambda xp, a, y, k: k * jnp.sum(a - y, axis=1),
        lambda xp, a, y, k: k * jnp.ones_like(a),
        parameters={"k": 2},
        check=False,
    )
    net = hd.Network([1, 1], loss=loss, backend="jax")
    assert net.step([0.0], [1.0], loss_parameters={"k": 3}) == -3


def test_fit_many_trains_a_quantile_for_each_network(network_factory):
    levels = [0.1, 0.5, 0.9]
    nets = [network_factory([1, 1], loss=hd.Quantile(level)) for level in (0.1, 0.3, 0.3)]
    parameters = [None, *({"level1": level} for level in levels[1:])]
    optimizer = hd.Adam(hd.Cosine(0.2))
    hd.fit_many(nets, X, NOISY_Y, epochs=8, optimizer=optimizer, loss_parameters=parameters)
    fractions = [np.mean(net.predict(X)[:, 0] > NOISY_Y) for net in nets]
    assert fractions == pytest.approx(levels, abs=0.03)


def test_gaussian_predicts_mean_and_std_in_the_units_of_the_data(network_factory):
    net = network_factory([1, 2], loss="gaussian")
    net.fit(X, NOISY_Y, epochs=8, optimizer=hd.Adam(hd.Cosine(0.2)))
    mean, std = net.predict(X).T
    np.testing.assert_allclose(mean, 5e4 + 2000 * X[:, 0], atol=60)
    np.testing.assert_allclose(std, STD, rtol=0.1)
    assert net.evaluate(X, NOISY_Y)["rmse"] == pytest.approx(np.std(NOISY_Y - mean), rel=0.01)


def test_gaussian_is_the_negative_log_likelihood():
    net = hd.Network([1, 2], loss="gaussian", dtype="float64", jit=False)
    net.set_parameters({"dense1.bias": [1.0, math.log(2)]})
    density = math.exp(-0.5 * 1.5**2) / (2 * math.sqrt(2 * math.pi))
    assert net.cost([0.0], [4.0]) == pytest.approx(-math.log(density))


@pytest.mark.parametrize("loss", ["gaussian", hd.Quantile([0.2, 0.5, 0.7])], ids=str)
def test_several_targets_with_offsets_are_stored_and_exported(loss, tmp_path):
    y = np.column_stack([1.7e9 + NOISY_Y / 1000, X[:, 0]])
    net = hd.Network(loss=loss, seed=0, jit=False)
    net.fit(X, y, epochs=2)
    outputs = net.predict(X)
    assert outputs.shape == (2000, 4 if loss == "gaussian" else 6)
    assert np.abs(outputs[:, :2] - y).max() < 5
    assert loss != "gaussian" or 0 < outputs[:, 2:].min() < outputs[:, 2:].max() < 100
    assert hd.check_gradients(net, X[:5], y[:5]) < 1e-6
    net.save(tmp_path / "net")
    for loaded in (hd.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        np.testing.assert_equal(loaded.predict(X), outputs)
        assert loaded.cost(X, y) == net.cost(X, y)
    reference = pytest.importorskip("onnx.reference")
    net.export_onnx(tmp_path / "net.onnx")
    session = reference.ReferenceEvaluator(str(tmp_path / "net.onnx"))
    [exported] = session.run(None, {"input": X.astype(np.float32)})
    np.testing.assert_allclose(exported, outputs, rtol=0, atol=1e-4)


def test_each_output_unit_is_converted():
    units = ["location", "scale", "variance", "log_scale", "log_variance", "unitless"]
    loss = hd.Loss("any", lambda xp, a, y: xp.sum((a - y) ** 2, axis=1), output_units=units)
    net = hd.Network([1, 6], loss=loss, standardize=True)
    net.fit([-1.0, 1.0], [7.0, 13.0], epochs=0)
    net.set_parameters({"dense1.weight": np.ones((6, 1))})
    assert net.predict([2.0])[0] == pytest.approx([16, 6, 18, 2 + math.log(3), 2 + math.log(9), 2])
    assert net.jacobian([2.0])[0, :, 0] == pytest.approx([3, 3, 9, 1, 1, 1])
    assert net.derivative([2.0], 0)[0] == pytest.approx([3, 3, 9, 1, 1, 1])


def test_trial_compares_gaussian_networks():
    net = hd.Network([1, 2], loss="gaussian", seed=0)
    report = net.diagnose(X, NOISY_Y, optimizer=hd.Adam(1e-7))
    assert [finding.kind for finding in report.findings] == ["learning_rate_too_low"]


def test_invalid_arguments_are_named():
    with pytest.raises(ValueError, match="requires 2 outputs for each target"):
        hd.Network([1, 3], loss="gaussian")
    with pytest.raises(ValueError, match=r"y has 2 columns.* uses 2 for each"):
        hd.Network([1, 2], loss="gaussian").fit(X, np.tile(X, 2))
    with pytest.raises(ValueError, match="above 0 and below 1"):
        hd.Quantile([0.5, 90])
    with pytest.raises(ValueError, match="output_units must be a list of location"):
        hd.Loss("any", np.add, output_units="location")
