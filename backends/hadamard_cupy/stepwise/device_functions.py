"""Writes one of the plan's kernels as a device function that computes one tile of it."""

from dataclasses import dataclass
from textwrap import indent

from hadamard.compiler.graph import ROWS, AnyGather, AnyScatter, MatMul, Node, Reduction, Transpose
from hadamard.compiler.operations import REDUCTION_IDENTITIES
from hadamard.compiler.plan import Kernel
from hadamard.program import Program
from hadamard.utils.indexing import ceil_div
from hadamard_cupy.expressions import TYPES, write_literal, write_operation
from hadamard_cupy.indexing import (
    choose_scatter_tile,
    count_scatter_tiles,
    write_gather,
    write_scatter_call,
)
from hadamard_cupy.stepwise.signature import Signature
from hadamard_cupy.stepwise.tiling import MatMulTile, choose_matmul_tile, choose_reduction_lanes
from hadamard_cupy.target import THREADS
from hadamard_cupy.tasks import KernelSlice, PartialSums, is_scalar_input, is_state


@dataclass(frozen=True)
class Task:
    """A function of a tile index, the rows, the divergence flag and then `arguments`."""

    definition: str  # everything after the function's name
    arguments: tuple[Node, ...]
    tile_count: int
    scratch_size: int  # elements of shared memory


