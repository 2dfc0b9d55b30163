"""Backend selection, and copying a network to another backend with `Network.to`."""

import sys

import numpy as np
import pytest

import hadamard as hd
from hadamard.backend import DirectBackend, selection
from tests.helpers import assert_close, generate_data

X, Y = generate_data([3, 2], 12)


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_default_backend_is_numpy():
    assert hd.Network().backend == "numpy"


def test_unavailable_backend_error_includes_install_command(no_cupy):
    with pytest.raises(hd.BackendError, match=r"pip install"):
        hd.Network(backend="cupy")


def test_unknown_backend_error_lists_installed_backends():
    with pytest.raises(hd.BackendError, match=r"'cuda'.*auto, cupy, jax, numpy"):
        hd.Network(backend="cuda")


def test_auto_selects_numpy_without_gpu(no_cupy):
    assert hd.Network(backend="auto").backend == "numpy"


def test_auto_prefers_cupy(monkeypatch):
    monkeypatch.setattr(selection, "_create_backend", lambda name, options: DirectBackend(np, name))
    assert hd.Network(backend="auto").backend == "cupy"


def test_environment_variable_overrides_backend_name(monkeypatch, tmp_path):
    monkeypatch.setenv("HADAMARD_BACKEND", "numpy")
    net = hd.Network([3, 2], backend="cupy")
    net.save(tmp_path / "net")
    other_nets = [
        net.to("jax"),
        hd.load(tmp_path / "net", backend="cupy"),
        hd.Network(backend="auto"),
    ]
    assert {other.backend for other in (net, *other_nets)} == {"numpy"}


def test_environment_variable_does_not_override_namespace(monkeypatch):
    monkeypatch.setenv("HADAMARD_BACKEND", "unknown")
    strict = pytest.importorskip("array_api_strict")
    assert hd.Network(backend=strict).backend == "array_api_strict"
    with pytest.raises(hd.BackendError, match="HADAMARD_BACKEND"):
        hd.Network()


def test_to_returns_independent_copy_that_resumes_training(network_factory):
    net = network_factory([3, 5, 2], activation="tanh", dropout=0.2, dtype="float64")
    net.fit(X, Y, epochs=2, batch_size=5, optimizer=hd.Adam(hd.Cosine(0.05, 20)))
    original_parameters = net.parameters
    copy = net.to(np)
    copy.fit(X, Y, epochs=2, batch_size=5)
    assert_close(net.parameters, original_parameters, 0)
    net.fit(X, Y, epochs=2, batch_size=5)
    assert copy.steps == net.steps == 12
    assert_close(copy.parameters, net.parameters, 1e-10)


def test_network_is_usable_after_to_fails(no_cupy):
    net = hd.Network([3, 2], jit=False)
    with pytest.raises(hd.BackendError):
        net.to("cupy")
    assert net.predict(X).shape == (12, 2)
