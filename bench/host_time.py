"""Measures the host overhead of `fit` and `fit_many` on the CUDA backend, without a GPU.

    python -m bench.host_time

Allocations, transfers and launches are stubs. The finiteness check of the data is skipped, because
it runs on the GPU for device arrays.
"""

import timeit
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import hadamard as hd
from bench.implementations.with_hadamard import create_network, train_network
from bench.workloads import CORE_WORKLOADS, Workload
from hadamard_cupy.device import Device
from tests.cuda.emulator import EmulatedCupy

EPOCHS = 10
NETWORK_COUNT = 256


class StubArray:
    data = SimpleNamespace(ptr=0)

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype, self.size = shape, dtype, shape[0]

    def __getitem__(self, indices: slice) -> "StubArray":
        return StubArray((len(range(self.size)[indices]),), self.dtype)


class StubDevice(Device):
    def allocate(self, shape: tuple[int, ...], dtype: Any, purpose: str) -> StubArray:
        return StubArray(shape, dtype)

    def copy_to_device(self, array: Any, dtype: Any, purpose: str) -> StubArray:
        return StubArray(array.shape, dtype)

    def download(self, array: StubArray) -> np.ndarray:
        return np.zeros(array.shape, array.dtype)

    def do_nothing(self, *arguments: Any, **options: Any) -> None:
        pass

    def capture_graph(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        return self.do_nothing

    start_upload = launch = load_kernel = do_nothing


def create_data(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    x, y = (
        np.broadcast_to(np.float32(1), (workload.row_count, workload.widths[index]))
        for index in (0, -1)
    )
    return x, np.zeros(workload.row_count, np.uint32) if workload.loss == "cross_entropy" else y


def print_step_time(name: str, workload: Workload, call: Callable[[], object]) -> None:
    seconds = min(timeit.repeat(call, number=1, repeat=6))
    print(f"| {name} | {seconds * 1e6 / EPOCHS / workload.steps_per_epoch:.2g} µs |", flush=True)


def print_table() -> None:
    print("| call | host time per step |\n| --- | --- |")
    for name, workload in CORE_WORKLOADS.items():
        call = partial(
            train_network,
            create_network(workload, "cupy"),
            workload,
            *create_data(workload),
            epochs=EPOCHS,
        )
        print_step_time(name, workload, call)
    workload = CORE_WORKLOADS["small"]._replace(row_count=16_000)
    x, y = create_data(workload)
    learning_rates = np.geomspace(1e-4, 1e-2, NETWORK_COUNT)
    for name, options in {
        "one optimizer": {},
        "one learning rate each": {"optimizers": [hd.Adam(rate) for rate in learning_rates]},
        "validation": {"validation": (x[:2000], y[:2000])},
    }.items():
        nets = [
            hd.Network(workload.widths, backend="cupy", seed=seed) for seed in range(NETWORK_COUNT)
        ]
        options |= {"epochs": EPOCHS, "batch_size": workload.batch_size, "progress": False}
        call = partial(hd.fit_many, nets, x, y, **options)
        print_step_time(f"{NETWORK_COUNT} of small, {name}", workload, call)


def main() -> None:
    device = StubDevice(EmulatedCupy(multiprocessor_count=132), 0)
    with (
        mock.patch("hadamard_cupy.get_current_device", lambda: device),
        mock.patch("hadamard.inputs.features.check_finite", device.do_nothing),
        mock.patch("hadamard.inputs.targets.check_finite", device.do_nothing),
    ):
        print_table()


if __name__ == "__main__":
    main()
