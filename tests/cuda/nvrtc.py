"""Compiles with NVRTC, NVIDIA's runtime compiler, which needs no GPU."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc

from hadamard_cupy.device import COMPILER_OPTIONS
from hadamard_cupy.target import Target

TARGETS = {
    "sm_75": Target(75, 40, 64 << 10),  # T4
    "sm_80": Target(80, 108, 163 << 10),  # A100
    "sm_86": Target(86, 82, 99 << 10),  # RTX 3090
    "sm_89": Target(89, 128, 99 << 10),  # RTX 4090
    "sm_90": Target(90, 132, 227 << 10),  # H100
}


class Report(NamedTuple):
    kernels: set[str]
    register_count: int  # maximum per thread
    spilled_bytes: int  # summed over all functions
    static_shared_bytes: int


def compile_source(source, architecture):
    """Compiles to machine code with the options that CuPy passes."""
    options = [f"-arch={architecture}", *COMPILER_OPTIONS, "-ftz=true", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        log = log.decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
        assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Report(
        set(re.findall(r"Compiling entry function '(\w+)'", log)),
        max(map(int, re.findall(r"Used (\d+) registers", log))),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0),
    )
