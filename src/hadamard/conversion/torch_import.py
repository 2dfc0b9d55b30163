"""Reads a `torch.nn.Sequential`."""

from typing import Any

from hadamard.conversion.description import LayerState, NetworkDescription
from hadamard.conversion.torch_modules import (
    ACTIVATION_COUNTERPARTS,
    LAYER_COUNTERPARTS,
    LayerModule,
    ResidualModule,
    ScalingModule,
    nn,
    torch,
)
from hadamard.equations.activations import MEAN_AND_STD, LeakyReLU
from hadamard.equations.configurable import replace_fields
from hadamard.equations.encodings import Embedding
from hadamard.equations.layer import Layer
from hadamard.equations.layers import Residual
from hadamard.equations.losses import resolve_loss
from hadamard.program import Array

# Other values of these attributes give a function or a training rule that no layer has.
_REQUIRED_ATTRIBUTES: dict[Any, dict[str, Any]] = {
    nn.BatchNorm1d: {"affine": True, "track_running_stats": True},
    nn.LayerNorm: {"elementwise_affine": True},
    nn.Embedding: {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False},
    nn.Flatten: {"start_dim": 1, "end_dim": -1},
}
_SUPPORTED_CLASSES: tuple[Any, ...] = tuple(
    dict.fromkeys(
        [
            *(counterpart.module_class for counterpart in LAYER_COUNTERPARTS.values()),
            *(module_class for module_class, _ in ACTIVATION_COUNTERPARTS.values()),
            *(nn.LeakyReLU, nn.Embedding, nn.Flatten, nn.Identity, nn.Sequential),
        ]
    )
)


def describe_module(module: Any, loss: Any) -> NetworkDescription:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Sequential, not a {type(module).__name__}.")
    output_activation = resolve_loss(loss).output_activation
    reader = _ModuleReader()
    layers = reader.read_module(module, "module")
    if output_activation and layers and layers[-1] == output_activation:
        raise ValueError(
            f"module ends in {output_activation}, which loss={loss!r} would apply a second time. "
            "Pass module[:-1]."
        )
    if output_activation and layers[-1:] != [MEAN_AND_STD]:  # which `to_torch` includes
        layers.append(output_activation)
    if not any(isinstance(layer, Layer) for layer in layers):
        raise ValueError("module must contain at least one torch.nn.Linear.")
    is_float64 = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    arguments = {"layers": layers, "loss": loss, "dtype": "float64" if is_float64 else "float32"}
    return NetworkDescription(arguments, reader.layer_states, reader.scaling)


def _copy_to_numpy(tensor: Any) -> Array:
    is_narrow = tensor.dtype != torch.float64  # NumPy has no bfloat16
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def _find_class(module: Any) -> Any:
    """Return the supported class whose `forward` the module runs, or None."""
    forward = type(module).forward
    for module_class in (ResidualModule, ScalingModule, LayerModule, *_SUPPORTED_CLASSES):
        if forward is module_class.forward and isinstance(module, module_class):
            return module_class
    return None


class _ModuleReader:
    def __init__(self) -> None:
        self.layer_states: list[LayerState] = []
        self.scaling: dict[str, Array] = {}
        self._paths: dict[int, str] = {}  # of the parameters that were read, by id

    def read_module(self, module: Any, path: str) -> list[Any]:
        """Return the items of `layers` for `module`. `path` is its expression in error messages."""
        module_class = _find_class(module)
        subject = f"{path}, a {type(module).__name__}({module.extra_repr()}),"
        if module_class is None:
            names = ", ".join(each.__name__ for each in _SUPPORTED_CLASSES)
            raise TypeError(f"{subject} is not supported. The supported modules are {names}.")
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(f"{subject} has forward hooks, which cannot be copied. Remove them.")
        for name, value in _REQUIRED_ATTRIBUTES.get(module_class, {}).items():
            if getattr(module, name) != value:
                raise ValueError(f"{subject} is supported only with {name}={value}.")

        if isinstance(module, nn.Sequential):
            layers = [
                layer
                for index, child in enumerate(module)
                for layer in self.read_module(child, f"{path}[{index}]")
            ]
            return [Residual(*layers)] if module_class is ResidualModule else layers
        if module_class is ScalingModule:
            self._read_scaling(module, subject)
        if module_class in (ScalingModule, nn.Flatten, nn.Identity):
            return []
        layer, tensors = _read_layer(module, module_class, subject)
        if tensors:
            values = {part: _copy_to_numpy(tensor) for part, tensor in tensors.items()}
            is_frozen = self._is_frozen(module, layer, path)
            self.layer_states.append(LayerState(values, is_frozen))
        return [layer]

    def _read_scaling(self, module: Any, subject: str) -> None:
        if not module.output_units and (self.layer_states or self.scaling):
            raise ValueError(f"{subject} must be the first module.")
        for part, buffer in module.named_buffers():
            self.scaling[module.layer.key(part)] = _copy_to_numpy(buffer)

    def _is_frozen(self, module: Any, layer: Layer, path: str) -> bool:
        parameters = list(module.parameters())
        for parameter in parameters:
            first_path = self._paths.setdefault(id(parameter), path)
            if first_path != path:
                raise ValueError(
                    f"{path} shares a parameter with {first_path}, but each layer of a network has "
                    "its own. Replace one of them with its copy.deepcopy."
                )
        trainable_count = sum(parameter.requires_grad for parameter in parameters)
        if 0 < trainable_count < len(layer.parameter_shapes()):
            raise ValueError(
                f"{path} has requires_grad=False for only some of its parameters, but a network "
                "freezes whole layers. Call its requires_grad_ with True or False."
            )
        return bool(layer.parameter_shapes()) and not trainable_count


def _read_layer(module: Any, module_class: Any, subject: str) -> tuple[Any, dict[str, Any]]:
    """Return the layer or activation for a module without children, and its tensors by part."""
    if module_class is LayerModule:
        layer = module.layer
        return layer.get_activation() or replace_fields(layer, name=""), dict(module.arrays)
    if module_class is nn.LeakyReLU:
        return LeakyReLU(module.negative_slope), {}
    if module_class is nn.Embedding:
        return Embedding(module.num_embeddings, module.embedding_dim), {"weight": module.weight}
    for layer_class, counterpart in LAYER_COUNTERPARTS.items():
        if counterpart.module_class is module_class:
            arguments = {
                name: _read_argument(module, attribute, subject)
                for name, attribute in counterpart.arguments.items()
            }
            tensors = {part: getattr(module, name) for part, name in counterpart.arrays.items()}
            if not arguments.get("bias", True):
                del tensors["bias"]
            elif any(tensor is None for tensor in tensors.values()):
                raise ValueError(f"{subject} is supported only with bias=True.")
            return layer_class(**arguments), tensors
    if module_class is nn.Softmax and module.dim in (1, None):  # also the last axis of a matrix
        return "softmax", {}
    for name, (activation_class, arguments) in ACTIVATION_COUNTERPARTS.items():
        has_arguments = all(getattr(module, key, None) == value for key, value in arguments.items())
        if activation_class is module_class and has_arguments:
            return name, {}
    raise ValueError(f"{subject} is not supported with these arguments.")


def _read_argument(module: Any, attribute: str, subject: str) -> Any:
    value = getattr(module, attribute)
    if attribute == "bias":
        return value is not None
    if value is None or (isinstance(value, tuple) and len(value) != 1):
        raise ValueError(f"{subject} is not supported with {attribute}={value}.")
    return value[0] if isinstance(value, tuple) else value
