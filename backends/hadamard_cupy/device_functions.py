"""Writes a task as a CUDA device function that computes one tile."""

import math
from collections.abc import Iterable
from textwrap import indent
from typing import NamedTuple

from hadamard.compiler.graph import (
    ROWS,
    AnyGather,
    AnyScatter,
    Input,
    MatMul,
    Node,
    Reduction,
    Transpose,
    get_base_node,
)
from hadamard.compiler.operations import REDUCTION_IDENTITIES
from hadamard.program import Program
from hadamard.utils.indexing import round_up
from hadamard_cupy.buffers import Buffer, BufferAssignment
from hadamard_cupy.expressions import (
    TYPES,
    StatementWriter,
    write_block,
    write_literal,
    write_operation,
)
from hadamard_cupy.indexing import ScatterTile, write_gather, write_scatter_call
from hadamard_cupy.target import THREADS
from hadamard_cupy.tasks import Task, is_state
from hadamard_cupy.tiles import (
    SUBTILE_SIZE,
    MapTile,
    ReductionTile,
    SequentialReduction,
    StagedTile,
    UnstagedMatmulTile,
)


class DeviceFunction(NamedTuple):
    """A function of a tile index, the rows, the divergence flag and then `arguments`.

    Parameters are named by order of use. Layers of one shape therefore have equal definitions, and
    no name from a user's code can enter the source.
    """

    definition: str  # everything after the function's name
    arguments: tuple[str, ...]


def write_device_function(
    program: Program, buffers: BufferAssignment, task: Task
) -> DeviceFunction:
    return _FunctionWriter(program, buffers, task).write_function()


