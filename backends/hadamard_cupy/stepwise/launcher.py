"""Launches the kernels of a stepwise or persistent module. Steps are replayed as CUDA graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hadamard.program import Array
from hadamard_cupy.device import Device
from hadamard_cupy.launcher import Launcher
from hadamard_cupy.stepwise.codegen import ADVANCE_STEPS, Launch, Module

GRAPH_STEPS = 32  # in the longest CUDA graph, which a long chunk replays repeatedly


class StepwiseLauncher(Launcher):
    """Kernels receive only the buffer's address, so a CUDA graph is valid for later chunks."""

    def __init__(self, device: Device, module: Module) -> None:
        super().__init__(device, module.memory, writes_state=module.writes_state)
        self.module = module
        # Load the kernels now, because loading is not allowed during a capture.
        self.kernels = {
            launch: device.load_kernel(module.source, launch.name, launch.shared_size)
            for launch in module.launches
        }
        self.buffer = super().allocate_buffer(0)
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def allocate_buffer(self, size: int) -> Array:
        if size > self.buffer.size:
            self.graphs.clear()  # they hold the old address
            self.buffer = super().allocate_buffer(size * 3 // 2)
        return self.buffer[:size]

    def launch_jobs(self, buffer: Array, job_count: int, step_count: int) -> None:
        for launch in self.module.chunk_launches:
            self._launch_kernel(launch, job_count, 0)
        if not self.module.step_launches:
            return
        for first_step in range(0, step_count, GRAPH_STEPS):
            key = job_count, min(GRAPH_STEPS, step_count - first_step)
            launch_steps = partial(self._launch_steps, *key)
            if key not in self.graphs:
                graph = self.device.capture_graph(launch_steps)
                if graph:
                    self.graphs[key] = graph
            self.graphs.get(key, launch_steps)()

    def _launch_steps(self, job_count: int, step_count: int) -> None:
        for step_offset in range(step_count):
            for launch in self.module.step_launches:
                self._launch_kernel(launch, job_count, step_offset)
        if step_count == GRAPH_STEPS:  # a shorter graph is the chunk's last
            self._launch_kernel(ADVANCE_STEPS, job_count, step_count)

    def _launch_kernel(self, launch: Launch, job_count: int, step_offset: int) -> None:
        grid, arguments = (launch.block_count, job_count), (self.buffer, np.int32(step_offset))
        self.device.launch(self.kernels[launch], grid, launch.shared_size, *arguments)
