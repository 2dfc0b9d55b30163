"""Data generators and assertions that several test packages share."""

import numpy as np

import hadamard as hd


def generate_regression_data(rows=40, inputs=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, inputs), np.float32)
    return x, np.sin(x[:, 0]) + 0.5 * x[:, -1]


def generate_classification_data(rows=40, inputs=3, count=3, seed=0):
    x, _ = generate_regression_data(rows, inputs, seed)
    return x, np.argmax(x[:, :count], axis=1)


def flatten_parameters(net):
    return np.concatenate([array.ravel() for array in net.parameters.values()])


def assert_same_parameters(net, other):
    """Bit for bit."""
    assert net.steps == other.steps
    assert list(net.parameters) == list(other.parameters)
    assert flatten_parameters(net).tobytes() == flatten_parameters(other).tobytes()


def collect_state(net):
    """The weights, the optimizer and its state, and the counters, in a form that compares."""
    state = net.__getstate__()
    return state["network"], {name: array.tobytes() for name, array in state["arrays"].items()}


SMOOTH_ACTIVATIONS = ["sigmoid", "tanh", "gelu", "silu", "softplus"]
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}


def generate_data(widths, rows, loss="quadratic", seed=0):
    rng = np.random.default_rng(seed)
    x, shape = rng.standard_normal((rows, widths[0])), (rows, widths[-1])
    match loss:
        case "cross_entropy":
            return x, rng.integers(widths[-1], size=rows)
        case "binary_cross_entropy":
            return x, rng.integers(2, size=shape).astype(float)
        case "poisson":
            return x, rng.poisson(2, shape).astype(float)
    return x, rng.standard_normal(shape)


def assert_close(actual, expected, tolerance, name=""):
    """Within `tolerance` of the largest expected value. Dicts are compared entry by entry."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, key)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    limit = tolerance * max(np.abs(expected).max(), 1e-2)
    np.testing.assert_allclose(actual, expected, 0, limit, equal_nan=False, err_msg=name)


def assert_trains_like_direct(network_factory, widths, x, y, training, **arguments):
    """Trains on this backend and on the unfused equations from one seed, and compares them."""
    net, direct = (
        network_factory(widths, **arguments),
        hd.Network(widths, jit=False, seed=0, **arguments),
    )
    tolerance, start = TOLERANCES[net.dtype], net.parameters
    history, expected = (model.fit(x, y, progress=False, **training) for model in (net, direct))
    assert_close(history.loss, expected.loss, tolerance, "loss")
    assert_close(net.parameters, direct.parameters, tolerance)
    assert any((start[name] != value).any() for name, value in net.parameters.items())
    return net, direct


def perturb_parameters(net):
    """Perturb every parameter, since initial zeros and ones would hide a missing term."""
    rng = np.random.default_rng(0)
    net.set_parameters(
        {name: old + rng.uniform(-0.3, 0.3, old.shape) for name, old in net.parameters.items()}
    )
    return net
