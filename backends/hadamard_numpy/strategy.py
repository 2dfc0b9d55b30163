"""Scheduling decisions that depend on a program's shapes. None depends on the thread count.

A matmul is scheduled in one of three ways:

- Unsplit. Each tile of rows runs through every layer. Then each weight gradient is summed over the
  full batch.
- Split-K over the batch, for large batches. Each group of rows accumulates its own partial sum of
  every batch reduction while it is in cache, and the partial sums are combined in order.
- Split-K over the features, if the data is much wider than the first layer. A thread gathers,
  multiplies and updates only its own feature range, so neither the data nor the weights move
  between cores.
"""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from hadamard.compiler.graph import ROWS, Input, MatMul, Node, Transpose, get_base_node, is_matrix
from hadamard.compiler.linearize import linearize
from hadamard.compiler.plan import Kernel, Plan
from hadamard.utils.indexing import round_up
from hadamard_numpy.memory import MAX_LANES

L2_CACHE_BYTES = 512 << 10  # the amount that one kernel assumes is available
TILE_ROW_ALIGNMENT = 12
_SMALL_TILE_ROWS = 132
_LARGE_TILE_ROWS = 264
_MIN_GROUP_ROWS = 256
_MIN_GROUPS = 4
_MAX_GROUPS = 32
_MAX_PARTIAL_BYTES = 256 << 20
_SPLIT_FEATURES_MIN_K = 192
_SPLIT_FEATURES_MIN_RATIO = 3  # of k to n


class Strategy(NamedTuple):
    tile_rows: int  # the maximum number of rows that run through the layers together
    min_group_rows: int
    max_groups: int  # per batch
    split_k_batch: frozenset[Kernel]
    split_k_features: Kernel | None
    feature_ranges: tuple[range, ...]  # the partition of the k axis of `split_k_features`


def choose_strategy(plan: Plan) -> Strategy:
    program = plan.graph.program
    item_size = np.dtype(program.dtype).itemsize
    kernels = list(chain.from_iterable(plan.stages))
    reductions = [kernel for kernel in kernels if kernel.reduces_batch]

    min_group_rows = max([_MIN_GROUP_ROWS, *(min(kernel.shape) for kernel in reductions)])
    partial_bytes = item_size * sum(math.prod(kernel.shape) for kernel in reductions)
    group_limit = min(
        _MAX_GROUPS, program.capacity // min_group_rows, _MAX_PARTIAL_BYTES // (partial_bytes + 1)
    )

    max_groups = 1
    split_k_batch: frozenset[Kernel] = frozenset()
    split_k_features = None
    if group_limit >= _MIN_GROUPS:
        max_groups = 1 << (group_limit.bit_length() - 1)  # rounded down to a power of two
        producer_stages: dict[Node, int] = {}
        for kernel in kernels:
            producer_stages.update(dict.fromkeys(kernel.results, kernel.stage))
        split_k_batch = frozenset(
            kernel for kernel in reductions if _can_split_batch(kernel, producer_stages)
        )
    else:
        candidates = (kernel for kernel in plan.stages[0] if _can_split_features(kernel, kernels))
        split_k_features = next(candidates, None)

    feature_ranges: tuple[range, ...] = ()
    if split_k_features and split_k_features.root:
        feature_count = split_k_features.root.operands[0].shape[1]
        midpoint = round_up(feature_count // 2, MAX_LANES)
        feature_ranges = (range(midpoint), range(midpoint, feature_count))

    tile_rows = _choose_tile_rows(kernels, program.capacity, item_size)
    return Strategy(
        tile_rows, min_group_rows, max_groups, split_k_batch, split_k_features, feature_ranges
    )


def find_root_reads(kernel: Kernel) -> list[Node]:
    """Return the nodes that the root of `kernel`, without its epilogue, reads from memory."""
    reads = set(kernel.reads)
    operands = kernel.root.operands if kernel.root else ()
    return [node for node in linearize(operands, reads.__contains__) if node in reads]


def is_weight_gradient(kernel: Kernel, forward: Kernel | None) -> bool:
    """Whether `kernel` computes `xᵀ @ δ`, where `forward` computes `x @ weights`."""
    if not (forward and forward.root and isinstance(kernel.root, MatMul)):
        return False
    left = kernel.root.operands[0]
    return isinstance(left, Transpose) and get_base_node(left) is forward.root.operands[0]


def _choose_tile_rows(kernels: list[Kernel], capacity: int, item_size: int) -> int:
    """A large tile amortizes loading weights that exceed the cache. A small one stays in cache."""
    read_nodes: set[Node] = set()
    for kernel in kernels:
        if kernel.kind == "rows":
            read_nodes.update(map(get_base_node, kernel.reads))
    weights = [node for node in read_nodes if is_matrix(node) and ROWS not in node.shape]
    weight_bytes = item_size * sum(math.prod(node.shape) for node in weights)
    max_rows = _LARGE_TILE_ROWS if weight_bytes > L2_CACHE_BYTES else _SMALL_TILE_ROWS
    return round_up(min(capacity, max_rows), TILE_ROW_ALIGNMENT)


def _can_split_batch(kernel: Kernel, producer_stages: dict[Node, int]) -> bool:
    """Whether the root of `kernel` can move to the previous stage, which produces its rows."""
    unbatched_reads = [node for node in find_root_reads(kernel) if ROWS not in node.shape]
    return kernel.stage > 0 and all(
        producer_stages.get(get_base_node(node), -1) < kernel.stage - 1 for node in unbatched_reads
    )


def _can_split_features(kernel: Kernel, kernels: list[Kernel]) -> bool:
    if not isinstance(kernel.root, MatMul) or kernel.kind != "rows":
        return False
    data, weights = kernel.root.operands
    k, n = weights.shape
    # Each feature range has its own buffer, which only the matmul and its weight gradient can read.
    other_readers = [
        reader
        for reader in kernels
        if reader is not kernel and data in map(get_base_node, reader.reads)
    ]
    return (
        isinstance(data, Input)
        and isinstance(weights, Input)
        and k >= max(_SPLIT_FEATURES_MIN_K, _SPLIT_FEATURES_MIN_RATIO * n)
        and len(other_readers) == 1
        and is_weight_gradient(other_readers[0], kernel)
        and all(map(_reads_left_operand_once, (kernel, *other_readers)))
    )


def _reads_left_operand_once(kernel: Kernel) -> bool:
    """Whether neither the right operand nor the epilogue of a matmul reads its left operand."""
    assert kernel.root
    left, right = kernel.root.operands
    epilogue = [node for node in kernel.results if node is not kernel.root]
    is_read = {kernel.root, *kernel.reads}.__contains__
    nodes = linearize([right, *epilogue], is_read)
    return get_base_node(left) not in map(get_base_node, nodes)
