"""Translates a kernel's graph nodes into expressions over indexed kernel arguments."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hadamard.compiler.graph import SCALAR, Constant, ElementwiseOp, Iota, Node, Shape2D
from hadamard.compiler.linearize import linearize
from hadamard.compiler.plan import Kernel
from hadamard_numpy.buffer_assignment import BufferAssignment, BufferRef
from hadamard_numpy.kernel_specs import Expression, Instruction, KernelArgument, Store

# Replaces a fused multiplication, so that the indices of later instructions do not change.
_PLACEHOLDER = Instruction("constant", "bool", immediate=b"\0")


class ExpressionBuilder:
    """Builds the expressions of one kernel spec, and appends their buffers to `buffers`."""

    def __init__(
        self, kernel: Kernel, assignment: BufferAssignment, buffers: Iterable[BufferRef] = ()
    ) -> None:
        self.kernel = kernel
        self.assignment = assignment
        self.buffers = list(buffers)
        self._reads = set(kernel.reads)

    @property
    def arguments(self) -> tuple[KernelArgument, ...]:
        return tuple(buffer.argument for buffer in self.buffers)

    def build_epilogue(self) -> Expression:
        """Return the kernel's elementwise operations and stores: everything except its root."""
        kernel = self.kernel
        values = [*kernel.live_out, *(output.operands[0] for output in kernel.outputs)]
        instructions, indices = self._translate_nodes(values)
        stores = []
        for value, destination in zip(values, [*kernel.live_out, *kernel.outputs], strict=True):
            argument_index = self._add_argument(self.assignment.get_buffer(destination))
            stores.append(Store(indices[value], argument_index))
        return _create_expression(kernel.shape, instructions, stores)

    def build_operand(self, node: Node) -> Expression:
        """Return an expression whose last instruction is `node`, the operand of a reduction."""
        instructions, _ = self._translate_nodes([node])
        return _create_expression(node.shape, instructions, [])

    def build_root_store(self, destination: BufferRef) -> Expression:
        """Return an expression that only stores the root in `destination`, a new last argument."""
        root = Instruction("root", destination.argument.dtype)
        store = Store(instruction_index=0, argument_index=self._add_argument(destination))
        return Expression(self.kernel.shape, (root,), (store,))

    def _translate_nodes(self, nodes: Sequence[Node]) -> tuple[list[Instruction], dict[Node, int]]:
        """Return the instructions that compute `nodes`, and each node's instruction index."""
        ordered_nodes = linearize(nodes, self._is_leaf)
        indices = {node: index for index, node in enumerate(ordered_nodes)}
        return [self._translate_node(node, indices) for node in ordered_nodes], indices

    def _is_leaf(self, node: Node) -> bool:
        return node in self._reads or not isinstance(node, ElementwiseOp)

    def _translate_node(self, node: Node, indices: dict[Node, int]) -> Instruction:
        if node is self.kernel.root:
            return Instruction("root", node.dtype)
        if node not in self._reads:
            if isinstance(node, Constant) and node.shape == SCALAR:
                return Instruction("constant", node.dtype, immediate=node.data)
            if isinstance(node, Iota):
                axis = 1 if node.shape[0] == 1 else 0
                return Instruction("iota", node.dtype, immediate=axis)
            if isinstance(node, ElementwiseOp):
                operands = tuple(indices[operand] for operand in node.operands)
                return Instruction(node.operation, node.dtype, operands)
        argument_index = self._add_argument(self.assignment.get_buffer(node))
        return Instruction("load", node.dtype, immediate=argument_index)

    def _add_argument(self, buffer: BufferRef) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1


def _create_expression(
    shape: Shape2D, instructions: list[Instruction], stores: list[Store]
) -> Expression:
    _fuse_multiply_adds(instructions, stores)
    return Expression(shape, tuple(instructions), tuple(stores))


def _fuse_multiply_adds(instructions: list[Instruction], stores: list[Store]) -> None:
    """Fuse, in place, each floating-point multiplication whose only user adds or subtracts it.

    LLVM could do this, but it might decide differently in two copies of an expression. A row's
    result would then depend on the tile that contains it.
    """
    use_counts = Counter(store.instruction_index for store in stores)
    for instruction in instructions:
        use_counts.update(instruction.operands)
    for index, instruction in enumerate(instructions):
        is_float = instruction.dtype.startswith("float")
        if instruction.operation not in ("add", "subtract") or not is_float:
            continue
        # A subtraction fuses only its second operand, because `a − b·c` is one instruction.
        candidate_positions = (1, 0) if instruction.operation == "add" else (1,)
        for position in candidate_positions:
            product_index = instruction.operands[position]
            product = instructions[product_index]
            if product.operation == "multiply" and use_counts[product_index] == 1:
                operands = (*product.operands, instruction.operands[1 - position])
                operation = f"multiply_{instruction.operation}"
                instructions[index] = Instruction(operation, instruction.dtype, operands)
                instructions[product_index] = _PLACEHOLDER
                break
