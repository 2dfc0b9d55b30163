import numpy as np
import pytest

import hadamard as hd
from hadamard.training.split import split_rows
from tests.helpers import assert_same_parameters, collect_state, generate_regression_data


def test_validation_loss_is_computed_after_each_epoch(network_factory):
    (x, y), validation = generate_regression_data(), generate_regression_data(9, seed=1)
    net, reference_net, expected_losses = (
        network_factory([3, 1], l2=0.5),
        network_factory([3, 1], l2=0.5),
        [],
    )
    history = net.fit(
        x,
        y,
        epochs=3,
        validation=validation,
        callback=lambda net, _: expected_losses.append(net.cost(*validation)),
    )
    assert history.validation_loss == expected_losses
    reference_net.fit(x, y, epochs=3)
    assert_same_parameters(net, reference_net)


def test_validation_rows_may_have_weights(network_factory):
    x, y = generate_regression_data()
    net = network_factory([3, 1])
    history = net.fit(x, y, epochs=1, validation=(x, y, 7 * (np.arange(40) < 10)))
    assert history.validation_loss == pytest.approx([net.cost(x[:10], y[:10])])


def test_patience_restores_statistics_and_optimizer_state(network_factory):
    def create_network():
        return network_factory([3, 4, 1], batch_norm=True)

    x, y = generate_regression_data(32)
    options = {"batch_size": 16, "optimizer": hd.SGD(0.1, momentum=0.5)}
    net, reference = create_network(), create_network()
    history = net.fit(x, y, epochs=50, validation=(x, -y), patience=2, **options)
    assert len(history.loss) == history.best_epoch + 3
    reference.fit(x, y, epochs=history.best_epoch + 1, **options)
    assert collect_state(net) == collect_state(reference)


def test_standardization_excludes_validation_rows():
    x = np.random.default_rng(0).normal(500, 20, (50, 2))
    net = hd.Network([2, 1], standardize=True, seed=3, jit=False)
    net.fit(x, x[:, 0], epochs=1, validation=0.3)
    training_rows = split_rows(range(50), 0.3, None, 3).training_rows
    np.testing.assert_allclose(
        net.parameters["input_scaling.mean"], x[training_rows].mean(0), rtol=1e-6
    )


def test_a_scaling_that_was_set_is_kept_and_the_other_is_fitted():
    x, y = generate_regression_data()
    net = hd.Network([3, 1], standardize=True, jit=False)
    net.set_parameters({"input_scaling.deviation": [2, 2, 2]})
    net.fit(x, y + 100, epochs=1)
    assert net.parameters["input_scaling.deviation"].tolist() == [2, 2, 2]
    assert net.parameters["target_scaling.mean"].item() == pytest.approx(y.mean() + 100)


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.5, 0.9, 0.999])
@pytest.mark.parametrize("rows", [range(300), range(100, 300), np.arange(300)[::-2]])
def test_a_split_is_a_stratified_partition(fraction, rows):
    labels = np.random.default_rng(0).choice(4, 300, p=[0.7, 0.2, 0.0, 0.1])
    training_rows, validation_rows, _ = split_rows(rows, fraction, labels, 0)
    assert sorted([*training_rows, *validation_rows]) == sorted(rows)
    assert len(validation_rows) == np.clip(round(fraction * len(rows)), 1, len(rows) - 1)
    expected_counts = np.bincount(labels[rows]) * len(validation_rows) / len(rows)
    assert (abs(np.bincount(labels[validation_rows], minlength=4) - expected_counts) <= 1).all()


def test_singleton_class_stays_in_training_set():
    labels = np.array([0] * 6 + [1, 2, 3, 4])
    for seed in range(20):
        assert not labels[split_rows(range(10), 0.5, labels, seed).validation_rows].any()


@pytest.mark.parametrize(
    ("return_value", "expected_epochs"),
    [(True, 1), (np.True_, 1), (np.array(True), 1), (None, 3), (np.False_, 3), (12, 3), ([0], 3)],
)
def test_only_true_from_a_callback_stops(return_value, expected_epochs):
    history = hd.Network([3, 1], jit=False).fit(
        *generate_regression_data(), epochs=3, callback=lambda *_: return_value
    )
    assert len(history.loss) == expected_epochs


def test_a_callback_may_change_the_network(network_factory):
    def reset_parameters(net, history):
        net.set_parameters(initial_parameters)

    net = network_factory([3, 1])
    initial_parameters = net.parameters
    assert (
        len(set(net.fit(*generate_regression_data(), epochs=3, callback=reset_parameters).loss))
        == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": 1.0}, "fraction between 0 and 1, not 1.0"),
        ({"validation": True}, "fraction between 0 and 1"),
        ({"validation": generate_regression_data()[0]}, r"\(x, y\).*type ndarray"),
        ({"validation": (np.ones((2, 3)),)}, "not a tuple of length 1"),
        ({"validation": generate_regression_data(5, 2)}, "In validation: x has 2 columns"),
        ({"validation": (np.ones((2, 3)), [0, np.nan])}, "In validation: y .*NaN at row 1"),
        ({"patience": 3}, "Pass validation"),
        ({"patience": 0, "validation": 0.2}, "patience must be at least 1"),
        ({"callback": "print"}, "callback must be a function"),
        ({"epochs": 2.5}, "epochs must be .*, not 2.5"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"optimizer": hd.Adam}, "optimizer must be"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"reduction": "max"}, "reduction must be"),
    ],
)
def test_invalid_options_leave_network_unchanged(options, message):
    net = hd.Network([3, 1], standardize=True)
    initial_state = collect_state(net)
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(*generate_regression_data(), **options)
    assert collect_state(net) == initial_state
