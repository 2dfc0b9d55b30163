"""Implements `Network.fit`."""

from dataclasses import replace
from typing import Any

from hadamard.backend import RowIndices, run_job
from hadamard.equations.optimizer import Optimizer
from hadamard.inputs.blocks import BlockReader, is_block_source
from hadamard.results.history import History
from hadamard.runtime.engine import Engine
from hadamard.training import preparation
from hadamard.training.block_trainer import BlockTrainer, open_reader, resolve_block_config
from hadamard.training.config import FitConfig
from hadamard.training.fit_plan import FitPlan, plan_fit
from hadamard.training.hooks import MonitorFactory
from hadamard.training.progress import open_progress_bar
from hadamard.training.resuming import CheckpointSchedule, FitCall, defer_signals, resume_fits
from hadamard.training.term_trainer import create_trainer
from hadamard.training.terms import prepare_terms
from hadamard.training.trainer import Trainer


def fit(
    engine: Engine,
    network: object,
    x: Any,
    y: Any,
    optimizer: Optimizer | None,
    fit_config: FitConfig,
    create_monitor: MonitorFactory | None = None,
    rows: RowIndices | None = None,
) -> History:
    """Train on `rows`, by default all. `network` owns `engine`, and is passed to the callback."""
    if y is None and is_block_source(x):
        return _fit_blocks(engine, network, x, optimizer, fit_config, create_monitor)
    call = FitCall(engine, optimizer, fit_config, rows)
    trainer = create_trainer(engine, _prepare_plan(call, x, y), fit_config, create_monitor)
    schedules = [trainer.checkpoint_schedule] if trainer.checkpoint_schedule else []
    return _run_trainer(trainer, network, fit_config, schedules)


def _fit_blocks(
    engine: Engine,
    network: object,
    source: Any,
    optimizer: Optimizer | None,
    fit_config: FitConfig,
    create_monitor: MonitorFactory | None,
) -> History:
    fit_config = resolve_block_config(engine, source, optimizer, fit_config)
    assert fit_config.mini_batch_size
    with open_reader(engine, source, fit_config.mini_batch_size) as reader:
        buffers = reader.iter_buffers()
        first = next(buffers)
        call = FitCall(engine, optimizer, fit_config)
        plan = _prepare_plan(call, first["x"], first["y"], reader, first.get("weights"))
        trainer = BlockTrainer(engine, plan, fit_config, create_monitor, reader, (first, buffers))
        del first, plan
        return _run_trainer(trainer, network, fit_config, [])


def _run_trainer(
    trainer: Trainer, network: object, fit_config: FitConfig, schedules: list[CheckpointSchedule]
) -> History:
    with open_progress_bar(fit_config.progress, trainer.total_row_count) as progress_bar:
        try:
            with defer_signals(schedules):
                run_job(trainer.create_job(network, progress_bar))
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["history"] = trainer.history
            raise
    return trainer.history


def _prepare_plan(
    call: FitCall, x: Any, y: Any, reader: BlockReader | None = None, block_weights: Any = None
) -> FitPlan:
    """Validate the arguments of `fit`. With a `reader`, `x` and `y` are its first buffer."""
    engine, optimizer, fit_config, rows = call
    train_state, data = preparation.prepare_data(engine, x, y, fit_config.has_terms)
    progress = None
    if fit_config.checkpoint:
        [progress] = resume_fits([call], [train_state], None if reader else data)
        train_state = engine.require_state() if progress else train_state
    if reader:
        spec = replace(
            train_state.spec, columns=reader.columns, target_columns=reader.target_columns
        )
        train_state = train_state._replace(spec=spec)
        fit_config = replace(fit_config, sample_weight=block_weights)
    train_states, data, [terms] = prepare_terms(
        [engine], [train_state], data, fit_config.constraints, fit_config.jacobian
    )
    row_indices = range(data["x"].shape[0]) if rows is None else rows
    [train_state], loader, get_hashes = preparation.prepare_fit(
        [engine], train_states, data, [row_indices]
    )
    return plan_fit(
        engine,
        train_state,
        loader,
        row_indices,
        optimizer,
        fit_config,
        get_hashes,
        terms,
        None,
        progress,
    )
