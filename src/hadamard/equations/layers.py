"""The built-in layers. Each `forward` returns its output and its backward function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from hadamard.equations.activations import AnyActivation, ScaledSine, format_activation, get_omega
from hadamard.equations.average_layer import WeightAverage
from hadamard.equations.configurable import replace_fields
from hadamard.equations.encodings import Embedding, FourierFeatures, HashGrid
from hadamard.equations.hashing import generate_random_bits
from hadamard.equations.initializers import (
    initialize_bias,
    initialize_siren_layer,
    initialize_weight,
)
from hadamard.equations.layer import (
    Backward,
    Forward,
    InitContext,
    Layer,
    Mode,
    is_user_defined,
    validate_widths,
)
from hadamard.equations.layer_sequences import apply_layers, infer_widths
from hadamard.equations.normalization import BatchNorm, LayerNorm
from hadamard.equations.output_units import OUTPUT_UNITS, join_columns, split_columns
from hadamard.equations.sparse import SparseBatch
from hadamard.program import Array, Arrays, Namespace, Shape
from hadamard.utils.outer_product import compute_outer_products
from hadamard.utils.validation import validate_bool, validate_float

__all__ = [
    "BUILT_IN_LAYERS", "Activate", "Backward", "BatchNorm", "Dense", "Dropout", "Forward", "Layer",
    "LayerNorm", "Residual", "Sine", "Standardize", "is_user_defined", "select_dense_layers",
]  # fmt: skip


@dataclass(frozen=True)
class Dense(Layer, is_built_in=True):
    """A fully connected layer, z = W a + b, like PyTorch's `nn.Linear`.

    Its arrays in `Network.parameters` are `dense1.weight`, of shape `(outputs, inputs)`, and
    `dense1.bias`, of shape `(outputs,)`. Each occurrence of a layer object in a network has its own
    parameters.

    Parameters
    ----------
    inputs : int
        The number of input features.
    outputs : int
        The number of output features.
    bias : bool, default=True
        Whether to add the bias b.

    Attributes
    ----------
    name : str
        Assigned by the network: `dense1`, `dense2` and so on.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.Dense(3, 8), "relu", hd.Dense(8, 1, bias=False)])
    >>> {key: array.shape for key, array in net.parameters.items()}
    {'dense1.weight': (8, 3), 'dense1.bias': (8,), 'dense2.weight': (1, 8)}
    """

    inputs: int
    outputs: int
    bias: bool = True

    def __post_init__(self) -> None:
        validate_widths(self, "inputs", "outputs")
        object.__setattr__(self, "bias", validate_bool("Dense's bias", self.bias))

    def parameter_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {self.key("weight"): (self.outputs, self.inputs)}
        if self.bias:
            shapes[self.key("bias")] = (self.outputs,)
        return shapes

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        weight = values[self.key("weight")]

        def backward(delta: Array) -> Backward:
            if isinstance(a, SparseBatch):
                gradients = {self.key("weight"): a.multiply_transposed(delta).mT}
            else:
                gradients = {self.key("weight"): delta.mT @ a}  # BP4
            if self.bias:
                gradients[self.key("bias")] = xp.sum(delta, axis=0)  # BP3
            return Backward(delta @ weight, gradients)  # BP2; the activation multiplies by σ′

        z = a @ weight.mT
        if self.bias:
            z = z + values[self.key("bias")]
        return Forward(z, backward)

    def initialize(self, context: InitContext) -> dict[str, Array]:
        rng, init, shape = context.rng, context.init, (self.outputs, self.inputs)
        omega = get_omega(context.activation) or get_omega(context.input_activation)
        if omega and init == "auto":
            is_first = context.is_first
            weight, bias = initialize_siren_layer(rng, shape, omega, is_first=is_first)
        else:
            weight = initialize_weight(
                init, rng, shape, context.activation, is_first=context.is_first
            )
            bias = initialize_bias(init, rng, (self.outputs,))
        return {self.key("weight"): weight} | ({self.key("bias"): bias} if self.bias else {})

    def compute_per_sample_gradients(
        self, values: Arrays, a: Array, output_gradient: Array
    ) -> dict[str, Array]:
        if is_user_defined(self):  # a subclass may override `forward`
            return super().compute_per_sample_gradients(values, a, output_gradient)
        gradients = {self.key("weight"): compute_outer_products(output_gradient, a)}  # BP4
        if self.bias:
            gradients[self.key("bias")] = output_gradient  # BP3
        return gradients

    def format_details(self) -> str:
        widths = f"{self.inputs} -> {self.outputs}"
        return widths if self.bias else f"{widths}, no bias"


@dataclass(frozen=True)
class Activate(Layer, is_built_in=True):
    """An activation function as a layer: a = σ(z)."""

    activation: AnyActivation

    is_columnwise: ClassVar[bool] = True

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        z, a = a, self.activation.forward(xp, a)
        return Forward(a, lambda gradient: Backward(self.activation.backward(xp, z, a, gradient)))

    @classmethod
    def get_name_prefix(cls) -> str:
        return "activation"

    def get_config(self) -> dict[str, Any]:
        return {"function": self.activation}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config["function"])

    def format_details(self) -> str:
        return format_activation(self.activation)

    def get_activation(self) -> AnyActivation:
        return self.activation


@dataclass(frozen=True)
class Sine(Layer, is_built_in=True):
    """The activation of a SIREN, sin(omega · z) (Sitzmann et al., 2020).

    Under `init="auto"`, the dense layers before and after it get SIREN's initialization, which
    expects inputs from −1 to 1. It can also be the `activation` of a list of widths.

    Parameters
    ----------
    omega : float, default=30
        The frequency. A higher one fits finer detail.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.Dense(2, 64), hd.Sine(), hd.Dense(64, 1)], seed=0)
    >>> bool(abs(net.parameters["dense1.weight"]).max() <= 1 / 2)
    True
    """

    omega: float = 30.0

    is_columnwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "omega", validate_float("Sine's omega", self.omega))
        if not self.omega:
            raise ValueError(f"Sine's omega must be above 0, not {self.omega}.")

    @property
    def activation(self) -> AnyActivation:
        return ScaledSine(self.omega)

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        return Activate(self.activation).forward(xp, values, a, mode)

    def get_activation(self) -> AnyActivation:
        return self.activation


@dataclass(frozen=True)
class Dropout(Layer, is_built_in=True):
    """Dropout (Srivastava et al., 2014), like PyTorch's `nn.Dropout`.

    In training, the output is mask ⊙ a / (1 − rate), for a random mask of zeros and ones. At
    inference, the output is the input. The layer has no parameters.

    Parameters
    ----------
    rate : float
        The probability that an element is set to zero: at least 0, and below 1.

    Attributes
    ----------
    name : str
        Assigned by the network: `dropout1`, `dropout2` and so on.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.Dropout(0.5), hd.Dense(2, 1)])
    >>> net.predict([[1.0, 2.0]], layer="dropout1").tolist()
    [[1.0, 2.0]]
    """

    rate: float

    uses_random_key: ClassVar[bool] = True
    is_columnwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", validate_float("The dropout rate", self.rate, limit=1))

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        if not mode.training:
            return Forward(a, Backward)
        bits = generate_random_bits(xp, mode.scalars[self.key("key")], a.shape)
        keep_mask = bits >= xp.asarray(int(self.rate * 2**32), dtype=xp.uint32)
        factor = xp.astype(keep_mask, a.dtype) * (1 / (1 - self.rate))
        return Forward(a * factor, lambda gradient: Backward(gradient * factor))

    def format_details(self) -> str:
        return f"rate {self.rate:g}"


@dataclass(frozen=True, init=False)
class Residual(Layer, is_built_in=True):
    """A residual block, or skip connection: a + block(a) (He et al., 2016).

    Its only parameters are those of its layers.

    Parameters
    ----------
    *layers : Layer, activation or str
        The layers and activations of the block. Its input and output widths must be equal.

    Attributes
    ----------
    name : str
        Assigned by the network: `residual1`, `residual2` and so on.

    Examples
    --------
    Each occurrence of a block has its own parameters:

    >>> import hadamard as hd
    >>> block = hd.Residual(hd.Dense(64, 64, bias=False), hd.BatchNorm(64), "gelu", hd.Dropout(0.1))
    >>> net = hd.Network([hd.Dense(20, 64), "gelu", block, block, hd.Dense(64, 1), "softplus"])
    >>> net.parameters["dense3.weight"].shape
    (64, 64)
    """

    layers: tuple[Any, ...]

    def __init__(self, *layers: Any, name: str = "") -> None:
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "name", name)

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        block = apply_layers(xp, self.layers, values, a, mode)

        def backward(gradient: Array) -> Backward:
            block_result = block.backward(gradient)
            return block_result._replace(input_gradient=gradient + block_result.input_gradient)

        return block._replace(output=a + block.output, backward=backward)

    def get_widths(self) -> tuple[int, int] | None:
        widths = infer_widths(self.layers)
        if widths and widths.inputs != widths.outputs:
            raise ValueError(
                f"{self.name} has input width {widths.inputs} and output width {widths.outputs}, "
                "so its input cannot be added to its output. Make the two widths equal."
            )
        return widths

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(*config["layers"])

    def format_details(self) -> str:
        return ""

    def get_sublayers(self) -> tuple[Layer, ...]:
        return self.layers

    def replace_sublayers(self, sublayers: Sequence[Any]) -> Self:
        return replace_fields(self, layers=tuple(sublayers))


@dataclass(frozen=True)
class Standardize(Layer, is_built_in=True):
    """(a − mean) / std, with the mean and standard deviation of the first training data."""

    width: int

    def statistic_shapes(self) -> dict[str, Shape]:
        return {self.key("mean"): (self.width,), self.key("deviation"): (self.width,)}

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        mean, std = values[self.key("mean")], values[self.key("deviation")]
        scaled = a.standardize(mean, std) if isinstance(a, SparseBatch) else (a - mean) / std
        return Forward(scaled, lambda gradient: Backward(gradient / std))

    def initialize(self, context: InitContext) -> dict[str, Array]:
        return {self.key("deviation"): np.ones(self.width)}

    def format_details(self) -> str:
        return ""

    def apply_inverse(
        self, xp: Namespace, values: Arrays, scaled: Array, units: Sequence[str]
    ) -> Forward:
        """Convert outputs to the data's units. They have one block of columns for each unit."""
        mean, std = values[self.key("mean")], values[self.key("deviation")]
        transforms = [OUTPUT_UNITS[unit](xp, mean, std) for unit in units]

        def backward(gradient: Array) -> Backward:
            pairs = zip(split_columns(gradient, len(units)), transforms, strict=True)
            return Backward(join_columns(xp, [block * factor for block, (factor, _) in pairs]))

        pairs = zip(split_columns(scaled, len(units)), transforms, strict=True)
        blocks = [block * factor + shift for block, (factor, shift) in pairs]
        return Forward(join_columns(xp, blocks), backward)


VERSION_1_LAYERS = (Dense, Activate, BatchNorm, Dropout, Residual)  # of the file format
BUILT_IN_LAYERS: dict[str, type[Layer]] = {
    cls.get_name_prefix(): cls
    for cls in (
        *VERSION_1_LAYERS,
        Sine,
        LayerNorm,
        FourierFeatures,
        Embedding,
        HashGrid,
        WeightAverage,
    )
}


def select_dense_layers(layers: Iterable[Layer]) -> tuple[Dense, ...]:
    return tuple(layer for layer in layers if isinstance(layer, Dense))
