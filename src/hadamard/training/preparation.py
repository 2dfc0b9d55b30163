"""Prepares the state and data for `fit` and `step`. No function here modifies an engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.configurable import check_dataclass
from hadamard.equations.moving_average import get_raw_key
from hadamard.equations.optimizer import Optimizer, replace_lr
from hadamard.equations.optimizer_registry import BUILT_IN_OPTIMIZERS
from hadamard.equations.optimizers import Adam
from hadamard.equations.schedules import Schedule
from hadamard.equations.training_step import get_state_key
from hadamard.inputs.arrays import check_finite
from hadamard.inputs.data import (
    BatchFields,
    center_data,
    validate_optional_data,
    validate_training_data,
)
from hadamard.inputs.features import (
    get_column_labels,
    has_default_labels,
    is_positional,
    validate_features,
)
from hadamard.inputs.loader import DataLoader, convert_to_index
from hadamard.inputs.row_history import hash_rows
from hadamard.inputs.targets import (
    are_class_targets,
    convert_targets,
    extract_classes,
    infer_output_count,
)
from hadamard.inputs.weights import ClassWeight, compute_row_weights
from hadamard.program import Array
from hadamard.runtime.engine import Engine, MovingAverage, StateSpec, TrainState
from hadamard.runtime.updates import replace_offsets, trace_loss_for_targets
from hadamard.training.centering import choose_centering_offsets, choose_shared_offsets
from hadamard.training.compiled_step import raise_missing_schedule
from hadamard.utils.indexing import iter_blocks

_MIN_CAPACITY = 256


class PreparedFit(NamedTuple):
    train_states: list[TrainState]
    loader: DataLoader  # of the data, with the offsets subtracted
    compute_row_hashes: Callable[[], Array]


def prepare_data(
    engine: Engine, x: Any, y: Any, has_terms: bool = False
) -> tuple[TrainState, BatchFields]:
    """Return the network's state, with its widths and column names set, and the validated data.

    With `has_terms`, the loss has other terms, so `y` or both arrays may be None.
    """
    if has_terms and y is None:
        named_state = record_columns(engine.require_state(), x)
        return named_state, validate_optional_data(engine.backend, named_state.spec, x, y)
    train_state = engine.train_state
    if train_state is None:
        dtype, backend = engine.dtype, engine.backend
        row_count, input_count = validate_features(x, None, None, dtype, backend).shape
        output_count = infer_output_count(
            convert_targets(y, row_count, dtype, backend), engine.model_config
        )
        model = engine.model_config.build_model(input_count, output_count)
        train_state = engine.create_initial_state(model)
    data = validate_training_data(engine.backend, train_state.spec, x, y)
    if type(x) is not np.ndarray or type(y) is not np.ndarray:
        train_state = record_columns(train_state, x, y)
    return train_state, data


def prepare_fit(
    engines: Sequence[Engine],
    train_states: Sequence[TrainState],
    data: BatchFields,
    rows_by_network: Sequence[RowIndices],
) -> PreparedFit:
    """Return the initial state of each network in a fit, and the loader that they share.

    The networks have one architecture. Its user-defined functions are traced again.
    """
    engine, model = engines[0], train_states[0].spec.model
    target_width = data["y"].shape[1] if "y" in data else None
    traced_model = engine.trace_model(model, target_width)
    has_class_targets = are_class_targets(data, model)
    offsets = choose_shared_offsets(engines, train_states, data, rows_by_network)

    prepared_states = []
    for engine, train_state in zip(engines, train_states, strict=True):
        spec = train_state.spec
        if spec.optimizer and type(spec.optimizer) not in BUILT_IN_OPTIMIZERS.values():
            spec = replace(spec)  # with an empty cache, so that the optimizer is traced again
        if traced_model is not model and traced_model != spec.model:
            spec = replace(spec, model=traced_model)
        if spec.has_class_targets != has_class_targets:
            spec = replace(spec, has_class_targets=has_class_targets)
        prepared_states.append(replace_offsets(engine, train_state._replace(spec=spec), offsets))
    backend, dtype = engines[0].backend, engines[0].dtype
    loader = DataLoader(backend, center_data(backend, prepared_states[0].spec, data), dtype)
    compute_row_hashes = partial(hash_rows, data, offsets, model.outputs, dtype, backend)
    return PreparedFit(prepared_states, loader, compute_row_hashes)


def prepare_step(
    engine: Engine, train_state: TrainState, data: BatchFields
) -> tuple[TrainState, BatchFields]:
    """Return the initial state of a single step, and `data` with the offsets subtracted."""
    spec = train_state.spec
    # A regression network remains one, even if a batch's targets are all 0 or 1.
    if spec.has_class_targets != ("labels" in data):
        has_class_targets = are_class_targets(data, spec.model)
        if has_class_targets != spec.has_class_targets:
            train_state = train_state._replace(
                spec=replace(spec, has_class_targets=has_class_targets)
            )
    if spec.model.loss.is_user_defined:
        train_state = trace_loss_for_targets(engine, train_state, data)
    if not spec.is_scaling_fitted and spec.model.input_scaling:
        train_state = choose_centering_offsets(engine, train_state, data)
    if train_state.spec.offsets:
        data = center_data(engine.backend, train_state.spec, data)
    return train_state, data


def record_columns(train_state: TrainState, x: Any, y: Any = None) -> TrainState:
    """Return `train_state` with the column labels of `x` and `y`, unless it already has labels."""
    spec = train_state.spec
    if type(x) is not np.ndarray and (names := get_column_labels(x)):
        # Column names replace default integer labels, which are matched by position.
        replaces_numbering = spec.columns and is_positional(names, spec.columns)
        if not spec.columns or (replaces_numbering and not has_default_labels(names)):
            spec = replace(spec, columns=names)
    if type(y) is not np.ndarray and not spec.target_columns:
        names = get_column_labels(y, "y")
        if names and len(names) > 1:
            spec = replace(spec, target_columns=names)
    return train_state if spec is train_state.spec else train_state._replace(spec=spec)


def apply_optimizer(
    engine: Engine, train_state: TrainState, optimizer: Optimizer | None
) -> TrainState:
    """Return `train_state` with `optimizer`. None selects the previous optimizer, or else Adam.

    The optimizer state is kept if the type of optimizer is unchanged, and is reset otherwise.
    """
    spec, previous = train_state.spec, train_state.spec.optimizer
    is_unchanged = optimizer is None or optimizer is previous or optimizer == previous
    if previous is not None and is_unchanged:
        if previous.lr is raise_missing_schedule:
            raise_missing_schedule(train_state.steps)  # before the engine is modified
        return train_state
    optimizer = Adam() if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer such as hd.Adam(1e-3), not {optimizer!r}.")
    check_dataclass(replace_lr(optimizer, 0.0))
    if optimizer.maximize and spec.model.penalty:
        raise ValueError("maximize=True would also maximize the penalties. Set l1 and l2 to 0.")
    continues_schedule = previous and previous.lr == optimizer.lr
    schedule_start = spec.schedule_start if continues_schedule else train_state.steps
    new_spec = replace(spec, optimizer=optimizer, schedule_start=schedule_start)
    if type(optimizer) is type(previous):
        if new_spec.shapes == spec.shapes:
            return train_state._replace(spec=new_spec)
        if optimizer.has_independent_state:
            return engine.update_state(train_state, new_spec)
    layer_names = spec.model.get_trainable_parameters(spec.frozen).values()
    new_spec = replace(new_spec, update_offsets=dict.fromkeys(layer_names, train_state.steps))
    other_shapes = replace(spec, optimizer=None).shapes
    initial_state = {
        key: np.zeros(shape, engine.dtype)
        for key, shape in new_spec.shapes.items()
        if key not in other_shapes
    }
    for key in spec.model.get_trainable_parameters():
        for name, array in optimizer.initialize_state(spec.model.shapes[key]).items():
            initial_state[get_state_key(key, name)] = array
    return engine.update_state(train_state, new_spec, initial_state)


def apply_average(engine: Engine, train_state: TrainState, decay: float | None) -> TrainState:
    """Return `train_state` with the `ema` argument. Another decay restarts from the raw arrays."""
    spec = train_state.spec
    if decay is None or decay == (spec.average.decay if spec.average else 0):
        return train_state
    keys = {key: get_raw_key(key) if spec.average else key for key in spec.model.trained_keys}
    values = engine.fetch_values(train_state, keys.values())
    spec = replace(spec, average=MovingAverage(decay, train_state.steps) if decay else None)
    return engine.update_state(train_state, spec, {key: values[raw] for key, raw in keys.items()})


def start_schedule(train_state: TrainState, step_count: int) -> TrainState:
    """Return `train_state`, with a schedule that has no length set to span `step_count` steps."""
    spec = train_state.spec
    assert spec.optimizer
    lr = spec.optimizer.lr
    if not (isinstance(lr, Schedule) and lr.spans_fit):
        check_schedule(train_state)
        return train_state
    optimizer = replace_lr(spec.optimizer, lr.resolve_length(step_count))
    spec = replace(spec, optimizer=optimizer, schedule_start=train_state.steps)
    return train_state._replace(spec=spec)


def check_schedule(train_state: TrainState) -> None:
    spec = train_state.spec
    if spec.optimizer and train_state.steps >= spec.lr_schedule_end_step:
        raise ValueError(
            f"The schedule {spec.optimizer.lr} has finished at a learning rate of 0, so no weight "
            "would change. Pass optimizer= with another learning rate or a longer schedule. "
            "hd.Cosine(lr), without steps, restarts in each fit and spans it."
        )


def check_batch_size(spec: StateSpec, batch_size: int) -> None:
    if batch_size < spec.min_batch_size:
        raise ValueError(
            "Batch norm cannot train on batches of one row, which have no variance. "
            "Use at least 2 rows and batch_size >= 2, or freeze the batch norm layers."
        )


def get_row_classes(engine: Engine, spec: StateSpec, data: BatchFields) -> Array | None:
    field = "labels" if "labels" in data else "y"
    if field not in data:
        return None
    return extract_classes(field, data[field], spec.model, engine.backend)


def compute_weights(
    engine: Engine,
    spec: StateSpec,
    loader: DataLoader,
    row_indices: RowIndices,
    sample_weight: Any,
    class_weight: ClassWeight,
) -> Array:
    """Return the product of each row's sample and class weights, in float64."""
    is_selected = np.zeros(loader.row_count, bool)
    is_selected[convert_to_index(row_indices)] = True
    classes = None if class_weight is None else get_row_classes(engine, spec, loader.data)
    class_count = max(spec.model.outputs, 2)
    return compute_row_weights(
        sample_weight, class_weight, classes, class_count, is_selected, engine.dtype, engine.backend
    )