class _FunctionWriter:
    def __init__(self, program: Program, buffers: BufferAssignment, task: Task) -> None:
        self.program, self.buffers, self.task, self.work = program, buffers, task, task.work
        self.pointer_names: dict[Buffer, str] = {}
        self.scalar_names: dict[Input, str] = {}
        self.vector_size = self._choose_vector_size()

    def write_function(self) -> DeviceFunction:
        template, arguments = self._write_tile_call()
        operand_struct, load = self._write_load()
        epilogue = [load, self._write_finish()]
        if isinstance(self.task.tile, ScatterTile):
            epilogue = ["join_epilogue(" + ",\n".join(epilogue) + ")"]
        arguments += epilogue
        lines = [operand_struct, f"{template}(tile,\n{indent(',\n'.join(arguments), '  ')});"]
        if any(is_state(target) for target, _ in self.work.stores):
            check = "if (zero_or_nan != 0) atomicOr(diverged, 1u);"
            lines = ["real zero_or_nan = 0;", *lines, check]

        parameters, values, hints = ["int tile", "Rows rows", "unsigned* diverged"], [], []
        for buffer, name in self.pointer_names.items():
            parameters.append(f"{buffer.element_type}* {name}")
            values.append(f"({buffer.element_type}*)({buffer.address})")
            hints.append(f"ASSUME_{'SHARED' if buffer.is_shared else 'GLOBAL'}({name});")
        columns = [field.name for field in self.program.scalars]
        for node, name in self.scalar_names.items():
            parameters.append(f"{TYPES[node.dtype]} {name}")
            values.append(f"({TYPES[node.dtype]})scalars[{columns.index(node.name)}]")
        definition = write_block(f"({_join(parameters)})", [" ".join(hints), *lines])
        return DeviceFunction("\n".join(definition), tuple(values))

    def _choose_vector_size(self) -> int:
        """The columns that a thread finishes together: more than 1 if the tile has enough."""
        tile = self.task.tile
        if isinstance(tile, ReductionTile | SequentialReduction | ScatterTile):
            return 1
        size = math.gcd(4, self.work.shape.width, tile.width)
        while size > 1 and tile.height * tile.width <= size // 2 * THREADS:
            size //= 2
        return size

    def _write_tile_call(self) -> tuple[str, list[str]]:
        """The tile's function, and its arguments between the tile index and the epilogue."""
        tile, root = self.task.tile, self.work.kernel.root
        if isinstance(tile, MapTile):
            lengths = _write_lengths(self.work.kernel.shape)
            return f"map_tile<{_join((*tile, self.vector_size))}>", [lengths]
        if isinstance(tile, ReductionTile | SequentialReduction):
            return self._write_reduction(tile)
        if isinstance(tile, ScatterTile):
            assert isinstance(root, AnyScatter)
            return write_scatter_call(root, self._write_read, "get_scratch()")
        assert isinstance(root, MatMul)
        if isinstance(tile, UnstagedMatmulTile):
            return self._write_direct_product(root, tile)
        return self._write_staged_product(root, tile)

    def _write_reduction(self, tile: ReductionTile | SequentialReduction) -> tuple[str, list[str]]:
        root, sums, shape = self.work.kernel.root, self.work.partial_input, self.work.shape
        operation = root.operation if isinstance(root, Reduction) else "add"
        if sums:
            axis, length = 0, shape.height * shape.width
            lengths = f"{length}, ceil_div(rows.count, {sums.partition_rows})"
            pointer = self._name_pointer(self.buffers.get_source(self.task, sums))
            term_lines = [f"return {pointer}[{self._write_row_offset(shape.depth, length)} + j];"]
        else:
            assert isinstance(root, Reduction)
            (operand,), axis = root.operands, root.axis
            lengths = _write_lengths((operand.shape[1 - axis], operand.shape[axis]))
            elements = {node: self._write_read(node) for node in self.work.root_reads}
            writer = StatementWriter(elements, self._name_scalar)
            writer.compute_nodes([operand])
            term_lines = [*writer.lines, f"return {writer.values[operand]};"]
        template = f"reduce_sequentially<{axis}, {shape.depth}>"
        if isinstance(tile, ReductionTile):
            template = f"reduce_tile<{_join((*tile, axis, shape.depth))}>"
        combined = write_operation(operation, self.program.dtype, "a", "b")
        return template, [
            f"{lengths}, {write_literal(REDUCTION_IDENTITIES[operation], self.program.dtype)}",
            _write_lambda("int i, int j", term_lines),
            _write_lambda("real a, real b", [f"return {combined};"]),
        ]

    def _write_direct_product(
        self, root: MatMul, tile: UnstagedMatmulTile
    ) -> tuple[str, list[str]]:
        left, right = root.operands
        height, depth = left.shape
        left_buffer, right_buffer = (
            self.buffers.get_source(self.task, get_base_node(operand)) for operand in root.operands
        )
        # Shared memory has space for all of a block's rows, but global memory ends with the batch.
        is_clamped = height == ROWS and not left_buffer.is_shared
        left_element = self._write_read(left, "minimum(i, rows.count - 1)" if is_clamped else "i")
        sums = f"DirectAccumulator<{_join((*tile, *map(int, self.work.is_k_major)))}>"
        streamed_depth = 0 if right_buffer.is_shared or depth == ROWS else depth
        constants = sums, *self.work.shape[:2], streamed_depth, self.vector_size
        return f"multiply_direct<{_join(constants)}>", [
            _write_lengths(left.shape),
            _write_lambda("int i, int j", [f"return &{left_element};"]),
            _write_lambda("int i, int j", [f"return &{self._write_read(right)};"]),
        ]

    def _write_staged_product(self, root: MatMul, tile: StagedTile) -> tuple[str, list[str]]:
        arguments = [_write_lengths((*root.shape, root.operands[0].shape[1]))]
        for node, is_k_major in zip(self.task.staged_operands, self.work.is_k_major, strict=True):
            buffer = self.buffers.get_source(self.task, node)
            name, width = self._name_pointer(buffer), node.shape[1]
            if buffer.is_shared:
                constants = _join((round_up(width, SUBTILE_SIZE), int(is_k_major)))
                arguments.append(f"SharedOperand<{constants}>{{{name}}}")
            else:
                constants = _join((width, int(is_k_major), int(buffer.layout == "indexed")))
                arguments.append(f"GlobalOperand<{constants}>{{{name}, rows}}")
        return f"multiply_staged<{_join((*tile, self.vector_size))}>", arguments

    def _write_load(self) -> tuple[str, str]:
        """The struct of the epilogue's operands, and the lambda `load` that returns one."""
        size, members, vectors = self.vector_size, [], []
        for index, node in enumerate(self.work.epilogue_reads):
            element_type = self.buffers.get_source(self.task, get_base_node(node)).element_type
            members.append(f"Vector<{element_type}, {size}> a{index}; ")
            if isinstance(node, Transpose) or node.shape[1] == 1:
                elements = (self._write_read(node, "i", f"(j + {n})") for n in range(size))
                vectors.append(f"{{{{{_join(elements)}}}}}")
            else:
                vectors.append(f"load_vector<{size}>(&{self._write_read(node)})")
        lines = [*self._write_coordinates(), f"return Operands{{{_join(vectors)}}};"]
        return f"struct Operands {{ {''.join(members)}}};", _write_lambda("int i, int j", lines)

    def _write_finish(self) -> str:
        work, size = self.work, self.vector_size
        values = {node: f"operands.a{n}.at[n]" for n, node in enumerate(work.epilogue_reads)}
        if isinstance(work.kernel.root, AnyGather):
            values[work.kernel.root] = write_gather(work.kernel.root, self._write_read, "(j + n)")
        elif work.kernel.root:
            values[work.kernel.root] = "totals.at[n]"
        writer = StatementWriter(values, self._name_scalar, column="j + n")
        writer.compute_nodes(value for _, value in work.stores)
        declarations, assignments, stores = [], [], list[str]()
        for index, (target, value) in enumerate(work.stores):
            buffers = self.buffers.get_targets(self.task, target)
            declarations.append(f"Vector<{buffers[0].element_type}, {size}> r{index};")
            assignments.append(f"r{index}.at[n] = {writer.values[value]};")
            if is_state(target):
                assignments.append(f"zero_or_nan += r{index}.at[n] * 0;")
            stores += (
                f"store_vector(&{self._write_element(buffer)}, r{index});" for buffer in buffers
            )
        loop = f"#pragma unroll\nfor (int n = 0; n < {size}; n++)"
        return _write_lambda(
            f"int i, int j, const Vector<real, {size}>& totals, const Operands& operands",
            [
                *self._write_coordinates(),
                *declarations,
                *write_block(loop, [*writer.lines, *assignments]),
                *stores,
            ],
        )

    def _write_coordinates(self) -> list[str]:
        """Partial sums are combined as one long row, so the epilogue recovers `i` and `j`."""
        width = self.work.shape.width
        return [f"i = j / {width}, j %= {width};"] if self.work.partial_input else []

    def _write_read(self, node: Node, i: str = "i", j: str = "j") -> str:
        buffer = self.buffers.get_source(self.task, get_base_node(node))
        return self._write_element(buffer, *((j, i) if isinstance(node, Transpose) else (i, j)))

    def _write_element(self, buffer: Buffer, i: str = "i", j: str = "j") -> str:
        """An axis of length 1 broadcasts."""
        name, (height, width) = self._name_pointer(buffer), buffer.shape
        if buffer.layout == "swizzled":
            return f"{name}[get_swizzled_offset<{round_up(width, SUBTILE_SIZE)}>({i}, {j})]"
        if buffer.layout == "indexed":
            i = f"rows.get_data_row({i})"
        row_count = self.program.capacity if height == ROWS else height
        terms = [self._write_row_offset(row_count, width, i)] if height != 1 else []
        return f"{name}[{' + '.join(terms + [j] * (width != 1)) or 0}]"

    @staticmethod
    def _write_row_offset(height: int, width: int, i: str = "i") -> str:
        return f"{i} * {width}{'LL' if height * width >= 1 << 31 else ''}"

    def _name_pointer(self, buffer: Buffer) -> str:
        return self.pointer_names.setdefault(buffer, f"p{len(self.pointer_names)}")

    def _name_scalar(self, node: Input) -> str:
        return self.scalar_names.setdefault(node, f"s{len(self.scalar_names)}")


def _join(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _write_lengths(lengths: Iterable[int]) -> str:
    return _join("rows.count" if length == ROWS else length for length in lengths)


def _write_lambda(parameters: str, lines: list[str]) -> str:
    return "\n".join(write_block(f"[&]({parameters})", lines))
