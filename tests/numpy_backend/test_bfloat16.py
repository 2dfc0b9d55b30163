"""`precision="fast"`, with the bfloat16 instructions of this CPU, and with each set emulated."""

import subprocess
import sys

import numpy as np
import pytest

import hadamard as hd
from hadamard.backend import Options
from hadamard.program import Field, Outputs, Program
from hadamard_numpy import backend, create, jit, target
from hadamard_numpy.target import BFLOAT16_TARGETS, detect_supported_targets, get_host_target
from tests.numpy_backend.shapes import BFLOAT16_CASES, collect_outputs, generate_data
from tests.numpy_backend.simulated_target import (
    compile_with_emulation,
    get_native_or_simulated_target,
)

NATIVE_NAMES = [name for name in BFLOAT16_TARGETS if name in detect_supported_targets()]


@pytest.fixture(params=[*NATIVE_NAMES, *(f"emulated_{name}" for name in BFLOAT16_TARGETS)])
def bfloat16_target(request, monkeypatch):
    if request.param in NATIVE_NAMES:
        monkeypatch.setenv("HADAMARD_CPU", request.param)
        return
    emulated = get_native_or_simulated_target(request.param.removeprefix("emulated_"))
    monkeypatch.setattr(jit, "compile_to_object", compile_with_emulation)
    monkeypatch.setattr(
        backend,
        "get_host_target",
        lambda precision: emulated if precision == "fast" else get_host_target(),
    )


def round_to_bfloat16(array):
    """Keep 8 significant bits, with ties to even, and return float64."""
    mantissa, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def multiply_in_each_layout(xp, state, batch, scalars):
    x, delta, weight = batch["x"], batch["delta"], state["weight"]
    return Outputs(
        rows={"forward": x @ weight.T, "backward": delta @ weight}, totals={"gradient": delta.T @ x}
    )


def select_columns(xp, state, batch, scalars):
    x = batch["x"]
    return Outputs(rows={"y": xp.concat([x[:, 3:], x[:, ::-1]], axis=1)})


def run_function(function, batch, state, precision="fast"):
    row_count, dtype = len(batch["x"]), batch["x"].dtype.name
    state_fields = tuple(Field(name, array.shape, dtype) for name, array in state.items())
    fields = tuple(Field(name, array.shape[1:], dtype) for name, array in batch.items())
    program = Program(function, dtype, state_fields, fields, (Field("rows", (), dtype),), row_count)
    numpy_backend = create(Options(dtype, precision, threads=2))
    data, table = list(batch.values()), np.array([[float(row_count)]])
    result = numpy_backend.compile(program)(
        numpy_backend.store(state), data, range(row_count), table
    )
    return result.rows | {name: array[0] for name, array in result.totals.items()}


def generate_operands(row_count, input_width, output_width, dtype="float32"):
    shapes = (row_count, input_width), (row_count, output_width), (output_width, input_width)
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype) for shape in shapes]


def assert_products_match(operands, transform, precision="fast"):
    x, delta, weight = operands
    actual = run_function(
        multiply_in_each_layout, {"x": x, "delta": delta}, {"weight": weight}, precision
    )
    x, delta, weight = map(transform, operands)
    with np.errstate(invalid="ignore"):
        expected = {"forward": x @ weight.T, "backward": delta @ weight, "gradient": delta.T @ x}
    for name, array in expected.items():
        # Rounding the operands changes a sum of k products by about 0.002 · √k, which is over 0.01.
        np.testing.assert_allclose(actual[name], array, rtol=1e-5, atol=3e-4, err_msg=name)


@pytest.mark.parametrize("sizes", [(33, 47, 35), (301, 333, 81), (1_291, 65, 32)])
def test_products_equal_those_of_rounded_operands(bfloat16_target, sizes):
    assert_products_match(generate_operands(*sizes), round_to_bfloat16)


def test_nan_reaches_only_the_results_that_depend_on_it(bfloat16_target):
    x, delta, weight = generate_operands(33, 47, 35)
    x[5, 46], delta[32, 0] = np.nan, np.inf
    assert_products_match((x, delta, weight), round_to_bfloat16)


@pytest.mark.parametrize(
    ("sizes", "dtype", "precision"),
    [
        ((33, 47, 31), "float32", "fast"),
        ((33, 47, 35), "float64", "fast"),
        ((33, 47, 35), "float32", "full"),
    ],
)
def test_other_products_are_not_rounded(bfloat16_target, sizes, dtype, precision):
    assert_products_match(generate_operands(*sizes, dtype), np.float64, precision)


