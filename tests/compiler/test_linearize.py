"""The order of the nodes that `linearize` returns."""

import sys

from hadamard.compiler.graph import SCALAR, Node
from hadamard.compiler.linearize import linearize


def create_node(*operands):
    return Node(operands, SCALAR, "float32")


def has_no_operands(node):
    return not node.operands


def test_order_is_left_to_right_postorder():
    x, y = create_node(), create_node()
    left, right = create_node(y), create_node(x)
    output = create_node(left, right)
    assert linearize([output], has_no_operands) == [y, left, x, right, output]


def test_shared_operand_appears_once_before_first_use():
    x = create_node()
    square = create_node(x, x)
    output = create_node(square, x)
    assert linearize([output], has_no_operands) == [x, square, output]


def test_outputs_keep_their_order_unless_one_depends_on_another():
    operand, independent = create_node(), create_node()
    consumer = create_node(operand)
    outputs = iter([independent, consumer, operand, consumer])
    assert linearize(outputs, has_no_operands) == [independent, operand, consumer]


def test_leaf_is_included_without_its_operands():
    leaf = create_node(create_node())
    output = create_node(leaf)
    assert linearize([output], lambda node: node is leaf) == [leaf, output]
    assert linearize([leaf], lambda node: node is leaf) == [leaf]


def test_empty_outputs_give_empty_list():
    assert linearize([], has_no_operands) == []


def test_deep_graph_with_shared_operands_takes_linear_time_without_recursion():
    nodes = [create_node()]
    for _ in range(5 * sys.getrecursionlimit()):
        nodes.append(create_node(nodes[-1], nodes[-1]))
    visit_count = 0

    def count_visit(node):
        nonlocal visit_count
        visit_count += 1
        assert visit_count <= 2 * len(nodes)
        return False

    assert linearize(nodes[-1:], count_visit) == nodes
