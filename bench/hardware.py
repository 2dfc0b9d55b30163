"""Describes the machine, measures its peak FLOP rate, and restricts processes to AVX2."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from bench.timing import time_call

ENVIRONMENT_BY_ISA = {
    "native": {},
    "avx2": {
        "HADAMARD_CPU": "avx2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    },
}
_LIBRARIES = ("hadamard", "numpy", "llvmlite", "jax", "optax", "torch", "scikit-learn", "cupy-")
_CORE_COUNT = os.cpu_count() or 1
_ACCUMULATOR_COUNT = 12  # enough to hide FMA latency, and few enough for AVX2's registers
_ITERATION_COUNT = 20_000_000


def get_environment(isa: str, device: str) -> dict[str, str]:
    """Return the environment variables of a worker process."""
    if device == "cpu":
        return ENVIRONMENT_BY_ISA[isa] | {"JAX_PLATFORMS": "cpu"}
    # By default JAX preallocates most of the GPU's memory, which both processes need.
    return ENVIRONMENT_BY_ISA[isa] | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def build_cpuid_shim(isa: str, directory: Path) -> str | None:
    """Compile hide_avx512.c and return its path, if `isa` excludes AVX-512 and this CPU has it."""
    if isa == "native" or not llvm.get_host_cpu_features().get("avx512f"):
        return None
    source, library = Path(__file__).with_name("hide_avx512.c"), str(directory / "hide_avx512.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, source], check=True)
    return library


def describe_hardware(isa: str) -> dict[str, Any]:
    """Return the metadata that is saved in addition to pytest-benchmark's CPU description."""
    return {
        "microarchitecture": llvm.get_host_cpu_name(),
        "cores": _CORE_COUNT,
        "isa": isa,
        "gflops": measure_peak_gflops(isa),
        "gpus": _list_gpus(),
        "versions": {
            package.name: package.version
            for package in distributions()
            if package.name in _LIBRARIES or package.name.startswith(_LIBRARIES[-1])
        },
    }


def measure_peak_gflops(isa: str) -> float:
    """Measure the throughput of float32 fused multiply-adds on registers, on all cores."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if isa == "native" and features.get("avx512f"):
        lane_count = 16
    elif features.get("avx2"):
        lane_count = 8
    else:
        lane_count = 4
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_emit_fma_loop(lane_count)), machine)
    engine.finalize_object()
    run_fma_loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        engine.get_function_address("run_fma_loop")
    )
    buffers = [(ctypes.c_float * (lane_count * _ACCUMULATOR_COUNT))() for _ in range(_CORE_COUNT)]
    with ThreadPoolExecutor(_CORE_COUNT) as pool:
        seconds = min(time_call(lambda: list(pool.map(run_fma_loop, buffers))) for _ in range(10))
    return 2 * lane_count * _ACCUMULATOR_COUNT * _ITERATION_COUNT * _CORE_COUNT / seconds / 1e9


def _emit_fma_loop(lane_count: int) -> str:
    vector_type, fma = f"<{lane_count} x float>", f"@llvm.fmuladd.v{lane_count}f32"
    fma_operands = f"{vector_type} %initial0, {vector_type} %initial1, {vector_type} %sum#"

    def repeat_per_accumulator(line: str) -> str:
        return "\n".join(line.replace("#", str(index)) for index in range(_ACCUMULATOR_COUNT))

    return "\n".join(
        [
            f"declare {vector_type} {fma}({vector_type}, {vector_type}, {vector_type})",
            "define void @run_fma_loop(ptr %memory) {\nentry:",
            repeat_per_accumulator(f"%address# = getelementptr {vector_type}, ptr %memory, i64 #"),
            repeat_per_accumulator(f"%initial# = load {vector_type}, ptr %address#, align 4"),
            "br label %loop\nloop:",
            "%index = phi i64 [0, %entry], [%next_index, %loop]",
            repeat_per_accumulator(
                f"%sum# = phi {vector_type} [%initial#, %entry], [%next#, %loop]"
            ),
            repeat_per_accumulator(f"%next# = call {vector_type} {fma}({fma_operands})"),
            "%next_index = add i64 %index, 1",
            f"%continue = icmp ult i64 %next_index, {_ITERATION_COUNT}",
            "br i1 %continue, label %loop, label %exit\nexit:",
            repeat_per_accumulator(f"store {vector_type} %next#, ptr %address#, align 4"),
            "ret void\n}",
        ]
    )


def _list_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    process = subprocess.run(query, capture_output=True, text=True)
    return process.stdout.splitlines() if process.returncode == 0 else []
