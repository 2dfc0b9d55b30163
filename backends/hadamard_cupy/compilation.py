"""Compiles a program to the module that suits a GPU and a number of networks."""

import math
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Literal

import numpy as np

from hadamard.compiler import make_plan, trace
from hadamard.compiler.graph import MatMul
from hadamard.program import Program
from hadamard_cupy.buffers import BufferAssignment
from hadamard_cupy.codegen import Module, write_module
from hadamard_cupy.schedule import schedule_block, schedule_grid
from hadamard_cupy.shared_memory import get_prefetcher_size
from hadamard_cupy.stepwise import codegen as stepwise
from hadamard_cupy.target import Resources, Target
from hadamard_cupy.tasks import KernelSlice

type ScheduleName = Literal["default", "stepwise", "persistent", "grid", "block"]

_LARGE_PRODUCT = 1 << 25  # multiply-adds from which a product is limited by throughput
MAX_PERSISTENT_ROWS = 1024  # a longer batch has enough work for many blocks
_MAX_RESIDENT_ROWS = 4096  # for the block schedule
_MAX_GRID_ROWS = 128  # in one part of a row chain
_RESERVED_SHARED = 1 << 10  # bytes that CUDA reserves for each block


class CompiledProgram:
    """A program's plan, and its modules. Each module is written when it is first requested."""

    def __init__(self, program: Program, target: Target, precision: str) -> None:
        self.plan, self.target = make_plan(trace(program)), target
        itemsize = np.dtype(program.dtype).itemsize
        available_bytes = target.shared_limit - get_prefetcher_size(program, _MAX_GRID_ROWS)
        self.resources = Resources(
            block_count=target.multiprocessor_count,
            scratch_limit=available_bytes * 2 // 3 // itemsize,
            itemsize=itemsize,
            tf32_products=target.count_tf32_products(program.dtype, precision),
        )
        self._get_grid_module = cache(self._write_grid_module)
        self.get_block_module = cache(self._write_block_module)
        self.get_stepwise_module = cache(partial(stepwise.write_stepwise_module, self.plan))
        self.get_persistent_module = cache(
            partial(stepwise.write_persistent_module, self.plan, target.shared_limit)
        )

    def get_module(self, schedule: ScheduleName, network_count: int) -> Module | stepwise.Module:
        """A schedule that keeps the state in shared memory applies only where the state fits."""
        if schedule == "default":
            schedule = self.choose_default_schedule(network_count)
        match schedule:
            case "stepwise":
                return self.get_stepwise_module()
            case "persistent":
                return self.get_persistent_module() or self.get_stepwise_module()
            case "grid":
                return self.get_grid_module(network_count)
            case "block":
                return self.get_block_module() or self.get_grid_module(network_count)

    def choose_default_schedule(
        self, network_count: int
    ) -> Literal["stepwise", "persistent", "grid"]:
        """Only a schedule that has run on a GPU, unless `precision="fast"` needs tensor cores."""
        capacity = self.plan.graph.program.capacity
        has_large_product = any(
            math.prod(KernelSlice(kernel, capacity).shape) >= _LARGE_PRODUCT
            for kernel in chain.from_iterable(self.plan.stages)
            if isinstance(kernel.root, MatMul)
        )
        if self.resources.tf32_products == 1 and has_large_product:
            return "grid"
        return "persistent" if network_count > 1 and capacity <= MAX_PERSISTENT_ROWS else "stepwise"

    def get_grid_module(self, network_count: int) -> Module:
        block_count = max(1, self.target.multiprocessor_count // network_count)
        if network_count > 1:  # a power of two, so that few counts need a compilation
            block_count = 1 << (block_count.bit_length() - 1)
        return self._get_grid_module(block_count)

    def _write_grid_module(self, block_count: int) -> Module:
        graph, resources = self.plan.graph, self.resources._replace(block_count=block_count)
        schedule = schedule_grid(self.plan, resources)
        buffers = BufferAssignment(graph, schedule, self.target.shared_limit)
        return write_module(graph, buffers, resources, blocks_per_multiprocessor=1)

    def _write_block_module(self) -> Module | None:
        """Returns None if the state does not fit in shared memory."""
        graph, limit = self.plan.graph, self.target.shared_limit
        if graph.program.capacity > _MAX_RESIDENT_ROWS:
            return None
        buffers = BufferAssignment(graph, schedule_block(self.plan, self.resources), limit)
        size = buffers.shared_memory.size
        if size > limit:
            return None
        fits_twice = 2 * size + _RESERVED_SHARED <= limit and self.resources.itemsize == 4
        return write_module(graph, buffers, self.resources, 2 if fits_twice else 1)


compile_program = lru_cache(maxsize=64)(CompiledProgram)  # shared by networks of one architecture
