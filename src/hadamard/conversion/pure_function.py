"""Implements `Network.as_function`."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, is_jax_namespace, is_torch_namespace

from hadamard.equations.model import INPUT_SCALING, Model
from hadamard.program import Array, Arrays, Namespace


@dataclass(frozen=True)
class PureFunction:
    """`function(parameters, x)` computes `predict` in the array library of its arguments."""

    model: Model

    def __call__(self, parameters: Arrays, x: Array) -> Array:
        model = self.model
        if missing_keys := model.layer_shapes.keys() - parameters.keys():
            raise ValueError(f"parameters lacks {min(missing_keys)!r}. Start from net.parameters.")
        arrays = [x, *(parameters[key] for key in model.layer_shapes)]
        library_arrays = [array for array in arrays if not isinstance(array, np.ndarray | list)]
        xp = array_namespace(*library_arrays or [np.empty(0)])
        device = getattr(library_arrays[0], "device", None) if is_torch_namespace(xp) else None
        x, *values = (
            xp.asarray(array, device=device, copy=True)
            if isinstance(array, np.ndarray | list)
            else array
            for array in arrays
        )
        if x.shape[-1:] != (model.inputs,):
            raise ValueError(f"x must have shape (..., {model.inputs}), not {tuple(x.shape)}.")
        state = dict(zip(model.layer_shapes, values, strict=True))
        rows = xp.reshape(x, (-1, model.inputs))
        dtype = state[model.dense_layers[0].key("weight")].dtype
        if model.input_scaling:  # the mean may be more precise than the weights
            mean_key = f"{INPUT_SCALING}.mean"
            rows, state[mean_key] = rows - state[mean_key], 0.0
        if is_torch_namespace(xp):  # which does not promote the operands of a product
            rows = xp.astype(rows, dtype, copy=False)
        with np.errstate(over="ignore"):  # a sigmoid's exponential may be infinite
            output = model.forward(_add_derivative_rules(xp, device), state, rows).output
        return xp.reshape(output, (*x.shape[:-1], model.outputs))


def _add_derivative_rules(xp: Namespace, device: object) -> Namespace:
    """Differentiating the operations of an activation such as GELU would give NaN in its tails."""
    if is_torch_namespace(xp):
        from hadamard.conversion.torch_namespace import TorchNamespace

        return TorchNamespace(device)
    if is_jax_namespace(xp):
        from hadamard.conversion.jax_namespace import JaxNamespace

        return JaxNamespace()
    return xp
