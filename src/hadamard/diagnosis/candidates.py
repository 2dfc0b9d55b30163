"""Proposes changes to a network's arguments. It never proposes a value that is already in use."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from hadamard.equations.activations import ACTIVATIONS, AnyActivation
from hadamard.equations.diagnostics import profile_activation
from hadamard.equations.initializers import choose_initializer
from hadamard.equations.layer import Layer
from hadamard.equations.layer_sequences import iter_layers, map_layers
from hadamard.equations.layers import BatchNorm, LayerNorm
from hadamard.equations.model import Model
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.optimizer_registry import BUILT_IN_OPTIMIZERS
from hadamard.inputs.data import BatchFields
from hadamard.model.config import ModelConfig

_LOGIT_LOSS_BY_ACTIVATION = {"sigmoid": "binary_cross_entropy", "softmax": "cross_entropy"}


class Candidate(NamedTuple):
    """New values for arguments of `Network`."""

    arguments: dict[str, Any]
    layers_description: str = ""  # printed instead of the value of `arguments["layers"]`

    def __or__(self, other: "Candidate") -> "Candidate":
        layers_description = self.layers_description or other.layers_description
        return Candidate(self.arguments | other.arguments, layers_description)

    def apply_to(self, model_config: ModelConfig) -> ModelConfig:
        return replace(model_config, **self.arguments)

    def __str__(self) -> str:
        keyword_arguments = [
            f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
            for name, value in self.arguments.items()
            if name != "layers"
        ]
        parts = []
        if keyword_arguments:
            parts.append(f"`{', '.join(keyword_arguments)}`")
        if self.layers_description:
            parts.append(self.layers_description)
        return " and ".join(parts)


def format_optimizer(optimizer: Optimizer, lr_source: str = "") -> str:
    """Return Python source that constructs `optimizer`, by default with its constant `lr`."""
    arguments = [lr_source or f"{optimizer.lr:.2g}"]
    if type(optimizer) in BUILT_IN_OPTIMIZERS.values():
        prefix, defaults = "hd.", type(optimizer)(0.0).get_config()
    else:
        prefix, defaults = "", {field.name: field.default for field in fields(optimizer)}
    for name, value in optimizer.get_config().items():
        if value != defaults.get(name):
            arguments.append(f"{name}={value!r}")
    return f"{prefix}{type(optimizer).__name__}({', '.join(arguments)})"


def propose_initialization(model_config: ModelConfig, model: Model) -> Candidate:
    """Return the `init` that matches the hidden activations, or no change if it is in use."""
    initializers = set(map(choose_initializer, _get_hidden_activations(model)))
    if not initializers:
        init = "xavier"
    elif len(initializers) == 1 and initializers != {"siren"}:
        init = initializers.pop()
    else:
        init = "auto"
    return Candidate({} if model_config.init in ("auto", init) else {"init": init})


def propose_output_changes(
    model_config: ModelConfig, model: Model, sample: BatchFields
) -> Iterator[Candidate]:
    """Yield changes that remove the factor σ′ from the output layer's gradient (BP1)."""
    if model.loss.output_activation or model.loss.is_user_defined:
        return
    has_probability_targets = "labels" in sample or 0 <= sample["y"].min() <= sample["y"].max() <= 1
    is_built_in = model.output in ACTIVATIONS.values()
    logit_loss = _LOGIT_LOSS_BY_ACTIVATION.get(model.output.name) if is_built_in else None
    has_enough_outputs = model.outputs > 1 or logit_loss != "cross_entropy"
    layers = model_config.layers or ()
    if logit_loss and has_probability_targets and has_enough_outputs:
        yield Candidate({"loss": logit_loss})
    elif model_config.is_width_list or isinstance(layers[-1], Layer):
        yield Candidate({"output": "identity"})
    else:
        arguments: dict[str, Any] = {"layers": (*layers[:-1], "identity")}
        if model_config.output is not None:
            arguments["output"] = None
        yield Candidate(arguments, '`"identity"` as the last of the layers')


