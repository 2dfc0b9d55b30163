"""Backpropagation through a sequence of layers, and traversals of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hadamard.equations.layer import Backward, Forward, Layer, Mode, Widths
from hadamard.program import Array, Arrays, Namespace


def apply_layers(
    xp: Namespace, layers: Sequence[Layer], values: Arrays, a: Array, mode: Mode
) -> Forward:
    """Run `layers` in order. The result's backward function backpropagates in reverse order."""
    backward_functions = {}
    statistics: dict[str, Array] = {}
    outputs: dict[str, Array] = {}
    for layer in layers:
        result = layer.apply(xp, values, a, mode)
        a = result.output
        backward_functions[layer.name] = result.backward
        statistics.update(result.statistics)
        outputs.update({**result.outputs, layer.name: a})

    def backward(gradient: Array) -> Backward:
        gradients: dict[str, Array] = {}
        output_gradients: dict[str, Array] = {}
        for name in reversed(backward_functions):
            output_gradients[name] = gradient
            result = backward_functions[name](gradient)
            gradient = result.input_gradient
            gradients.update(result.gradients)
            output_gradients.update(result.output_gradients)
        return Backward(gradient, gradients, output_gradients)

    return Forward(a, backward, statistics, outputs)


def iter_layers(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yield every layer in post-order: a container after its sublayers."""
    for layer in layers:
        yield from iter_layers(layer.get_sublayers())
        yield layer


def map_layers(layers: Sequence[Layer], transform: Callable[[Layer], Sequence[Any]]) -> list[Any]:
    """Replace each layer that is not a container by the items that `transform` returns for it."""
    items: list[Any] = []
    for layer in layers:
        if layer.get_sublayers():
            items.append(layer.replace_sublayers(map_layers(layer.get_sublayers(), transform)))
        else:
            items += transform(layer)
    return items


def infer_widths(layers: Sequence[Layer]) -> Widths | None:
    """Return the input and output widths of `layers`, or None if they preserve any width."""
    sequence_widths = None
    for layer in layers:
        widths = layer.get_widths()
        if widths is None:
            continue
        input_width, output_width = widths
        if sequence_widths and sequence_widths.outputs != input_width:
            raise ValueError(
                f"{layer.name} has input width {input_width}, but the previous layer has output "
                f"width {sequence_widths.outputs}. Make the two widths equal."
            )
        first_width = sequence_widths.inputs if sequence_widths else input_width
        sequence_widths = Widths(first_width, output_width)
    return sequence_widths


def find_predecessors(layers: tuple[Layer, ...], previous_name: str) -> dict[str, str]:
    """Map each layer's name to the name of the layer whose output is its input."""
    predecessors = {}
    for layer in layers:
        predecessors.update(find_predecessors(layer.get_sublayers(), previous_name))
        predecessors[layer.name] = previous_name
        previous_name = layer.name
    return predecessors
