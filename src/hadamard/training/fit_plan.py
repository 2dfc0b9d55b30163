"""Resolves the arguments of `fit` for one network: its split, weights, batches and epochs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from hadamard.backend import RowIndices
from hadamard.equations.full_batch import FullBatchOptimizer
from hadamard.equations.optimizer import Optimizer
from hadamard.inputs.data import prepare_evaluation_data
from hadamard.inputs.loader import DataLoader
from hadamard.program import Array
from hadamard.results.history import History
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.runtime.evaluation import check_metrics
from hadamard.runtime.loss_terms import LossTerms, TermTable
from hadamard.training import preparation
from hadamard.training.config import FitConfig
from hadamard.training.full_batch import check_full_batch_problem
from hadamard.training.loss_parameters import LossParameters
from hadamard.training.resuming import FitProgress
from hadamard.training.scaling import fit_standardization
from hadamard.training.split import split_rows
from hadamard.training.table_cache import BatchLayout, compute_batch_layout
from hadamard.training.terms import TermBatches

# A `batch_size` up to this is compiled even if it exceeds the row count, since later calls may
# pass more rows.
_MAX_UNFILLED_CAPACITY = 1024
DEFAULT_EPOCHS = 10
# With `epochs=None`, the first fit aims for this many updates, subject to the limit on
# epochs × rows.
_FIRST_FIT_UPDATES = 2000
_FIRST_FIT_MAX_SAMPLES = 256_000


class DataRows(NamedTuple):
    loader: DataLoader
    row_indices: RowIndices | None  # None selects every row of `loader`


class TermPlan(NamedTuple):
    loss_terms: LossTerms
    batches: TermBatches
    create_table: Callable[[int], TermTable]  # of an epoch


class FitPlan(NamedTuple):
    """The validated inputs of a `Trainer`."""

    initial_state: TrainState  # not yet committed to the engine
    loader: DataLoader
    row_indices: RowIndices  # the training rows of `loader`
    validation: DataRows | None
    batch_size: int
    capacity: int  # the batch size to compile for
    terms: TermPlan | None  # if it is set, `loader` has the table of the first epoch
    metric_rows: DataRows  # the training rows of `x` and `y`
    loss_parameters: LossParameters | None
    progress: FitProgress  # from a checkpoint, or that of a new fit


def plan_fit(
    engine: Engine,
    train_state: TrainState,
    loader: DataLoader,
    row_indices: RowIndices,
    optimizer: Optimizer | None,
    fit_config: FitConfig,
    get_row_hashes: Callable[[], Array],
    loss_terms: LossTerms | None,
    shared_validation: DataRows | None = None,
    progress: FitProgress | None = None,
) -> FitPlan:
    """Validate the arguments and return the plan of a fit, without modifying `engine`.

    `get_row_hashes` returns a hash for each row of `loader`. `shared_validation` comes from another
    plan with the same `fit_config`, and is reused if `fit_config.validation` contains arrays. With
    `progress`, `train_state` is from a checkpoint, and already has the call's optimizer.
    """
    spec = train_state.spec
    if loss_terms and not loss_terms.has_data_rows:
        _check_options_without_data(fit_config)
    validation = None
    if isinstance(fit_config.validation, tuple | list):
        validation = shared_validation or _load_validation_data(
            engine, spec, *fit_config.validation
        )
    elif fit_config.validation is not None:
        if list(loader.data) == ["x"]:
            raise ValueError("validation is a fraction of x and y, but y is None. Pass (x, y).")
        hashes = None if spec.row_history is None else get_row_hashes()
        classes = preparation.get_row_classes(engine, spec, loader.data)
        split = split_rows(
            row_indices, fit_config.validation, classes, engine.seed, spec.row_history, hashes
        )
        del hashes, classes  # to lower the peak memory of computing the weights
        if split.history is not spec.row_history:
            train_state = train_state._replace(spec=replace(spec, row_history=split.history))
        row_indices = split.training_rows
        validation = DataRows(loader, split.validation_rows)

    check_metrics(fit_config.metrics, spec.model, loader.data)
    if validation:
        check_metrics(fit_config.metrics, spec.model, validation.loader.data)
    metric_rows = DataRows(loader, row_indices if fit_config.metrics else None)

    if fit_config.sample_weight is not None or fit_config.class_weight is not None:
        loader = preparation.apply_weights(
            engine,
            spec,
            loader,
            row_indices,
            fit_config.sample_weight,
            fit_config.class_weight,
            normalize=True,
        )

    train_state = preparation.apply_optimizer(engine, train_state, None if progress else optimizer)
    train_state = preparation.apply_average(engine, train_state, fit_config.ema)
    assert train_state.spec.optimizer
    is_full_batch = train_state.spec.optimizer.is_full_batch
    requested_size = None if is_full_batch else fit_config.mini_batch_size
    terms = None
    if loss_terms:
        create_table = partial(loss_terms.create_table, spec, loader.data, row_indices)
        loader, segments = create_table(train_state.epochs)
        terms = TermPlan(loss_terms, TermBatches(segments, requested_size), create_table)
        row_indices, row_count = range(loader.row_count), terms.batches.row_count
        layout = terms.batches.layout
        batch_size = capacity = layout.batch_size
        longest_term = max(len(segment.rows) for segment in segments)
    else:
        row_count = longest_term = len(row_indices)
        batch_size = min(requested_size or row_count, row_count)
        layout = compute_batch_layout(row_count, batch_size, spec.min_batch_size)
        capacity = _choose_fit_capacity(fit_config.mini_batch_size, row_count)
    preparation.check_batch_size(spec, batch_size)
    if is_full_batch:
        _check_full_batch_options(train_state.spec, fit_config, longest_term, layout)
        check_full_batch_problem(train_state.spec, loader, row_indices, fit_config.gradient_config)
    if fit_config.patience and not fit_config.stop_on and train_state.spec.optimizer.maximize:
        raise ValueError(
            f"patience={fit_config.patience} restores the epoch with the lowest validation loss, "
            "but the optimizer has maximize=True. Remove one of the two arguments."
        )

    epoch_count = _choose_epoch_count(fit_config, train_state, row_count, layout)
    if progress and fit_config.epochs is None:
        epoch_count = progress.epoch_count
    progress = progress or FitProgress(train_state.steps, epoch_count, History())
    steps = range(progress.first_step, progress.first_step + epoch_count * layout.batch_count)
    if epoch_count:
        started = preparation.start_schedule(train_state._replace(steps=steps.start), len(steps))
        train_state = train_state._replace(spec=started.spec)
    loss_parameters = None
    if fit_config.loss_parameters is not None:
        loss_parameters = LossParameters(spec.model, fit_config.loss_parameters, steps)
        train_state = loss_parameters.assign_constants(engine, train_state)
    return FitPlan(
        initial_state=fit_standardization(
            engine, train_state, loader.data, row_indices, loader.terms
        ),
        loader=loader,
        row_indices=row_indices,
        validation=validation,
        batch_size=batch_size,
        capacity=capacity,
        terms=terms,
        metric_rows=metric_rows,
        loss_parameters=loss_parameters,
        progress=progress._replace(epoch_count=epoch_count),
    )


def _check_options_without_data(fit_config: FitConfig) -> None:
    for name in ("sample_weight", "class_weight"):
        if getattr(fit_config, name) is not None:
            raise ValueError(f"{name} applies to the rows of x, but x is None.")


def _check_full_batch_options(
    spec: StateSpec, fit_config: FitConfig, row_count: int, layout: BatchLayout
) -> None:
    name, batch_size = type(spec.optimizer).__name__, fit_config.batch_size
    if layout.batch_count > 1:
        raise ValueError(
            f"{name} compares losses between steps, so each step uses all points, but a constraint "
            "has a smaller batch_size. Omit it, or use hd.SOAP() for mini-batches."
        )
    if isinstance(batch_size, int) and batch_size < row_count:
        raise ValueError(
            f"{name} compares losses between steps, so each step uses all {row_count:,} rows, but "
            f"batch_size is {batch_size}. Omit batch_size, or use hd.SOAP() for mini-batches."
        )
    if fit_config.monitor:
        raise ValueError(
            f"monitor=True records the gradients of mini-batch steps, which {name} does not take. "
            "Call net.diagnose(x, y) instead."
        )


def _choose_fit_capacity(batch_size: int | None, row_count: int) -> int:
    if batch_size and batch_size <= max(row_count, _MAX_UNFILLED_CAPACITY):
        return batch_size
    return preparation.choose_capacity(row_count)


def _choose_epoch_count(
    fit_config: FitConfig, train_state: TrainState, row_count: int, layout: BatchLayout
) -> int:
    if fit_config.epochs is not None:
        return fit_config.epochs
    optimizer = train_state.spec.optimizer
    if optimizer and optimizer.is_full_batch:
        return cast(FullBatchOptimizer, optimizer).default_epochs
    if train_state.steps:
        return DEFAULT_EPOCHS
    target_epochs = math.ceil(_FIRST_FIT_UPDATES / layout.batch_count)
    max_epochs = _FIRST_FIT_MAX_SAMPLES // row_count
    return max(DEFAULT_EPOCHS, min(target_epochs, max_epochs))


def _load_validation_data(
    engine: Engine, spec: StateSpec, x: Any, y: Any, sample_weight: Any = None
) -> DataRows:
    try:
        data = prepare_evaluation_data(engine.backend, spec, x, y)
        loader = DataLoader(engine.backend, data, engine.dtype)
        if sample_weight is not None:
            loader = preparation.apply_weights(
                engine, spec, loader, range(loader.row_count), sample_weight, None, normalize=True
            )
    except (ValueError, TypeError) as error:
        error.args = (f"In validation: {error}",)
        raise
    return DataRows(loader, row_indices=None)
