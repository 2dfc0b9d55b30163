"""JAX-specific behaviour: global settings, recompilation, buffer donation and zero-copy input."""

import functools
import gc
import sys
import tracemalloc

import numpy as np
import pytest

import hadamard as hd

jax = pytest.importorskip("jax")

from hadamard_jax import data_source, kernels  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)).astype(np.float32)
Y = np.sin(X[:, :2])
FIT_ARGUMENTS = {"epochs": 2, "batch_size": 8}


def create_network(layers=(3, 5, 2), **arguments):
    return hd.Network(layers, **{"activation": "tanh", "backend": "jax", "seed": 0} | arguments)


def assert_trains_like_numpy(net, x, y, layers=(3, 5, 2), tolerance=1e-5, **options):
    reference = create_network(layers, backend="numpy", jit=False, dtype=net.dtype)
    expected = reference.fit(np.asarray(x), np.asarray(y), **FIT_ARGUMENTS | options)
    np.testing.assert_allclose(
        net.fit(x, y, **FIT_ARGUMENTS | options).loss, expected.loss, rtol=tolerance
    )
    for name, value in reference.parameters.items():
        np.testing.assert_allclose(net.parameters[name], value, atol=tolerance)


@pytest.fixture
def intercept_kernel(monkeypatch):
    """`intercept_kernel(name, wrapper)` replaces a kernel with `wrapper(kernel, *arguments)`."""

    def install_wrapper(name, wrapper):
        @functools.cache
        def get_wrapped_kernels(*key):
            wrapped_kernels = kernels.Kernels(*key)
            function = getattr(wrapped_kernels, name)
            setattr(wrapped_kernels, name, functools.partial(wrapper, function))
            return wrapped_kernels

        monkeypatch.setattr("hadamard_jax.backend.get_kernels", get_wrapped_kernels)

    return install_wrapper


@pytest.mark.parametrize("jit", [True, False])
def test_float64_does_not_change_global_settings(jit):
    net, x = create_network(dtype="float64", jit=jit), X[:16].astype(np.float64) + 1e-9

    def check_default_dtype(net, history):
        assert jax.numpy.zeros(1).dtype == np.float32

    assert_trains_like_numpy(net, x, Y[:16], tolerance=1e-13, callback=check_default_dtype)
    assert net.backend == "jax"
    assert net.predict(x).dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_default_matmul_precision is None


def test_output_has_network_dtype_when_caller_enables_x64():
    with jax.enable_x64(True):
        x = jax.numpy.asarray(X[:4], np.float64)
        assert create_network(dtype="float64").predict(x).dtype == np.float64
        assert create_network().predict(x).dtype == np.float32


@pytest.mark.parametrize(("precision", "uses_highest"), [("full", True), ("fast", False)])
def test_only_fast_precision_allows_tf32(intercept_kernel, precision, uses_highest):
    dot_operations = []

    def inspect_call(function, *arguments):
        lines = function.lower(*arguments).as_text().splitlines()
        dot_operations.extend(line for line in lines if "dot_general" in line)
        return function(*arguments)

    intercept_kernel("run_step", inspect_call)
    create_network(precision=precision).step(X[:8], Y[:8])
    assert ["HIGHEST" in line for line in dot_operations] == [uses_highest] * 5


def test_new_seed_learning_rate_or_row_count_does_not_recompile(compilations):
    kernels.get_kernels.cache_clear()
    create_network().fit(X[:40], Y[:40], **FIT_ARGUMENTS)
    create_network().predict(X[:100])
    assert compilations
    compilations.clear()
    net = create_network(seed=1)
    for row_count, lr in [(16, 0.1), (200, 0.01)]:
        net.fit(X[:row_count], Y[:row_count], optimizer=hd.Adam(lr), **FIT_ARGUMENTS)
    new_net = create_network()
    predictions = [new_net.predict(X[:row_count]) for row_count in (97, 112)]
    assert not compilations
    np.testing.assert_array_equal(predictions[0], predictions[1][:97])


