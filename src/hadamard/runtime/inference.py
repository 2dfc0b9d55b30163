"""Evaluates a network's loss and derivatives, without changing it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import Result
from hadamard.equations.layer import Backward
from hadamard.equations.layer_sequences import find_predecessors
from hadamard.equations.queries import (
    Gradients,
    JacobianRows,
    LayerActivations,
    TotalLoss,
    VectorJacobianProduct,
)
from hadamard.equations.term_model import PartialDerivative
from hadamard.inputs.arrays import (
    check_finite,
    convert_to_array,
    convert_to_namespace,
    copy_to_host,
    get_namespace,
)
from hadamard.inputs.data import (
    center_data,
    check_dense,
    prepare_evaluation_data,
    prepare_inference_data,
    validate_optional_data,
)
from hadamard.inputs.loader import DataLoader
from hadamard.model.constraints import Constraint
from hadamard.model.differentiability import validate_derivative
from hadamard.program import Array, Arrays, Field
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.executor import (
    compile_query,
    compute_row_outputs,
    compute_rows_and_totals,
    iter_results,
    sum_totals,
)
from hadamard.runtime.loss_terms import LossTerms, add_scalars, validate_constraints
from hadamard.runtime.prediction import convert_to_dense, predict, resolve_output_layer
from hadamard.runtime.updates import trace_loss_for_targets
from hadamard.utils.indexing import ceil_div

# The number of outputs that share a forward pass in `jacobian`. More would take longer to compile.
_MAX_JACOBIAN_OUTPUTS = 8
_NETWORK_INPUT = ""  # the name that stands for the predecessor of the first layer


class LayerValues(NamedTuple):
    """The forward and backward values of one dense layer, as `Network.backpropagate` returns them.

    The arrays are in the array library of `x`, and have one row for each sample.

    Attributes
    ----------
    name : str
        The layer's name, such as `"dense1"`.
    z : array of shape (rows, width)
        The pre-activation: the output of the dense layer itself, before any batch norm.
    a : array of shape (rows, width)
        The output of the activation function that follows the layer, or `z` if there is none.
    delta : array of shape (rows, width)
        The gradient of each row's loss with respect to `z`. It is not divided by the row count.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([2, 3, 1], seed=0)
    >>> hidden, output = net.backpropagate([[0.5, 1.0]], [2.0])
    >>> hidden.name, hidden.delta.shape
    ('dense1', (1, 3))
    """

    name: str
    z: Array
    a: Array
    delta: Array


def compute_loss(
    engine: Engine,
    x: Any,
    y: Any,
    constraints: Any = None,
    jacobian: Any = None,
    *,
    includes_penalty: bool = True,
) -> float:
    train_state, loader = _load_data(engine, x, y, constraints, jacobian)
    query = compile_query(engine, train_state.spec, loader, TotalLoss)
    results = iter_results(query, train_state, loader)
    return compute_mean_loss(results, loader.row_count, includes_penalty=includes_penalty)


def compute_mean_loss(
    results: Iterable[Result], row_count: int, *, includes_penalty: bool = True
) -> float:
    """Return the mean loss plus the penalty, from the `results` of a `TotalLoss` query."""
    total = penalty = 0.0
    for result in results:
        total += float(result.totals["loss"].sum(dtype=np.float64))
        penalty = float(result.totals.get("penalty", [0])[0])
    return total / row_count + (penalty if includes_penalty else 0.0)


def backpropagate(engine: Engine, x: Any, y: Any) -> list[LayerValues]:
    train_state, loader = _load_data(engine, x, y)
    model = train_state.spec.model
    dense_names = tuple(layer.name for layer in model.dense_layers)
    activation_names = tuple(resolve_output_layer(model, name) for name in dense_names)
    results = _compute_layer_values(
        engine, train_state, loader, dense_names + activation_names, dense_names
    )
    arrays = {key: convert_to_namespace(x, array, engine.backend) for key, array in results.items()}
    return [
        LayerValues(
            name=name,
            z=arrays[f"{name}.output"],
            a=arrays[f"{activation_name}.output"],
            delta=arrays[f"{name}.output_gradient"],
        )
        for name, activation_name in zip(dense_names, activation_names, strict=True)
    ]


def _compute_layer_values(
    engine: Engine,
    train_state: TrainState,
    loader: DataLoader,
    output_layers: tuple[str, ...],
    gradient_layers: tuple[str, ...],
) -> Arrays:
    spec = train_state.spec
    query = compile_query(engine, spec, loader, LayerActivations, output_layers, gradient_layers)
    return compute_row_outputs(query, train_state, loader)


def compute_gradients(
    engine: Engine,
    x: Any,
    y: Any,
    constraints: Any = None,
    jacobian: Any = None,
    *,
    per_sample: bool = False,
) -> dict[str, Array]:
    x = convert_to_dense(x) if per_sample else x
    train_state, loader = _load_data(engine, x, y, constraints, jacobian)
    if per_sample and loader.terms:
        raise ValueError("per_sample=True cannot be combined with constraints or jacobian.")
    model = train_state.spec.model
    if not model.get_trainable_parameters(train_state.spec.frozen):
        return {}
    if per_sample:
        gradients = _compute_per_sample_gradients(engine, train_state, loader)
    else:
        gradients = _compute_mean_gradients(engine, train_state, loader)
    if not model.penalty:
        return gradients
    return model.add_penalty_gradients(np, engine.fetch_values(train_state, gradients), gradients)


def _compute_mean_gradients(
    engine: Engine, train_state: TrainState, loader: DataLoader
) -> dict[str, Array]:
    spec = train_state.spec
    scalars = (Field("reduction_scale", (), engine.dtype),)
    query = compile_query(engine, spec, loader, Gradients, spec.frozen, scalars=scalars)
    sums = sum_totals(iter_results(query, train_state, loader, None, 1 / loader.row_count))
    names = spec.model.get_trainable_parameters(spec.frozen)
    return {name: np.asarray(sums[name], engine.dtype) for name in names}


def _compute_per_sample_gradients(
    engine: Engine, train_state: TrainState, loader: DataLoader
) -> dict[str, Array]:
    model, frozen_names = train_state.spec.model, train_state.spec.frozen
    layers = model.select_trainable_layers(frozen_names)
    predecessors = find_predecessors(model.layers, _NETWORK_INPUT)
    names = tuple(layer.name for layer in layers)
    input_names = tuple(
        predecessors[name] for name in names if predecessors[name] != _NETWORK_INPUT
    )
    results = _compute_layer_values(engine, train_state, loader, input_names, names)
    arrays = {key: engine.backend.to_numpy(array) for key, array in results.items()}
    x = copy_to_host(loader.data["x"], engine.backend)
    arrays[f"{_NETWORK_INPUT}.output"] = np.asarray(x, engine.dtype)
    values = engine.fetch_values(train_state, model.shapes)
    gradients: dict[str, Array] = {}
    for layer in layers:
        layer_input = arrays[f"{predecessors[layer.name]}.output"]
        output_gradient = arrays[f"{layer.name}.output_gradient"]
        gradients |= layer.compute_per_sample_gradients(values, layer_input, output_gradient)
    for key in model.scalar_keys:
        if key not in frozen_names:
            gradients[key] = np.zeros(loader.row_count, engine.dtype)
    return gradients


def compute_directional_derivative(
    engine: Engine, x: Any, y: Any, direction: Mapping[str, Any]
) -> float:
    if not isinstance(direction, Mapping):
        raise TypeError(
            "direction must be a dict of arrays with the keys of net.gradients, "
            f"not a {type(direction).__name__}."
        )
    gradients = compute_gradients(engine, x, y)
    components = _validate_direction(engine, direction, gradients)
    max_magnitude = max((np.abs(array).max() for array in components.values()), default=0)
    if not max_magnitude:
        raise ValueError(
            "direction is zero, so it cannot be scaled to unit length. Pass a nonzero direction."
        )
    # Scale first, so that no square overflows.
    components = {name: array / max_magnitude for name, array in components.items()}
    # Avoid `vdot`: BLAS threads keep spinning after it, and would take cores from the next call.
    norm = math.sqrt(sum(np.sum(array * array) for array in components.values()))
    dot_product = sum(np.sum(gradients[name] * array) for name, array in components.items())
    return float(dot_product) / norm


def _validate_direction(engine: Engine, direction: Mapping[str, Any], gradients: Arrays) -> Arrays:
    """Return `direction` as float64 NumPy arrays, each with the shape of its gradient."""
    components = {}
    for name, value in direction.items():
        if name not in gradients:
            raise ValueError(
                f"direction has the key {name!r}, which is not a trained parameter. "
                f"Choose from {', '.join(gradients)}."
            )
        argument = f"direction[{name!r}]"
        array = copy_to_host(convert_to_array(value, argument, engine.backend), engine.backend)
        array = np.asarray(array, "float64")
        expected_shape = gradients[name].shape
        if array.shape != expected_shape:
            raise ValueError(f"{argument} must have shape {expected_shape}, not {array.shape}.")
        check_finite(array, argument, "float64")
        components[name] = array
    return components


def compute_jacobian(engine: Engine, x: Any) -> Array:
    train_state = engine.require_state()
    spec = train_state.spec
    data = prepare_inference_data(engine.backend, spec, x)
    loader = DataLoader(engine.backend, data, engine.dtype)
    output_count = spec.model.outputs
    group_count = ceil_div(output_count, _MAX_JACOBIAN_OUTPUTS)
    group_size = ceil_div(output_count, group_count)
    scalars = (Field("first_output", (), "uint32"),)
    query = compile_query(engine, spec, loader, JacobianRows, group_size, scalars=scalars)
    derivatives = []
    for first_output in range(0, output_count, group_size):
        results = compute_row_outputs(query, train_state, loader, first_output)
        for offset in range(min(group_size, output_count - first_output)):
            derivatives.append(results[f"derivatives{offset}"])
    jacobian = get_namespace(derivatives[0]).stack(derivatives, axis=1)
    return convert_to_namespace(x, jacobian, engine.backend)


def compute_vjp(engine: Engine, x: Any, output_gradient: Any) -> Backward:
    train_state, backend = engine.require_state(), engine.backend
    spec = train_state.spec
    if type(x) is not np.ndarray:
        check_dense(x, "vjp")
    data = prepare_inference_data(backend, spec, x)
    gradient = convert_to_array(output_gradient, "output_gradient", backend)
    shape = row_count, output_count = data["x"].shape[0], spec.model.outputs
    if gradient.shape != shape:
        if gradient.shape != (row_count * output_count,) or 1 not in shape:
            raise ValueError(
                f"output_gradient must have shape {shape}, not {tuple(gradient.shape)}."
            )
        gradient = get_namespace(gradient).reshape(gradient, shape)
    check_finite(gradient, "output_gradient", engine.dtype)
    data["output_gradient"] = gradient
    loader = DataLoader(backend, data, engine.dtype)
    query = compile_query(engine, spec, loader, VectorJacobianProduct, spec.frozen)
    rows, gradients = compute_rows_and_totals(query, train_state, loader, engine.dtype)
    for key in spec.model.scalar_keys:
        if key not in spec.frozen:
            gradients[key] = np.zeros((), engine.dtype)
    return Backward(convert_to_namespace(x, rows["input_gradient"], backend), gradients)


def compute_derivative(engine: Engine, x: Any, inputs: Sequence[int]) -> Array:
    train_state = engine.require_state()
    spec = train_state.spec
    check_dense(x, "derivative")
    index = validate_derivative(spec.model, inputs)
    if not index:
        return predict(engine, x)
    data = prepare_inference_data(engine.backend, spec, x)
    loader = DataLoader(engine.backend, data, engine.dtype, is_read_once=True)
    query = compile_query(engine, spec, loader, PartialDerivative, index)
    derivative = compute_row_outputs(query, train_state, loader)["derivative"]
    return convert_to_namespace(x, derivative, engine.backend)


def _load_terms(
    engine: Engine, x: Any, y: Any, constraints: Sequence[Constraint], jacobian: Any
) -> tuple[TrainState, DataLoader]:
    """Return a state that is not committed, because it may have new scalars, and the table."""
    train_state = add_scalars(engine, engine.require_state(), constraints)
    data = validate_optional_data(engine.backend, train_state.spec, x, y)
    train_state = trace_loss_for_targets(engine, train_state, data)
    spec = train_state.spec
    terms = LossTerms(engine, spec, data, constraints, jacobian, is_training=False)
    row_indices = range(data["x"].shape[0] if data else 0)
    data = center_data(engine.backend, spec, data)
    return train_state, terms.create_table(spec, data, row_indices, train_state.epochs).loader


def _load_data(
    engine: Engine, x: Any, y: Any, constraints: Any = None, jacobian: Any = None
) -> tuple[TrainState, DataLoader]:
    constraints = validate_constraints(constraints)
    if constraints or jacobian is not None:
        return _load_terms(engine, x, y, constraints, jacobian)
    data = prepare_evaluation_data(engine.backend, engine.require_state().spec, x, y)
    train_state = trace_loss_for_targets(engine, engine.require_state(), data)
    engine.commit(train_state)
    return train_state, DataLoader(engine.backend, data, engine.dtype, is_read_once=True)
