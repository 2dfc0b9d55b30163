import subprocess
import sys

import numpy as np
import pytest

import hadamard as hd
from hadamard.backend import Options
from hadamard.program import Field, Outputs, Program
from hadamard_numpy import create
from hadamard_numpy.target import get_host_target
from tests.numpy_backend.shapes import FIXED_CASES, collect_outputs, generate_data


@pytest.mark.parametrize(("arguments", "row_count", "batch_size"), FIXED_CASES)
def test_each_instruction_set_matches_direct_evaluation(target, arguments, row_count, batch_size):
    x, y = generate_data(arguments, row_count)
    fused, direct = (
        collect_outputs(hd.Network(**arguments, seed=0, jit=jit), x, y, batch_size, hd.SGD(0.01))
        for jit in (True, False)
    )
    np.testing.assert_allclose(fused, direct, rtol=1e-4, atol=1e-4)


CROSS_COMPILE_SCRIPT = """
import sys
import numpy as np
import hadamard as hd
from hadamard_numpy import jit
from hadamard_numpy.emit.module import emit_runtime_module, kernel_module
from hadamard_numpy.target import TARGETS, get_host_target

cases = [("float32", 300, 10), ("float64", 3, 1100), ("float32", 5, 1)]
for dtype, width, row_count in cases:
    options = {"activation": "sine", "loss": "cross_entropy", "dropout": 0.1, "dtype": dtype}
    net = hd.Network([width, 9, 11, 3], **options)
    x, y = np.ones((row_count, width), np.uint8), np.zeros(row_count)
    net.fit(x, y, epochs=1, batch_size=row_count)
cached_specs = jit.get_jit(get_host_target())._kernels
specs = {f"kernel{index}": spec for index, spec in enumerate(cached_specs)}
target = TARGETS[sys.argv[1]]
for text in (emit_runtime_module(target), kernel_module(specs, target)):
    elf_machine = jit.compile_to_object(text, target)[18:20]
    print(int.from_bytes(elf_machine, "little"))
"""


@pytest.mark.parametrize(("target_name", "elf_machine"), [("neon", "183"), ("avx512", "62")])
def test_kernels_cross_compile(target_name, elf_machine):
    # Use a subprocess, because LLVM aborts on an instruction that a target lacks.
    command = [sys.executable, "-c", CROSS_COMPILE_SCRIPT, target_name]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == [elf_machine, elf_machine], process.stderr


def test_unsupported_instruction_set_raises_backend_error(monkeypatch):
    monkeypatch.setenv("HADAMARD_CPU", "vax")
    with pytest.raises(hd.BackendError, match=r"supports only: .*baseline"):
        hd.Network([1, 1])


def test_environment_variable_selects_instruction_set(monkeypatch):
    monkeypatch.setenv("HADAMARD_CPU", "baseline")
    assert get_host_target().name == "baseline"


def slice_and_join_columns(xp, state, batch, scalars):
    x = batch["x"]
    return Outputs(rows={"y": xp.concat([x[:, 19:], x[:, :2], x[:, 3:21]], axis=1)})


def test_column_slices_are_copied(target):
    x = np.random.default_rng(0).standard_normal((5, 37), np.float32)
    x[2, 20] = np.inf  # a matmul would spread NaN over the row
    fields, scalars = (Field("x", (37,), "float32"),), (Field("rows", (), "float32"),)
    backend = create(Options("float32"))
    loop = backend.compile(Program(slice_and_join_columns, "float32", (), fields, scalars, len(x)))
    actual = loop(backend.store({}), [x], range(len(x)), np.array([[float(len(x))]])).rows["y"]
    np.testing.assert_array_equal(actual, np.hstack([x[:, 19:], x[:, :2], x[:, 3:21]]))
