"""Argument validation in `fit_many`, which is independent of the backend."""

import threading
from unittest import mock

import numpy as np
import pytest

import hadamard as hd
from hadamard.inputs import data

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X[:, :2] * 2


def create_network(layers=(3, 4, 2), **arguments):
    return hd.Network(layers, **{"seed": 0, "jit": False} | arguments)


@pytest.mark.parametrize(
    ("other_arguments", "message"),
    [
        ({"layers": [3, 5, 2]}, r"nets\[1\] and nets\[0\] differ in their layers"),
        ({"activation": "tanh"}, "differ in their layers"),
        ({"loss": "huber"}, "differ in their loss"),
        ({"l2": 0.1}, "differ in their penalty"),
        ({"layers": None}, "differ in their layers"),
        ({"dtype": "float64"}, r"nets\[1\] has dtype='float64', but nets\[0\] has dtype='float32'"),
        ({"jit": True}, "jit=True"),
        ({"precision": "fast"}, "precision='fast'"),
    ],
)
def test_networks_must_have_equal_configurations(other_arguments, message):
    with pytest.raises(ValueError, match=message):
        hd.fit_many([create_network(), create_network(**other_arguments)], X, Y)


def test_networks_must_share_a_backend():
    with pytest.raises(ValueError, match="backend='array_api_strict'"):
        hd.fit_many(
            [create_network(), create_network(backend=pytest.importorskip("array_api_strict"))],
            X,
            Y,
        )


@pytest.mark.parametrize(
    ("nets", "error", "message"),
    [
        (list, ValueError, "nets is empty"),
        (create_network, TypeError, "list of networks, not a Network"),
        (lambda: [create_network(), "net"], TypeError, r"nets\[1\] is a str"),
        (
            lambda: [create_network()] * 2,
            ValueError,
            r"nets\[0\] and nets\[1\] are the same network",
        ),
    ],
)
def test_nets_must_list_distinct_networks(nets, error, message):
    with pytest.raises(error, match=message):
        hd.fit_many(nets(), X, Y)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizers": [hd.Adam()]}, ValueError, "2 networks, but optimizers has 1"),
        ({"optimizers": hd.Adam()}, TypeError, "pass optimizer="),
        ({"optimizers": [None, None], "optimizer": hd.Adam()}, TypeError, "not both"),
        ({"optimizers": [hd.SGD(0.1), 0.1]}, TypeError, r"(?s)not 0.1.*nets\[1\]"),
        ({"rows": [[0]] * 3}, ValueError, "2 networks, but rows has 3"),
        ({"rows": 5}, TypeError, "an entry for each network"),
        ({"rows": [0, 1]}, ValueError, r"rows\[0\] must be a list of indices"),
        ({"rows": [None, [0, 12]]}, ValueError, r"rows\[1\] contains 12, but .* 0 to 11"),
        ({"rows": [None, [-1]]}, ValueError, "contains -1"),
        ({"rows": [None, []]}, ValueError, r"rows\[1\] is empty"),
        ({"rows": [None, np.zeros(12, bool)]}, ValueError, "is empty"),
        ({"rows": [None, [True, False]]}, ValueError, r"12 rows, but the mask rows\[1\] has 2"),
        ({"rows": [None, [0.5]]}, TypeError, "integer indices or booleans"),
        ({"rows": [None, [3]], "validation": 0.5}, ValueError, r"(?s)two rows.*nets\[1\]"),
        ({"epoch": 3}, TypeError, "no argument called 'epoch'.*epochs"),
        ({"epochs": -1}, ValueError, "epochs"),
    ],
)
def test_invalid_arguments_leave_networks_unchanged(arguments, error, message):
    nets = [create_network(None), create_network(None, seed=1)]
    with pytest.raises(error, match=message):
        hd.fit_many(nets, X, Y, **arguments)
    for net in nets:
        with pytest.raises(ValueError, match="takes its widths"):
            net.predict(X)


def test_widths_are_inferred_from_the_data():
    nets, reference = (
        [create_network(None, seed=seed) for seed in range(2)],
        create_network(None, seed=1),
    )
    hd.fit_many(iter(nets), X, Y, rows=np.array([range(8), range(4, 12)], np.uint8), epochs=2)
    reference.fit(X[4:], Y[4:], epochs=2)
    np.testing.assert_array_equal(nets[1].predict(X), reference.predict(X))


def test_data_is_validated_once(monkeypatch):
    validate_features = mock.Mock(wraps=data.validate_features)
    monkeypatch.setattr(data, "validate_features", validate_features)
    hd.fit_many([create_network(None) for _ in range(4)], X, Y, validation=(X[:3], Y[:3]), epochs=1)
    assert [len(call.args[0]) for call in validate_features.call_args_list] == [12, 3]


def test_every_network_records_column_names():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b", "c"])
    nets = [create_network(), create_network(seed=1)]
    hd.fit_many(nets, frame, Y, epochs=1)
    np.testing.assert_array_equal(nets[1].predict(frame[["c", "a", "b"]]), nets[1].predict(X))
    with pytest.raises(ValueError, match=r"nets\[1\] takes the columns \('c', 'a', 'b'\)"):
        hd.fit_many([nets[0], create_network()], frame[["c", "a", "b"]], Y)


def test_a_callback_may_not_change_another_network():
    nets = [create_network(), create_network(seed=1)]
    with pytest.raises(RuntimeError, match="modify only the one passed to it"):
        hd.fit_many(nets, X, Y, callback=lambda net, history: nets[1].freeze("dense1"))


def test_another_thread_waits_until_all_have_trained():
    nets, predictions = [create_network(), create_network(seed=1)], []
    reader = threading.Thread(target=lambda: predictions.append(nets[1].predict(X)))

    def callback(net, history):
        if reader.ident is None:
            reader.start()
            reader.join(0.05)

    hd.fit_many(nets, X, Y, epochs=3, callback=callback)
    reader.join()
    np.testing.assert_array_equal(predictions[0], nets[1].predict(X))


def test_progress_bar_counts_rows_of_all_networks(capsys):
    hd.fit_many(
        [create_network(), create_network()], X, Y, rows=[None, range(8)], epochs=10, progress=True
    )
    assert "200/200" in capsys.readouterr().err
