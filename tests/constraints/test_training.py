"""`fit`, `fit_many` and `diagnose` with `constraints` and `jacobian`."""

import pickle

import numpy as np
import pytest

import hadamard as hd
from tests.constraints.problems import (
    JACOBIAN,
    POINTS,
    X,
    Y,
    create_constraints,
    create_network,
    draw_points,
)
from tests.helpers import (
    assert_close,
    assert_same_parameters,
    assert_trains_like_direct,
    collect_state,
)

OPTIMIZERS = [hd.Adam(0.01), hd.SOAP(0.01), hd.LBFGS(), hd.LevenbergMarquardt()]
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda o: type(o).__name__)


def read_value(xp, x, u):
    return u.value


@pytest.mark.parametrize("optimizer", [hd.Adam(0.01), hd.LevenbergMarquardt()], ids=["adam", "lm"])
def test_trains_like_direct(network_factory, optimizer):
    training = {"constraints": create_constraints(draw_points), "jacobian": JACOBIAN, "epochs": 3}
    training |= {"optimizer": optimizer, "batch_size": None if optimizer.is_full_batch else 16}
    net, _ = assert_trains_like_direct(
        network_factory, [2, 6, 1], X, Y, training, activation="tanh", dtype="float64"
    )
    assert float(net.parameters["constraint.nu"]) != 0.2


def test_one_step_follows_the_gradient_of_the_sum_of_means():
    net, data = create_network(), {"x": X, "y": Y, "jacobian": JACOBIAN}
    data["constraints"] = create_constraints()
    derivative = net.derivative
    residual = derivative(POINTS, 1) + net.predict(POINTS) * derivative(POINTS, 0)
    expected = {
        "data": net.cost(X, Y),
        "jacobian": 0.5 * np.sum((net.jacobian(X) - JACOBIAN) ** 2) / len(X),
        "burgers": 0.7 * 0.5 * np.mean((residual - 0.2 * derivative(POINTS, 0, 0)) ** 2),
    }
    assert net.cost(**data) == pytest.approx(sum(expected.values()), rel=1e-12)
    start, gradients = net.parameters | {"constraint.nu": 0.2}, net.gradients(**data)
    assert "constraint.nu" not in net.parameters

    history = net.fit(**data, epochs=1, optimizer=hd.SGD(0.1))
    assert_close(net.parameters, {key: start[key] - 0.1 * gradients[key] for key in start}, 1e-12)
    assert_close(history.term_losses, {name: [loss] for name, loss in expected.items()}, 1e-12)
    assert history.loss == pytest.approx([sum(expected.values())], rel=1e-12)


def test_constraint_of_weight_zero_changes_no_step():
    net, expected = create_network(), create_network()
    constraint = hd.Constraint(read_value, POINTS[:10], weight=0, batch_size=7)
    options = {"epochs": 3, "batch_size": 8, "sample_weight": np.arange(21), "validation": 0.1}
    history = net.fit(X, Y, constraints=[constraint], **options)
    expected_history = expected.fit(X, Y, **options)
    assert_close(history.loss, expected_history.loss, 1e-12)
    assert_close(history.validation_loss, expected_history.validation_loss, 1e-12)
    assert_close(net.parameters, expected.parameters, 1e-12)


def test_epoch_is_one_pass_over_the_longest_term_and_the_others_cycle():
    net = create_network((1, 1))
    net.set_parameters({"dense1.weight": [[1.0]]})
    long = hd.Constraint(read_value, [0, 1, 2, 3, 4, 5, 6], batch_size=2, name="long")
    short = hd.Constraint(read_value, [0, 0, 6], batch_size=2, name="short")
    history = net.fit(constraints=[long, short], epochs=3, optimizer=hd.SGD(0), shuffle=False)
    assert net.steps == 12
    assert history.term_losses["long"] == pytest.approx([91 / 14] * 3)
    assert history.term_losses["short"] == pytest.approx([18 * 2 / 8, 18 * 3 / 8, 18 * 3 / 8])


def test_function_is_not_evaluated_on_other_rows():
    def divide_by_radius(xp, x, u, rate):
        return u.derivative(0) * xp.log(x * rate) + u.value / x

    constraint = hd.Constraint(divide_by_radius, [0.5, 1.0], parameters={"rate": 1.0})
    history = create_network((1, 4, 1)).fit([0.0], [1.0], constraints=[constraint], epochs=3)
    assert history.loss[-1] < history.loss[0]


