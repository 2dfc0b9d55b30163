from typing import NamedTuple

import numpy as np
import pytest

import hadamard as hd
from tests.helpers import (
    assert_same_parameters,
    collect_state,
    flatten_parameters,
    generate_regression_data,
)


class OptimizerCase(NamedTuple):
    optimizer: hd.Optimizer
    torch_class_name: str
    torch_arguments: dict


OPTIMIZERS = {
    "momentum": OptimizerCase(hd.SGD(0.05, 0.9), "SGD", {"momentum": 0.9}),
    "nesterov": OptimizerCase(
        hd.SGD(0.05, 0.9, True, weight_decay=0.1),
        "SGD",
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ),
    "adam ascent": OptimizerCase(hd.Adam(0.05, maximize=True), "Adam", {"maximize": True}),
    "adamw": OptimizerCase(hd.AdamW(0.05), "AdamW", {}),
    "rmsprop": OptimizerCase(hd.RMSProp(0.05), "RMSprop", {}),
    "rmsprop momentum": OptimizerCase(hd.RMSProp(0.05, momentum=0.5), "RMSprop", {"momentum": 0.5}),
}


def create_least_squares_gradient(x, y):
    design_matrix = np.column_stack([x, np.ones(len(x))])
    return lambda point: design_matrix.T @ (design_matrix @ point - y) / len(x)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_network_matches_descend(network_factory, name):
    optimizer, (x, y) = OPTIMIZERS[name].optimizer, generate_regression_data()
    net = network_factory([3, 1])
    iterates = hd.descend(
        create_least_squares_gradient(x, y), flatten_parameters(net), optimizer, 8
    )
    net.fit(x, y, epochs=8, optimizer=optimizer)
    np.testing.assert_allclose(flatten_parameters(net), iterates[-1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_descend_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    optimizer, torch_class_name, torch_arguments = OPTIMIZERS[name]
    gradient = create_least_squares_gradient(*generate_regression_data())
    point = torch.ones(4, dtype=torch.float64)
    torch_optimizer = getattr(torch.optim, torch_class_name)([point], lr=0.05, **torch_arguments)
    for iterate in hd.descend(gradient, np.ones(4), optimizer, 30)[1:]:
        point.grad = torch.from_numpy(gradient(point.numpy()))
        torch_optimizer.step()
        np.testing.assert_allclose(iterate, point.numpy(), rtol=1e-10)


def test_first_steps_match_known_values():
    def compute_iterates(optimizer):
        return hd.descend(lambda point: 2.0, 1.0, optimizer, 2)[1:].tolist()

    assert compute_iterates(hd.SGD(0.1, maximize=True)) == pytest.approx([1.2, 1.4])
    assert compute_iterates(hd.SGD(0.1, momentum=0.5)) == pytest.approx([0.8, 0.5])
    assert compute_iterates(hd.SGD(0.1, momentum=0.5, nesterov=True)) == pytest.approx([0.7, 0.35])
    assert compute_iterates(hd.Adam(0.1)) == pytest.approx([0.9, 0.8])
    assert compute_iterates(hd.AdamW(0.1, weight_decay=1)) == pytest.approx([0.8, 0.62])
    assert compute_iterates(hd.RMSProp(0.1, alpha=0.75)) == pytest.approx(
        [0.8, 0.8 - 0.2 / 1.75**0.5]
    )


def test_descend_reports_divergence_and_bad_arguments():
    with pytest.raises(hd.DivergenceError, match=r"step \d+"):
        hd.descend(lambda point: point, [1.0, 1.0], hd.SGD(1e30), 100)
    with pytest.raises(ValueError, match=r"shape \(3,\), not \(2,\)"):
        hd.descend(lambda point: np.ones(3), [1.0, 1.0], hd.SGD(0.1), 1)
    with pytest.raises(ValueError, match="finite"):
        hd.descend(lambda point: point, np.nan, hd.SGD(0.1), 1)
    with pytest.raises(TypeError, match="optimizer"):
        hd.descend(lambda point: point, 1.0, 0.1, 1)


@pytest.mark.parametrize(
    ("schedule", "expected_lrs"),
    [
        (hd.Cosine(1, 2, final=0.5), [1, 0.75, 0.5, 0.5, 0.5]),
        (hd.StepDecay(1, every=2, factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
        (hd.WarmUp(1, 4), [0.25, 0.5, 0.75, 1, 1]),
        (hd.WarmUp(hd.Cosine(1, 3), 2), [0.5, 1, 1, 0.75, 0.25]),
        (lambda step: 1 / 2**step, [1, 0.5, 0.25, 0.125, 0.0625]),
    ],
)
def test_schedules_match_known_learning_rates(network_factory, schedule, expected_lrs):
    assert np.diff(hd.descend(lambda _: -1, 0, hd.SGD(schedule), 5)) == pytest.approx(expected_lrs)
    assert measure_bias_updates(
        network_factory([3, 1], loss="absolute"), hd.SGD(schedule), 5
    ) == pytest.approx(expected_lrs)


def measure_bias_updates(net, optimizer, steps):
    """Return each step's bias update, which for plain SGD on the absolute loss equals `lr`."""
    biases = [flatten_parameters(net)[-1]]
    for _ in range(steps):
        net.step(np.zeros(3), 100.0, optimizer=optimizer)
        biases.append(flatten_parameters(net)[-1])
    return np.diff(biases).tolist()


def test_built_in_schedule_counts_from_first_use():
    net = hd.Network([3, 1], loss="absolute", jit=False)
    measure_bias_updates(net, hd.SGD(1), 3)
    assert measure_bias_updates(net, hd.SGD(hd.StepDecay(1, 1, 0.5)), 2) == [1, 0.5]
    assert measure_bias_updates(net, hd.SGD(hd.StepDecay(1, 1, 0.5)), 1) == [0.25]
    assert measure_bias_updates(net, None, 1) == [0.125]
    assert measure_bias_updates(net, hd.SGD(hd.StepDecay(2, 1, 0.5)), 1) == [2]
    assert measure_bias_updates(net, hd.SGD(lambda step: step), 2) == [8, 9]


def test_user_defined_schedule_is_not_precomputed_in_step():
    requested_steps = []

    def schedule(step):
        requested_steps.append(step)
        return 0.1

    measure_bias_updates(hd.Network([3, 1], jit=False), hd.SGD(schedule), 3)
    assert requested_steps == [0, 1, 2]


@pytest.mark.parametrize("lr", [-1.0, np.nan, None, "fast"])
def test_invalid_schedule_leaves_network_unchanged(lr):
    net = hd.Network([3, 1], standardize=True, jit=False)
    before = collect_state(net)
    for train in (net.fit, net.step):
        with pytest.raises(ValueError, match="at step 0"):
            train(*generate_regression_data(), optimizer=hd.SGD(lambda step: lr))
    assert collect_state(net) == before


def test_many_steps_equal_fit():
    x, y = generate_regression_data(600)
    stepped, fitted = (hd.Network([3, 4, 1], dropout=0.2, seed=0, jit=False) for _ in range(2))
    optimizer = hd.Adam(hd.Cosine(0.01, 300))
    fitted.fit(x, y, epochs=1, batch_size=2, shuffle=False, optimizer=optimizer)
    for start in range(0, 600, 2):
        stepped.step(x[start : start + 2], y[start : start + 2], optimizer=optimizer)
    assert_same_parameters(stepped, fitted)


def test_state_is_kept_while_the_type_stays_the_same():
    net = hd.Network([3, 1], loss="absolute", jit=False)
    assert measure_bias_updates(net, hd.SGD(1, momentum=0.5), 2) == [1, 1.5]
    assert measure_bias_updates(net, hd.SGD(2, momentum=0.5), 1) == [3.5]
    assert measure_bias_updates(net, hd.Adam(1), 2) == pytest.approx([1, 1], rel=1e-5)
    assert measure_bias_updates(net, hd.SGD(1, momentum=0.5), 1) == pytest.approx([1])


def test_a_layer_unfrozen_late_gets_its_own_bias_correction(network_factory):
    x, y = generate_regression_data()
    net = network_factory([3, 2, 1], activation="tanh")
    net.freeze("dense1")
    before = net.parameters["dense1.weight"]
    net.fit(x, y, epochs=20, optimizer=hd.Adam(0.01))
    assert (net.parameters["dense1.weight"] == before).all()
    net.unfreeze()
    net.fit(x, y, epochs=1)
    np.testing.assert_allclose(abs(net.parameters["dense1.weight"] - before), 0.01, rtol=1e-3)


def test_maximize_is_rejected_with_penalties_or_patience():
    maximizer = hd.SGD(0.1, maximize=True)
    with pytest.raises(ValueError, match="penalties"):
        hd.Network([3, 1], l1=0.1).fit(*generate_regression_data(), optimizer=maximizer)
    with pytest.raises(ValueError, match="patience"):
        hd.Network([3, 1]).fit(
            *generate_regression_data(), optimizer=maximizer, validation=0.2, patience=2
        )
