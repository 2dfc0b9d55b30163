"""The defaults of `fit`: when it standardizes, how many epochs it runs, and its schedules."""

import pickle

import numpy as np
import pytest

import hadamard as hd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = X[:, 0] - X[:, 1]
PIXELS = np.where(RNG.random((300, 3)) < [0.01, 0.5, 1], RNG.random((300, 3)), 0)


def create_network(layers=(3, 8, 1), **options):
    return hd.Network(layers, jit=False, **{"seed": 0} | options)


def is_standardized(net):
    return "input_scaling.mean" in net.parameters


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (300 * X, Y),
        (X / 1000, Y),
        (X * [1, 1, 1e-4], Y),
        (X * [1, 1, 0.1] + [0, 0, 7], Y),
        (0.5 + X / 1000, Y),
        (X, 2e5 + 1e4 * Y),
        (X, Y / 1000),
    ],
    ids=["large", "small", "small column", "offset", "narrow", "large y", "small y"],
)
def test_badly_scaled_data_is_standardized(x, y):
    net, expected = create_network(), create_network(standardize=True)
    assert net.fit(x, y, epochs=2).loss == expected.fit(x, y, epochs=2).loss
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).predict(x), expected.predict(x))


@pytest.mark.parametrize("x", [X, 3 * X, PIXELS, 2 * PIXELS - 1, X[:2]])
def test_well_scaled_data_is_not_standardized(x):
    net, expected, y = create_network(), create_network(standardize=False), Y[: len(x)]
    assert net.fit(x, y, epochs=2).loss == expected.fit(x, y, epochs=2).loss
    assert not is_standardized(net)


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("cause", ["step", "weights", "frozen", "init", "pretrain"])
def test_modified_network_is_not_standardized_automatically(cause, is_copied):
    net = create_network(init=(lambda rng, shape: rng.random(shape)) if cause == "init" else "auto")
    match cause:
        case "step":
            net.step(100 * X, Y)
        case "weights":
            net.set_parameters({"dense2.bias": [1]})
        case "frozen":
            net.freeze("dense1")
        case "pretrain":
            net.pretrain(100 * X, epochs=1)
    net = pickle.loads(pickle.dumps(net)) if is_copied else net
    net.fit(100 * X, Y, epochs=1)
    assert not is_standardized(net)


def test_rejected_fit_and_diagnose_do_not_add_scaling_layers():
    net = create_network(activation="tanh")
    with pytest.raises(TypeError, match="optimizer"):
        net.fit(1000 * X, Y, optimizer="adam")
    assert net.diagnose(1000 * X, Y).findings == []
    assert not is_standardized(net)


def test_automatic_standardization_keeps_statistics_that_were_set():
    net = create_network(batch_norm=True)
    net.set_parameters({"batch_norm1.mean": np.full(8, 3.0)})
    net.fit(X * 1000, Y, epochs=0)
    assert is_standardized(net)
    assert net.parameters["batch_norm1.mean"].tolist() == [3.0] * 8


def test_fit_many_standardizes_all_networks_or_none(network_factory):
    x = np.concatenate([X[:150], 100 * X[150:]])
    nets = [network_factory([3, 4, 1]) for _ in range(3)]
    hd.fit_many(nets[:2], x, Y, rows=[slice(150), slice(150, None)], epochs=1)
    hd.fit_many(nets, X, Y, epochs=1)  # the new network is standardized too
    assert all(map(is_standardized, nets))


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_constant_columns_start_without_effect_and_can_be_learned_later(
    network_factory, activation
):
    net = network_factory([3, 16, 2], standardize=True, activation=activation)
    net.fit(X * [1, 1, 0] + [0, 0, 5], np.c_[Y, np.full(300, 0.125)], epochs=3)
    np.testing.assert_array_equal(net.predict(X), net.predict(X * [1, 1, 9]))
    assert set(net.predict(X)[:, 1]) == {0.125}
    x, y = X + np.array([0, 0, 5]), np.c_[Y, X[:, 2]]
    net.fit(x, y, epochs=40, optimizer=hd.Adam(0.02))
    assert np.corrcoef(net.predict(x)[:, 1], y[:, 1])[0, 1] > 0.95


@pytest.mark.parametrize("batch_norm", [False, True])
def test_network_learns_after_first_batch_of_identical_rows(batch_norm):
    net = create_network([3, 16, 16, 1], standardize=True, batch_norm=batch_norm)
    net.step(X[[0, 0]], Y[[0, 0]])
    net.fit(X, Y, epochs=60, optimizer=hd.Adam(0.02))
    assert np.mean((net.predict(X)[:, 0] - Y) ** 2) < 0.05 * Y.var()


@pytest.mark.parametrize(
    ("row_count", "batch_size", "epoch_count"),
    [(300, 128, 667), (1000, None, 256), (300, 1, 10), (30_000, 4096, 10)],
)
def test_first_fit_on_small_data_runs_more_epochs(row_count, batch_size, epoch_count):
    net, x, y = hd.Network([3, 1]), np.resize(X, (row_count, 3)), np.resize(Y, row_count)
    assert len(net.fit(x, y, batch_size=batch_size).loss) == epoch_count
    assert len(net.fit(x, y, batch_size=batch_size).loss) == 10


