"""SOAP, Levenberg–Marquardt and L-BFGS."""

import pickle
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import hadamard as hd
from hadamard.equations import lbfgs, levenberg_marquardt
from hadamard.equations.full_batch import Evaluation
from tests.helpers import assert_close, assert_same_parameters, collect_state
from tests.training import second_order_references as references

X = np.random.default_rng(0).uniform(-1, 1, (60, 3))
Y = np.stack([np.sin(2 * X[:, 0]) * X[:, 1], X[:, 2] ** 2], axis=1)
WEIGHTS = np.linspace(0.0, 2.0, 60)
OPTIMIZERS = {
    "soap": hd.SOAP(0.01, precondition_frequency=3),
    "lbfgs": hd.LBFGS(history_size=3),
    "levenberg_marquardt": hd.LevenbergMarquardt(),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
each_full_batch_optimizer = pytest.mark.parametrize(
    "optimizer", [hd.LBFGS(), hd.LevenbergMarquardt()], ids=repr
)


def create_network(widths=(3, 5, 2), **arguments):
    return hd.Network(widths, **{"activation": "tanh", "seed": 0, **arguments})


@pytest.mark.parametrize("max_size", [1024, 4])
def test_soap_follows_the_reference(network_factory, max_size):
    net = network_factory([3, 6, 4, 2], activation="tanh", dtype="float64")
    batches = list(zip(np.split(X, 4), np.split(Y, 4), strict=True)) * 6
    expected = references.train_with_soap(net.parameters, batches, 0.01, 7, max_size)
    optimizer = hd.SOAP(0.01, precondition_frequency=7, max_precondition_size=max_size)
    net.fit(X, Y, epochs=6, batch_size=15, shuffle=False, optimizer=optimizer)
    assert_close(net.parameters, expected, 1e-8)


@pytest.mark.parametrize(("row_count", "l2"), [(60, 0.0), (60, 1e-3), (9, 0.0), (9, 1e-3)])
def test_levenberg_marquardt_follows_the_reference_in_both_spaces(network_factory, row_count, l2):
    net = network_factory([3, 5, 2], activation="tanh", dtype="float64", l2=l2)
    x, y, weights = X[:row_count], Y[:row_count], WEIGHTS[:row_count]
    expected = references.train_with_levenberg_marquardt(net.parameters, x, y, weights, l2, 6)
    net.fit(x, y, epochs=6, sample_weight=weights, optimizer=hd.LevenbergMarquardt())
    assert_close(net.parameters, expected, 1e-8)


def test_levenberg_marquardt_accumulates_blocks(monkeypatch):
    expected = create_network(dtype="float64")
    expected.fit(X, Y, epochs=3, optimizer=hd.LevenbergMarquardt())
    monkeypatch.setattr("hadamard.training.objective._JACOBIAN_BLOCK_ELEMENTS", 0)
    monkeypatch.setattr("hadamard.training.objective.JACOBIAN_BLOCK_ROWS", 7)
    net = create_network(dtype="float64")
    net.fit(X, Y, epochs=3, optimizer=hd.LevenbergMarquardt())
    assert_close(net.parameters, expected.parameters, 1e-10)


def test_lbfgs_agrees_across_backends_for_any_loss(network_factory):
    arguments = {"loss": "cross_entropy", "activation": "tanh", "dtype": "float64", "l2": 1e-3}
    nets = network_factory([3, 5, 2], **arguments), create_network(jit=False, **arguments)
    for net in nets:
        history = net.fit(X, Y.argmax(axis=1), epochs=8, optimizer=hd.LBFGS(4))
        assert history.loss[-1] == pytest.approx(net.cost(X, Y.argmax(axis=1)), rel=1e-10)
        assert history.loss == sorted(history.loss, reverse=True)
    assert_close(nets[0].parameters, nets[1].parameters, 1e-8)


def test_lbfgs_reaches_the_minimum_that_scipy_does():
    minimize = pytest.importorskip("scipy.optimize").minimize
    net, labels = (
        hd.Network([3, 1], loss="binary_cross_entropy", l2=0.01, dtype="float64"),
        X[:, 0] > 0,
    )

    def compute_loss(vector):
        z = X @ vector[:3] + vector[3]
        return np.mean(np.logaddexp(0, z) - labels * z) + 0.005 * np.sum(vector[:3] ** 2)

    history = net.fit(X, labels, optimizer=hd.LBFGS())
    assert history.converged
    assert len(history.loss) < 60
    assert history.loss[-1] == pytest.approx(minimize(compute_loss, np.zeros(4)).fun, rel=1e-7)


@pytest.mark.parametrize("scale", [1e-4, 0.3, 1.0, 50.0, 1e4])
def test_line_search_meets_the_strong_wolfe_conditions(scale):
    class Objective:
        def evaluate(self, point):
            return Evaluation(point, np.sum(np.cosh(point - 1)), np.sinh(point - 1))

    start, direction = Objective().evaluate(np.array([-2.0, 0.0])), scale * np.array([2.0, 1.0])
    with np.errstate(all="ignore"):
        end = lbfgs._search_line(Objective(), start, direction)
    step = end.parameters - start.parameters
    assert end.loss <= start.loss + 1e-4 * start.gradient @ step
    assert abs(end.gradient @ step) <= 0.9 * abs(start.gradient @ step)


@each_optimizer
def test_resuming_from_a_file_is_exact(network_factory, optimizer, tmp_path):
    whole, part = (network_factory([3, 5, 2], activation="tanh") for _ in range(2))
    options = {"validation": 0.2, "batch_size": "auto" if optimizer.is_full_batch else 10}
    whole.fit(X, Y, epochs=7, optimizer=optimizer, **options)
    part.fit(X, Y, epochs=4, optimizer=optimizer, **options)
    part.save(tmp_path / "net")
    engine = part._engine
    resumed = hd.load(tmp_path / "net", backend=engine.backend_argument, jit=engine.options.jit)
    resumed.fit(X, Y, epochs=3, **options)
    assert collect_state(resumed) == collect_state(whole)


@each_optimizer
def test_fit_many_and_step_match_fit(network_factory, optimizer):
    nets = [
        network_factory([3, 5, 2], activation="tanh", dtype="float64", seed=s) for s in (0, 1, 0, 0)
    ]
    hd.fit_many(nets[:2], X, Y, epochs=5, optimizer=optimizer)
    nets[2].fit(X, Y, epochs=5, optimizer=optimizer)
    initial_loss = nets[3].cost(X, Y)
    losses = [nets[3].step(X, Y, optimizer=optimizer) for _ in range(5)]
    assert losses[0] == pytest.approx(initial_loss)
    for net in (nets[0], nets[3]):
        assert_close(net.parameters, nets[2].parameters, 1e-8)


def test_soap_does_not_depend_on_chunk_lengths():
    nets = [create_network() for _ in range(2)]
    nets[1]._engine.backend.max_chunk_multiply_adds = 1
    for net in nets:
        optimizer = hd.SOAP(hd.Cosine(0.01), weight_decay=0.1, precondition_frequency=5)
        net.fit(X, Y, epochs=3, batch_size=7, clip_norm=0.1, optimizer=optimizer)
    assert_same_parameters(*nets)


@each_optimizer
def test_callback_can_freeze_and_unfreeze_layers(optimizer):
    net, weights = create_network(), []

    def toggle_layer(net, history):
        weights.append(net.parameters["dense1.weight"])
        (net.freeze if 2 <= len(history.loss) < 5 else net.unfreeze)("dense1")
        return len(history.loss) == 8

    history = net.fit(X, Y, epochs=20, optimizer=optimizer, callback=toggle_layer)
    assert len(history.loss) == 8
    assert history.loss[-1] < history.loss[4] < history.loss[1]
    np.testing.assert_array_equal(weights[1], weights[4])
    assert (weights[5] != weights[4]).all()


@each_optimizer
def test_early_stopping_and_interrupts_leave_a_complete_state(optimizer):
    net = create_network()
    history = net.fit(X, Y, epochs=200, optimizer=optimizer, validation=(X, -Y), patience=2)
    assert len(history.loss) == history.best_epoch + 3
    assert net.cost(X, -Y) == pytest.approx(min(history.validation_loss))

    def interrupt(net, history):
        raise KeyboardInterrupt

    expected = pickle.loads(pickle.dumps(net))
    expected.fit(X, Y, epochs=1)
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, Y, callback=interrupt)
    assert collect_state(net) == collect_state(expected)


