"""Converts a network's layers, loss and penalties to and from JSON.

A layer's keys come from its `get_config`, so they are part of the file format.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from hadamard.equations.activations import ACTIVATIONS, MEAN_AND_STD, LeakyReLU, get_omega
from hadamard.equations.layer import Layer
from hadamard.equations.layers import BUILT_IN_LAYERS, Sine, is_user_defined
from hadamard.equations.losses import Quantile
from hadamard.equations.model import Model
from hadamard.model.config import ModelConfig, resolve_activation
from hadamard.model.constraints import get_scalar_key
from hadamard.model.user_functions import restore_functions
from hadamard.storage.custom_objects import CustomObjects, Json


class Architecture(NamedTuple):
    model_config: ModelConfig
    model: Model | None  # None until the network's widths are known


def write_architecture(
    model_config: ModelConfig, model: Model | None, custom: CustomObjects
) -> Json:
    """Return the "architecture" entry. `model` is None until the network's widths are known."""
    layers = hidden = None
    output, init, standardize = model_config.output, model_config.init, model_config.standardize
    if model:
        model = restore_functions(model)
        layers = [_write_layer(layer, custom) for layer in model.configured_layers]
        output = model.output
        if model.input_scaling or callable(init):  # `standardize=None` has been resolved
            standardize = model.input_scaling is not None
        if callable(init):  # the parameters are initialized, so the function is no longer needed
            init = "auto"
    # Without a hidden layer the activation is never used, and need not be passed again.
    if model_config.is_width_list and (model is None or len(model.dense_layers) > 1):
        hidden = {
            "activation": _write_activation(model_config.activation, custom),
            "batch_norm": bool(model_config.batch_norm),
            "residual": bool(model_config.residual),
            "dropout": float(model_config.dropout),
        }
        if model_config.layer_norm:
            hidden["layer_norm"] = True
    loss_entry = None
    if model_config.loss is not None:
        loss = model_config.resolve_loss()
        loss_entry = custom.write_reference(loss) if loss.is_user_defined else {"kind": loss.name}
        if isinstance(loss, Quantile):
            loss_entry["levels"] = list(loss.parameters.values())
    scalars = {"scalars": model.scalar_keys} if model and model.scalar_keys else {}
    return scalars | {
        "layers": layers,
        "hidden": hidden,
        "output": None if output is None else _write_activation(output, custom),
        "loss": loss_entry,
        "init": custom.write_reference(init) if callable(init) else {"kind": init},
        "standardize": None if standardize is None else bool(standardize),
        "l1": float(model_config.l1),
        "l2": float(model_config.l2),
    }


def read_architecture(entry: Json, custom: CustomObjects) -> Architecture:
    layers = None
    if entry["layers"] is not None:
        layers = tuple(_read_layer(layer_entry, custom) for layer_entry in entry["layers"])
        if layers[-1].get_activation():  # it would be taken for the output activation
            layers = (*layers, _read_argument(entry["output"], "activation", custom))
    hidden = entry["hidden"]
    model_config = ModelConfig(
        layers=layers,
        activation="relu",
        loss=_read_argument(entry["loss"], "loss", custom),
        output=_read_argument(entry["output"], "activation", custom),
        init=_read_argument(entry["init"], "init function", custom),
        batch_norm=False,
        residual=False,
        dropout=0.0,
        standardize=entry["standardize"],
        l1=entry["l1"],
        l2=entry["l2"],
    )
    # `layers` determines the model. `hidden` only restores the arguments that the user passed.
    model = None if layers is None else model_config.build_model()
    if model and "scalars" in entry:
        model = replace(model, scalar_keys=_read_scalar_keys(entry["scalars"]))
    if hidden is not None:
        widths = None
        if model:
            widths = (model.inputs, *(layer.outputs for layer in model.dense_layers))
        model_config = replace(
            model_config,
            layers=widths,
            activation=_read_argument(hidden["activation"], "activation", custom),
            batch_norm=hidden["batch_norm"],
            layer_norm=hidden.get("layer_norm", False),
            residual=hidden["residual"],
            dropout=hidden["dropout"],
        )
    if model is None:
        model_config.build_model()  # validates the arguments
    return Architecture(model_config, model)


def _read_scalar_keys(keys: Json) -> tuple[str, ...]:
    names = [key.partition(".")[2] for key in keys]
    if not all(map(str.isidentifier, names)) or keys != list(map(get_scalar_key, names)):
        raise ValueError('architecture.scalars must list keys such as "constraint.nu".')
    return tuple(keys)


def _write_layer(layer: Layer, custom: CustomObjects) -> Json:
    config = layer.get_config()
    if is_user_defined(layer):
        return {"name": layer.name, **custom.write_instance(layer, config)}
    if "layers" in config:
        config["layers"] = [_write_layer(sublayer, custom) for sublayer in config["layers"]]
    if "function" in config:
        config["function"] = _write_activation(config["function"], custom)
    return {"name": layer.name, "kind": layer.get_name_prefix(), **config}


def _read_layer(entry: Json, custom: CustomObjects) -> Layer:
    if entry["kind"] == "custom":
        cls, config = custom.read_instance(Layer.custom_object_kind, entry)
        return cls.from_config(config)
    if entry["kind"] not in BUILT_IN_LAYERS:
        raise ValueError(
            f"The description has the unknown layer kind {entry['kind']!r}. "
            f"The valid kinds are {', '.join(BUILT_IN_LAYERS)} and custom."
        )
    config = {key: value for key, value in entry.items() if key not in ("kind", "name")}
    if "layers" in config:
        config["layers"] = [_read_layer(sublayer, custom) for sublayer in config["layers"]]
    if "function" in config:
        activation = _read_argument(config["function"], "activation", custom)
        config["function"] = resolve_activation(activation)
    return BUILT_IN_LAYERS[entry["kind"]].from_config(config)


def _write_activation(activation_argument: object, custom: CustomObjects) -> Json:
    activation = resolve_activation(activation_argument)
    if type(activation) is LeakyReLU:
        return {"kind": "leaky_relu", "slope": activation.slope}
    if omega := get_omega(activation):
        return {"kind": activation.name, "omega": omega}
    # Compare by value, because a user-defined activation may also be called "relu".
    if activation in (ACTIVATIONS.get(activation.name), MEAN_AND_STD):
        return {"kind": activation.name}
    return custom.write_reference(activation)


def _read_argument(entry: Json, role: str, custom: CustomObjects) -> Any:
    """Return the `Network` argument for the entry of an activation, a loss or an initializer."""
    if entry is None:
        return None
    if entry["kind"] == "custom":
        return custom.read_reference(role, entry)
    if entry["kind"] == "leaky_relu":
        return LeakyReLU(entry["slope"])
    if entry["kind"] == "scaled_sine":
        return Sine(entry["omega"])
    if entry["kind"] == "quantile":
        return Quantile(entry["levels"])
    return entry["kind"]
