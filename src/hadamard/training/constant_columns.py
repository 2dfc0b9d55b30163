"""Keeps a column that is constant in training from affecting predictions, until it varies."""

from itertools import takewhile

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.layers import is_user_defined
from hadamard.equations.model import Model
from hadamard.inputs.data import BatchFields
from hadamard.model.initialization import initialize_parameters
from hadamard.program import Array, Arrays
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training.statistics import compute_statistics

# A skip connection has no weight to zero, so an input that reaches one is divided by this instead.
_MASKING_STD = 2.0**100
_MEAN_KEY, _STD_KEY = "input_scaling.mean", "input_scaling.deviation"


def neutralize_columns(
    engine: Engine, train_state: TrainState, field: str, std: Array
) -> dict[str, Array]:
    """Return the new arrays that disable the columns of `field` whose `std` is 0.

    Weights that are frozen or were assigned by the user are not changed.
    """
    spec, model = train_state.spec, train_state.spec.model
    values = engine.fetch_values(train_state, model.get_trainable_parameters(spec.frozen))
    if not spec.has_initial_weights:
        initial_values = initialize_parameters(
            model, engine.model_config.init, engine.seed, engine.dtype
        )
        values = {
            name: value
            for name, value in values.items()
            if np.array_equal(value, initial_values[name])
        }
    if field == "y":
        return _zero_output_weights(model, values, std == 0)
    if not _needs_masking(model):
        return _zero_input_weights(model, values, std == 0)
    if model.dense_layers[0].key("weight") not in values:
        return {}
    return {_STD_KEY: np.where(std == 0, _MASKING_STD, std)}


def unmask_columns(
    engine: Engine, train_state: TrainState, data: BatchFields, row_indices: RowIndices
) -> TrainState:
    """Return `train_state` with each masked input restored if it has a new value in `data`."""
    spec = train_state.spec
    if unmask_columns not in spec.cache:
        spec.cache[unmask_columns] = _needs_masking(spec.model)
    if not spec.cache[unmask_columns]:
        return train_state
    values = engine.fetch_values(train_state, [_MEAN_KEY, _STD_KEY])
    is_masked = values[_STD_KEY] == _MASKING_STD
    if not is_masked.any():
        spec.cache[unmask_columns] = False
        return train_state
    mean, std = compute_statistics(data["x"], row_indices, engine.dtype, engine.backend)
    is_varying = is_masked & ((std > 0) | (mean.astype(engine.dtype) != values[_MEAN_KEY]))
    if not is_varying.any():
        return train_state
    return engine.update_state(
        train_state, spec, {_STD_KEY: np.where(is_varying, 1, values[_STD_KEY])}
    )


def _needs_masking(model: Model) -> bool:
    """Return whether an input may have an effect other than through its own dense weights."""
    layers = takewhile(lambda layer: layer is not model.dense_layers[0], model.configured_layers)
    return not all(layer.is_columnwise and not is_user_defined(layer) for layer in layers)


def _zero_input_weights(model: Model, values: Arrays, is_constant: Array) -> BatchFields:
    """Zero the weights of constant inputs. Their gradient is 0 until the input varies."""
    name = model.dense_layers[0].key("weight")
    if name not in values:  # it is frozen, or was assigned by the user
        return {}
    changes = {name: np.where(is_constant, 0, values[name])}
    if is_constant.all():
        # Every pre-activation would be 0, where ReLU has no gradient, so make the bias positive.
        names = list(model.shapes)
        later_names = names[names.index(name) :]
        bias_name = next((key for key in later_names if key.endswith((".bias", ".shift"))), "")
        has_matching_bias = np.shape(values.get(bias_name, 0)) == values[name].shape[:1]
        if len(model.dense_layers) > 1 and has_matching_bias:
            changes[bias_name] = np.abs(values[name]).max(axis=1)
    return changes


def _zero_output_weights(model: Model, values: Arrays, is_constant: Array) -> BatchFields:
    """Zero the weights of constant targets, so that each output equals its target's mean."""
    if model.dense_layers[-1].outputs != model.outputs:  # a user-defined layer follows it
        return {}
    is_constant = np.tile(is_constant, len(model.output_units))
    names = values.keys() & model.dense_layers[-1].parameter_shapes()
    return {name: np.where(is_constant, 0, values[name].T).T for name in names}