def test_blocks_donate_state_buffers_and_preserve_snapshot(intercept_kernel, monkeypatch):
    monkeypatch.setattr(kernels, "_MAX_STEPS_PER_BLOCK", 4)
    initial_parameters, pointers = create_network().parameters, []

    def inspect_call(function, batch_size, written_state, *arguments):
        pointers.append(written_state["dense1.weight"].unsafe_buffer_pointer())
        result = function(batch_size, written_state, *arguments)
        assert all(array.is_deleted() for array in written_state.values())
        assert result[0]["dense1.weight"].unsafe_buffer_pointer() == pointers[-1]
        np.testing.assert_array_equal(
            net.parameters["dense1.weight"], initial_parameters["dense1.weight"]
        )
        return result

    intercept_kernel("run_steps", inspect_call)
    net = create_network()
    assert_trains_like_numpy(net, X, Y, epochs=1)
    assert pointers == [pointers[0]] * 7


def test_previous_states_are_released():
    net, live_counts = create_network(), []

    def count_live_weights(net, history):
        live_counts.append(sum(array.shape == (5, 3) for array in jax.live_arrays()))

    gc.collect()
    net.fit(X, Y, epochs=5, batch_size=8, callback=count_live_weights)
    assert live_counts == [live_counts[0]] * 5


def test_jax_input_gives_jax_output():
    net, x = create_network(), jax.numpy.asarray(X)
    assert_trains_like_numpy(net, x, jax.numpy.asarray(Y))
    assert isinstance(net.predict(x), jax.Array)
    np.testing.assert_allclose(net.predict(x), net.predict(X), atol=1e-6)
    assert net.predict(X).flags.writeable


@pytest.mark.parametrize("offset", [0, 5])
def test_wide_data_is_read_without_copy(intercept_kernel, offset):
    buffer = RNG.normal(size=4096 * 64 + 32).astype(np.float32)
    start = -buffer.ctypes.data % 64 // 4 + offset
    x = buffer[start : start + 4096 * 64].reshape(4096, 64)
    x.flags.writeable = False
    pointers = set()

    def inspect_call(function, batch_size, written_state, read_only_state, block, *arguments):
        pointers.add(block[0].array.unsafe_buffer_pointer())
        return function(batch_size, written_state, read_only_state, block, *arguments)

    intercept_kernel("run_steps", inspect_call)
    assert_trains_like_numpy(create_network((64, 2)), x, x[:, :2], (64, 2), batch_size=512)
    assert pointers == {x.ctypes.data - 4 * offset}


def test_deferred_gather_uses_row_indices_of_each_network():
    x = RNG.normal(size=(4096, 64)).astype(np.float32)
    nets, reference = (
        [create_network((64, 2), seed=seed) for seed in range(2)],
        create_network((64, 2), seed=1),
    )
    hd.fit_many(nets, x, x[:, :2], epochs=1, batch_size=512)
    reference.fit(x, x[:, :2], epochs=1, batch_size=512)
    np.testing.assert_allclose(nets[1].predict(x[:8]), reference.predict(x[:8]), atol=1e-5)


def test_dtype_conversion_does_not_copy_full_array():
    x, net = RNG.integers(2, size=(100_000, 128), dtype=np.uint8), create_network((128, 1))
    options = {"epochs": 1, "batch_size": 1000}
    net.fit(x[:2000], x[:2000, 0], **options)
    tracemalloc.start()
    net.fit(x, x[:, 0], **options)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.size * 4 / 2