class TaskWriter:
    """Writes one task, for at most `row_count` rows and for `block_count` blocks."""

    def __init__(self, program: Program, kernel: Kernel, row_count: int, block_count: int) -> None:
        self.dtype = program.dtype
        self.kernel = kernel
        self.row_count = row_count
        self.block_count = block_count
        self.signature, self.work = Signature(program.capacity), KernelSlice(kernel, row_count)
        self.height = self._get_max_length(kernel.shape[0])

    def write_task(self, tile: MatMulTile | None = None) -> Task:
        """Write the entire kernel. `tile` overrides the tile of a matrix multiplication."""
        root = self.kernel.root
        if isinstance(root, AnyGather):
            element = write_gather(root, self.signature.write_element, "j")
            return self._write_elementwise([f"real total = {element};", *self._write_epilogue()])
        if root:
            return self._write_root(self._write_epilogue(), tile)
        return self._write_elementwise(self._write_epilogue())

    def write_partial_task(self, partial_sums: PartialSums) -> Task:
        """Write only the kernel's root sum, over one part of the batch."""
        return self._write_root(
            [f"{self.signature.write_element(partial_sums, writes=True)} = total;"], None
        )

    def write_combining_task(self, partial_sums: PartialSums) -> Task:
        """Write a task that combines `partial_sums` in order, and then runs the epilogue."""
        root, (height, width) = self.kernel.root, partial_sums.shape
        operation = root.operation if isinstance(root, Reduction) else "add"
        parts_pointer = self.signature.name_parameter(partial_sums)
        combined = write_operation(operation, self.dtype, "total", f"part[n * {height * width}]")
        return self._write_elementwise(
            [
                f"const real* part = {parts_pointer} + i * {width} + j;",
                "real total = *part;",
                f"for (int n = 1; n * {partial_sums.partition_rows} < rows.count; n++)",
                f"  total = {combined};",
                *self._write_epilogue(),
            ]
        )

    def _write_epilogue(self) -> list[str]:
        writer = self.signature.create_writer(self.work.epilogue_reads)
        if self.kernel.root:
            writer.values[self.kernel.root] = "total"
        writer.compute_nodes(value for _, value in self.work.stores)
        for target, node in self.work.stores:
            destination = self.signature.write_element(target, writes=True)
            value = writer.values[node]
            if is_state(target):
                writer.lines.append(f"store_and_check_finite(&{destination}, {value}, diverged);")
            else:
                writer.lines.append(f"{destination} = {value};")
        return writer.lines

    def _write_elementwise(self, lines: list[str]) -> Task:
        height, width = self.kernel.shape
        element_count = self.height * width
        tile_size = THREADS * ceil_div(element_count, THREADS * self.block_count)
        arguments = [_write_length(height), _write_lambda("int i, int j", lines)]
        return self._create_task(
            f"map_tile<{tile_size}, {width}>", arguments, ceil_div(element_count, tile_size), 0
        )

    def _write_root(self, lines: list[str], tile: MatMulTile | None) -> Task:
        root, epilogue = self.kernel.root, _write_lambda("int i, int j, real total", lines)
        if isinstance(root, MatMul):
            return self._write_matmul(root, epilogue, tile)
        if isinstance(root, AnyScatter):
            return self._write_scatter(root, epilogue)
        assert isinstance(root, Reduction)
        return self._write_reduction(root, epilogue)

    def _write_scatter(self, root: AnyScatter, epilogue: str) -> Task:
        function, arguments = write_scatter_call(
            root, self.signature.write_element, "(real*)shared_memory"
        )
        tile_count, tile = count_scatter_tiles(root), choose_scatter_tile(root)
        return self._create_task(function, [*arguments, epilogue], tile_count, tile.scratch_size)

    def _write_matmul(self, root: MatMul, epilogue: str, tile: MatMulTile | None) -> Task:
        (left, right), (height, width) = root.operands, root.shape
        depth = left.shape[1]
        tile = tile or choose_matmul_tile(
            self.height, width, self._get_max_length(depth), self.block_count, self.dtype
        )
        is_k_major = int(not isinstance(left, Transpose)), int(isinstance(right, Transpose))
        lengths = ", ".join(map(_write_length, (height, width, depth)))
        return self._create_task(
            f"multiply_tile<{', '.join(map(str, (*tile, *is_k_major)))}>",
            [lengths, self._write_reader(left), self._write_reader(right), epilogue],
            tile.count_tiles(self.height, width),
            tile.scratch_size,
        )

    def _write_reduction(self, root: Reduction, epilogue: str) -> Task:
        (operand,), axis = root.operands, root.axis
        length, depth = operand.shape[1 - axis], operand.shape[axis]
        lane_count = choose_reduction_lanes(
            self._get_max_length(length), self._get_max_length(depth), axis, self.block_count
        )
        identity = write_literal(REDUCTION_IDENTITIES[root.operation], self.dtype)
        combined = write_operation(root.operation, self.dtype, "a", "b")
        return self._create_task(
            f"reduce_tile<{axis}, {lane_count}>",
            [
                f"{_write_length(length)}, {_write_length(depth)}, {identity}",
                self._write_reader(operand),
                _write_lambda("real a, real b", [f"return {combined};"]),
                epilogue,
            ],
            ceil_div(self._get_max_length(length), THREADS // lane_count),
            THREADS,
        )

    def _write_reader(self, node: Node) -> str:
        writer = self.signature.create_writer(self.work.find_reads([node]))
        writer.compute_nodes([node])
        return _write_lambda("int i, int j", [*writer.lines, f"return {writer.values[node]};"])

    def _get_max_length(self, length: int) -> int:
        return self.row_count if length == ROWS else length

    def _create_task(
        self, template: str, arguments: list[str], tile_count: int, scratch_size: int
    ) -> Task:
        parameters = ["int tile", "Rows rows", "unsigned* diverged"]
        for node, name in self.signature.names.items():
            c_type = get_element_type(node) + ("" if is_scalar_input(node) else "*")
            parameters.append(
                f"{'' if node in self.signature.written else 'const '}{c_type} {name}"
            )
        body = f"  {template}(tile,\n{indent(',\n'.join(arguments), '    ')});"
        definition = f"({', '.join(parameters)}) {{\n{body}\n}}"
        return Task(definition, tuple(self.signature.names), tile_count, scratch_size)


def get_element_type(node: Node) -> str:
    return "real" if is_state(node) else TYPES[node.dtype]


def _write_length(length: int) -> str:
    return "rows.count" if length == ROWS else str(length)


def _write_lambda(parameters: str, lines: list[str]) -> str:
    return "\n".join([f"[&]({parameters}) {{", *(f"  {line}" for line in lines), "}"])
