"""Exported ONNX models are valid, and reproduce `predict`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hadamard as hd
from hadamard.compiler.operations import OPERATIONS
from hadamard.equations.activations import ACTIVATIONS
from tests.storage.onnx_cases import (
    ACCURACY_INPUTS,
    CASES,
    create_activation,
    create_elementwise_network,
    train_network,
)

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")

DTYPES = ["float32", "float64"]
TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.onnx"


def evaluate_onnx(path, x):
    with np.errstate(all="ignore"):
        return reference.ReferenceEvaluator(str(path)).run(["output"], {"input": x})[0]


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def create_accuracy_case(name, dtype):
    x = ACCURACY_INPUTS[name].astype(dtype)[:, None]
    net = create_elementwise_network(create_activation(lambda xp, z: getattr(xp, name)(z)), dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    return net, x, expected


def assert_within_ulps(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=6 * np.finfo(expected.dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_file_is_valid_and_reproduces_predict(name, dtype, path):
    net, x = train_network(name, dtype, jit=False)
    net.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    for rows in (x, x[:1], x[:7]):
        assert_close(evaluate_onnx(path, rows), net.predict(rows))


def test_every_backend_exports(network_factory, path):
    net = network_factory([3, 5, 2], activation="tanh")
    net.export_onnx(str(path))
    x = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    assert_close(evaluate_onnx(path, x), net.predict(x))


def test_cases_cover_every_operation(path, monkeypatch):
    from hadamard.storage import onnx_export

    operations, convert = set(), onnx_export.convert_to_onnx

    def record_operations(graph, *arguments):
        operations.update(getattr(node, "operation", None) for node in graph.nodes)
        return convert(graph, *arguments)

    monkeypatch.setattr(onnx_export, "convert_to_onnx", record_operations)
    for arguments in CASES.values():
        hd.Network(**arguments).export_onnx(path)
    create_elementwise_network(create_activation(lambda xp, z: xp.log(z)), "float32").export_onnx(
        path
    )
    assert OPERATIONS - operations == set()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ACCURACY_INPUTS)
def test_functions_that_onnx_lacks_keep_their_accuracy(name, dtype, path):
    net, x, expected = create_accuracy_case(name, dtype)
    net.export_onnx(path)
    assert_within_ulps(evaluate_onnx(path, x), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_propagates_only_within_its_row(activation, path):
    hd.Network([2, 5, 3], activation=activation, seed=0).export_onnx(path)
    output = evaluate_onnx(path, np.array([[np.nan, 1], [0.5, 1]], np.float32))
    assert np.isnan(output[0]).all()
    assert np.isfinite(output[1]).all()


def test_file_has_opset_18_column_metadata_and_parameter_names(path):
    pd = pytest.importorskip("pandas")
    net = hd.Network(jit=False, seed=0)
    frame = pd.DataFrame({"größe": [1.0, 2.0, 4.0], 'a "b", c': [100.0, 300.0, 200.0]})
    net.fit(frame, [1e4, 2e4, 3e4], epochs=1)
    net.export_onnx(path)
    model = onnx.load(path)
    assert (model.ir_version, model.opset_import[0].version) == (8, 18)
    assert json.loads(model.metadata_props[0].value) == list(frame.columns)
    names = {tensor.name for tensor in model.graph.initializer}
    assert {name for name in names if "." in name} == set(net.parameters)  # no optimizer state
    assert_close(evaluate_onnx(path, frame.to_numpy(np.float32)), net.predict(frame))


def test_failed_export_does_not_modify_the_file(path):
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match="Call fit first"):
        hd.Network().export_onnx(path)
    with pytest.raises(TypeError, match="cannot be traced"):
        create_elementwise_network(
            create_activation(lambda xp, z: xp.sort(z)), "float32"
        ).export_onnx(path)
    assert path.read_bytes() == b"earlier"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_onnx_runtime_serves_the_files(tmp_path):
    """ONNX Runtime is not a dependency, so it runs in a separate Python environment."""
    python = os.environ.get("ONNXRUNTIME_PYTHON")
    if not python:
        pytest.skip("set ONNXRUNTIME_PYTHON to an interpreter that has onnxruntime")
    checks = {}

    def export_case(name, net, x, expected, check):
        net.export_onnx(tmp_path / f"{name}.onnx")
        np.save(tmp_path / f"{name}.input.npy", x)
        checks[name] = expected, check

    for dtype in DTYPES:
        for name in CASES:
            net, x = train_network(name, dtype, jit=False)
            expected = net.predict(x)
            if not name.startswith("custom_"):  # those turn a NaN into a number
                x[5, 0] = expected[5] = np.nan
            export_case(f"{name}-{dtype}", net, x, expected, assert_close)
        for name in ACCURACY_INPUTS:
            export_case(f"{name}-{dtype}", *create_accuracy_case(name, dtype), assert_within_ulps)
    subprocess.run([python, "-I", Path(__file__).with_name("onnx_server.py"), tmp_path], check=True)
    for name, (expected, check) in checks.items():
        print(name)
        check(np.load(tmp_path / f"{name}.output.npy"), expected)
