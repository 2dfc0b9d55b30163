"""Computes layer statistics by running the `Probe` program on a sample of the rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hadamard.backend import Backend, RowIndices
from hadamard.equations.diagnostics import Probe
from hadamard.equations.term_model import add_terms
from hadamard.inputs.arrays import copy_rows_to_host
from hadamard.inputs.data import BatchFields
from hadamard.inputs.loader import DataLoader
from hadamard.model.random_streams import compute_random_keys
from hadamard.program import Array, Arrays, Field
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.runtime.executor import compile_program

_MAX_SAMPLE_LENGTH = 512


class Measurement(NamedTuple):
    """The statistics that `Probe` computed for the network `spec` on `row_count` rows."""

    spec: StateSpec
    row_count: int
    # One entry for each dense layer:
    gradient_norm: list[float]
    learning_speed: list[float]
    delta_norm: list[float]  # the RMS norm of one row's δ = ∂C/∂z
    max_abs_z: list[float]
    saturated: list[float]
    dead: list[float]
    # One value for the network:
    loss: float
    loss_std: float  # across rows
    baseline_loss: float  # the loss of a constant prediction
    unexplained_variance: float  # 1 − R²; NaN if the targets and outputs differ in width
    input_rms: float  # of the column where it is largest
    target_rms: float  # of the column where it is largest
    samples: Arrays  # of each dense layer's activations and δ, by the keys of `Probe`

    @property
    def trainable_indices(self) -> list[int]:
        """The indices of the dense layers that are not frozen."""
        layers = self.spec.model.dense_layers
        return [index for index, layer in enumerate(layers) if layer.name not in self.spec.frozen]

    def get_layer_name(self, index: int) -> str:
        return self.spec.model.dense_layers[index].name


def measure_layers(
    engine: Engine,
    train_state: TrainState,
    loader: DataLoader,
    row_indices: RowIndices,
    capacity: int,
) -> Measurement:
    """Run `Probe` on `row_indices` as one batch, with the dropout masks of the next step."""
    spec = train_state.spec
    random_layers = spec.model.random_layers
    cache_key = (Probe, loader.fields, loader.terms, capacity)
    if cache_key not in spec.cache:
        scalars = [Field(layer.key("key"), (), "uint32") for layer in random_layers]
        probe = Probe(add_terms(spec.model, loader.terms), spec.frozen)
        spec.cache[cache_key] = compile_program(
            engine, spec, probe, loader.fields, scalars, capacity
        )
    run_probe = spec.cache[cache_key]
    steps = np.array([train_state.steps])
    random_keys = [
        compute_random_keys(engine.seed, index, steps)[0] for index in range(len(random_layers))
    ]
    scalar_table = np.array([[len(row_indices), *random_keys]], np.float64)
    result = run_probe(train_state.state, *loader.load_rows(row_indices), scalar_table)
    statistics = {name: values[0].tolist() for name, values in result.totals.items()}
    samples = {
        name: engine.backend.to_numpy(values)[:_MAX_SAMPLE_LENGTH].copy()
        for name, values in result.rows.items()
    }
    return Measurement(spec, len(row_indices), **statistics, samples=samples)


def sample_rows(row_indices: RowIndices, max_count: int) -> RowIndices:
    """Return at most `max_count` of `row_indices`, the same ones at every call.

    The sample is random because a strided one could align with a period in the data.
    """
    if len(row_indices) <= max_count:
        return row_indices
    offsets = np.sort(np.random.default_rng(0).choice(len(row_indices), max_count, replace=False))
    return offsets + row_indices.start if type(row_indices) is range else row_indices[offsets]


def copy_batch_to_host(
    data: Mapping[str, Array], row_indices: RowIndices, backend: Backend
) -> BatchFields:
    """Return NumPy copies of the rows at `row_indices` of each field of `data`."""
    indices = np.asarray(row_indices)
    return {name: copy_rows_to_host(array, indices, backend) for name, array in data.items()}
