"""Converts a network to and from a JSON description and arrays, for both files and pickles."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import Options
from hadamard.equations.activations import ACTIVATIONS, get_omega
from hadamard.equations.layer_sequences import iter_layers
from hadamard.equations.layers import VERSION_1_LAYERS, Activate
from hadamard.equations.model import Model
from hadamard.equations.optimizer_registry import VERSION_1_OPTIMIZERS
from hadamard.equations.schedules import Schedule
from hadamard.inputs.arrays import check_finite
from hadamard.inputs.features import Labels, normalize_label
from hadamard.inputs.offsets import SCALING_LAYERS
from hadamard.inputs.options import validate_backend_options
from hadamard.inputs.row_history import RowHistory
from hadamard.model.config import ModelConfig
from hadamard.model.user_functions import get_target_width
from hadamard.program import Arrays, Namespace, Shape
from hadamard.runtime.engine import Engine, MovingAverage, StateSpec, TrainState
from hadamard.storage.architecture import read_architecture, write_architecture
from hadamard.storage.custom_objects import CustomObjects, Json
from hadamard.storage.optimizers import read_optimizer, write_optimizer
from hadamard.training.resuming import Snapshot
from hadamard.utils.validation import validate_float, validate_integer

VERSIONS = ("1", "2")
LAST_STATE_PREFIX = "last:"  # of the arrays that only the resumption of a fit reads
_ROW_HISTORY_KEYS = ("rows:training", "rows:validation")
_MAX_COUNT = 2**53  # counts must be exact in float64
_MAX_TARGET_WIDTH = 2**31


class SerializedNetwork(NamedTuple):
    version: str  # of the format
    description: str  # JSON
    arrays: Arrays


class Checkpoint(NamedTuple):
    """A validated network that has not yet been loaded onto a backend."""

    model_config: ModelConfig
    options: Options
    seed: int
    train_state: TrainState | None
    arrays: Arrays
    target_width: int | None  # the width of `y` for which a user-defined loss is traced

    def create_engine(self, backend_argument: str | Namespace, **overrides: Any) -> Engine:
        """Load the network onto a backend. `overrides` replaces fields of `options`."""
        options = validate_backend_options(**vars(self.options) | overrides)
        engine = Engine(self.model_config, backend_argument, options, self.seed)
        if self.train_state:
            spec = self.train_state.spec
            spec = replace(spec, model=engine.trace_model(spec.model, self.target_width))
            engine.restore_state(self.train_state._replace(spec=spec), self.arrays)
        return engine


def write_checkpoint(
    engine: Engine, custom: CustomObjects, snapshot: Snapshot | None = None
) -> SerializedNetwork:
    """Serialize `engine`, or its `snapshot`, in format version 1 if that can represent it.

    The user-defined objects that the description refers to are added to `custom`.
    """
    train_state = snapshot.train_state if snapshot else engine.train_state
    model = train_state.spec.model if train_state else None
    description: Json = {
        "architecture": write_architecture(engine.model_config, model, custom),
        "dtype": engine.dtype,
        "precision": engine.options.precision,
        "jit": engine.options.jit,
        "seed": str(engine.seed),  # many JSON parsers round integers above 2⁵³
        "run": _write_run(train_state, custom) if train_state else None,
    }
    version, arrays = "1", {}
    if train_state:
        names = train_state.spec.stored_shapes
        if snapshot:
            arrays = {name: snapshot.values[name] for name in names}
        else:
            arrays = engine.fetch_values(train_state, names)
        history = train_state.spec.row_history
        if history is not None and len(history.training):
            arrays.update(zip(_ROW_HISTORY_KEYS, history, strict=True))
        if "row_history" in description["run"]:
            version = "2"
    return SerializedNetwork(version, json.dumps(description, allow_nan=False), arrays)


def read_checkpoint(description: str, arrays: Arrays, custom: CustomObjects) -> Checkpoint:
    """Validate `description` and `arrays`. No size in `description` causes an allocation."""
    history = RowHistory(*(arrays[name] for name in _ROW_HISTORY_KEYS if name in arrays))
    if any(hashes.dtype != np.uint32 or hashes.ndim != 1 for hashes in history):
        raise ValueError(f"{' and '.join(_ROW_HISTORY_KEYS)} must be vectors of uint32 hashes.")
    other_names = (*_ROW_HISTORY_KEYS, LAST_STATE_PREFIX)
    arrays = {name: array for name, array in arrays.items() if not name.startswith(other_names)}
    try:
        entry = json.loads(description)
        model_config, model = read_architecture(entry["architecture"], custom)
        options = validate_backend_options(
            entry["dtype"], entry["precision"], entry["jit"], threads=None, devices=None
        )
        seed = validate_integer("seed", int(entry["seed"]), minimum=0)
        train_state = target_width = None
        if model:
            train_state = _read_run(entry["run"], model, options.dtype, history, custom)
            if entry["run"].get("target_width") is not None:
                target_width = _read_count(entry["run"], "target_width", _MAX_TARGET_WIDTH)
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"The network's description is not valid: {error!r}.") from error
    custom.check_unambiguous()
    _check_arrays(arrays, train_state.spec.shapes if train_state else {}, options.dtype)
    return Checkpoint(model_config, options, seed, train_state, arrays, target_width)


def _check_arrays(arrays: Arrays, shapes: Mapping[str, Shape], dtype: str) -> None:
    mismatched_names = shapes.keys() ^ arrays.keys()
    if mismatched_names:
        raise ValueError(
            f"The arrays do not match the description: {min(mismatched_names)} is missing or extra."
        )
    for name, array in arrays.items():
        if (array.shape, array.dtype.name) != (shapes[name], dtype):
            raise ValueError(
                f"{name} is {array.dtype} of shape {array.shape}, but the description needs "
                f"{dtype} of shape {shapes[name]}."
            )
        check_finite(array, name, dtype)


def check_version(version: object) -> None:
    if version not in VERSIONS:
        raise ValueError(
            f"This network is stored in format version {version!r}, but this release of hadamard "
            f"reads only up to version {VERSIONS[-1]}. Upgrade hadamard."
        )


def _write_run(train_state: TrainState, custom: CustomObjects) -> Json:
    spec, steps = train_state.spec, train_state.steps
    layer_names = dict.fromkeys(spec.model.get_trainable_parameters().values())
    update_offsets = {name: spec.update_offsets.get(name, 0) for name in layer_names}
    entry: Json = {
        "steps": steps,
        "epochs": train_state.epochs,
        "optimizer": write_optimizer(spec.optimizer, custom) if spec.optimizer else None,
        "schedule_start": spec.schedule_start,
        "updates": _convert_update_counts(update_offsets, spec.frozen, steps),
        "frozen": [name for name in layer_names if name in spec.frozen],
        "columns": spec.columns,
    }
    if spec.target_columns:
        entry["target_columns"] = spec.target_columns
    entry["scaling_fitted"] = spec.is_scaling_fitted
    version_2_entry = {
        "row_history": spec.row_history is not None,
        "offsets": {field: offset.tolist() for field, offset in spec.offsets.items()},
        "initial_weights": spec.has_initial_weights and not steps,
        "regression_targets": not spec.has_class_targets,
        "target_width": get_target_width(spec.model),
        "average": spec.average and spec.average._asdict(),
    }
    labels = (*(spec.columns or ()), *(spec.target_columns or ()))
    lr = spec.optimizer.lr if spec.optimizer else None
    fits_version_1 = (
        not any(version_2_entry.values())
        and (spec.optimizer is None or type(spec.optimizer) in VERSION_1_OPTIMIZERS.values())
        and not custom.has_classes
        and _is_version_1_model(spec.model)
        and all(isinstance(label, str) for label in labels)
        and not (isinstance(lr, Schedule) and lr.spans_fit)
    )
    return entry if fits_version_1 else entry | version_2_entry


def _is_version_1_model(model: Model) -> bool:
    layers = [*iter_layers(model.configured_layers), Activate(model.output)]
    has_new_keys = model.scalar_keys or model.loss.parameters or model.loss.output_units
    return not has_new_keys and all(
        type(layer) in VERSION_1_LAYERS
        and not get_omega(layer.get_activation())
        and layer.get_activation() != ACTIVATIONS["gelu_exact"]
        for layer in layers
    )


def _read_run(
    entry: Json, model: Model, dtype: str, history: RowHistory, custom: CustomObjects
) -> TrainState:
    steps = _read_count(entry, "steps")
    frozen_names = frozenset(entry["frozen"])
    update_counts = {
        name: _read_count(entry["updates"], name, maximum=steps)
        for name in model.get_trainable_parameters().values()
    }
    if not frozen_names <= update_counts.keys():
        raise ValueError(
            f"run.frozen is {entry['frozen']}, but the trainable layers are {list(update_counts)}."
        )
    columns = _read_labels(entry["columns"], "columns")
    if columns is not None and len(columns) != model.inputs:
        raise ValueError(
            f"run.columns has {len(columns)} labels, but the network has {model.inputs} inputs."
        )
    offsets = _read_offsets(entry.get("offsets", {}), model)
    optimizer = None if entry["optimizer"] is None else read_optimizer(entry["optimizer"], custom)
    # A version 1 run has no "row_history". It can start one only if it has not yet trained.
    has_row_history = entry.get("row_history", not steps)
    spec = StateSpec(
        model,
        dtype,
        optimizer=optimizer,
        schedule_start=_read_count(entry, "schedule_start", maximum=steps),
        frozen=frozen_names,
        update_offsets=_convert_update_counts(update_counts, frozen_names, steps),
        columns=columns,
        target_columns=_read_labels(entry.get("target_columns"), "target_columns"),
        is_scaling_fitted=bool(entry["scaling_fitted"]),
        offsets=offsets,
        has_initial_weights=bool(entry.get("initial_weights")),
        has_class_targets=not entry.get("regression_targets"),
        row_history=history if has_row_history else None,
        average=_read_average(entry.get("average"), steps),
    )
    return TrainState(spec, None, steps, _read_count(entry, "epochs"))


def _read_average(entry: Json, steps: int) -> MovingAverage | None:
    if entry is None:
        return None
    decay = validate_float("run.average.decay", entry["decay"], limit=1)
    return MovingAverage(decay, _read_count(entry, "start", maximum=steps))


def _read_offsets(entry: Json, model: Model) -> Arrays:
    offsets = {}
    for field, values in entry.items():
        offset = np.array(values, np.float64)
        expected_shape = model.shapes[f"{SCALING_LAYERS[field]}.mean"]
        if offset.shape != expected_shape:
            raise ValueError(
                f"run.offsets.{field} must have shape {expected_shape}, not {offset.shape}."
            )
        check_finite(offset, f"run.offsets.{field}", "float64")
        offsets[field] = offset
    return offsets


def _read_labels(labels: Json, key: str) -> Labels | None:
    if labels is None:
        return None
    if type(labels) is not list or not set(map(type, labels)) <= {str, int, float, list}:
        raise ValueError(f"run.{key} must be a list of column labels, not {reprlib.repr(labels)}.")
    return tuple(map(normalize_label, labels))


def _convert_update_counts(
    values: Mapping[str, int], frozen_names: frozenset[str], steps: int
) -> dict[str, int]:
    """Convert each layer's update offset to its update count. The function is its own inverse."""
    return {name: (0 if name in frozen_names else steps) - value for name, value in values.items()}


def _read_count(entry: Json, name: str, maximum: int = _MAX_COUNT) -> int:
    count = validate_integer(name, entry[name], minimum=0)
    if count > maximum:
        raise ValueError(f"The description's count for {name} is {count}, above {maximum}.")
    return count