DEGENERATE_PROBLEMS = {
    "width of 1": ([1, 1, 1], X[:, :1], Y[:, :1], {}),
    "rank-deficient": ([6, 9, 2], np.tile(X[:2, :1], 6), Y[:2], {}),
    "dead units": ([3, 5, 2], X, Y, {"dense1.bias": np.full(5, -100.0)}),
    "perfect fit": ([3, 5, 2], 0 * X, 0 * Y, {}),
    "linear": ([3, 2], X, X[:, :2], {}),
    "tiny targets": ([3, 2], 1e-20 * X, 1e-20 * Y, {}),
}


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("problem", DEGENERATE_PROBLEMS)
def test_degenerate_problems_stay_finite(optimizer, dtype, problem):
    widths, x, y, parameters = DEGENERATE_PROBLEMS[problem]
    net = hd.Network(widths, dtype=dtype, standardize=False, seed=0)
    net.set_parameters(parameters)
    initial_loss = net.cost(x, y)
    history = net.fit(x, y, epochs=300, optimizer=optimizer)
    assert all(np.isfinite(array).all() for array in net.parameters.values())
    assert net.cost(x, y) <= initial_loss + (0 if optimizer.is_full_batch else 1e-6)
    if optimizer.is_full_batch and problem in ("perfect fit", "linear", "dead units"):
        assert history.converged