def propose_hidden_changes(
    model_config: ModelConfig,
    model: Model,
    finding_kind: str,
    derivative_order: int | None,
    allows_batch_norm: bool,
) -> Iterator[Candidate]:
    """Yield architecture changes, in order of their likelihood to fix a finding of this `kind`.

    `derivative_order` is the highest in the loss's terms, or None if it has only the data's.
    """
    if len(model.dense_layers) < 2:
        return
    activations = _get_hidden_activations(model)
    names = _choose_replacement_activations(activations, finding_kind)
    if names and (derivative_order or 0) > 1:  # a smooth activation, other than the current one
        names = ["tanh" if activations[0].name == "silu" else "silu"]
    activation_changes = [_propose_activation(model_config, model, name) for name in names]
    # A user-defined or sine activation is a deliberate choice, so replacing it is proposed last.
    is_specialized = any(
        activation not in ACTIVATIONS.values() or activation.name == "sine"
        for activation in activations
    )
    if not is_specialized:
        yield from activation_changes
    is_normalized = any(
        layer.uses_batch_statistics or layer.is_normalization for layer in model.all_layers[1:]
    )
    if not is_normalized and derivative_order is None and allows_batch_norm:
        yield _propose_normalization(model_config, model, BatchNorm)
    has_square_layer = any(layer.inputs == layer.outputs for layer in model.dense_layers[:-1])
    if model_config.is_width_list and not model_config.residual and has_square_layer:
        yield Candidate({"residual": True})
    if not is_normalized and all(layer.outputs > 1 for layer in model.dense_layers[:-1]):
        yield _propose_normalization(model_config, model, LayerNorm)
    if is_specialized:
        yield from activation_changes


def _choose_replacement_activations(
    activations: list[AnyActivation], finding_kind: str
) -> list[str]:
    names = {activation.name for activation in activations}
    if finding_kind == "dead":
        return ["elu"] if names == {"leaky_relu"} else ["leaky_relu"]
    is_bounded = names & {"softmax", "sine"} or any(
        profile_activation(activation).saturates for activation in activations
    )
    if is_bounded or (names and finding_kind == "vanishing" and names != {"elu"}):
        return ["elu"]
    return []


def _get_hidden_activations(model: Model) -> list[AnyActivation]:
    activations = (layer.get_activation() for layer in iter_layers(model.layers))
    return [activation for activation in activations if activation]


def _propose_activation(model_config: ModelConfig, model: Model, name: str) -> Candidate:
    init_change = Candidate({} if model_config.init in ("auto", "he") else {"init": "he"})
    if model_config.is_width_list:
        return Candidate({"activation": name}) | init_change
    layers = _rewrite_layers(model, lambda layer: [name if layer.get_activation() else layer])
    description = f'`"{name}"` instead of each hidden activation'
    return Candidate({"layers": layers}, description) | init_change


def _propose_normalization(
    model_config: ModelConfig, model: Model, layer_class: type[BatchNorm | LayerNorm]
) -> Candidate:
    if model_config.is_width_list:
        return Candidate({layer_class.get_name_prefix(): True})
    hidden_layers = model.dense_layers[:-1]

    def append_normalization(layer: Any) -> list[Any]:
        return [layer, layer_class(layer.outputs)] if layer in hidden_layers else [layer]

    layers = _rewrite_layers(model, append_normalization)
    widths = dict.fromkeys(layer.outputs for layer in hidden_layers)
    code_snippets = " or ".join(f"`hd.{layer_class.__name__}({width})`" for width in widths)
    return Candidate({"layers": layers}, f"{code_snippets} after each hidden dense layer")


def _rewrite_layers(model: Model, rewrite: Callable[[Any], list[Any]]) -> tuple[Any, ...]:
    """Return the `layers` argument of `model`, with each layer replaced by `rewrite(layer)`."""
    return (*map_layers(model.configured_layers, rewrite), model.output)
