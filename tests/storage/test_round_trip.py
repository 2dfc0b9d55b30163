"""A saved, pickled or copied network predicts and resumes training like the original."""

import copy
import pickle
import sys

import numpy as np
import pytest

import hadamard as hd
from hadamard.backend import DirectBackend
from hadamard.backend import selection as backend_selection
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_classification_data,
    generate_regression_data,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def save_and_load(net, path, **options):
    net.save(path)
    return hd.load(path, **options)


def test_resuming_equals_the_uninterrupted_run(network_factory, path):
    x, y = generate_regression_data()
    uninterrupted, interrupted = (
        network_factory([3, 4, 1], batch_norm=True, dropout=0.25, standardize=True)
        for _ in range(2)
    )
    options = {"batch_size": 16, "validation": 0.2}
    optimizer = hd.Adam(hd.WarmUp(hd.Cosine(0.05, 10), 2))
    expected = uninterrupted.fit(x, y, epochs=6, optimizer=optimizer, **options)
    interrupted.fit(x, y, epochs=3, optimizer=optimizer, **options)
    resumed = save_and_load(interrupted, path, backend=network_factory.keywords["backend"])
    history = resumed.fit(x, y, epochs=3, **options)
    assert history.loss == expected.loss[3:]
    assert history.validation_loss == expected.validation_loss[3:]
    assert collect_state(resumed) == collect_state(uninterrupted)


def test_file_loads_on_another_backend(network_factory, path):
    x, y = generate_regression_data()
    backend_net, numpy_net = network_factory([3, 1]), hd.Network([3, 1], seed=0)
    for net in (backend_net, numpy_net):
        net.fit(x, y, epochs=2)
    for net, backend in ((backend_net, "numpy"), (numpy_net, network_factory.keywords["backend"])):
        loaded = save_and_load(net, path, backend=backend)
        assert_same_parameters(loaded, net)
        assert loaded.fit(x, y, epochs=2).loss == pytest.approx(net.fit(x, y, epochs=2).loss, 1e-5)


NETWORKS = {
    "float64": {"layers": [3, 5, 3], "dtype": "float64", "loss": "cross_entropy", "l1": 0.1},
    "residual": {"layers": [3, 3, 3, 3], "residual": True, "activation": hd.LeakyReLU(0.3)},
    "output": {"layers": [3, 3], "output": "sigmoid", "init": "he", "l2": 0.1, "seed": 10**30},
    "no widths": {"loss": "cross_entropy", "batch_norm": True, "activation": "sine"},
    "objects": {
        "layers": [
            hd.BatchNorm(3, eps=0.1, momentum=0.5),
            hd.Residual(hd.Dense(3, 4), "gelu", hd.Residual(hd.Dropout(0.5)), hd.Dense(4, 3)),
            hd.Dense(3, 3, bias=False),
            "tanh",
            "softmax",
        ]
    },
}


@pytest.mark.parametrize("arguments", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize("epochs", [None, 2], ids=["new", "trained"])
def test_each_architecture_round_trips(arguments, epochs, path):
    x, y = generate_classification_data()
    net = hd.Network(**arguments, jit=False)
    if epochs:
        net.fit(x, y, epochs=epochs)
    copies = save_and_load(net, path), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)
    assert [repr(restored) for restored in copies] == 3 * [repr(net)]
    losses = net.fit(x, y, epochs=2, batch_size=16).loss
    for restored in copies:
        assert restored.fit(x, y, epochs=2, batch_size=16).loss == losses
        assert collect_state(restored) == collect_state(net)


@pytest.mark.parametrize(
    "optimizer",
    [
        hd.SGD(0.1),
        hd.SGD(hd.StepDecay(0.1, 2, 0.5), 0.8, True, weight_decay=0.1),
        hd.Adam(hd.Cosine(0.1, 9, 0.01), (0.5, 0.6), 0.1, maximize=True),
        hd.AdamW(hd.WarmUp(0.1, 9), 0.3),
        hd.RMSProp(0.1, 0.5, 0.1, momentum=0.3),
    ],
)
def test_each_optimizer_round_trips_with_frozen_layers(optimizer, path):
    x, y = generate_regression_data()
    net = hd.Network([3, 4, 4, 1], activation="tanh", seed=0, jit=False)
    net.fit(x, y, epochs=2, optimizer=hd.SGD(0.01))
    for name in ("dense1", "dense2"):
        net.unfreeze()
        net.freeze(name)
        net.fit(x, y, epochs=2, optimizer=optimizer)
    restored = save_and_load(net, path)
    for candidate, provided_optimizer in ((net, None), (restored, optimizer)):
        candidate.fit(x, y, epochs=1, optimizer=provided_optimizer)
        candidate.unfreeze()
        candidate.fit(x, y, epochs=2)
    assert_same_parameters(net, restored)


def test_column_names_are_preserved(path):
    x, y = generate_regression_data()
    frame = pytest.importorskip("pandas").DataFrame(x, columns=['"é"', "\\\n", "</b>"])
    net = hd.Network([3, 1], jit=False)
    net.fit(frame, y, epochs=1)
    assert (save_and_load(net, path).predict(frame.iloc[:, ::-1]) == net.predict(x)).all()


def create_linear_activation(name, factor):
    return hd.Activation(name, lambda xp, z: factor * z, lambda xp, z, a: factor + 0 * z)


