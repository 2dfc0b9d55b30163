"""Edge cases of training. Tests of input formats are in tests/inputs."""

import pickle

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_classification_data,
    generate_regression_data,
)


@pytest.mark.parametrize("loss", ["quadratic", "binary_cross_entropy"])
def test_flat_targets_are_one_column(network_factory, loss):
    x, y = generate_regression_data(16)
    y = (y > 0).astype(np.float32)
    flat_net, column_net = network_factory([3, 1], loss=loss), network_factory([3, 1], loss=loss)
    assert flat_net.fit(x, y, epochs=2).loss == column_net.fit(x, y[:, None], epochs=2).loss
    assert_same_parameters(flat_net, column_net)
    if loss == "quadratic":
        assert flat_net.cost(x, y) == pytest.approx(
            np.mean((flat_net.predict(x)[:, 0] - y) ** 2) / 2, 1e-5
        )


def test_batch_norm_merges_or_rejects_single_row_batches(network_factory):
    x, y = generate_regression_data(17)
    net, reference = (network_factory([3, 4, 1], batch_norm=True) for _ in range(2))
    net.fit(x, y, epochs=1, batch_size=16, shuffle=False, optimizer=hd.SGD(0.1))
    reference.step(x, y, optimizer=hd.SGD(0.1))
    assert net.steps == 1
    np.testing.assert_allclose(flatten_parameters(net), flatten_parameters(reference), atol=1e-6)
    net.fit(*generate_regression_data(33), epochs=1, batch_size=16)
    assert net.steps == 3
    np.testing.assert_allclose(net.predict(x[:1]), net.predict(x)[:1], atol=1e-6)

    before = collect_state(net)
    for train in (
        lambda: net.fit(x, y, batch_size=1),
        lambda: net.fit(x[:1], y[:1]),
        lambda: net.fit(x[:2], y[:2], validation=0.5),
        lambda: net.step(x[0], y[0]),
    ):
        with pytest.raises(ValueError, match="batches of one row"):
            train()
    assert collect_state(net) == before


@pytest.mark.parametrize("activation", ["elu", "softplus", "silu", "gelu"])
def test_rectifier_derivatives_are_accurate_for_large_inputs(network_factory, activation):
    net = network_factory([1, 1], output=activation)
    net.set_parameters({"dense1.weight": [[1.0]]})
    derivatives = net.jacobian(np.array([100.0, 1e4, -100.0, -1e4]))
    np.testing.assert_allclose(derivatives.ravel(), [1, 1, 0, 0], atol=1e-30)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_loss_and_gradient_are_exact_for_large_logits(network_factory, loss):
    net = network_factory([1, 2], loss=loss)
    net.set_parameters({"dense1.weight": [[1000.0], [-1000.0]]})
    x, wrong_labels = np.array([1.0, -1.0]), np.array([1, 0])
    assert net.cost(x, wrong_labels) == 2000
    assert net.cost(x, 1 - wrong_labels) == 0
    assert net.gradients(x, wrong_labels)["dense1.weight"].tolist() == [[1], [-1]]


@pytest.mark.parametrize("clip_argument", ["clip_norm", "clip_value"])
class TestClipping:
    def test_an_infinite_gradient_is_divergence(self, network_factory, clip_argument):
        # The loss is finite, so only the gradient shows the divergence.
        net = network_factory([3, 1])
        net.set_parameters({"dense1.weight": np.zeros((1, 3))})
        with pytest.raises(hd.DivergenceError, match="diverged at step 1"):
            net.step(np.full(3, 1e30), 1e15, optimizer=hd.SGD(0.1), **{clip_argument: 1.0})
        assert not flatten_parameters(net).any()

    def test_a_zero_gradient_stays_zero(self, network_factory, clip_argument):
        net = network_factory([3, 1])
        before = flatten_parameters(net)
        assert net.step(np.zeros(3), 0.0, optimizer=hd.SGD(0.1), **{clip_argument: 1.0}) == 0
        assert (flatten_parameters(net) == before).all()

    @pytest.mark.parametrize("scale", [1e2, 1e12])
    def test_update_norm_equals_clip_threshold(self, network_factory, clip_argument, scale):
        x, y = generate_regression_data()
        net = network_factory([3, 1])
        before = flatten_parameters(net)
        net.step(x * scale, y + scale, optimizer=hd.SGD(0.1), **{clip_argument: 0.5})
        norm_order = 2 if clip_argument == "clip_norm" else np.inf
        update_norm = np.linalg.norm(flatten_parameters(net) - before, norm_order)
        assert update_norm == pytest.approx(0.1 * 0.5, rel=1e-5)