@pytest.mark.parametrize(
    "schedule", [hd.Cosine(0.1, 3), hd.WarmUp(hd.Cosine(0.1, 2), 1), hd.StepDecay(0.1, 3, 0)]
)
def test_finished_schedule_is_rejected(schedule):
    net = create_network()
    net.fit(X, Y, epochs=1, optimizer=hd.SGD(schedule))
    for call in (net.fit, net.step, lambda x, y: hd.fit_many([net], x, y)):
        with pytest.raises(ValueError, match=r"finished at a learning rate of 0.*Cosine\(lr\)"):
            call(X, Y)
    assert net.steps == 3


def test_a_cosine_without_steps_spans_each_fit(network_factory, tmp_path):
    net, expected = network_factory([3, 4, 1]), network_factory([3, 4, 1])
    net.fit(X, Y, epochs=2, optimizer=hd.Adam(hd.WarmUp(hd.Cosine(0.1), 2)))
    expected.fit(X, Y, epochs=2, optimizer=hd.Adam(hd.WarmUp(hd.Cosine(0.1, 4), 2)))
    net.save(tmp_path / "net")
    optimizer = hd.Adam(hd.WarmUp(hd.Cosine(0.1, 7), 2))
    expected_loss = expected.fit(X, Y, epochs=3, optimizer=optimizer).loss
    assert net.fit(X, Y, epochs=3).loss == expected_loss
    assert hd.load(tmp_path / "net").fit(X, Y, epochs=3).loss == pytest.approx(
        expected_loss, rel=1e-4
    )


def test_a_cosine_without_steps_needs_a_known_length():
    net = create_network()
    with pytest.raises(ValueError, match="number of updates is unknown"):
        net.step(X, Y, optimizer=hd.SGD(hd.Cosine(0.1)))
    assert net.steps == 0
    path = hd.descend(lambda _: -1, 0, hd.SGD(hd.Cosine(1)), 2)
    assert np.diff(path) == pytest.approx([1, 0.5])


@pytest.mark.parametrize("value", ["no", 1, None])
def test_flags_accept_only_booleans(value):
    calls = {
        "shuffle": lambda **options: create_network().fit(X, Y, **options),
        "monitor": lambda **options: hd.fit_many([create_network()], X, Y, **options),
        "per_sample": lambda **options: create_network().gradients(X, Y, **options),
        "batch_norm": create_network,
        "residual": create_network,
        "jit": hd.Network,
    }
    if value is not None:
        calls |= {"standardize": create_network, "progress": calls["shuffle"]}
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            call(**{name: value})


@pytest.mark.parametrize("method", ["fit", "step"])
@pytest.mark.parametrize(
    ("outputs", "y", "has_class_targets"),
    [
        (1, np.arange(300) % 2.0, True),
        (3, np.arange(300) % 3.0, True),
        (3, np.eye(3)[np.arange(300) % 3], True),
        (1, np.arange(300) % 4.0, False),
        (1, np.where(Y > 0, 1.0, -1.0), False),
        (3, X, False),
    ],
)
def test_classify_needs_class_targets(network_factory, method, outputs, y, has_class_targets):
    net = network_factory([3, outputs])
    options = {"epochs": 1} if method == "fit" else {}
    getattr(net, method)(X, y, **options)
    for tested_net in (net, pickle.loads(pickle.dumps(net.to("numpy")))):
        if has_class_targets:
            assert tested_net.classify(X).shape == (300,)
        else:
            with pytest.raises(ValueError, match="not class indices"):
                tested_net.classify(X)


def test_the_version_is_public():
    assert tuple(map(int, hd.__version__.split(".")[:2])) >= (0, 1)


def test_set_parameters_accepts_automatic_scaling_parameters():
    x = np.random.default_rng(4).normal(300, 20, (40, 2))
    trained, restored, unscaled = (hd.Network([2, 5, 1], seed=seed) for seed in range(3))
    trained.fit(x, x[:, 0], epochs=2)
    restored.set_parameters(trained.parameters)
    np.testing.assert_array_equal(restored.predict(x), trained.predict(x))
    unscaled.step(x / 300, x[:, 0] / 300)
    with pytest.raises(ValueError, match="standardizes its data"):
        hd.fit_many([trained, unscaled], x, x[:, 0])


def test_underflowed_step_decay_is_rejected():
    net, x = hd.Network([1, 1], seed=0), np.linspace(0, 1, 8)
    net.fit(x, x, epochs=30, optimizer=hd.SGD(hd.StepDecay(0.01, 1)))
    net.fit(x, x, epochs=10)
    with pytest.raises(ValueError, match="has finished at a learning rate of 0"):
        net.fit(x, x)
