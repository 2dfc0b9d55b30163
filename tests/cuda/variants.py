"""The CUDA backend with one schedule forced, on a GPU or on the emulator.

Only tests and benchmarks use these. `plugin/` holds their entry points.
"""

import sys
from functools import partial
from pathlib import Path

import hadamard_cupy
from hadamard_cupy.backend import CudaBackend
from hadamard_cupy.device import Device
from tests.cuda.emulator import EmulatedCupy

SCHEDULES = ("persistent", "grid", "block")  # those that a single `fit` does not use by default
NAMES = (
    *("emulated", "emulated_checked"),
    *(f"{device}_{schedule}" for device in ("emulated", "cupy") for schedule in SCHEDULES),
    *("emulated_grid_checked", "emulated_block_checked"),
)

_PLUGIN_DIRECTORY = str(Path(__file__).with_name("plugin"))
_EMULATED_DEVICE = Device(EmulatedCupy(), 0)
_CHECKED_DEVICE = Device(EmulatedCupy(checked=True), 0)


def register_backends():
    """Makes the functions below available as `Network(backend=name)`."""
    if _PLUGIN_DIRECTORY not in sys.path:
        sys.path.append(_PLUGIN_DIRECTORY)


def _create_on_emulator(options, schedule):
    return CudaBackend(_EMULATED_DEVICE, options, f"emulated_{schedule}", schedule)


def _create_on_gpu(options, schedule):
    return CudaBackend(hadamard_cupy.get_current_device(), options, f"cupy_{schedule}", schedule)


emulated = partial(CudaBackend, _EMULATED_DEVICE, name="emulated")
emulated_checked = partial(CudaBackend, _CHECKED_DEVICE, name="emulated_checked")
emulated_persistent = partial(_create_on_emulator, schedule="persistent")
emulated_grid = partial(_create_on_emulator, schedule="grid")
emulated_block = partial(_create_on_emulator, schedule="block")
emulated_grid_checked = partial(
    CudaBackend, _CHECKED_DEVICE, name="emulated_grid_checked", schedule="grid"
)
emulated_block_checked = partial(
    CudaBackend, _CHECKED_DEVICE, name="emulated_block_checked", schedule="block"
)
cupy_persistent = partial(_create_on_gpu, schedule="persistent")
cupy_grid = partial(_create_on_gpu, schedule="grid")
cupy_block = partial(_create_on_gpu, schedule="block")
