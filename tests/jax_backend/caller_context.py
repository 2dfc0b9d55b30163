"""Scenarios that need several JAX devices or a fork, and therefore a separate process.

Usage: caller_context.py SCENARIO
"""

import itertools
import os
import signal
import sys
import traceback
import warnings

import numpy as np
import pytest

import hadamard as hd

X = np.random.default_rng(0).normal(size=(24, 6)).astype(np.float32)
LABELS = X[:, :3].argmax(axis=1).astype(np.int32)
BACKENDS = ({"backend": "jax"}, {"backend": "jax", "jit": False}, {"backend": "numpy"})


def create_network(**arguments):
    return hd.Network([6, 3], loss="cross_entropy", seed=0, **arguments)


def create_shardings(jax):
    """Return shardings for a matrix, over explicit and automatic axes and in host memory."""
    explicit = jax.make_mesh((2, 2), ("rows", "columns"))
    automatic = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "columns"))
    return [
        jax.NamedSharding(explicit, jax.P("rows", "columns")),
        jax.NamedSharding(automatic, jax.P(("rows", "columns"))),
        jax.NamedSharding(explicit, jax.P(None, "columns"), memory_kind="pinned_host"),
        jax.device_put(0, jax.devices()[3]).sharding,
        jax.device_put(0).sharding.with_memory_kind("pinned_host"),
    ]


def collect_outputs(net, x, y, callback=None):
    history = net.fit(x, y, epochs=1, batch_size=12, callback=callback)
    return {
        "loss": history.loss,
        "step": net.step(x, y),
        "cost": net.cost(x, y),
        "predict": net.predict(x),
        "classify": net.classify(x),
        "jacobian": net.jacobian(x),
        **net.parameters,
    }


def assert_outputs_match(actual, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(np.asarray(actual[name]), value, atol=1e-5, err_msg=name)


def check_sharded_non_finite_values(jax):
    invalid_values = [(0, 1, np.nan, "NaN"), (13, 4, np.nan, "NaN"), (23, 5, -np.inf, "infinity")]
    nets = [create_network(**arguments) for arguments in BACKENDS]
    for net, sharding, invalid_value in itertools.product(
        nets, create_shardings(jax), invalid_values
    ):
        row, column, value, kind = invalid_value
        x = X.copy()
        x[row, column] = value
        sharded, location = jax.device_put(x, sharding), f"{kind} at row {row}, column {column}"
        with pytest.raises(ValueError, match=f"x .*{location}"):
            net.predict(sharded)
        with pytest.raises(ValueError, match=f"x .*{location}"):
            net.fit(sharded, LABELS)
        with pytest.raises(ValueError, match=rf"^y\b.*{kind}"):
            net.fit(X, jax.device_put(np.full((24, 6), value, np.float32), sharding))
        assert net.steps == 0


def check_sharded_input(jax):
    expected = collect_outputs(create_network(jit=False), X, LABELS)
    shardings = create_shardings(jax)
    y = jax.device_put(LABELS, jax.NamedSharding(shardings[0].mesh, jax.P("rows")))
    for arguments, sharding in itertools.product(BACKENDS, shardings):
        net, x = create_network(**arguments), jax.device_put(X, sharding)
        actual = collect_outputs(net, x, y)
        assert_outputs_match(actual, expected)
        predictions = actual["predict"]
        assert predictions.devices() == x.devices()
        assert predictions.sharding.memory_kind == "device"
        # The 3 output columns cannot be divided between 2 devices.
        shard_shape = predictions.sharding.shard_shape(predictions.shape)
        assert shard_shape == (sharding.shard_shape(X.shape)[0], 3)
        binary_net = hd.Network([6, 1], loss="binary_cross_entropy", seed=0, **arguments)
        np.testing.assert_array_equal(binary_net.classify(x), binary_net.classify(X))
        one_row = net.predict(jax.device_put(X[0], y.sharding))
        np.testing.assert_allclose(one_row, expected["predict"][:1], atol=1e-5)


def check_caller_settings(jax):
    expected = collect_outputs(create_network(jit=False), X, LABELS)
    explicit, automatic, *_ = create_shardings(jax)
    contexts = [
        lambda: jax.set_mesh(explicit.mesh),
        lambda: jax.set_mesh(automatic.mesh),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.transfer_guard("disallow_explicit"),
    ]

    def get_settings():
        return (
            jax.sharding.get_abstract_mesh(),
            jax.numpy_rank_promotion.value,
            jax.numpy_dtype_promotion.value,
            jax.transfer_guard_host_to_device.value,
        )

    callback_settings = []

    def record_settings(net, history):
        callback_settings.append(get_settings())

    labels = jax.numpy.asarray(LABELS)
    for context in contexts:
        inputs = [(X, LABELS), (jax.numpy.asarray(X), labels)]
        inputs += [(jax.device_put(X, automatic if context is contexts[1] else explicit), labels)]
        for arguments, (x, y) in itertools.product(BACKENDS, inputs):
            with context():
                settings, net = get_settings(), create_network(**arguments)
                actual = collect_outputs(net, x, y, record_settings)
                assert callback_settings.pop() == get_settings() == settings
            assert_outputs_match(actual, expected)


def check_caller_settings_with_many_networks_and_devices(jax):
    reference = create_network(jit=False, dtype="float64")
    reference.fit(X, LABELS, epochs=2, batch_size=12)
    with (
        jax.set_mesh(jax.make_mesh((4,), ("data",))),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        nets = [create_network(backend="jax", dtype="float64") for _ in range(2)]
        hd.fit_many(nets, X, LABELS, epochs=2, batch_size=12)
        nets.append(create_network(backend="jax", dtype="float64", devices="all"))
        nets[-1].fit(X, LABELS, epochs=2, batch_size=12)
        for net in nets:
            np.testing.assert_allclose(net.predict(X), reference.predict(X), atol=1e-12)


def check_fork(jax):
    net = create_network(backend="jax")
    eager_net = create_network(backend="jax", jit=False)
    x = jax.numpy.asarray(X)
    expected = net.predict(X)
    calls = [
        lambda: net.fit(X, LABELS),
        lambda: net.step(X, LABELS),
        lambda: net.predict(x),
        lambda: net.parameters,
        lambda: hd.fit_many([net], X, LABELS),
        lambda: eager_net.predict(X),
        lambda: create_network(backend="jax"),
    ]
    with warnings.catch_warnings(action="ignore"):  # JAX and Python both warn of the fork
        process_id = os.fork()
    if process_id == 0:
        signal.alarm(60)  # terminates the child if it deadlocks
        try:
            for call in calls:
                with pytest.raises(hd.BackendError, match=r"forked after JAX.*spawn"):
                    call()
            np.testing.assert_allclose(create_network().predict(X), expected, atol=1e-6)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(process_id, 0)[1] == 0
    np.testing.assert_array_equal(net.predict(X), expected)


SCENARIOS = {name: function for name, function in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    SCENARIOS[sys.argv[1]](jax)
