"""Validates the arguments of `Network`, and builds a `Model` from them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from hadamard.equations.activations import (
    Activation,
    AnyActivation,
    Identity,
    LeakyReLU,
    ScaledSine,
    Softmax,
    get_activation,
    is_user_activation,
)
from hadamard.equations.configurable import check_dataclass, convert_numpy_scalars, replace_fields
from hadamard.equations.initializers import INITIALIZERS, Initializer
from hadamard.equations.layer import Layer
from hadamard.equations.layer_sequences import infer_widths, iter_layers
from hadamard.equations.layers import (
    Activate,
    BatchNorm,
    Dense,
    Dropout,
    LayerNorm,
    Residual,
    Standardize,
    is_user_defined,
    select_dense_layers,
)
from hadamard.equations.losses import AnyLoss, resolve_loss
from hadamard.equations.model import INPUT_SCALING, TARGET_SCALING, Model
from hadamard.equations.penalties import Penalty
from hadamard.model.derivative_check import check_activation
from hadamard.utils.validation import validate_bool

DEFAULT_HIDDEN_WIDTHS = (128, 128)

# The arguments that apply only to a list of widths, and the layer that replaces each.
_LAYER_EQUIVALENTS = {
    "batch_norm": "hd.BatchNorm(width)",
    "layer_norm": "hd.LayerNorm(width)",
    "residual": "hd.Residual(...)",
    "dropout": "hd.Dropout(rate)",
}


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of `Network` that define the model, as the caller passed them."""

    layers: tuple[Any, ...] | None
    activation: str | AnyActivation | Layer
    loss: str | AnyLoss | None
    output: str | AnyActivation | None
    init: str | Initializer
    batch_norm: bool
    residual: bool
    dropout: float
    standardize: bool | None
    l1: float
    l2: float
    layer_norm: bool = False

    def __post_init__(self) -> None:
        validate_bool("batch_norm", self.batch_norm)
        if validate_bool("layer_norm", self.layer_norm) and self.batch_norm:
            raise ValueError("batch_norm and layer_norm are both True. Choose one normalization.")
        validate_bool("residual", self.residual)
        if self.standardize is not None:
            validate_bool("standardize", self.standardize)
        if not callable(self.init) and self.init not in INITIALIZERS:
            raise ValueError(
                f"init must be a function or one of {', '.join(INITIALIZERS)}, not {self.init!r}."
            )
        for argument, value in (("l1", self.l1), ("l2", self.l2)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{argument} must be finite and at least 0, not {value}.")

    @property
    def is_width_list(self) -> bool:
        """Whether `layers` is None or a list of widths, rather than a list of layer objects."""
        return not any(isinstance(item, Layer) for item in self.layers or ())

    @property
    def is_standardized(self) -> bool:
        return self.layers is None if self.standardize is None else self.standardize

    def resolve_loss(self) -> AnyLoss:
        return resolve_loss(self.loss)

    def check_unused_arguments(self) -> None:
        """Raise `ValueError` for arguments that `build_model` would ignore."""
        if self.activation != "relu" and not self.is_width_list:
            raise ValueError(
                f"activation={self.activation!r} requires a list of widths, but layers contains "
                "layer objects. Put each activation in layers, as in "
                "[hd.Dense(2, 8), 'tanh', hd.Dense(8, 1)]."
            )
        for item in self.layers or ():
            if isinstance(item, Layer) and item.name:
                raise ValueError(
                    f"layers contains a layer with name={item.name!r}. Omit name: the network "
                    "assigns the names dense1, dense2 and so on."
                )

    def build_model(self, inputs: int = 1, outputs: int | None = None) -> Model:
        """Return the model. `inputs` and `outputs` are used only if `layers` is None."""
        loss = self.resolve_loss()
        block_count = len(loss.output_units) or 1
        items = self._create_layer_items(inputs, outputs or 2 * block_count)
        trailing_activation = None
        if not isinstance(items[-1], Layer) or items[-1].get_activation():
            trailing_activation = resolve_activation(items.pop())
        layers = _name_layers(items, Counter())
        widths = infer_widths(layers)
        if widths is None or not select_dense_layers(iter_layers(layers)):
            raise ValueError("layers must contain at least one hd.Dense.")
        _check_names_are_unique(layers)
        for layer in iter_layers(layers):
            if layer.must_be_first and layer is not layers[0]:
                raise ValueError(
                    f"{layer.name} reads the columns of x, so it must be first in layers."
                )
        inputs, outputs = widths
        output = self._resolve_output_activation(loss, trailing_activation)
        if loss.target_kind == "categorical" and outputs == 1:
            raise ValueError(
                f"loss={loss.name!r} requires one output per class, but the network has one "
                'output. For two classes, use loss="binary_cross_entropy", or two outputs.'
            )
        if outputs % block_count:
            raise ValueError(
                f"loss={loss.name!r} requires {block_count} outputs for each target, but the "
                f"network has {outputs}. Make the last width a multiple of {block_count}."
            )
        if output == Softmax() and outputs == 1:
            raise ValueError('The softmax of one output is always 1. Use output="sigmoid".')
        penalty = Penalty(float(self.l1), float(self.l2))
        model = Model(layers, output, loss, penalty, inputs, outputs)
        return add_scaling(model) if self.is_standardized else model

    def sync_standardize(self, model: Model) -> "ModelConfig":
        """Return this config, with `standardize=True` if `fit` has enabled scaling in `model`."""
        was_enabled_by_fit = model.input_scaling and not self.is_standardized
        return replace(self, standardize=True) if was_enabled_by_fit else self

    def _create_layer_items(self, inputs: int, outputs: int) -> list[Any]:
        """Return `layers` as a list of layer objects and activations."""
        if self.layers is None:
            return self._expand_widths([inputs, *DEFAULT_HIDDEN_WIDTHS, outputs])
        if self.is_width_list:
            return self._expand_widths(list(self.layers))
        for argument, replacement in _LAYER_EQUIVALENTS.items():
            if value := getattr(self, argument):
                raise ValueError(
                    f"{argument}={value!r} requires a list of widths, but layers contains layer "
                    f"objects. Put {replacement} in layers instead."
                )
        return list(self.layers)

    def _expand_widths(self, widths: list[Any]) -> list[Any]:
        if len(widths) < 2:
            raise ValueError(
                f"layers must contain at least an input and an output width, not {widths}."
            )
        if any(isinstance(item, str) or hasattr(item, "forward") for item in widths):
            raise TypeError(
                f"layers mixes widths and activations: {widths}. With widths, pass activation= and "
                "output=. Or list layer objects, as in [hd.Dense(2, 8), 'tanh', hd.Dense(8, 1)]."
            )
        activation, dropout = resolve_activation(self.activation), Dropout(self.dropout)
        items: list[Any] = []
        for inputs, outputs in pairwise(widths[:-1]):
            block: list[Any] = [Dense(inputs, outputs, bias=not self.batch_norm)]
            if self.batch_norm:
                block.append(BatchNorm(outputs))
            if self.layer_norm:
                block.append(LayerNorm(outputs))
            block.append(activation)
            if dropout.rate:
                block.append(dropout)
            if self.residual and inputs == outputs:
                block = [Residual(*block)]
            items += block
        return [*items, Dense(*widths[-2:])]

    def _resolve_output_activation(
        self, loss: AnyLoss, trailing_activation: AnyActivation | None
    ) -> AnyActivation:
        """Reconcile `output`, the activation at the end of `layers`, and the loss's activation."""
        output = trailing_activation if self.output is None else resolve_activation(self.output)
        if output and trailing_activation and output != trailing_activation:
            raise ValueError(
                f"layers ends in {trailing_activation.name}, but output is {output.name}. "
                "Specify only one of them."
            )
        if loss.output_activation is None:
            return output or Identity()
        required_output = get_activation(loss.output_activation)
        if output and output != required_output:
            raise ValueError(
                f"loss={loss.name!r} requires output={required_output.name!r}, not "
                f"{output.name!r}. Omit the output activation, or choose another loss."
            )
        return required_output


def add_scaling(model: Model) -> Model:
    """Return `model` with input scaling, and with target scaling if `model.can_scale_targets`."""
    target_scaling = None
    if model.can_scale_targets:
        target_scaling = Standardize(model.target_count, name=TARGET_SCALING)
    layers = (Standardize(model.inputs, name=INPUT_SCALING), *model.layers)
    return replace(model, layers=layers, target_scaling=target_scaling)


def resolve_activation(item: object) -> AnyActivation:
    if isinstance(item, str):
        return get_activation(item)
    if isinstance(item, type) and issubclass(item, Layer):
        raise TypeError(
            f"{item.__name__} is a layer class. Pass an instance in layers: {item.__name__}(...)."
        )
    if isinstance(item, Layer):
        item = item.get_activation() or item
    if not isinstance(item, Activation | LeakyReLU | ScaledSine | Softmax | Identity):
        raise TypeError(
            f"{item!r} is neither a layer nor an activation. Pass an activation's name or an "
            "hd.Activation, and do not mix widths with layer objects."
        )
    if is_user_activation(item) and item.check:
        check_activation(item)
    return item


def _name_layers(items: Iterable[Any], counts: Counter[str]) -> tuple[Layer, ...]:
    """Return `items` as named layers. `counts` holds the number of layers so far per prefix."""
    layers = []
    for item in items:
        layer = item if isinstance(item, Layer) else Activate(resolve_activation(item))
        prefix = layer.get_name_prefix()
        counts[prefix] += 1
        layer = replace_fields(layer, name=f"{prefix}{counts[prefix]}")
        if is_user_defined(layer):
            layer = convert_numpy_scalars(layer)
            _check_user_layer(layer, prefix)
        layers.append(layer.replace_sublayers(_name_layers(layer.get_sublayers(), counts)))
    return tuple(layers)


def _check_user_layer(layer: Layer, prefix: str) -> None:
    class_name = type(layer).__name__
    check_dataclass(layer)
    if not prefix.isidentifier():
        raise ValueError(f"{class_name}.get_name_prefix must return an identifier, not {prefix!r}.")
    for key, shape in (layer.parameter_shapes() | layer.statistic_shapes()).items():
        if not key.startswith(layer.key("")) or ":" in key:
            raise ValueError(f"{class_name} has an array {key!r}. Name it with self.key(part).")
        if not _is_shape(shape):
            raise TypeError(
                f"{class_name}'s {key} has shape {shape!r}. Use a tuple of positive Python "
                "integers, such as (self.width,)."
            )
        if len(shape) > 2:
            raise ValueError(f"{class_name}'s {key} has shape {shape}. The limit is two axes.")


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple) and all(type(length) is int and length > 0 for length in shape)


def _check_names_are_unique(layers: Sequence[Layer]) -> None:
    counts = Counter(layer.name for layer in iter_layers(layers))
    [(name, count)] = counts.most_common(1)
    if count > 1:  # the prefixes "gain" and "gain1" both give "gain11"
        raise ValueError(f"{count} layers are named {name}. Override get_name_prefix in one class.")
