"""`fit_many` gives each network the same result as a separate `fit`."""

import threading

import numpy as np
import pytest

import hadamard as hd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(44, 3)).astype(np.float32)
Y = np.sin(X[:, :2]) + 0.3 * RNG.normal(size=(44, 2)).astype(np.float32)
LABELS = np.argmax(X, axis=1)


def create_identical_ensembles(network_factory, network_count=3, layers=(3, 6, 2), **arguments):
    """Return a list of networks, and a list of identical reference networks."""

    def create_ensemble():
        return [
            network_factory(layers, activation="tanh", seed=seed, **arguments)
            for seed in range(network_count)
        ]

    return create_ensemble(), create_ensemble()


def assert_same_training(net, history, reference, expected, tolerance=1e-4):
    assert net.steps == reference.steps
    assert history.best_epoch == expected.best_epoch
    np.testing.assert_allclose(history.loss, expected.loss, rtol=tolerance)
    np.testing.assert_allclose(history.validation_loss, expected.validation_loss, rtol=tolerance)
    for name, value in reference.parameters.items():
        np.testing.assert_allclose(net.parameters[name], value, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_per_network_seeds_and_learning_rates(network_factory, dtype, tolerance):
    nets, references = create_identical_ensembles(network_factory, dtype=dtype)
    optimizers = [hd.Adam(0.01), hd.Adam(0.03), hd.Adam(lambda step: 0.05 / (1 + step))]
    histories = hd.fit_many(nets, X, Y, optimizers=optimizers, epochs=3, batch_size=8)
    for net, history, reference, optimizer in zip(
        nets, histories, references, optimizers, strict=True
    ):
        expected = reference.fit(X, Y, optimizer=optimizer, epochs=3, batch_size=8)
        assert_same_training(net, history, reference, expected, tolerance)
        assert history.error is None


@pytest.mark.parametrize("batch_size", [8, pytest.param(None, marks=pytest.mark.slow)])
def test_per_network_rows(network_factory, batch_size):
    nets, references = create_identical_ensembles(network_factory, 4)
    rows = [np.arange(44) % 11 != 0, [3, 3, 7, 43], slice(20, None), None]
    histories = hd.fit_many(nets, X, Y, rows=rows, epochs=2, batch_size=batch_size)
    for net, history, reference, row_indices in zip(nets, histories, references, rows, strict=True):
        row_indices = slice(None) if row_indices is None else row_indices
        assert_same_training(
            net,
            history,
            reference,
            reference.fit(X[row_indices], Y[row_indices], epochs=2, batch_size=batch_size),
        )


def test_scaling_weights_and_split_follow_each_networks_rows(network_factory):
    arguments = {"batch_norm": True, "dropout": 0.2, "standardize": True, "loss": "cross_entropy"}
    nets, references = create_identical_ensembles(network_factory, 2, (3, 6, 3), **arguments)
    rows, weights = [np.arange(30), np.arange(14, 44)], np.linspace(1, 3, 44)
    options = {"epochs": 2, "batch_size": 8, "validation": 0.2, "class_weight": "balanced"}
    options |= {"clip_norm": 0.5, "optimizer": hd.SGD(0.1)}
    histories = hd.fit_many(nets, X, LABELS, rows=rows, sample_weight=weights, **options)
    for net, history, reference, row_indices in zip(nets, histories, references, rows, strict=True):
        expected = reference.fit(
            X[row_indices], LABELS[row_indices], sample_weight=weights[row_indices], **options
        )
        assert_same_training(net, history, reference, expected)


def test_early_stopping_is_per_network(network_factory):
    nets, references = create_identical_ensembles(network_factory)
    optimizers = [hd.Adam(0.001), hd.Adam(0.1), hd.Adam(0.5)]
    options = {"epochs": 9, "batch_size": 8, "validation": (X[32:], Y[32:]), "patience": 2}
    histories = hd.fit_many(nets, X[:32], Y[:32], optimizers=optimizers, **options)
    assert len(histories[0].loss) == 9 > len(histories[2].loss)
    for net, history, reference, optimizer in zip(
        nets, histories, references, optimizers, strict=True
    ):
        assert_same_training(
            net, history, reference, reference.fit(X[:32], Y[:32], optimizer=optimizer, **options)
        )


def test_divergence_does_not_affect_other_networks(network_factory):
    nets, references = create_identical_ensembles(network_factory)
    optimizers = [hd.SGD(0.1), hd.SGD(1e3), hd.SGD(0.05)]
    options = {"epochs": 4, "batch_size": 8}
    histories = hd.fit_many(nets, X[:40], Y[:40], optimizers=optimizers, **options)
    assert [history.error is None for history in histories] == [True, False, True]
    for net, history, reference, optimizer in zip(
        nets, histories, references, optimizers, strict=True
    ):
        if history.error is None:
            expected = reference.fit(X[:40], Y[:40], optimizer=optimizer, **options)
            assert_same_training(net, history, reference, expected)
            continue
        assert isinstance(history.error, hd.DivergenceError)
        with pytest.raises(hd.DivergenceError):
            reference.fit(X[:40], Y[:40], optimizer=optimizer, **options)
        assert net.steps == reference.steps
        assert all(np.isfinite(value).all() for value in net.parameters.values())


def test_fit_step_and_fit_many_continue_one_run(network_factory):
    nets, references = create_identical_ensembles(network_factory)
    for net in nets[0], references[0]:
        net.fit(X, Y, epochs=1, batch_size=8)
    hd.fit_many(nets, X, Y, epochs=1, batch_size=8)
    hd.fit_many(nets[::-1], X, Y, epochs=1, batch_size=8)
    for net, reference in zip(nets, references, strict=True):
        reference.fit(X, Y, epochs=2, batch_size=8)
        assert net.step(X[:4], Y[:4]) == pytest.approx(reference.step(X[:4], Y[:4]), rel=1e-4)
        history = net.fit(X, Y, epochs=1, batch_size=8)
        assert_same_training(net, history, reference, reference.fit(X, Y, epochs=1, batch_size=8))


def test_optimizers_and_frozen_layers_may_differ(network_factory):
    nets, references = create_identical_ensembles(network_factory, 5)
    optimizers = [hd.Adam(0.01), hd.SGD(0.1), hd.Adam(0.02), hd.SGD(0.1, momentum=0.5), hd.Adam()]
    nets[4].freeze("dense1")
    references[4].freeze("dense1")
    options = {"epochs": 1, "batch_size": 8}
    histories = hd.fit_many(nets, X[:40], Y[:40], optimizers=optimizers, **options)
    for net, history, reference, optimizer in zip(
        nets, histories, references, optimizers, strict=True
    ):
        assert_same_training(
            net, history, reference, reference.fit(X[:40], Y[:40], optimizer=optimizer, **options)
        )


def test_callbacks_run_on_the_callers_thread_and_may_read_any_network(network_factory):
    nets, references = create_identical_ensembles(network_factory)
    thread_ids = set()

    def callback(net, history):
        thread_ids.add(threading.get_ident())
        assert all(np.isfinite(other_net.predict(X[:4])).all() for other_net in nets)
        if net in (nets[0], references[0]):
            net.freeze("dense1")
        return net in (nets[1], references[1])

    options = {"epochs": 3, "batch_size": 8, "callback": callback}
    histories = hd.fit_many(nets, X[:40], Y[:40], **options)
    assert thread_ids == {threading.get_ident()}
    assert [len(history.loss) for history in histories] == [3, 1, 3]
    for net, history, reference in zip(nets, histories, references, strict=True):
        assert_same_training(net, history, reference, reference.fit(X[:40], Y[:40], **options))


def test_interrupt_stops_each_network_at_a_step_boundary(network_factory):
    nets, references = create_identical_ensembles(network_factory)

    def interrupt_at_step_10(step):
        if step == 10:
            raise KeyboardInterrupt
        return 1e-3

    optimizers = [hd.Adam(), hd.Adam(interrupt_at_step_10), hd.Adam()]
    with pytest.raises(KeyboardInterrupt):
        hd.fit_many(nets, X[:40], Y[:40], optimizers=optimizers, epochs=4, batch_size=8)
    assert nets[1].steps == 10
    for net, reference in zip(nets, references, strict=True):
        reference.fit(X[:40], Y[:40], epochs=net.steps // 5, batch_size=8)
        assert_same_training(net, hd.History(), reference, hd.History())


def test_interrupt_restores_each_networks_best_epoch(network_factory):
    nets, _ = create_identical_ensembles(network_factory)
    histories = {}

    def callback(net, history):
        histories[net] = history
        if len(history.loss) == 5:
            raise KeyboardInterrupt

    # The validation targets are negated, so training increases the validation loss.
    options = {"batch_size": 8, "validation": (X[32:], -Y[32:]), "patience": 9}
    with pytest.raises(KeyboardInterrupt):
        hd.fit_many(nets, X[:32], Y[:32], optimizer=hd.Adam(0.02), callback=callback, **options)
    for net, history in histories.items():
        assert history.best_epoch < len(history.loss) - 1
        assert net.cost(X[32:], -Y[32:]) == pytest.approx(min(history.validation_loss), rel=1e-5)
