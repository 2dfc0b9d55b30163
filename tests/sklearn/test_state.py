"""Rollback after an interrupt, weight assignment, boolean arguments and non-NumPy arrays."""

import copy
import functools

import numpy as np
import pytest

from hadamard.sklearn import NetworkClassifier, NetworkRegressor, TablePreparation

X = np.random.default_rng(8).integers(-8, 8, (80, 3)).astype(np.float32) / 4  # exact in bfloat16
Y = (X[:, 0] > 0).astype(np.int32)
OPTIONS = {"hidden_layer_sizes": (5,), "max_iter": 2, "jit": False, "random_state": 0}
FLAG_NAMES = [
    name for name, value in NetworkClassifier().get_params().items() if type(value) is bool
]


@pytest.mark.parametrize("mode", ["fit", "warm_start", "partial_fit"])
@pytest.mark.parametrize("scale", [1, 100])
def test_interrupt_restores_previous_model(monkeypatch, mode, scale):
    model = NetworkRegressor(warm_start=mode == "warm_start", **OPTIONS).fit(X, Y)
    reference, record_losses = copy.deepcopy(model), NetworkRegressor._record_losses

    def record_then_interrupt(*arguments):
        record_losses(*arguments)
        raise KeyboardInterrupt

    train = model.partial_fit if mode == "partial_fit" else model.fit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NetworkRegressor, "_record_losses", record_then_interrupt)
        train(scale * X, scale * Y)
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))
    assert train(X, Y).loss_curve_ == getattr(reference, train.__name__)(X, Y).loss_curve_


def test_assigned_parameters_take_effect():
    model = NetworkRegressor(prepare=False, **OPTIONS).fit(X, Y)
    saved_weights, expected = copy.deepcopy(model.coefs_), model.predict(X)
    model.coefs_[0] = np.eye(3, 5)
    model.coefs_[-1] = np.ones((5, 1))
    saved_biases, model.intercepts_ = list(model.intercepts_), [np.zeros(5), [2.0]]
    np.testing.assert_allclose(model.predict(X), np.maximum(X, 0).sum(axis=1) + 2)
    model.coefs_[:], model.intercepts_[:] = saved_weights, saved_biases
    np.testing.assert_array_equal(model.predict(X), expected)


def test_invalid_assignment_is_an_error():
    model = NetworkRegressor(prepare=False, **OPTIONS).fit(X, Y)
    with pytest.raises(ValueError, match=r"shape \(3, 5\), not \(5, 3\)"):
        model.coefs_[0] = np.ones((5, 3))
    with pytest.raises(ValueError, match="Expected 2 arrays"):
        model.intercepts_ = [np.zeros(5)]
    with pytest.raises(ValueError, match="read-only"):
        model.coefs_[0][0, 0] = 1


@pytest.mark.parametrize("value", ["False", None, 0.5])
@pytest.mark.parametrize("name", [*FLAG_NAMES, "early_stopping"])
def test_flag_accepts_booleans_only(name, value):
    with pytest.raises(TypeError, match=f"{name}.* must be True or False"):
        NetworkClassifier(**{name: value}).fit(X, Y)


def create_converter(library):
    if library == "strict":
        xp = pytest.importorskip("array_api_strict")
        return functools.partial(xp.asarray, device=xp.Device("device1"))
    if library == "jax":
        jnp = pytest.importorskip("jax.numpy")
        return lambda array: jnp.asarray(array, "bfloat16" if array.dtype.kind == "f" else None)
    torch = pytest.importorskip("torch")

    def convert_to_tensor(array):
        if array.dtype.kind == "f":
            return torch.tensor(array, dtype=torch.bfloat16, requires_grad=True)
        return torch.tensor(array)

    return convert_to_tensor


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("estimator_class", [NetworkClassifier, NetworkRegressor])
@pytest.mark.parametrize("library", ["strict", "jax", "torch"])
def test_device_arrays_equal_numpy_arrays(library, estimator_class, prepare):
    def compute_results(convert):
        x, y, weights = convert(X), convert(Y), convert(X[:, 1] + 3)
        model = estimator_class(prepare=prepare, **OPTIONS).fit(x, y, weights, X_val=x, y_val=y)
        model.partial_fit(x, y, sample_weight=weights)
        features = TablePreparation().fit_transform(x)
        return model.predict(x), model.score(x, y, weights), model.loss_curve_, features

    np.testing.assert_equal(compute_results(create_converter(library)), compute_results(np.asarray))
