"""The baselines compute the same results as hadamard, so their timings are comparable."""

import numpy as np
import pytest

from bench.implementations import hadamard_calls, with_hadamard
from bench.workloads import (
    ACTIVATIONS,
    CORE_WORKLOADS,
    LOSSES,
    OPTIMIZERS,
    WORKLOADS,
    Workload,
    generate_data,
    generate_workload,
)

BASE_WORKLOAD = Workload(
    (5, 9, 9, 3), "relu", "cross_entropy", "adam", batch_size=16, row_count=64, dtype="float64"
)
SIMPLE_WORKLOADS = [
    BASE_WORKLOAD,
    BASE_WORKLOAD._replace(activation="sigmoid", loss="quadratic", optimizer="sgd"),
    BASE_WORKLOAD._replace(widths=(5, 9, 1), activation="tanh", loss="quadratic"),
]
# Together these cover every activation, loss and optimizer of a random workload.
MIXED_WORKLOADS = [
    BASE_WORKLOAD._replace(
        activation=name, loss=LOSSES[index % len(LOSSES)], optimizer=OPTIMIZERS[index % 5]
    )
    for index, name in enumerate(ACTIVATIONS)
]
BATCH_NORM_WORKLOAD = BASE_WORKLOAD._replace(batch_norm=True, residual=True, clip_norm=0.5)
PERMUTATION = np.random.default_rng(0).permutation(BASE_WORKLOAD.row_count)


@pytest.fixture
def with_jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        yield pytest.importorskip("bench.implementations.with_jax")


def train_with_hadamard(workload):
    """Return the losses and the parameters after two epochs in the order of `PERMUTATION`."""
    net = with_hadamard.create_network(workload, "numpy", jit=False)
    x, y = generate_data(workload)
    history = with_hadamard.train_network(
        net, workload, x[PERMUTATION], y[PERMUTATION], epochs=2, shuffle=False
    )
    return history.loss, net.parameters


def assert_matches_hadamard(trainer, workload):
    losses, parameters = train_with_hadamard(workload)
    np.testing.assert_allclose(
        [float(trainer.run_epoch(PERMUTATION)) for _ in losses], losses, rtol=1e-10
    )
    assert_same_arrays(trainer.get_parameters(), parameters)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("workload", [*MIXED_WORKLOADS, BATCH_NORM_WORKLOAD])
def test_jax_training_matches_hadamard(with_jax, workload):
    assert_matches_hadamard(
        with_jax.Trainer(workload, generate_data(workload), with_jax.Variant()), workload
    )


def test_jax_variants_match_hadamard(with_jax):
    variant = with_jax.Variant(gather="epoch", inputs_first=False, unroll=2)
    assert_matches_hadamard(
        with_jax.Trainer(BASE_WORKLOAD, generate_data(BASE_WORKLOAD), variant), BASE_WORKLOAD
    )


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_jax_dropout_has_expected_rate_and_scale(with_jax, generator):
    jax = pytest.importorskip("jax")
    model = with_jax.Model(BASE_WORKLOAD._replace(widths=(1, 1, 1), dropout=0.25))
    identity_weights = {"dense1.weight": np.ones((1, 1)), "dense2.weight": np.ones((1, 1))}
    z, _ = jax.jit(model.forward)(
        identity_weights, np.ones((10_000, 1)), jax.random.key(0, impl=generator)
    )
    assert np.unique(z) == pytest.approx([0, 1 / 0.75])
    assert np.mean(z == 0) == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow  # importing PyTorch alone takes seconds
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
@pytest.mark.parametrize("variant", ["eager", "compiled"])
@pytest.mark.parametrize("workload", SIMPLE_WORKLOADS)
def test_pytorch_training_matches_hadamard(workload, variant):
    with_torch = pytest.importorskip("bench.implementations.with_torch")
    assert_matches_hadamard(with_torch.Trainer(workload, "cpu", variant), workload)