def apply_weights(
    engine: Engine,
    spec: StateSpec,
    loader: DataLoader,
    row_indices: RowIndices,
    sample_weight: Any,
    class_weight: ClassWeight,
    *,
    normalize: bool,
) -> DataLoader:
    """Return `loader` with each row weighted by the product of its sample and class weights.

    `normalize` scales the weights to a mean of 1 over `row_indices`.
    """
    dtype = engine.dtype
    weights = compute_weights(engine, spec, loader, row_indices, sample_weight, class_weight)
    if normalize:
        weights /= weights.max()  # so that the sum cannot overflow
        block_sums = (
            weights[convert_to_index(row_indices[block])].sum()
            for block in iter_blocks(len(row_indices))
        )
        weights /= sum(block_sums) / len(row_indices)
    else:
        check_finite(weights, "The product of the weights", dtype)
    weights = weights.astype(dtype, copy=False)
    return loader.copy_with_weights(weights)


@lru_cache(maxsize=256)  # a cache hit is not a Python call, which matters to `step`
def choose_capacity(row_count: int) -> int:
    """Round `row_count` up to a power of two, so that similar batch sizes share a compiled step."""
    if row_count <= _MIN_CAPACITY:
        return _MIN_CAPACITY
    return 1 << (row_count - 1).bit_length()