@pytest.mark.slow
def test_accelerator_code_path_matches_numpy(intercept_kernel, monkeypatch):
    """As on an accelerator, the data is uploaded once and each loop iteration is a scan."""
    monkeypatch.setattr(data_source, "get_upload_limit", lambda devices: 1 << 30)
    monkeypatch.setattr(kernels, "_CPU_SCAN_LENGTH", 4)

    def inspect_call(function, batch_size, written_state, read_only_state, block, *arguments):
        assert all(isinstance(array, jax.Array) for array in block)
        return function(batch_size, written_state, read_only_state, block, *arguments)

    intercept_kernel("run_steps", inspect_call)
    assert_trains_like_numpy(create_network(), X, Y)
    nets, row_slices = [create_network(), create_network()], [slice(200), slice(48)]
    hd.fit_many(nets, X, Y, rows=row_slices, **FIT_ARGUMENTS)
    for net, row_slice in zip(nets, row_slices, strict=True):
        reference = create_network(backend="numpy", jit=False)
        reference.fit(X[row_slice], Y[row_slice], **FIT_ARGUMENTS)
        np.testing.assert_allclose(net.predict(X), reference.predict(X), atol=1e-5)


@pytest.mark.slow
def test_stack_shrinks_only_when_half_of_networks_have_finished(intercept_kernel):
    stack_sizes = []

    def inspect_call(function, batch_size, written_state, *arguments):
        stack_sizes.append(len(written_state["dense1.bias"]))
        return function(batch_size, written_state, *arguments)

    intercept_kernel("run_vmapped_steps", inspect_call)
    nets = [create_network(seed=seed) for seed in range(6)]
    hd.fit_many(
        nets, X, Y, batch_size=8, callback=lambda net, history: len(history.loss) > net.seed
    )
    assert stack_sizes == [6, 6, 6, 3, 3]
    assert [net.steps for net in nets] == [25, 50, 75, 100, 125, 150]


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        (lambda: "gpu", ValueError, '"all" or a list'),
        (lambda: 2, TypeError, r"jax.devices\(\)"),
        (list, ValueError, "at least one"),
        (lambda: jax.devices()[:1] * 2, ValueError, "no duplicates"),
    ],
)
def test_invalid_devices_are_rejected(devices, error, message):
    with pytest.raises(error, match=message):
        create_network(devices=devices())


def test_jax_initialization_failure_raises_backend_error(monkeypatch):
    def raise_initialization_error():
        raise RuntimeError("Unable to initialize backend 'cuda'.")

    monkeypatch.setattr(jax, "devices", raise_initialization_error)
    with pytest.raises(hd.BackendError, match=r"'cuda'.*JAX_PLATFORMS=cpu"):
        create_network()


def test_missing_jax_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(hd.BackendError, match=r'pip install "\.\[jax\]"'):
        create_network()


@pytest.mark.parametrize("weighted", [False, True])
def test_similar_batch_sizes_share_a_compilation_and_ignore_the_padding(compilations, weighted):
    arguments = {"layers": [3, 11, 2], "dropout": 0.2, "l2": 0.1, "dtype": "float64", "seed": 0}
    net, expected = hd.Network(**arguments, backend="jax"), hd.Network(**arguments, jit=False)
    rng = np.random.default_rng(0)
    for row_count in (17, 32, 23, 29):
        x, y = rng.standard_normal((row_count, 3)), rng.standard_normal((row_count, 2))
        weights = rng.random(row_count) if weighted else None
        actual_values, expected_values = (
            [
                each.step(x, y, sample_weight=weights),
                each.cost(x, y),
                *each.gradients(x, y).values(),
            ]
            for each in (net, expected)
        )
        for actual_value, expected_value in zip(actual_values, expected_values, strict=True):
            np.testing.assert_allclose(actual_value, expected_value, rtol=1e-10)
        assert row_count == 17 or not compilations
        compilations.clear()


def test_batch_norm_step_is_not_padded():
    arguments = {"layers": [3, 11, 2], "batch_norm": True, "dtype": "float64", "seed": 0}
    x = np.random.default_rng(0).standard_normal((17, 3))
    loss = hd.Network(**arguments, backend="jax").step(x, x[:, :2])
    assert loss == pytest.approx(hd.Network(**arguments, jit=False).step(x, x[:, :2]), rel=1e-10)