def test_excessive_learning_rate_raises_divergence_error(network_factory):
    x, y = generate_regression_data()
    net = network_factory([3, 1])
    with pytest.raises(hd.DivergenceError, match=r"diverged at step \d+ in epoch \d+") as raised:
        net.fit(x, y, epochs=100, optimizer=hd.SGD(1e3))
    assert "a lower learning rate such as 100" in str(raised.value)
    assert "NaN" not in str(raised.value)
    assert "input" not in str(raised.value)
    assert f"after {net.steps} steps" in str(raised.value)
    assert len(raised.value.history.loss) == net.steps
    assert np.isfinite(flatten_parameters(net)).all()


def test_resumed_training_is_bitwise_identical(network_factory):
    x, y = generate_regression_data()
    reference, resumed = network_factory([3, 1]), network_factory([3, 1])
    expected_losses = reference.fit(x, y, epochs=6, batch_size=16).loss
    assert resumed.fit(x, y, epochs=3, batch_size=16).loss == expected_losses[:3]
    for net in (pickle.loads(pickle.dumps(resumed)), resumed):
        assert net.fit(x, y, epochs=3, batch_size=16).loss == expected_losses[3:]
        assert_same_parameters(net, reference)


@pytest.mark.parametrize(("best_epoch_number", "epochs_run"), [(37, 40), (20, 25), (40, 40)])
def test_early_stopping_restores_best_epoch(network_factory, best_epoch_number, epochs_run):
    x, y = generate_regression_data()
    reference = network_factory([3, 1])
    reference.fit(x, y, epochs=best_epoch_number, optimizer=hd.Adam(0.01))
    # The validation loss is 0 at that epoch only.
    validation = x, reference.predict(x)
    net = network_factory([3, 1])
    history = net.fit(x, y, epochs=40, optimizer=hd.Adam(0.01), validation=validation, patience=5)
    assert (history.best_epoch, len(history.loss)) == (best_epoch_number - 1, epochs_run)
    assert collect_state(net) == collect_state(reference)


def test_rows_sorted_by_class_are_split_at_random_and_in_proportion(network_factory):
    y = np.repeat([0, 1, 2], [70, 20, 10])
    net = network_factory([100, 3], loss="cross_entropy", standardize=False)
    net.set_parameters({"dense1.weight": np.zeros((3, 100))})
    # The inputs are one-hot, so a weight column changes only if its row is a training row.
    for _ in range(2):
        net.fit(np.eye(100), y, epochs=1, validation=0.2)
        validation_rows = np.flatnonzero(~net.parameters["dense1.weight"].any(axis=0))
        assert np.bincount(y[validation_rows]).tolist() == [14, 4, 2]
    assert len(set(np.diff(validation_rows[:14]))) > 2


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_l2_penalty_is_independent_of_batch_size(network_factory, reduction):
    x, y = np.zeros((40, 3)), np.zeros(40)  # so that only the penalty has a gradient
    for batch_size in (5, 40):
        net = network_factory([3, 1], l2=0.1)
        weight = net.parameters["dense1.weight"]
        loss = net.step(x[:batch_size], y[:batch_size], optimizer=hd.SGD(0.5), reduction=reduction)
        assert loss == pytest.approx(0.05 * np.sum(weight**2))
        np.testing.assert_allclose(net.parameters["dense1.weight"], 0.95 * weight, rtol=1e-6)


def test_l2_reaches_the_ridge_solution_at_any_batch_size(network_factory):
    x, y = generate_regression_data()
    x, y = x - x.mean(axis=0), y - y.mean()
    ridge = np.linalg.solve(x.T @ x / 40 + 0.5 * np.eye(3), x.T @ y / 40)
    for batch_size, steps in ((20, 120), (40, 60)):
        net = network_factory([3, 1], l2=0.5)
        net.fit(x, y, epochs=60, batch_size=batch_size, optimizer=hd.SGD(hd.Cosine(0.2, steps)))
        np.testing.assert_allclose(net.parameters["dense1.weight"][0], ridge, atol=5e-3)


def test_all_zero_row_weights_are_rejected(network_factory):
    x, y = generate_classification_data()
    net = network_factory([3, 3], loss="cross_entropy")
    before = collect_state(net)
    for train in (net.fit, net.step):
        for weights in (
            {"sample_weight": np.zeros(40)},
            {"class_weight": dict.fromkeys(range(3), 0)},
            {"sample_weight": y == 0, "class_weight": {0: 0}},
        ):
            with pytest.raises(ValueError, match="weight of zero"):
                train(x, y, **weights)
    assert collect_state(net) == before