@each_optimizer
@pytest.mark.parametrize("points", [POINTS, draw_points], ids=["fixed", "drawn"])
def test_resumes_exactly(optimizer, points, tmp_path):
    options = {"constraints": create_constraints(points), "optimizer": optimizer}
    options["batch_size"] = None if optimizer.is_full_batch else 16
    net, expected = create_network(l2=1e-3), create_network(l2=1e-3)
    expected_history = expected.fit(X, Y, epochs=5, **options)
    net.fit(X, Y, epochs=2, **options)
    net.save(tmp_path / "net")
    for copy in (hd.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        history = copy.fit(X, Y, epochs=3, **options)
        assert_same_parameters(copy, expected)
        assert history.term_losses["burgers"] == expected_history.term_losses["burgers"][2:]
    penalty = expected.cost(X, Y) - 0.5 * np.mean((expected.predict(X) - Y) ** 2)
    term_sum = sum(series[-1] for series in history.term_losses.values())
    assert history.loss[-1] - term_sum == pytest.approx(penalty, rel=0.05)


def test_chunks_of_several_epochs_change_no_result():
    nets = [create_network(), create_network()]
    options = {"constraints": create_constraints(), "epochs": 4, "batch_size": 16}
    history = nets[0].fit(X, Y, **options)
    assert nets[1].fit(X, Y, **options, callback=lambda net, history: None) == history
    assert_same_parameters(*nets)


def test_points_are_drawn_once_for_each_epoch():
    net, steps = create_network(), []

    def draw_without_generator():
        steps.append(net.steps)
        return POINTS + net.predict(POINTS)

    constraint = hd.Constraint(read_value, draw_without_generator, y=lambda x: x[:, 0])
    hd.fit_many([net], constraints=[constraint], epochs=3)
    assert steps == [0, 1, 2]


def test_fit_many_matches_fit(network_factory):
    def create_networks():
        return [network_factory([2, 5, 1], activation="tanh", seed=seed) for seed in range(2)]

    nets, rows = create_networks(), [slice(15), None]
    options = {"constraints": create_constraints(draw_points), "epochs": 2, "batch_size": 8}
    histories = hd.fit_many(nets, X, Y, rows=rows, **options)
    for net, history, expected, count in zip(
        nets, histories, create_networks(), [15, 21], strict=True
    ):
        expected_history = expected.fit(X[:count], Y[:count], **options)
        assert_close(history.term_losses, expected_history.term_losses, 1e-5)
        assert_close(net.parameters, expected.parameters, 1e-5)


def test_each_fit_reads_the_current_variables():
    net, losses = create_network(jit=True), []
    constraint = hd.Constraint(lambda xp, x, u: factor * u.value, POINTS)
    for factor in (1.0, 3.0):  # noqa: B007
        losses += net.fit(constraints=[constraint], epochs=1, optimizer=hd.SGD(0)).loss
    assert losses[1] == pytest.approx(9 * losses[0])


def test_levenberg_marquardt_finds_a_scalar_and_solves_a_system():
    def oscillator(xp, x, u, stiffness):
        position, velocity = u.value[:, 0], u.value[:, 1]
        return u.derivative(0)[:, 0] - velocity, u.derivative(0)[:, 1] + stiffness * position

    time = np.linspace(0, 2, 30)
    solution = np.column_stack([np.cos(1.5 * time), -1.5 * np.sin(1.5 * time)])
    constraint = hd.Constraint(oscillator, time, parameters={"stiffness": 1.0})
    net = create_network((1, 8, 2))
    net.fit(time[::7], solution[::7], constraints=[constraint], optimizer=hd.LevenbergMarquardt())
    assert float(net.parameters["constraint.stiffness"]) == pytest.approx(2.25, abs=1e-3)
    assert_close(net.predict(time), solution, 1e-3)


def test_jacobian_lowers_the_error_of_a_surrogate_in_any_units():
    x, scale = POINTS * [1000, 0.01], np.array([1e-3, 100])
    errors = []
    for jacobian in (None, JACOBIAN[:6] * scale):
        net = create_network((2, 8, 1), standardize=True)
        net.fit(X[:6] / scale, Y[:6], jacobian=jacobian, optimizer=hd.LevenbergMarquardt())
        errors.append(np.std(net.predict(x) - np.sin(POINTS[:, :1]) * POINTS[:, 1:]))
    assert errors[1] < errors[0] / 3


def test_scalar_changes_only_through_its_constraint():
    net = create_network()
    net.fit(X, Y, optimizer=hd.LBFGS(), epochs=2)
    net.fit(X, Y, constraints=create_constraints(), epochs=2)
    net.fit(X, Y, constraints=create_constraints(), epochs=2, optimizer=hd.AdamW(weight_decay=9))
    value = net.parameters["constraint.nu"]
    net.fit(X, Y, epochs=2)
    net.fit(X, Y, epochs=2, optimizer=hd.LevenbergMarquardt())
    assert net.gradients(X, Y)["constraint.nu"] == 0
    net.freeze("constraint.nu")
    net.fit(X, Y, constraints=create_constraints(), epochs=2, optimizer=hd.Adam())
    assert net.parameters["constraint.nu"] == value
    assert "constraint.nu (frozen)" in repr(net)
    with pytest.raises(ValueError, match="NaN"):
        net.set_parameters({"constraint.nu": np.nan})


@pytest.mark.parametrize("standardize", [None, True])
def test_boundary_values_that_are_rounding_errors_are_not_magnified(standardize):
    net, boundary = create_network(standardize=standardize), X * [100, 0]
    net.fit(boundary, 1e-16 * Y, constraints=create_constraints(POINTS * 100), epochs=0)
    assert net.parameters["target_scaling.deviation"].item() == 1
    assert net.parameters["input_scaling.deviation"].min() > 40
    assert net.parameters["dense1.weight"].all()


def test_diagnose_and_monitor():
    data = {"x": X, "y": Y, "constraints": create_constraints()}
    assert create_network().diagnose(**data).findings == []
    deep = create_network((2, *[8] * 12, 1), activation="sigmoid")
    [finding] = deep.diagnose(constraints=create_constraints()).findings
    assert finding.kind == "vanishing"
    assert finding.remedy == "Build the network with `residual=True`."
    history = deep.fit(**data, epochs=2, batch_size=16, monitor=True)
    assert history.findings[0].kind == "vanishing"
    assert len(history.learning_speeds["dense1"]) == 2


def test_diagnose_recommends_layer_norm_instead_of_batch_norm():
    net = create_network((2, 16, 17, 16, 17, 1), activation="sigmoid")
    [finding, *_] = net.diagnose(X, Y, constraints=create_constraints()).findings
    assert "layer_norm=True" in finding.remedy
    assert "batch_norm" not in finding.remedy


def constrain(function=read_value, x=POINTS, y=None, **options):
    return {"constraints": [hd.Constraint(function, x, y, **options)]}


INVALID_CALLS = {
    "must be a list of hd.Constraint": {"constraints": [read_value]},
    r"constraints\[0\]: x has 3 columns": constrain(x=np.ones((4, 3))),
    r"constraints\[0\]: x contains NaN": constrain(x=POINTS * np.nan),
    "y has 2 columns, but function returns 1": constrain(y=POINTS),
    "y has 21": constrain(y=Y),
    "a number or a function": constrain(x=draw_points, y=np.zeros(40)),
    r"x\[:, :1\] instead": constrain(lambda xp, x, u: u.value - x[:, 0]),
    "couples the rows": constrain(lambda xp, x, u: u.value - xp.mean(u.value)),
    r"shape \(rows,\)": constrain(lambda xp, x, u: xp.sum(u.value)),
    "trains nothing": constrain(lambda xp, x, u: x),
    "Give one value": {
        "constraints": [*create_constraints(), hd.Constraint(read_value, X, parameters={"nu": 1})]
    },
    "smaller batch_size": constrain(batch_size=5) | {"optimizer": hd.LBFGS()},
    "does not apply": constrain() | {"reduction": "sum"},
    "but y is None. Pass both": constrain() | {"x": X},
    "a fraction of x and y": constrain() | {"validation": 0.2},
    "rows of x, but x is None": constrain() | {"sample_weight": np.ones(50)},
    "each row of x, but x is None": {"jacobian": JACOBIAN},
    r"\(21, 1, 2\), not \(21, 2, 1\)": {"x": X, "y": Y, "jacobian": JACOBIAN.mT},
    "jacobian contains NaN": {"x": X, "y": Y, "jacobian": JACOBIAN * np.nan},
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_changes_nothing(message):
    net = create_network()
    state = collect_state(net)
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(**INVALID_CALLS[message])
    assert collect_state(net) == state


def test_batch_norm_is_an_error():
    with pytest.raises(ValueError, match=r"batch_norm1.*layer_norm=True"):
        create_network(batch_norm=True).fit(X, Y, jacobian=JACOBIAN)
