"""Orders the nodes that a kernel computes, for a code generator."""

from collections.abc import Callable, Iterable

from hadamard.compiler.graph import Node


def linearize(outputs: Iterable[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """Return `outputs` and the nodes that they depend on, each once and after its operands.

    A node for which `is_leaf` is true is included, but its operands are not visited. The traversal
    is iterative, because a chain of elementwise operations can be as long as the network is deep.
    """
    ordered: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        operands = () if node in ordered or is_leaf(node) else node.operands
        missing = [operand for operand in operands if operand not in ordered]
        if missing:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
