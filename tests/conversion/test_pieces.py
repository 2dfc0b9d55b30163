"""`slice_layers`, `as_function` and predictions on grids."""

import numpy as np
import pytest

import hadamard as hd

X = (50 * np.random.default_rng(0).normal(size=(24, 4)) + 7).astype(np.float32)


def test_encoder_and_decoder_compose_to_the_network(network_factory):
    net = network_factory([4, 6, 6, 2, 6, 4], batch_norm=True, residual=True, standardize=True)
    net.fit(X, X, epochs=2)
    net.freeze("dense4")
    encoder, decoder = net.slice_layers(0, "dense4"), net.slice_layers("dense4")
    expected = net.predict(X)
    np.testing.assert_allclose(decoder.predict(encoder.predict(X)), expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(encoder.predict(X), net.predict(X, layer="dense3"), atol=1e-5)
    assert "dense1.weight" not in decoder.gradients(X[:, :2], X)
    decoder.fit(encoder.predict(X), X, epochs=1)
    np.testing.assert_equal(net.predict(X), expected)


def test_slice_keeps_the_loss_only_at_the_end():
    net = hd.Network([4, 5, 3], loss="cross_entropy", jit=False)
    assert net.slice_layers(-1).predict(np.ones(5)).sum() == pytest.approx(1)
    np.testing.assert_equal(net.slice_layers(stop=2).predict(X), net.predict(X, layer="dense1"))
    with pytest.raises(ValueError, match="contains no dense layer"):
        net.slice_layers(1, 2)
    with pytest.raises(ValueError, match="one of dense1, activation1, dense2, not 'dense3'"):
        net.slice_layers("dense3")


def test_predict_and_classify_keep_leading_axes(network_factory):
    net, grid = network_factory([4, 3], loss="cross_entropy"), X.reshape(2, 3, 4, 4)
    np.testing.assert_equal(net.predict(grid), net.predict(X).reshape(2, 3, 4, 3))
    np.testing.assert_equal(net.classify(grid.tolist()), net.classify(X).reshape(2, 3, 4))
    with pytest.raises(ValueError, match="Flatten each sample"):
        net.predict(X.reshape(24, 2, 2))
    with pytest.raises(ValueError, match="Neither its last axis nor its samples have"):
        net.predict(X.reshape(4, 8, 3))


def compute_jax_gradients(function, parameters, x):
    jax = pytest.importorskip("jax")
    compute_sum = jax.jit(jax.grad(lambda p, x: jax.vmap(function, (None, 0))(p, x).sum(), (0, 1)))
    return compute_sum(parameters, x)


def compute_torch_gradients(function, parameters, x):
    torch = pytest.importorskip("torch")
    tensors = {key: torch.tensor(array, requires_grad=True) for key, array in parameters.items()}
    x = torch.tensor(x, requires_grad=True)
    function(tensors, x).sum().backward()
    return {key: tensor.grad for key, tensor in tensors.items()}, x.grad


@pytest.mark.parametrize("compute_gradients", [compute_jax_gradients, compute_torch_gradients])
@pytest.mark.parametrize("standardize", [False, True])
def test_function_has_the_gradients_of_vjp_even_in_the_tails(compute_gradients, standardize):
    square = hd.Activation("square", lambda xp, z: z * z)
    layers = [hd.Dense(4, 5), hd.Residual("gelu"), hd.Residual("sigmoid"), hd.Residual("softplus")]
    layers += ["gelu_exact", hd.LayerNorm(5), hd.Dense(5, 2), square, hd.Dense(2, 2)]
    net = hd.Network(layers, standardize=standardize, seed=0)
    net.fit(X, X[:, :2], epochs=1)
    function = net.as_function()
    np.testing.assert_allclose(function(net.parameters, X / 9), net.predict(X / 9), 1e-4, 1e-4)
    gradients, input_gradient = compute_gradients(function, net.parameters, X)
    expected = net.vjp(X, np.ones((24, 2)))
    np.testing.assert_allclose(input_gradient, expected.input_gradient, 1e-3, 1e-4)
    for key, gradient in expected.gradients.items():
        np.testing.assert_allclose(gradients[key], gradient, 1e-3, 1e-3, err_msg=key)
