"""The PyTorch counterpart of each layer, and modules for the layers that have none."""

from typing import Any, NamedTuple

from hadamard.conversion.torch_namespace import TorchNamespace, nn, torch
from hadamard.equations.layer import Layer, Mode
from hadamard.equations.layers import BatchNorm, Dense, Dropout, LayerNorm
from hadamard.program import Array, Arrays

__all__ = [
    "ACTIVATION_COUNTERPARTS", "LAYER_COUNTERPARTS", "LayerModule", "ResidualModule",
    "ScalingModule", "nn", "torch",
]  # fmt: skip


class Counterpart(NamedTuple):
    module_class: Any
    arguments: dict[str, str]  # the module's name for each of the layer's arguments
    arrays: dict[str, str]  # and for each of its arrays


_AFFINE_ARRAYS = {"scale": "weight", "shift": "bias"}
LAYER_COUNTERPARTS: dict[type[Layer], Counterpart] = {
    Dense: Counterpart(
        nn.Linear,
        {"inputs": "in_features", "outputs": "out_features", "bias": "bias"},
        {"weight": "weight", "bias": "bias"},
    ),
    BatchNorm: Counterpart(
        nn.BatchNorm1d,
        {"width": "num_features", "eps": "eps", "momentum": "momentum"},
        _AFFINE_ARRAYS | {"mean": "running_mean", "variance": "running_var"},
    ),
    LayerNorm: Counterpart(
        nn.LayerNorm, {"width": "normalized_shape", "eps": "eps"}, _AFFINE_ARRAYS
    ),
    Dropout: Counterpart(nn.Dropout, {"rate": "p"}, {}),
}

# The module class for each activation name, and the arguments that make it that function.
ACTIVATION_COUNTERPARTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "relu": (nn.ReLU, {}),
    "elu": (nn.ELU, {"alpha": 1}),
    "gelu": (nn.GELU, {"approximate": "tanh"}),
    "gelu_exact": (nn.GELU, {"approximate": "none"}),
    "silu": (nn.SiLU, {}),
    "softplus": (nn.Softplus, {"beta": 1, "threshold": 20}),
    "sigmoid": (nn.Sigmoid, {}),
    "tanh": (nn.Tanh, {}),
    "softmax": (nn.Softmax, {"dim": -1}),
}


class ResidualModule(nn.Sequential):
    """`hd.Residual`: adds the input to the output of the modules."""

    def forward(self, x: Array) -> Array:
        return x + super().forward(x)


class ScalingModule(nn.Module):
    """The input scaling of `standardize`, or with `output_units` the target scaling."""

    def __init__(self, layer: Any, values: Arrays, output_units: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.layer, self.output_units = layer, output_units
        for part in ("mean", "deviation"):  # a mean that float32 cannot resolve is float64
            self.register_buffer(part, torch.from_numpy(values[layer.key(part)]))

    def forward(self, x: Array) -> Array:
        values = {self.layer.key(part): buffer for part, buffer in self.named_buffers()}
        xp = TorchNamespace(x.device)
        if self.output_units:
            return self.layer.apply_inverse(xp, values, x, self.output_units).output
        return self.layer.forward(xp, values, x, Mode()).output.to(self.deviation.dtype)

    def extra_repr(self) -> str:
        return self.layer.name


class LayerModule(nn.Module):
    """Runs a layer's own `forward` on tensors, in inference mode. Autograd differentiates it."""

    def __init__(self, layer: Layer, values: Arrays) -> None:
        super().__init__()
        self.layer = layer
        self.arrays = nn.ParameterDict()
        for key in layer.parameter_shapes() | layer.statistic_shapes():
            is_trainable = key in layer.parameter_shapes()
            part = key.removeprefix(layer.key(""))
            self.arrays[part] = nn.Parameter(torch.from_numpy(values[key]), is_trainable)

    def forward(self, x: Array) -> Array:
        values = {self.layer.key(part): array for part, array in self.arrays.items()}
        result = self.layer.forward(TorchNamespace(x.device), values, x, Mode())
        return getattr(result, "output", result)

    def extra_repr(self) -> str:
        return f"{self.layer.name}: {self.layer.format_details()}"
