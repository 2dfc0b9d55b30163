"""Provides the row indices of chunks in GPU memory. Shuffles are computed on the GPU."""

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import FEISTEL_ROUNDS, MAX_SORT_SHUFFLE_ROWS, EpochOrder, RowIndices
from hadamard.program import Array
from hadamard.utils.indexing import ceil_div
from hadamard_cupy.codegen import KernelSource, read_header
from hadamard_cupy.device import Device
from hadamard_cupy.target import THREADS, round_up_to_power_of_two

_BLOCKS_PER_MULTIPROCESSOR = 8
# Device copies of row-index arrays, keyed by GPU and array `id`, and freed with the host array.
_row_copies: dict[tuple[Device, int], Array] = {}


class _Request(NamedTuple):
    """The leading 64-bit fields of the kernel's `Request`. The seed's pool follows them."""

    output: int  # the address of `stop - start` row indices
    start: int
    stop: int
    rows: int  # the address of the rows to shuffle, or 0 for those from `first_row` on
    first_row: int
    row_count: int
    hash_multiplier: int


SHUFFLE_KERNEL = KernelSource(
    f"constexpr int THREADS = {THREADS}, MAX_SORT_SHUFFLE_ROWS = {MAX_SORT_SHUFFLE_ROWS};\n"
    f"constexpr int FEISTEL_ROUNDS = {FEISTEL_ROUNDS};\n"
    f"struct Request {{ long long {', '.join(_Request._fields)}, pool[4]; }};\n"
    + read_header("shuffle"),
    "shuffle_rows",
    shared_size=8 * MAX_SORT_SHUFFLE_ROWS,
)


class RowSource(NamedTuple):
    """A job reads the rows `row_indices[first_row:]`, or without indices those from `first_row`."""

    row_indices: int  # an address, or 0
    first_row: int
    rows_per_epoch: int  # the number of rows after which the batches start again at `first_row`


class DeviceRowIndices:
    """The `RowSource` of each chunk. The addresses are valid while this object is alive."""

    def __init__(
        self, device: Device, chunk_row_indices: Sequence[RowIndices | EpochOrder]
    ) -> None:
        self.device, self._allocations = device, list[Array]()
        shuffles = [
            order for order in chunk_row_indices if type(order) is EpochOrder and order.seed
        ]
        self._shuffle_addresses = self._launch_shuffles(shuffles) if shuffles else {}
        self.sources = [self._create_source(row_indices) for row_indices in chunk_row_indices]

    def _create_source(self, row_indices: RowIndices | EpochOrder) -> RowSource:
        if type(row_indices) is range and row_indices.step == 1:
            return RowSource(0, row_indices.start, len(row_indices))
        if not isinstance(row_indices, EpochOrder):
            self._allocations.append(_copy_rows(self.device, np.asarray(row_indices)))
            return RowSource(self.device.get_address(self._allocations[-1]), 0, len(row_indices))
        if row_indices.seed:
            return RowSource(self._shuffle_addresses[row_indices], 0, len(row_indices))
        address, first_row = self._locate_rows(row_indices.rows)
        row_count = len(row_indices.rows)
        return RowSource(address, first_row + row_indices.window.start % row_count, row_count)

    def _locate_rows(self, rows: RowIndices) -> tuple[int, int]:
        """The address and first row of a run's rows, which are uploaded once for all epochs."""
        if type(rows) is range:
            return 0, rows.start
        key = self.device, id(rows)
        if key not in _row_copies:
            _row_copies[key] = _copy_rows(self.device, rows)
            weakref.finalize(rows, _row_copies.pop, key)
        return self.device.get_address(_row_copies[key]), 0

    def _launch_shuffles(self, orders: Sequence[EpochOrder]) -> dict[EpochOrder, int]:
        """Starts to evaluate `orders`, and returns the address of each one's row indices."""
        device, requests, addresses = self.device, [], {}
        indices = device.allocate((sum(map(len, orders)),), np.uint32, "a shuffle")
        output = device.get_address(indices)
        for order in orders:
            assert order.seed
            multiplier, pool = _get_seed_state(order.seed)
            window, rows = order.window, self._locate_rows(order.rows)
            request = _Request(
                output, window.start, window.stop, *rows, len(order.rows), multiplier
            )
            requests.append((*request, *pool))
            addresses[order], output = output, output + 4 * len(window)
        host_requests = np.array(requests, np.int64)
        device_requests = device.allocate(host_requests.shape, np.int64, "a shuffle")
        device.start_upload(device_requests, host_requests)
        self._allocations += [indices, device_requests, host_requests]

        row_counts = [len(order.rows) for order in orders]
        sorted_rows = max(
            (count for count in row_counts if count <= MAX_SORT_SHUFFLE_ROWS), default=1
        )
        segment_count = ceil_div(max(map(len, orders)), min(*row_counts, MAX_SORT_SHUFFLE_ROWS))
        max_blocks = _BLOCKS_PER_MULTIPROCESSOR * device.target.multiprocessor_count
        grid = min(segment_count, ceil_div(max_blocks, len(orders))), len(orders)
        shared_size = 8 * round_up_to_power_of_two(sorted_rows)
        device.launch(_load_shuffle_kernel(device), grid, shared_size, device_requests)
        return addresses


@lru_cache(maxsize=16)
def _load_shuffle_kernel(device: Device) -> Any:
    return device.load_kernel(SHUFFLE_KERNEL.code, SHUFFLE_KERNEL.name, SHUFFLE_KERNEL.shared_size)


def _copy_rows(device: Device, rows: Array) -> Array:
    return device.copy_to_device(rows, np.uint32, "the row indices")


@lru_cache(maxsize=4096)
def _get_seed_state(seed: np.random.SeedSequence) -> tuple[int, list[int]]:
    """The hash multiplier and the pool with which `seed` would mix one more word of spawn key."""
    assert isinstance(seed.entropy, int)
    word_count = max(4, ceil_div(seed.entropy.bit_length(), 32)) + len(seed.spawn_key)
    return 0x43B0D7E5 * pow(0x931E8875, 4 * word_count, 1 << 32) % (1 << 32), seed.pool.tolist()
