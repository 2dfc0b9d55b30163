"""Assigns each array to the state, the workspace, shared memory, or a buffer of the caller."""

from collections import defaultdict

import numpy as np

from hadamard.compiler.graph import ROWS, Constant, Graph, Input, Node, Output
from hadamard.utils.indexing import Arena, round_up
from hadamard_cupy.memory import ALIGNMENT, GlobalMemory, count_bytes
from hadamard_cupy.stepwise.device_functions import get_element_type
from hadamard_cupy.stepwise.schedule import TaskSequence
from hadamard_cupy.tasks import PartialSums, is_scalar_input


class Memory(GlobalMemory):
    """Allocates the sequences' arrays, in shared memory if they fit and one block uses them."""

    def __init__(
        self, graph: Graph, sequences: list[TaskSequence], shared_limit: int, *, is_resident: bool
    ) -> None:
        super().__init__(graph)
        program = self.program
        itemsize = np.dtype(program.dtype).itemsize
        self.shared_arenas: dict[TaskSequence, Arena] = {}
        for sequence in sequences:
            scratch_size = max((task.scratch_size for task in sequence.tasks), default=0)
            self.shared_arenas[sequence] = Arena(ALIGNMENT, itemsize * scratch_size)
        # The persistent kernel has a single sequence, and keeps the state after its scratch space.
        size = itemsize * self.state_length
        self.resident_state_offset = (
            self.shared_arenas[sequences[0]].allocate(size) if is_resident else None
        )

        users: defaultdict[Node, set[TaskSequence]] = defaultdict(set)
        for sequence in sequences:
            for task in sequence.tasks:
                for node in task.arguments:
                    users[node].add(sequence)
        self._locations: dict[Node, tuple[str, int]] = {}
        for node, (sequence, *other_sequences) in users.items():
            if isinstance(node, Constant):
                self._locations[node] = "constants", self.allocate_constant(node)
            elif not isinstance(node, Input | Output):
                size = count_bytes(node, sequence.partition_rows or program.capacity)
                arena = self.shared_arenas[sequence]
                is_block_local = not other_sequences and not sequence.block_per_tile
                if is_block_local and arena.size + round_up(size, ALIGNMENT) <= shared_limit:
                    self._locations[node] = "shared_memory", arena.allocate(size)
                else:
                    offset = self.workspace.allocate(count_bytes(node, program.capacity))
                    self._locations[node] = "workspace", offset

    def write_argument(self, node: Node, sequence: TaskSequence) -> str:
        """Return a task's argument for `node`: a scalar, or a pointer to the task's first row.

        For a batch field the pointer is to the start of the data, which the task indexes with
        `Rows`.
        """
        c_type, (height, width) = get_element_type(node), node.shape
        if isinstance(node, Input | Output) and node.role == "state":
            return f"state + {self.state_offsets[node.name]}"
        if isinstance(node, Input):
            fields = self.program.scalars if is_scalar_input(node) else self.program.batch
            index = [field.name for field in fields].index(node.name)
            if is_scalar_input(node):
                return f"({c_type})scalars[{index}]"
            return f"({c_type}*)job.arrays[{index}]"
        if isinstance(node, Output) and node.role == "totals":
            return f"({c_type}*)(totals + {self.totals_offsets[node]})"
        if isinstance(node, Output):
            index = len(self.program.batch) + self.row_outputs.index(node)
            return f"({c_type}*)job.arrays[{index}] + (start + rows.first) * {width}"
        region, offset = self._locations[node]
        pointer = f"({c_type}*)({region} + {offset})"
        if sequence.partition_rows and isinstance(node, PartialSums):
            return f"{pointer} + part * {height * width}"
        if sequence.partition_rows and height == ROWS and region == "workspace":
            return f"{pointer} + rows.first * {width}LL"
        return pointer