@pytest.mark.parametrize("workload", SIMPLE_WORKLOADS)
def test_sklearn_training_matches_hadamard(workload, monkeypatch):
    with_sklearn = pytest.importorskip("bench.implementations.with_sklearn")
    # Scikit-learn's Adam adds ε before the bias correction and hadamard's after it, so make ε
    # negligible in both.
    epsilon = 1e-30
    monkeypatch.setitem(with_hadamard.OPTIMIZERS, "adam", with_hadamard.hd.Adam(eps=epsilon))
    trainer, (x, y) = with_sklearn.Trainer(workload), generate_data(workload)
    trainer.estimator.set_params(epsilon=epsilon)
    trainer.fit(x[PERMUTATION], y[PERMUTATION], epochs=2, shuffle=False)
    assert_same_arrays(trainer.get_parameters(), train_with_hadamard(workload)[1])


def transpose_weights(arrays):
    """Convert weights from `(inputs, outputs)` to hadamard's layout."""
    return {
        name: np.swapaxes(array, -1, -2) if name.endswith("weight") else array
        for name, array in arrays.items()
    }


@pytest.fixture
def run_both(with_jax, tmp_path):
    """`run_both(name)` returns the results of a call in hadamard and in plain JAX."""
    jax_factory = pytest.importorskip("bench.implementations.jax_calls").CallFactory(
        BASE_WORKLOAD, 1, tmp_path
    )
    hadamard_factory = hadamard_calls.CallFactory(BASE_WORKLOAD, "numpy", 1, tmp_path)
    hadamard_factory.net = with_hadamard.create_network(BASE_WORKLOAD, "numpy", jit=False)
    return lambda name: (
        getattr(factory, f"prepare_{name}")()() for factory in (hadamard_factory, jax_factory)
    )


@pytest.mark.parametrize("name", ["classify", "cost", "directional_derivative", "jacobian"])
def test_jax_output_matches_hadamard(run_both, name):
    np.testing.assert_allclose(*run_both(name), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["gradients", "per_sample_gradients"])
def test_jax_gradients_match_hadamard(run_both, name):
    hadamard_result, baseline_result = run_both(name)
    assert_same_arrays(transpose_weights(baseline_result), hadamard_result)


def test_jax_activations_and_deltas_match_hadamard(run_both):
    for hadamard_result, baseline_result in zip(*run_both("backpropagate"), strict=True):
        np.testing.assert_allclose(
            (hadamard_result.z, hadamard_result.a, hadamard_result.delta),
            baseline_result,
            rtol=0,
            atol=1e-10,
        )


def test_jax_layer_statistics_match_hadamard(run_both):
    report, baseline_result = run_both("diagnose")
    hadamard_result = [
        (layer.gradient_norm, layer.learning_speed, layer.dead) for layer in report.layers
    ]
    np.testing.assert_allclose(hadamard_result, baseline_result, rtol=1e-6)


def test_random_workloads_are_deterministic_and_cover_their_ranges():
    workloads = [generate_workload(1, index) for index in range(500)]
    assert workloads[7] == generate_workload(1, 7) != generate_workload(2, 7)
    widths = np.concatenate([workload.widths for workload in workloads])
    assert min(widths) == 3 and 680 < max(widths) <= 700
    assert {len(workload.widths) - 2 for workload in workloads} == set(range(1, 9))
    assert (
        min(workload.batch_size for workload in workloads) == 1
        and 4500 < max(workload.batch_size for workload in workloads) <= 5000
    )
    assert all(
        workload.row_count % workload.batch_size == 0
        for workload in [*workloads, *WORKLOADS.values()]
    )


def test_flops_include_forward_backward_and_weight_gradient_matmuls():
    assert CORE_WORKLOADS["classic"].flops_per_step == 2 * 10 * (2 * 784 * 30 + 3 * 30 * 10)
