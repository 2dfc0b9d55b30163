"""Exports a fitted estimator as one ONNX graph, from raw columns to predictions."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import hadamard.storage.onnx_export  # noqa: F401  (its ImportError names the extra to install)

# isort: split
import onnx
from onnx import TensorProto, compose, helper
from sklearn.base import is_regressor

from hadamard.network import Network
from hadamard.sklearn.categories import CategoryEncoder
from hadamard.sklearn.labels import MulticlassEncoder, MultilabelEncoder, MultioutputEncoder
from hadamard.sklearn.onnx_graph import (
    ML_DOMAIN,
    ML_OPSET,
    GraphBuilder,
    emit_category_features,
    emit_extrapolation,
    emit_numeric_features,
    emit_secants,
)
from hadamard.sklearn.preparation import TablePreparation
from hadamard.storage.atomic import open_atomically

_NETWORK_PREFIX = "network/"
_COLUMN_AXIS = np.array([1], np.int64)


def export_estimator(estimator: Any, path: str | os.PathLike[str]) -> None:
    graph = GraphBuilder()
    preparation, secant_counts = estimator.preparation_, None
    inputs, columns = _emit_columns(graph, estimator)
    if preparation is None:
        features = "input"
    else:
        original_columns = columns
        if is_regressor(estimator) and preparation._boundaries:
            original_columns = {
                index: graph.emit("Concat", column, column, axis=0)
                for index, column in columns.items()
            }
            columns, secant_counts = emit_secants(graph, columns, preparation._boundaries)
        features = _emit_features(graph, preparation, columns, original_columns)
    if estimator._is_constant_input.any():
        features = graph.emit("Where", estimator._is_constant_input, 0.0, features)
    graph.emit_cast(features, estimator.network_.dtype, f"{_NETWORK_PREFIX}input")

    model = compose.add_prefix(_convert_network(estimator.network_), _NETWORK_PREFIX)
    graph.nodes += model.graph.node
    graph.initializers += model.graph.initializer
    network_outputs = graph.emit_cast(f"{_NETWORK_PREFIX}output", np.float64)
    if secant_counts:
        is_poisson = estimator._network_arguments["loss"] == "poisson"
        network_outputs = emit_extrapolation(
            graph, network_outputs, secant_counts, is_poisson=is_poisson
        )
    if is_regressor(estimator):
        outputs = _emit_targets(graph, estimator, network_outputs)
    else:
        outputs = _emit_classes(graph, estimator._label_encoder, network_outputs)

    clashes = {value.name for value in inputs} & {value.name for value in outputs}
    if clashes:
        raise ValueError(
            f"The column {clashes.pop()!r} has the name of an output of the ONNX model. "
            "Rename the column, and fit again."
        )
    model.graph.CopyFrom(
        helper.make_graph(graph.nodes, "estimator", inputs, outputs, graph.initializers)
    )
    if any(node.domain == ML_DOMAIN for node in graph.nodes):
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    with open_atomically(path) as file:
        file.write(model.SerializeToString())


def _convert_network(network: Network) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "network.onnx")
        network.export_onnx(path)
        return onnx.load(path)


def _declare_value(name: str, tensor_type: int, *widths: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, tensor_type, ["rows", *widths])


def _emit_columns(
    graph: GraphBuilder, estimator: Any
) -> tuple[list[onnx.ValueInfoProto], dict[int, str]]:
    """Return the graph's inputs, and each column that is preprocessed, as `(rows, 1)`."""
    preparation, labels = estimator.preparation_, estimator._column_labels
    encoders = {} if preparation is None else preparation.encoders_
    has_categories = any(isinstance(encoder, CategoryEncoder) for encoder in encoders.values())
    if preparation is None or (labels is None and not has_categories):
        matrix = _declare_value("input", TensorProto.DOUBLE, estimator.n_features_in_)
        return [matrix], {
            index: graph.emit("Gather", "input", np.array([index], np.int64), axis=1)
            for index in encoders
        }
    inputs, columns = [], {}
    for index, encoder in encoders.items():
        name = f"x{index}" if labels is None else str(labels[index])
        is_text = isinstance(encoder, CategoryEncoder)
        inputs.append(_declare_value(name, TensorProto.STRING if is_text else TensorProto.DOUBLE))
        columns[index] = graph.emit("Unsqueeze", name, _COLUMN_AXIS)
    return inputs, columns


def _emit_features(
    graph: GraphBuilder,
    preparation: TablePreparation,
    columns: dict[int, str],
    original_columns: dict[int, str],
) -> str:
    blocks = []
    for index in preparation._get_feature_slices():
        encoder = preparation.encoders_[index]
        if isinstance(encoder, CategoryEncoder):
            blocks.append(emit_category_features(graph, encoder, columns[index]))
        else:
            blocks.append(
                emit_numeric_features(graph, encoder, columns[index], original_columns[index])
            )
    return graph.emit("Concat", *blocks, axis=1)


def _emit_targets(graph: GraphBuilder, regressor: Any, outputs: str) -> list[onnx.ValueInfoProto]:
    scaled = graph.emit("Mul", outputs, regressor.target_scale_)
    targets = graph.emit("Add", scaled, regressor.target_offset_)
    if regressor.n_outputs_ == 1:
        graph.emit("Squeeze", targets, _COLUMN_AXIS, output="output_prediction")
        return [_declare_value("output_prediction", TensorProto.DOUBLE)]
    graph.emit("Identity", targets, output="output_prediction")
    return [_declare_value("output_prediction", TensorProto.DOUBLE, regressor.n_outputs_)]


def _emit_classes(graph: GraphBuilder, encoder: Any, outputs: str) -> list[onnx.ValueInfoProto]:
    if isinstance(encoder, MultilabelEncoder):
        graph.emit_cast(graph.emit("Greater", outputs, 0.5), np.int64, "output_prediction")
        graph.emit("Identity", outputs, output="output_probabilities")
        return [
            _declare_value("output_prediction", TensorProto.INT64, encoder.output_count),
            _declare_value("output_probabilities", TensorProto.DOUBLE, encoder.output_count),
        ]
    if not isinstance(encoder, MultioutputEncoder):
        return _emit_class_column(graph, encoder, outputs, "")
    values, start = [], 0
    positive_outputs = graph.emit("Max", outputs, float(np.finfo(np.float32).tiny))
    for index, column_encoder in enumerate(encoder.column_encoders):
        stop = start + column_encoder.output_count
        block = graph.emit("Gather", positive_outputs, np.arange(start, stop), axis=1)
        values += _emit_class_column(graph, column_encoder, block, str(index))
        start = stop
    return values


def _emit_class_column(
    graph: GraphBuilder, encoder: MulticlassEncoder, outputs: str, suffix: str
) -> list[onnx.ValueInfoProto]:
    classes = encoder.classes
    if classes.dtype.kind not in "biuf":
        classes = classes.astype(str).astype(object)
    class_indices = graph.emit("ArgMax", outputs, axis=1, keepdims=0)
    labels = graph.emit("Gather", classes, class_indices, output=f"output_prediction{suffix}")
    totals = graph.emit("ReduceSum", outputs, _COLUMN_AXIS)
    probabilities = graph.emit("Div", outputs, totals, output=f"output_probabilities{suffix}")
    return [
        _declare_value(labels, helper.np_dtype_to_tensor_dtype(classes.dtype)),
        _declare_value(probabilities, TensorProto.DOUBLE, len(classes)),
    ]
