"""A call that repeats the previous call's shapes skips no check that depends on values."""

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)
LABELS = np.arange(6) % 2


def test_repeated_prediction_follows_the_values_and_the_weights(network_factory):
    net = network_factory([3, 4, 2], loss="cross_entropy")
    for x in (X, X + 1, np.asfortranarray(X), X.astype(np.float64), X[::-1]):
        for _ in range(2):
            np.testing.assert_array_equal(net.predict(x), net.copy().predict(x))
            net.step(X, LABELS)
    assert net.predict(X, layer="dense1").shape == (6, 4)
    assert net.predict(X).shape == (6, 2)
    with pytest.raises(ValueError, match="x contains NaN"):
        net.predict(np.full_like(X, np.nan))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.full_like(X, np.inf), LABELS, "x contains infinity"),
        (X, LABELS + 1, "y contains class 2"),
    ],
)
def test_repeated_step_rejects_invalid_values(network_factory, x, y, message):
    net = network_factory([3, 4, 2], loss="cross_entropy")
    net.step(X, LABELS)
    net.step(X, LABELS)
    with pytest.raises(ValueError, match=message):
        net.step(x, y)
    assert net.steps == 2


def test_repeated_step_follows_its_arguments(network_factory):
    net, expected = (network_factory([3, 4, 2], loss="cross_entropy", seed=0) for _ in range(2))
    for arguments in (
        {},
        {"optimizer": hd.SGD(0.1)},
        {},
        {"clip_norm": 0.01},
        {"optimizer": hd.SGD(0.5)},
    ):
        for _ in range(2):
            loss = expected.step(X.tolist(), LABELS, **arguments)
            assert net.step(X, LABELS, **arguments) == loss


def test_repeated_step_stops_at_the_end_of_its_schedule(network_factory):
    net, optimizer = network_factory([3, 2], loss="cross_entropy"), hd.SGD(hd.Cosine(0.1, steps=3))
    for _ in range(3):
        net.step(X, LABELS, optimizer=optimizer)
    with pytest.raises(ValueError, match="has finished"):
        net.step(X, LABELS, optimizer=optimizer)


def test_repeated_calls_check_embedding_indices(network_factory):
    net, x = network_factory([hd.Embedding(2, 3), hd.Dense(3, 1)]), LABELS[:, None]
    for call in (net.predict, lambda x: net.step(x, X[:, :1])):
        call(x)
        call(x)
        with pytest.raises(ValueError, match="needs an integer from 0 to 1"):
            call(x + 1)
