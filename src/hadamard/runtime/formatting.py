"""Formats a network for `repr`."""

from hadamard.equations.activations import format_activation
from hadamard.equations.layer import Layer
from hadamard.runtime.engine import Engine


def format_network(engine: Engine) -> str:
    options = f"backend={engine.backend.name!r}, dtype={engine.dtype!r}"
    if engine.train_state is None:
        return f"Network(widths to be taken from the first training data, {options})"
    spec = engine.train_state.spec
    model = spec.model
    lines = _format_layers(model.layers, spec.frozen)
    lines.append(f"output: {format_activation(model.output)}")
    if model.target_scaling:
        lines.append(model.target_scaling.name)
    lines += (f"{key} (frozen)" if key in spec.frozen else key for key in model.scalar_keys)
    penalties = [f"{name}={value:g}" for name, value in vars(model.penalty).items() if value]
    parameter_count = model.count_parameters()
    summary = [f"loss={model.loss.name!r}", *penalties, f"parameters={parameter_count:_}", options]
    lines.append(", ".join(summary))
    return "Network(\n" + "".join(f"  {line}\n" for line in lines) + ")"


def _format_layers(layers: tuple[Layer, ...], frozen_names: frozenset[str]) -> list[str]:
    lines = []
    for layer in layers:
        lines += _format_layer(layer, frozen_names)
    return lines


def _format_layer(layer: Layer, frozen_names: frozenset[str]) -> list[str]:
    sublayer_lines = _format_layers(layer.get_sublayers(), frozen_names)
    if sublayer_lines:
        return [f"{layer.name}:", *(f"  {line}" for line in sublayer_lines)]
    details = layer.format_details()
    line = f"{layer.name}: {details}" if details else layer.name
    return [f"{line} (frozen)" if layer.name in frozen_names else line]
