"""Compiles the emulator and kernels with g++. Libraries are cached in build/, by source hash."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

_SOURCE_DIRECTORY = Path(__file__).parent
_CACHE_DIRECTORY = _SOURCE_DIRECTORY.parents[2] / "build" / "emulator"
_COMMON_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-fcf-protection=none",
    "-fno-exceptions",
)
# With -nostdlib no sanitizer's library is linked, and the instrumentation calls runtime.cpp.
_KERNEL_FLAGS = (
    "-Og",
    "-nostdlib",
    "-fno-math-errno",
    "-include",
    str(_SOURCE_DIRECTORY / "cuda.h"),
    "-lm",
)
_SANITIZER_FLAGS = ("-fsanitize=thread,alignment",)


def _build_library(source, flags):
    text = "\n".join([source, (_SOURCE_DIRECTORY / "cuda.h").read_text(), *_COMMON_FLAGS, *flags])
    path = _CACHE_DIRECTORY / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE_DIRECTORY) as directory:
            temporary_path = Path(directory, path.name)
            command = ["g++", *_COMMON_FLAGS, "-x", "c++", "-", "-o", temporary_path, *flags]
            process = subprocess.run(command, input=source, text=True, capture_output=True)
            if process.returncode:
                raise RuntimeError(f"g++ failed to compile the source:\n{process.stderr[:4000]}")
            temporary_path.replace(path)  # atomic, because tests run concurrently
    return path


@functools.cache
def load_runtime():
    """Load the runtime as a PyDLL. Its calls hold the GIL, which protects its global fibers."""
    path = _build_library(
        (_SOURCE_DIRECTORY / "runtime.cpp").read_text(),
        ("-O2", "-U_FORTIFY_SOURCE", f"-I{_SOURCE_DIRECTORY}"),
    )
    library = ctypes.PyDLL(path)
    pointer, unsigned, size, flag = ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_bool
    arguments = pointer, ctypes.c_int
    library.launch_kernel.argtypes = [pointer, *[unsigned] * 3, size, *arguments, flag, flag]
    library.launch_kernel.restype = ctypes.c_char_p
    library.register_allocation.argtypes = [pointer, size]
    library.unregister_allocation.argtypes = [pointer]
    return library


@functools.cache
def load_kernels(source, checked):
    # Linked to the runtime by its path, so that the hooks are visible to nothing else.
    return ctypes.CDLL(
        _build_library(
            source,
            (*_KERNEL_FLAGS, *_SANITIZER_FLAGS * checked, "-x", "none", load_runtime()._name),
        )
    )
