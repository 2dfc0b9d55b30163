"""The parameters of a device function, and the expressions that access them."""

from collections.abc import Iterable

from hadamard.compiler.graph import ROWS, Input, Node, Transpose, get_base_node
from hadamard_cupy.expressions import StatementWriter
from hadamard_cupy.tasks import is_scalar_input


class Signature:
    """The arrays and scalars that a device function accesses, named only by order of use.

    Layers of one shape therefore get identical source, and no user-defined name can appear in it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.names: dict[Node, str] = {}
        self.written: set[Node] = set()

    def write_element(self, node: Node, i: str = "i", j: str = "j", *, writes: bool = False) -> str:
        """Return element (i, j) of a node that is in memory. An axis of length 1 broadcasts."""
        if isinstance(node, Transpose):
            return self.write_element(get_base_node(node), j, i)
        name = self.name_parameter(node, writes=writes)
        if is_scalar_input(node):
            return name
        height, width = node.shape
        if isinstance(node, Input) and node.role == "batch":
            i = f"rows.get_data_row({i})"
        row_count = self.capacity if height == ROWS else height
        suffix = "LL" if row_count * width >= 1 << 31 else ""
        terms = []
        if height != 1:
            terms.append(i if width == 1 else f"{i} * {width}{suffix}")
        if width != 1:
            terms.append(j)
        return f"{name}[{' + '.join(terms) or 0}]"

    def name_parameter(self, node: Node, *, writes: bool = False) -> str:
        if writes:
            self.written.add(node)
        return self.names.setdefault(node, f"p{len(self.names)}")

    def create_writer(self, reads: Iterable[Node]) -> StatementWriter:
        """Return a writer whose first statements load `reads`."""
        writer = StatementWriter({}, self.name_parameter)
        for node in reads:
            writer.assign_value(node, self.write_element(node))
        return writer