def test_column_selection_is_exact(bfloat16_target):
    x = generate_operands(40, 50, 1)[0]
    expected = np.concatenate([x[:, 3:], x[:, ::-1]], axis=1)
    np.testing.assert_array_equal(run_function(select_columns, {"x": x}, {})["y"], expected)


@pytest.mark.parametrize(("arguments", "row_count", "batch_size"), BFLOAT16_CASES)
def test_training_is_close_to_float32_on_any_thread_count(
    bfloat16_target, arguments, row_count, batch_size
):
    x, y = generate_data(arguments, row_count)
    full, fast, multithreaded = (
        collect_outputs(hd.Network(**arguments, **options, seed=0), x, y, batch_size, hd.SGD(0.01))
        for options in (
            {},
            {"precision": "fast", "threads": 1},
            {"precision": "fast", "threads": 3},
        )
    )
    assert 1e-5 < np.linalg.norm(fast - full) / np.linalg.norm(full) < 2**-7
    np.testing.assert_array_equal(multithreaded, fast)


COMPILE_SCRIPT = """
import sys
import hadamard as hd
from hadamard_numpy import backend, jit
from hadamard_numpy.emit.module import emit_runtime_module, kernel_module
from hadamard_numpy.target import BFLOAT16_TARGETS
from tests.numpy_backend import shapes, simulated_target

emulated = simulated_target.get_native_or_simulated_target("avx512_bf16")
backend.get_host_target = lambda precision: emulated
jit.compile_to_object = simulated_target.compile_with_emulation
arguments, row_count, batch_size = shapes.BFLOAT16_CASES[-1]
hd.Network(**arguments).fit(*shapes.generate_data(arguments, row_count), batch_size=batch_size)
specs = {f"kernel{index}": spec for index, spec in enumerate(jit.get_jit(emulated)._kernels)}
for target in BFLOAT16_TARGETS.values():
    machine = jit._get_target_machine(target)
    for text in (emit_runtime_module(target), kernel_module(specs, target)):
        print(machine.emit_assembly(jit.llvm.parse_assembly(text)))
"""


def test_kernels_compile_to_bfloat16_instructions(pytestconfig):
    # Use a subprocess, because LLVM aborts on an instruction that a target lacks.
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    mnemonics = {"tdpbf16ps", "ldtilecfg", "vdpbf16ps", "vcvtne2ps2bf16", "bfmmla", "bfcvtn"}
    assert mnemonics <= set(process.stdout.split()), process.stderr
    assert "truncsfbf2" not in process.stdout


@pytest.mark.parametrize(
    ("variable", "precision", "permits_amx", "expected"),
    [
        ("", "full", True, None),
        ("", "fast", True, "tdpbf16ps"),
        ("", "fast", False, "vdpbf16ps"),
        ("amx", "full", False, None),
        ("avx512_bf16", "fast", True, "vdpbf16ps"),
        ("avx512", "fast", True, None),
    ],
)
def test_instruction_selection(monkeypatch, variable, precision, permits_amx, expected):
    monkeypatch.setenv("HADAMARD_CPU", variable)
    monkeypatch.setattr(
        target, "detect_supported_targets", lambda: BFLOAT16_TARGETS | target.TARGETS
    )
    monkeypatch.setattr(target, "_enable_target", lambda item: permits_amx or item.name != "amx")
    assert get_host_target(precision).bfloat16_instruction == expected


def test_requesting_amx_without_permission_raises_backend_error(monkeypatch):
    monkeypatch.setenv("HADAMARD_CPU", "amx")
    monkeypatch.setattr(target, "detect_supported_targets", lambda: BFLOAT16_TARGETS)
    monkeypatch.setattr(target, "_enable_target", lambda item: False)
    with pytest.raises(hd.BackendError, match="does not permit AMX"):
        hd.Network([1, 1], precision="fast")


def test_estimator_passes_its_precision_to_its_network():
    estimator = pytest.importorskip("hadamard.sklearn").NetworkRegressor
    x = np.random.default_rng(0).standard_normal((40, 2))
    model = estimator(max_iter=1, learning_rate="cosine", jit=False, precision="fast").fit(
        x, x[:, 0]
    )
    assert model.network_._engine.options.precision == "fast"
