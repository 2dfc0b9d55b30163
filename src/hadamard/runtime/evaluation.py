"""Computes metrics, for `Network.evaluate` and for each epoch of `fit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.losses import encode_one_hot
from hadamard.equations.metrics import Metric, RegressionMetric, resolve_metrics
from hadamard.equations.model import Model
from hadamard.equations.output_units import split_columns
from hadamard.equations.queries import Prediction
from hadamard.inputs.arrays import copy_rows_to_host
from hadamard.inputs.data import BatchFields, prepare_evaluation_data
from hadamard.inputs.loader import DataLoader
from hadamard.inputs.offsets import expand_target_offset
from hadamard.inputs.targets import are_class_targets
from hadamard.program import Array
from hadamard.runtime.engine import Engine
from hadamard.runtime.executor import compile_query, iter_results
from hadamard.runtime.prediction import select_classes


def evaluate(engine: Engine, x: Any, y: Any, metrics: Any) -> dict[str, float]:
    spec = engine.require_state().spec
    data = prepare_evaluation_data(engine.backend, spec, x, y)
    if metrics is None:
        is_classifier = spec.has_class_targets and are_class_targets(data, spec.model)
        metrics = ["accuracy"] if is_classifier else ["rmse", "mae", "r2"]
    metrics = resolve_metrics(metrics)
    check_metrics(metrics, spec.model, data)
    loader = DataLoader(engine.backend, data, engine.dtype, is_read_once=True)
    return compute_metrics(engine, metrics, loader)


def check_metrics(metrics: Sequence[Metric], model: Model, data: BatchFields) -> None:
    for metric in metrics:
        subject = f"The metric {metric.name!r} needs"
        if not data.keys() & {"y", "labels"}:
            raise ValueError(f"{subject} targets, but y is None.")
        if metric.response == "classes" and not are_class_targets(data, model):
            raise ValueError(f"{subject} classes, but y is not class indices, one-hot, or 0 and 1.")
        column_count = data["y"].shape[1] if "y" in data else model.outputs
        has_predictions = (model.output_units.count("location"), model.target_count) == (
            1,
            column_count,
        )
        if isinstance(metric, RegressionMetric) and not has_predictions:
            raise ValueError(
                f"{subject} one prediction for each of the {column_count} columns of y, but the "
                f"network has {model.outputs} outputs. Write an hd.Metric."
            )


def compute_metrics(
    engine: Engine,
    metrics: Sequence[Metric],
    loader: DataLoader,
    row_indices: RowIndices | None = None,
) -> dict[str, float]:
    """Return each metric on the `row_indices` of `loader`, by default on all rows."""
    train_state, backend = engine.require_state(), engine.backend
    model, offsets = train_state.spec.model, train_state.spec.offsets
    row_indices = range(loader.row_count) if row_indices is None else row_indices
    query = compile_query(engine, train_state.spec, loader, Prediction)
    results = iter_results(query, train_state, loader, row_indices)
    outputs = np.concatenate([backend.to_numpy(result.rows["a"]) for result in results])
    y = copy_rows_to_host(loader.data.get("y", loader.data.get("labels")), row_indices, backend)
    if "y" in offsets:
        y = y + offsets["y"]
        outputs = outputs + expand_target_offset(offsets["y"], model.output_units)
    values = {}
    for metric in metrics:
        arrays = _create_arguments(metric, model, y, outputs)
        value = metric.function(
            *(array[:, 0] if array.shape[1:] == (1,) else array for array in arrays)
        )
        if np.ndim(value) or value is None:
            raise TypeError(f"The metric {metric.name!r} must return one number, not {value!r}.")
        values[metric.name] = float(value)
    return values


def _create_arguments(
    metric: Metric, model: Model, y: Array, outputs: Array
) -> tuple[Array, Array]:
    """Return copies, because a user's function may modify them."""
    if isinstance(metric, RegressionMetric):
        units = model.output_units
        predictions = split_columns(outputs, len(units))[units.index("location")].astype(np.float64)
        return encode_one_hot(np, y, predictions) if y.ndim == 1 else y.astype(
            np.float64
        ), predictions
    if y.ndim == 1:
        y = y.astype(np.int64)
    if metric.response == "outputs":
        return y.copy(), outputs.copy()
    if y.shape != outputs.shape:  # class indices
        return y.astype(np.int64), select_classes(outputs)
    if model.loss.target_kind == "binary":
        return (y > 0.5).astype(np.int64), (outputs > 0.5).astype(np.int64)
    return select_classes(y), select_classes(outputs)
