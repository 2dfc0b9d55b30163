"""Implements `Network.to_torch`."""

from collections.abc import Iterable
from typing import Any

from hadamard.conversion.torch_modules import (
    ACTIVATION_COUNTERPARTS,
    LAYER_COUNTERPARTS,
    LayerModule,
    ResidualModule,
    ScalingModule,
    nn,
    torch,
)
from hadamard.equations.activations import ACTIVATIONS, Identity, LeakyReLU
from hadamard.equations.layer import Layer
from hadamard.equations.layers import Activate, Residual
from hadamard.equations.losses import LogitLoss
from hadamard.equations.model import OUTPUT
from hadamard.model.user_functions import restore_functions
from hadamard.program import Arrays
from hadamard.runtime.engine import Engine, StateSpec
from hadamard.runtime.updates import get_parameters


def export_module(engine: Engine) -> Any:
    train_state = engine.require_state()
    model = restore_functions(train_state.spec.model)
    values = get_parameters(engine, train_state)
    layers = list(model.configured_layers)
    if not (isinstance(model.loss, LogitLoss) or isinstance(model.output, Identity)):
        layers.append(Activate(model.output, name=OUTPUT))
    modules = _convert_layers(layers, values, train_state.spec)
    if model.input_scaling:
        modules.insert(0, ScalingModule(model.input_scaling, values))
    if model.target_scaling:
        modules.append(ScalingModule(model.target_scaling, values, model.output_units))
    return nn.Sequential(*modules).eval()


def _convert_layers(layers: Iterable[Layer], values: Arrays, spec: StateSpec) -> list[Any]:
    modules = []
    for layer in layers:
        modules.append(_convert_layer(layer, values, spec))
        if layer.name in spec.frozen:
            modules[-1].requires_grad_(False)
    return modules


def _convert_layer(layer: Layer, values: Arrays, spec: StateSpec) -> Any:
    if type(layer) is Residual:
        return ResidualModule(*_convert_layers(layer.layers, values, spec))
    if layer.get_sublayers():
        raise TypeError(f"{layer.name} is a user-defined container, which to_torch cannot convert.")
    activation = layer.get_activation()
    if type(activation) is LeakyReLU:
        return nn.LeakyReLU(activation.slope)
    for name, (module_class, arguments) in ACTIVATION_COUNTERPARTS.items():
        if activation == ACTIVATIONS[name]:
            return module_class(**arguments)
    counterpart = LAYER_COUNTERPARTS.get(type(layer))
    if counterpart is None:
        return LayerModule(layer, values)

    arguments = {counterpart.arguments[name]: value for name, value in layer.get_config().items()}
    if not counterpart.arrays:
        return counterpart.module_class(**arguments)
    with torch.random.fork_rng(devices=[]):  # its initialization would advance the global generator
        module = counterpart.module_class(**arguments, dtype=getattr(torch, spec.dtype))
    for part, attribute in counterpart.arrays.items():
        if layer.key(part) in values:
            getattr(module, attribute).detach().copy_(torch.from_numpy(values[layer.key(part)]))
    return module