def test_user_defined_functions_may_have_built_in_names(path):
    relu = create_linear_activation("relu", 2)
    loss = hd.Loss("quadratic", lambda xp, a, y: xp.sum(a * y, axis=1), lambda xp, a, y: y)
    layers = [hd.Dense(3, 4), relu, hd.Dense(4, 4), "relu", hd.Dense(4, 1)]
    net = hd.Network(layers, loss=loss, jit=False)
    with pytest.raises(ValueError, match=r"user-defined activation.*'relu'.*custom="):
        save_and_load(net, path, custom=[loss])
    with pytest.raises(ValueError, match=r"user-defined loss.*'quadratic'"):
        save_and_load(net, path, custom=relu)
    with pytest.raises(ValueError, match="2 different activation objects"):
        save_and_load(net, path, custom=[loss, relu, create_linear_activation("relu", 3)])
    with pytest.raises(TypeError, match="custom must list"):
        save_and_load(net, path, custom={"relu": relu})
    x, y = generate_regression_data()
    assert save_and_load(net, path, custom=[loss, relu]).cost(x, y) == net.cost(x, y)


def test_user_defined_functions_may_share_a_name(path):
    first, second, x = (
        create_linear_activation("line", 2),
        create_linear_activation("line", 3),
        generate_regression_data()[0],
    )
    net = hd.Network([hd.Dense(3, 4), first, hd.Dense(4, 1), second], jit=False)
    with pytest.raises(ValueError, match="at least 2 different"):
        save_and_load(net, path, custom=[first])
    for restored in (save_and_load(net, path, custom=[first, second]), copy.deepcopy(net)):
        assert (restored.predict(x) == net.predict(x)).all()


def test_init_function_is_needed_only_until_the_network_is_built(path):
    def initialize_small(rng, shape):
        return rng.normal(0, 0.01, shape)

    net = hd.Network(init=initialize_small, jit=False)
    with pytest.raises(ValueError, match=r"user-defined init function.*'initialize_small'"):
        save_and_load(net, path)
    unbuilt = save_and_load(net, path, custom=[initialize_small])
    for candidate in (net, unbuilt):
        candidate.fit(*generate_regression_data(), epochs=1)
    for restored in (unbuilt, save_and_load(net, path), pickle.loads(pickle.dumps(net))):
        assert_same_parameters(restored, net)


def decay_lr(step):
    return 0.1 / (1 + step)


@pytest.mark.parametrize(
    "source", ["file", "pickle of a lambda", "pickle of an unimportable function"]
)
def test_resuming_requires_the_user_defined_schedule_and_keeps_optimizer_state(
    source, path, monkeypatch
):
    (x, y), schedule = generate_regression_data(), decay_lr
    optimizer = hd.Adam((lambda step: schedule(step)) if "lambda" in source else decay_lr)
    net = hd.Network([3, 1], jit=False)
    net.fit(x, y, epochs=2, optimizer=optimizer)
    pickled = pickle.dumps(net)
    monkeypatch.delattr(sys.modules[__name__], "decay_lr")
    restored = save_and_load(net if source == "file" else pickle.loads(pickled), path)
    for train in (restored.fit, restored.step, pickle.loads(pickled).fit):
        with pytest.raises(ValueError, match="Pass the optimizer again"):
            train(x, y)
    assert restored.fit(x, y, optimizer=optimizer).loss == net.fit(x, y).loss
    assert_same_parameters(restored, net)


def test_pickle_preserves_a_picklable_schedule():
    net = hd.Network([3, 1], jit=False)
    x, y = generate_regression_data()
    net.fit(x, y, epochs=2, optimizer=hd.AdamW(decay_lr))
    restored = pickle.loads(pickle.dumps(net))
    assert restored.fit(x, y).loss == net.fit(x, y).loss


def test_pickle_preserves_the_backend(network_factory):
    net = network_factory([3, 1])
    assert pickle.loads(pickle.dumps(net)).backend == net.backend


def test_pickle_falls_back_to_numpy_if_its_backend_is_unavailable(network_factory, monkeypatch):
    x, y = generate_regression_data()
    net = network_factory([3, 1])
    net.fit(x, y, epochs=1)
    pickled, create = pickle.dumps(net), backend_selection._create_backend

    def create_numpy_only(name, options):
        if name != "numpy":
            raise hd.BackendError("There is no GPU.")
        return create(name, options)

    monkeypatch.setattr(backend_selection, "_create_backend", create_numpy_only)
    monkeypatch.setitem(sys.modules, "array_api_strict", None)
    if net.backend == "numpy":
        loaded = pickle.loads(pickled)
    else:
        with pytest.warns(UserWarning, match="now on NumPy"):
            loaded = pickle.loads(pickled)
    assert loaded.backend == "numpy"
    assert_same_parameters(loaded, net)
    np.testing.assert_allclose(
        loaded.predict(x)[:, 0],
        x @ flatten_parameters(net)[:3] + flatten_parameters(net)[3],
        atol=1e-6,
    )


def test_only_one_of_several_processes_writes(path, monkeypatch):
    monkeypatch.setattr(DirectBackend, "is_primary_process", False)
    hd.Network([3, 1], backend=np).save(path)
    assert not list(path.parent.iterdir())