@each_full_batch_optimizer
def test_converged_network_learns_other_data(optimizer):
    net = hd.Network([3, 2], seed=0)
    for y in (X[:, :2], 3 * X[:, 1:]):
        assert net.fit(X, y, optimizer=optimizer).converged
        assert net.cost(X, y) < 1e-10


@each_full_batch_optimizer
def test_layers_scaling_and_labels_are_supported(optimizer):
    layers = [hd.Dense(3, 6), hd.BatchNorm(6), "tanh", hd.Residual(hd.Dense(6, 6), "tanh")]
    net = hd.Network([*layers, hd.Dense(6, 2)], standardize=True, seed=0)
    net.freeze("batch_norm1")
    assert net.fit(100 * X, 50 + Y, epochs=200, optimizer=optimizer).loss[-1] < 0.02
    net, labels = create_network(output="sigmoid"), Y.argmax(axis=1)
    net.fit(X, labels, epochs=200, optimizer=optimizer)
    # Saturated outputs make local minima, so only stationarity is guaranteed.
    assert max(np.abs(gradient).max() for gradient in net.gradients(X, labels).values()) < 1e-6


@each_full_batch_optimizer
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"dropout": 0.1}, {}, "dropout1 makes the loss random"),
        ({"batch_norm": True}, {}, "batch_norm1 couples the rows"),
        ({}, {"batch_size": 32}, "all 60 rows, but batch_size is 32"),
        ({}, {"clip_norm": 1.0}, "Omit clip_norm"),
        ({}, {"monitor": True}, "monitor=True"),
    ],
)
def test_incompatible_options_change_nothing(optimizer, arguments, options, message):
    net = create_network(**arguments)
    expected = collect_state(net)
    with pytest.raises(ValueError, match=message):
        net.fit(X, Y, optimizer=optimizer, **options)
    assert collect_state(net) == expected


def test_levenberg_marquardt_refuses_other_losses_and_large_systems(monkeypatch):
    optimizer = hd.LevenbergMarquardt()
    for arguments, message in (({"loss": "huber"}, "'huber'"), ({"l1": 0.1}, "l1=0.1")):
        with pytest.raises(ValueError, match=message):
            create_network(**arguments).fit(X, Y, optimizer=optimizer)
    monkeypatch.setattr(levenberg_marquardt, "get_memory_limit", lambda: 10_000)
    with pytest.raises(ValueError, match=r"32 parameters and 120 residuals.*hd\.SOAP"):
        create_network().fit(X, Y, optimizer=optimizer)


def test_changing_the_state_size_resets_the_state():
    for first, second in (
        (hd.LBFGS(3), hd.LBFGS(5)),
        (hd.SOAP(), hd.SOAP(max_precondition_size=3)),
    ):
        net, expected = create_network(), create_network()
        net.fit(X, Y, epochs=3, optimizer=first)
        expected.set_parameters(net.parameters)
        for model in (net, expected):
            model.fit(X, Y, epochs=3, optimizer=second)
        assert_close(net.parameters, expected.parameters, 0)


