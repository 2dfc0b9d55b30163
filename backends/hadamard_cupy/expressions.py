"""The CUDA C that computes one element of a graph's nodes."""

from collections.abc import Callable, Iterable, Mapping
from textwrap import indent

import numpy as np

from hadamard.compiler.graph import ROWS, Constant, ElementwiseOp, Input, Iota, Node
from hadamard.compiler.linearize import linearize
from hadamard.compiler.operations import FLOATING

TYPES = {"float32": "float", "float64": "double", "uint32": "unsigned", "bool": "bool"}

_TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-({})",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_invert": "~{}",
    "bitwise_left_shift": "{1} < 32 ? {0} << ({1} & 31) : 0",
    "bitwise_right_shift": "{1} < 32 ? {0} >> ({1} & 31) : 0",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "where": "{} ? {} : {}",
}


def write_operation(name: str, dtype: str, *operands: str) -> str:
    if name == "astype":
        return f"({TYPES[dtype]}){operands[0]}"
    if name == "bitwise_invert" and dtype == "bool":
        return f"!{operands[0]}"
    if name in FLOATING and name not in _TEMPLATES:
        function = "fabs" if name == "abs" else name
        return f"{function}{'f' if dtype == 'float32' else ''}({operands[0]})"
    return _TEMPLATES[name].format(*operands)


def write_literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == "uint32":
        return f"{int(value)}u"
    if not np.isfinite(value):  # NVRTC has no INFINITY or NAN
        bits = np.float32(value).view(np.int32)
        return f"({TYPES[dtype]})__int_as_float({bits})"
    return f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value))


class StatementWriter:
    """Writes statements that compute nodes at row `i` and column `column`, each node once.

    `values` has the expression of each node that is in memory, and `name_scalar` returns that of a
    scalar input.
    """

    def __init__(
        self, values: Mapping[Node, str], name_scalar: Callable[[Input], str], column: str = "j"
    ) -> None:
        self.values, self.name_scalar, self.column = dict(values), name_scalar, column
        self.lines: list[str] = []

    def compute_nodes(self, nodes: Iterable[Node]) -> None:
        for node in linearize(nodes, is_leaf=self.values.__contains__):
            if node in self.values:
                continue
            if isinstance(node, Constant):
                self.values[node] = write_literal(node.values.item(), node.dtype)
            elif isinstance(node, Input):
                self.values[node] = self.name_scalar(node)
            else:
                self.assign_value(node, self._write_expression(node))

    def assign_value(self, node: Node, expression: str) -> None:
        name = self.values[node] = f"v{len(self.lines)}"
        self.lines.append(f"const {TYPES[node.dtype]} {name} = {expression};")

    def _write_expression(self, node: Node) -> str:
        if isinstance(node, Iota):
            return "rows.first + i" if node.shape[0] == ROWS else self.column
        assert isinstance(node, ElementwiseOp)
        operands = (self.values[operand] for operand in node.operands)
        return write_operation(node.operation, node.dtype, *operands)


def write_block(head: str, lines: Iterable[str], tail: str = "}") -> list[str]:
    return [f"{head} {{", *(indent(line, "  ") for line in lines), tail]
