"""Finds the inputs that a result depends on only through a constant factor."""

import math
from collections.abc import Sequence

from hadamard.compiler.graph import SCALAR, Constant, ElementwiseOp, Input, Node, Output


def find_linear_coefficients(nodes: Sequence[Node]) -> dict[str, float]:
    """Return c for each batch input x such that the last node is c · x + (terms without x)."""
    coefficients: dict[Node, dict[str, float]] = {}  # NaN stands for any other dependence
    for node in nodes:
        totals = {node.name: 1.0} if isinstance(node, Input) and node.role == "batch" else {}
        for operand, factor in zip(node.operands, _list_factors(node), strict=True):
            for name, coefficient in coefficients[operand].items():
                totals[name] = totals.get(name, 0.0) + factor * coefficient
        coefficients[node] = totals
    return {name: value for name, value in coefficients[nodes[-1]].items() if math.isfinite(value)}


def _list_factors(node: Node) -> list[float]:
    """Return the derivative of `node` by each operand, or NaN if it is not one constant."""
    constants = [
        float(operand.values.item())
        if isinstance(operand, Constant) and operand.shape == SCALAR
        else math.nan
        for operand in node.operands
    ]
    match node:
        case Output():
            return [1.0]
        case ElementwiseOp(operation="add"):
            return [1.0, 1.0]
        case ElementwiseOp(operation="subtract"):
            return [1.0, -1.0]
        case ElementwiseOp(operation="negative"):
            return [-1.0]
        case ElementwiseOp(operation="multiply"):
            return constants[::-1]
        case ElementwiseOp(operation="divide") if constants[1]:
            return [1 / constants[1], math.nan]
    return [math.nan] * len(constants)