def test_descend_runs_soap_and_refuses_full_batch_optimizers():
    target = X[:4]
    path = hd.descend(lambda point: point - target, 0 * target, hd.SOAP(hd.Cosine(0.1)), 200)
    assert_close(path[-1], target, 1e-2)
    with pytest.raises(TypeError, match="needs the loss"):
        hd.descend(lambda point: point, 1.0, hd.LBFGS(), 3)


@each_full_batch_optimizer
def test_row_subsets_of_more_than_one_default_batch(optimizer):
    x, y = np.tile(X, (5, 1)), np.tile(Y, (5, 1))
    rows = [np.arange(0, 300, 2), np.arange(100, 300)]
    nets = [create_network(dtype="float64") for _ in rows]
    hd.fit_many(nets, x, y, rows=rows, epochs=4, optimizer=optimizer, validation=0.1)
    for net, indices in zip(nets, rows, strict=True):
        expected = create_network(dtype="float64", jit=False)
        expected.fit(x[indices], y[indices], epochs=4, optimizer=optimizer, validation=0.1)
        assert_close(net.parameters, expected.parameters, 1e-8)


@each_full_batch_optimizer
def test_history_has_the_mean_loss_under_a_sum_reduction(optimizer):
    net = create_network()
    history = net.fit(X, Y, epochs=3, optimizer=optimizer, reduction="sum")
    assert history.loss[-1] == pytest.approx(net.cost(X, Y), rel=1e-5)


@each_full_batch_optimizer
@pytest.mark.parametrize("scale", [1e-8, 1e4, 1e8, 1e12])
def test_linear_problem_is_solved_at_any_scale(optimizer, scale):
    net, y = hd.Network([3, 1], standardize=False, seed=0), scale * (X @ [1, 2, 3] + 1)
    net.fit(X, y, optimizer=optimizer)
    np.testing.assert_allclose(net.predict(X)[:, 0] / scale, y / scale, atol=1e-4)


@pytest.mark.parametrize(("width", "row_count"), [(100, 200), (25, 3000)])
def test_memory_estimate_of_levenberg_marquardt_covers_its_peak(monkeypatch, width, row_count):
    x = np.random.default_rng(0).normal(size=(row_count, 3))
    net = create_network([3, width, width, 1])
    net.fit(x, x[:, 0] ** 2, epochs=1, optimizer=hd.LevenbergMarquardt())
    tracemalloc.start()
    net.fit(x, x[:, 0] ** 2, epochs=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    monkeypatch.setattr(levenberg_marquardt, "get_memory_limit", lambda: 0.9 * peak_bytes)
    with pytest.raises(ValueError, match=r"hd\.SOAP"):
        net.fit(x, x[:, 0] ** 2)


def test_invalid_changes_in_a_callback_name_their_cause():
    for optimizer, callback, message in [
        (hd.SOAP(), lambda net, _: net.step(X, Y, optimizer=hd.LBFGS()), "optimizer to LBFGS"),
        (hd.LBFGS(), lambda net, _: net.step(X, Y, optimizer=hd.Adam()), "optimizer to Adam"),
        (hd.LBFGS(), lambda net, _: net.freeze(), "Every layer is frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            create_network().fit(X, Y, epochs=3, optimizer=optimizer, callback=callback)


def test_layer_that_tracks_statistics_is_refused():
    @dataclass(frozen=True)
    class Counter(hd.Layer):
        def statistic_shapes(self):
            return {self.key("count"): (1,)}

        def forward(self, xp, values, a, mode):
            statistics = {self.key("count"): values[self.key("count")] + 1}
            return hd.Forward(a, hd.Backward, statistics if mode.training else {})

    with pytest.raises(ValueError, match=r"counter1 .* statistics\. Use hd\.SOAP"):
        hd.Network([Counter(), hd.Dense(3, 2)]).fit(X, Y, optimizer=hd.LBFGS())


@each_optimizer
def test_pretraining(optimizer):
    net = create_network([3, 4, 4, 2], activation="sigmoid")
    for history in net.pretrain(X, optimizer=optimizer).values():
        assert history.loss[-1] < history.loss[0]
