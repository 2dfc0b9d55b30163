"""A report's statistics are correct, and computing them has no side effects."""

import tracemalloc

import numpy as np
import pytest

import hadamard as hd


def test_statistics_equal_gradient_norms(network_factory, blobs):
    net = network_factory([12, 8, 8, 4], activation="tanh", loss="cross_entropy", l2=0.1)
    gradients, report = net.gradients(*blobs), net.diagnose(*blobs)
    assert [layer.name for layer in report.layers] == ["dense1", "dense2", "dense3"]
    for layer in report.layers:
        weight_norm = np.linalg.norm(gradients[f"{layer.name}.weight"])
        bias_norm = np.linalg.norm(gradients[f"{layer.name}.bias"])
        assert layer.learning_speed == pytest.approx(bias_norm, rel=1e-4)
        assert layer.gradient_norm == pytest.approx(np.hypot(weight_norm, bias_norm), rel=1e-4)


def test_statistics_match_next_training_step(create_classifier, blobs):
    net = create_classifier([12, 8, 8, 4], batch_norm=True, dropout=0.4, dtype="float64")
    net.step(*blobs, optimizer=hd.SGD(1.0))
    old_parameters, report = net.parameters, net.diagnose(*blobs)
    net.step(*blobs)
    update_norms = {
        name: np.linalg.norm(array - old_parameters[name]) for name, array in net.parameters.items()
    }
    assert report.layers[0].gradient_norm == pytest.approx(update_norms["dense1.weight"])
    assert report.layers[0].learning_speed == pytest.approx(update_norms["batch_norm1.shift"])
    assert report.layers[2].learning_speed == pytest.approx(update_norms["dense3.bias"])


def test_gradient_norm_is_accurate_when_its_square_underflows(create_classifier, blobs):
    widths = [12, *[16] * 38, 4]
    float32_layer, float64_layer = (
        create_classifier(widths, activation="sigmoid", dtype=dtype).diagnose(*blobs).layers[0]
        for dtype in ("float32", "float64")
    )
    assert 0 < float64_layer.gradient_norm < 1e-23
    assert float32_layer.gradient_norm / float64_layer.gradient_norm == pytest.approx(1, rel=1e-3)


SOFTSIGN = hd.Activation(
    "softsign", lambda xp, z: z / (1 + xp.abs(z)), lambda xp, z, a: 1 / (1 + xp.abs(z)) ** 2
)


@pytest.mark.parametrize(
    ("activation", "saturated", "dead"),
    [
        ("sigmoid", 0.5, 0),
        ("tanh", 0.5, 0),
        (SOFTSIGN, 0.5, 0),
        ("softmax", 1, 0),
        ("relu", 0, 0.25),
        ("elu", 0, 0.25),
        ("gelu", 0, 0.25),
        ("leaky_relu", 0, 0),
        ("sine", 0, 0),
        ("identity", 0, 0),
    ],
)
def test_saturated_and_dead_fractions(create_classifier, blobs, activation, saturated, dead):
    net = create_classifier([12, 4, 4], activation=activation)
    net.set_parameters({"dense1.weight": np.zeros((4, 12)), "dense1.bias": [-25, 0.1, 0.2, 25]})
    hidden_layer, output_layer = net.diagnose(*blobs).layers
    assert (hidden_layer.saturated, hidden_layer.dead) == (saturated, dead)
    assert (output_layer.saturated, output_layer.dead) == (0, 0)


def test_diagnose_has_no_side_effects(network_factory, blobs):
    x, y = blobs
    options = {"loss": "cross_entropy", "batch_norm": True, "dropout": 0.2, "standardize": True}
    diagnosed_net, reference_net = (
        network_factory([12, 8, 4], **options),
        network_factory([12, 8, 4], **options),
    )
    diagnosed_net.diagnose(x * 7 + 1, y)
    for net in (diagnosed_net, reference_net):
        net.step(x[:32], y[:32])
    for name, array in reference_net.parameters.items():
        np.testing.assert_array_equal(diagnosed_net.parameters[name], array)


def test_diagnose_infers_same_widths_as_fit(create_classifier, blobs):
    x, y = blobs
    net = create_classifier()
    report = net.diagnose(x * 1000, y)
    assert (len(report.layers), report.findings) == (3, [])
    with pytest.raises(ValueError, match="takes its widths"):
        net.predict(x)
    net.fit(x * 1000, y, epochs=0)
    assert net.diagnose(x * 1000, y) == report


def test_memory_is_bounded_for_a_million_rows(create_classifier):
    x = np.random.default_rng(0).standard_normal((1_000_000, 4), np.float32)
    y, net = (x[:, 0] > 0).astype(np.uint32), create_classifier([4, 64, 64, 2], standardize=True)
    tracemalloc.start()
    report = net.diagnose(x, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.rows == 8192
    assert peak_bytes < 40e6  # one hidden layer's output for every row would be 256 MB


def test_frozen_layers_are_measured_and_marked(create_classifier, blobs):
    net = create_classifier([12, 8, 4])
    net.freeze()
    report = net.diagnose(*blobs)
    assert all(layer.frozen and layer.gradient_norm > 0 for layer in report.layers)
    assert "dense1 (frozen)" in str(report)


def test_custom_loss_accepts_targets_of_any_width(create_classifier, blobs):
    loss = hd.Loss(
        "weighted",
        lambda xp, a, y: 0.5 * y[:, 1] * (a[:, 0] - y[:, 0]) ** 2,
        lambda xp, a, y: y[:, 1:] * (a - y[:, :1]),
    )
    assert (
        create_classifier([12, 8, 1], loss=loss).diagnose(blobs[0], abs(blobs[0][:, :2])).findings
        == []
    )


def test_invalid_input_raises_value_error(create_classifier, blobs):
    x, y = blobs
    with pytest.raises(ValueError, match="rows"):
        create_classifier([12, 8, 4]).diagnose(x, y[:-1])
    with pytest.raises(ValueError, match="one row"):
        create_classifier([12, 8, 4], batch_norm=True).diagnose(x[:1], y[:1])
