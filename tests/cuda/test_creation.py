"""`backend="cupy"` where CuPy or a GPU is missing, and the calls that it makes into CuPy."""

import functools
import inspect
import os
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import hadamard as hd
from tests.cuda.cases import CASES, assert_matches_eager_training
from tests.cuda.emulator import EmulatedCupy


@pytest.fixture
def emulated_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := EmulatedCupy())
    return cupy


def raise_driver_error(*arguments, **options):
    raise RuntimeError("cudaErrorInsufficientDriver")


def test_missing_cupy_raises_backend_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(hd.BackendError, match=r"pip install \".\[cuda13\]\".*HADAMARD_BACKEND"):
        hd.Network(backend="cupy")
    assert hd.Network(backend="auto").backend == "numpy"


@pytest.mark.parametrize("failing_component", ["driver", "compiler"])
def test_unusable_gpu_raises_backend_error(emulated_cupy, failing_component):
    if failing_component == "driver":
        emulated_cupy.cuda.runtime.getDevice = raise_driver_error
    else:
        emulated_cupy.RawModule = raise_driver_error
    with pytest.raises(hd.BackendError, match=r"InsufficientDriver.*nvidia-smi"):
        hd.Network(backend="cupy")
    assert hd.Network(backend="auto").backend == "numpy"


def test_auto_selects_cupy_when_gpu_works(emulated_cupy):
    assert hd.Network(backend="auto").backend == "cupy"
    create_network = functools.partial(hd.Network, backend="cupy")
    assert_matches_eager_training(create_network, CASES["direct products"])


def test_devices_argument_is_rejected(emulated_cupy):
    with pytest.raises(ValueError, match='backend="jax"'):
        hd.Network(backend="cupy", devices="all")


def test_forked_process_raises_backend_error(emulated_cupy, monkeypatch):
    net = hd.Network([2, 1], backend="cupy")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(hd.BackendError, match=r"forked.*spawn"):
        net.predict([[0, 1]])


def test_dependency_group_is_compatible_with_cuda12_extra():
    """CuPy for CUDA 12 requires cuda-bindings below 13."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirements = map(Requirement, project["dependency-groups"]["test"])
    [bindings] = (
        requirement for requirement in requirements if requirement.name == "cuda-bindings"
    )
    assert "12.9.4" in bindings.specifier


def test_real_cupy_has_the_emulated_api():
    cupy = pytest.importorskip("cupy")  # it imports without a GPU
    inspect.signature(cupy.empty).bind((1,), "float32")
    inspect.signature(cupy.asarray).bind(None, dtype="float32", order="C")
    inspect.signature(cupy.asnumpy).bind(None)
    assert inspect.signature(cupy.asnumpy).parameters["blocking"].default is True
    assert "non_blocking" in inspect.signature(cupy.cuda.Stream).parameters
    assert cupy.cuda.runtime.CUDARuntimeError(901).status == 901
    assert "shared_mem=0" in cupy.RawKernel.__call__.__doc__
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert cupy.RawModule(code="", options=(), enable_cooperative_groups=True).get_function
    for owner, names in {
        cupy: "from_dlpack",
        cupy.ndarray: "set data size device __dlpack_device__",
        cupy.RawKernel: "max_dynamic_shared_size_bytes",
        cupy.cuda: "get_current_stream",
        cupy.cuda.runtime: "getDevice",
        cupy.cuda.MemoryPointer: "ptr",
        cupy.cuda.Device: "attributes compute_capability mem_info __enter__",
        cupy.cuda.Stream: "begin_capture end_capture synchronize use",
        cupy.cuda.Graph: "launch",
    }.items():
        assert [name for name in names.split() if not hasattr(owner, name)] == []
