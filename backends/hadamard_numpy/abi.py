"""Layouts of the structs that Python, the compiled runtime and the kernels share.

Each struct is an array of 64-bit fields, and each enum gives the indices of one struct's fields.
"""

from enum import IntEnum

CACHE_LINE_BYTES = 64
FIELD_BYTES = 8
# Data that different threads write is this far apart, because CPUs prefetch cache lines in pairs.
FALSE_SHARING_BYTES = 2 * CACHE_LINE_BYTES
# Each partition has two counters: the number of phases claimed, and the number completed.
SYNC_BYTES_PER_PARTITION = 2 * FALSE_SHARING_BYTES


class LaunchArguments(IntEnum):
    """The arguments of one call of the runtime. An array is the address of its Python object."""

    IS_FINITE = 0  # output: cleared if the new state contains NaN or infinity
    COMMAND_BUFFER = 1
    STEP_COUNT = 2
    SCALAR_TABLE = 3
    ROW_INDICES = 4  # an array, or 0 if the rows are consecutive
    FIRST_ROW = 5  # used only if the rows are consecutive
    ROW_COUNT = 6
    OLD_STATE = 7  # read by the first step
    NEW_STATE = 8
    SCRATCH = 9
    SYNC_FLAGS = 10  # the address of the partitions' counters, or 0 for one thread
    ARRAYS = 11  # the first of the data arrays, which the output arrays follow


class CommandHeader(IntEnum):
    """The start of a command buffer. One `WorkItem` follows for each phase and partition."""

    PARTITION_COUNT = 0  # equal to the thread count
    PHASE_COUNT = 1  # per step; an extra phase after the last step checks finiteness
    SCALAR_COUNT = 2  # columns of the scalar table
    MIN_GROUP_ROWS = 3  # a group is the rows of a batch that share one partial sum
    MAX_GROUPS = 4
    PARTIALS_OFFSET = 5  # of the groups' partial sums in the scratch memory
    PARTIAL_SIZE = 6  # bytes per group
    PRIVATE_OFFSET = 7  # of the partitions' private memory in the scratch memory
    PRIVATE_SIZE = 8  # bytes per partition
    FIELD_COUNT = 9


class WorkItem(IntEnum):
    """One partition of one phase. A call list is given by its index in the command buffer."""

    TILE_CALLS = 0  # the call list that runs for each tile of rows
    SHARD_INDEX = 1  # the shard of the batch's rows that this partition processes
    SHARD_COUNT = 2  # the number of equal shards, or 0 if there are no tile calls
    MAX_TILE_ROWS = 3
    IS_GROUPED = 4  # whether each shard consists of complete groups
    BATCH_CALLS = 5  # the call list that runs once per batch
    FIELD_COUNT = 6


class KernelCall(IntEnum):
    """One entry of a call list. One `ArgumentAddress` follows for each kernel argument."""

    FUNCTION = 0  # a null pointer terminates the list
    ENTRY_LENGTH = 1  # in fields, including the addresses
    BEGIN = 2  # the range to process, if the first axis has a static length
    END = 3
    # Matmul kernels: k, or 0 if k is the row count. Combine kernels: bytes between partial results.
    K_OR_STRIDE = 4
    FIELD_COUNT = 5


class ArgumentAddress(IntEnum):
    """A kernel argument starts `OFFSET + ROW_BYTES · row` bytes after its base address."""

    # The field that holds the base: of `LaunchArguments` for the caller's data and the outputs,
    # and otherwise of `ThreadContext`.
    BASE_FIELD = 0
    OFFSET = 1
    ROW_BYTES = 2
    FIELD_COUNT = 3


class ThreadContext(IntEnum):
    """The execution state of one thread. The first six fields are base addresses."""

    OLD_STATE = 0
    NEW_STATE = 1
    SHARED = 2
    PRIVATE = 3
    PARTIAL = 4
    SCALARS = 5
    LAUNCH_ARGUMENTS = 6
    STEP = 7
    BATCH_OFFSET = 8  # the index of the batch's first row in the row indices
    TILE_OFFSET = 9  # the index of the tile's first row in the batch
    TILE_ROWS = 10
    GROUP_COUNT = 11  # of the current batch
    ACCUMULATE = 12  # 1 if an earlier tile has initialized the group's partial sums
    FIELD_COUNT = 13


# Byte offsets of the `data` and `strides` pointers in NumPy's PyArrayObject.
ARRAY_DATA_OFFSET = object.__basicsize__
ARRAY_STRIDES_OFFSET = ARRAY_DATA_OFFSET + 24
