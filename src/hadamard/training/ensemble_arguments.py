"""Validates the `nets`, `optimizers` and `rows` arguments of `fit_many`."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from hadamard.backend import Backend, RowIndices
from hadamard.equations.optimizer import Optimizer
from hadamard.inputs.arrays import convert_to_array, copy_to_host
from hadamard.inputs.features import get_column_labels
from hadamard.model.user_functions import restore_functions
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training import preparation
from hadamard.training.config import FitConfig
from hadamard.training.terms import PreparedTerms, prepare_terms


def check_compatibility(engines: Sequence[Engine]) -> None:
    """Raise unless the engines are distinct and have the same backend and options."""
    if not engines:
        raise ValueError("nets is empty. Pass at least one network.")
    first_indices: dict[int, int] = {}
    expected = _get_backend_options(engines[0])
    for index, engine in enumerate(engines):
        first_index = first_indices.setdefault(id(engine), index)
        if first_index != index:
            raise ValueError(
                f"nets[{first_index}] and nets[{index}] are the same network. Create each one "
                "separately, as in [hd.Network(..., seed=seed) for seed in range(8)]."
            )
        for name, value in _get_backend_options(engine).items():
            if value != expected[name]:
                raise ValueError(
                    f"nets[{index}] has {name}={value!r}, but nets[0] has "
                    f"{name}={expected[name]!r}. Create every network with the same {name}."
                )


def _get_backend_options(engine: Engine) -> dict[str, object]:
    names = ("dtype", "precision", "jit", "devices")
    options = {name: getattr(engine.options, name) for name in names}
    return {"backend": engine.backend.name, **options}


def prepare_ensemble_data(
    engines: Sequence[Engine], x: Any, y: Any, fit_config: FitConfig
) -> PreparedTerms:
    """Return each network's state, with its widths and column names set, and the validated data.

    The data is validated once, against a reference network: the first without a state, if any.
    """
    uninitialized = (index for index, engine in enumerate(engines) if engine.train_state is None)
    reference_index = next(uninitialized, 0)
    reference_state, data = preparation.prepare_data(
        engines[reference_index], x, y, fit_config.has_terms
    )
    reference_spec = reference_state.spec
    input_count, output_count = reference_spec.model.inputs, reference_spec.model.outputs
    train_states = []
    for index, engine in enumerate(engines):
        train_state = reference_state if index == reference_index else engine.train_state
        if train_state is None:
            model = engine.model_config.build_model(input_count, output_count)
            train_state = engine.create_initial_state(model)
        train_state = preparation.record_columns(train_state, x, y)
        for frame, columns, reference_columns in (
            (x, train_state.spec.columns, reference_spec.columns),
            (y, train_state.spec.target_columns, reference_spec.target_columns),
        ):
            if columns != reference_columns and get_column_labels(frame):
                raise ValueError(
                    f"nets[{index}] takes the columns {columns}, but nets[{reference_index}] takes "
                    f"{reference_columns}. Call fit_many once for each column order."
                )
        train_states.append(train_state)
    prepared = prepare_terms(
        engines, train_states, data, fit_config.constraints, fit_config.jacobian
    )
    _check_architectures(prepared.train_states, reference_index)
    return prepared


def _check_architectures(train_states: Sequence[TrainState], reference_index: int) -> None:
    reference_model = restore_functions(train_states[reference_index].spec.model)
    for index, train_state in enumerate(train_states):
        model = restore_functions(train_state.spec.model)
        if bool(model.input_scaling) != bool(reference_model.input_scaling):
            raise ValueError(
                f"Only one of nets[{index}] and nets[{reference_index}] standardizes its data. "
                "Create both with standardize=True or standardize=False, or call fit for each."
            )
        for field in fields(model):
            if getattr(model, field.name) != getattr(reference_model, field.name):
                raise ValueError(
                    f"nets[{index}] and nets[{reference_index}] differ in their {field.name}. "
                    "fit_many takes networks of one architecture: call it once for each."
                )


def validate_optimizers(
    network_count: int,
    optimizers: Iterable[Optimizer | None] | None,
    shared_optimizer: Optimizer | None,
) -> list[Optimizer | None]:
    """Return each network's optimizer, from the `optimizers` or the `optimizer` argument."""
    if optimizers is None:
        return [shared_optimizer] * network_count
    if shared_optimizer is not None:
        raise TypeError("Pass optimizer (shared) or optimizers (one per network), but not both.")
    if isinstance(optimizers, Optimizer):
        raise TypeError(
            f"optimizers must be a list with an entry for each network, not {optimizers!r}. "
            "To share one optimizer, pass optimizer=."
        )
    return validate_per_network_list("optimizers", optimizers, network_count)


def validate_row_indices(
    network_count: int, rows: Iterable[Any] | None, row_count: int, backend: Backend
) -> list[RowIndices]:
    """Convert the `rows` argument to each network's indices into data of `row_count` rows."""
    if rows is None:
        return [range(row_count)] * network_count
    entries = validate_per_network_list("rows", rows, network_count)
    return [
        _convert_to_row_indices(f"rows[{index}]", entry, row_count, backend)
        for index, entry in enumerate(entries)
    ]


def validate_per_network_list(name: str, values: Iterable[Any], network_count: int) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with an entry for each network, not {values!r}.")
    values = list(values)
    if len(values) != network_count:
        raise ValueError(
            f"There are {network_count} networks, but {name} has {len(values)} entries. "
            "Pass one entry for each network."
        )
    return values


def _convert_to_row_indices(name: str, rows: Any, row_count: int, backend: Backend) -> RowIndices:
    if rows is None:
        return range(row_count)
    if isinstance(rows, slice):
        rows = np.arange(row_count)[rows]
    rows = copy_to_host(convert_to_array(rows, name, backend), backend)
    if rows.ndim != 1:
        raise ValueError(f"{name} must be a list of indices or a mask, but has shape {rows.shape}.")
    if rows.dtype == bool:
        if len(rows) != row_count:
            raise ValueError(
                f"x has {row_count} rows, but the mask {name} has {len(rows)}. "
                "Pass one boolean for each row of x."
            )
        rows = np.flatnonzero(rows)
    if not len(rows):
        raise ValueError(f"{name} is empty. Select at least one row, or pass None for all rows.")
    if rows.dtype.kind not in "iu":
        raise TypeError(f"{name} must contain integer indices or booleans, not {rows.dtype}.")
    for index in (rows.min(), rows.max()):
        if not 0 <= index < row_count:
            raise ValueError(
                f"{name} contains {index}, but row indices of x must be 0 to {row_count - 1}."
            )
    return np.array(rows, np.int64)
