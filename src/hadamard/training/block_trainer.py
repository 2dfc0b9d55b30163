"""The epoch loop for data that arrives in blocks."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from hadamard.backend import Chunk, Result, RowIndices
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.schedules import Schedule
from hadamard.inputs.blocks import LOADER_THREAD_PREFIX, BlockReader
from hadamard.inputs.data import BatchFields, add_targets, center_data, check_unscaled_inputs
from hadamard.inputs.loader import DataLoader
from hadamard.model.random_streams import shuffle_rows
from hadamard.runtime.engine import Engine, StateSpec
from hadamard.training import preparation
from hadamard.training.config import FitConfig
from hadamard.training.fit_plan import DEFAULT_EPOCHS, DataRows, FitPlan
from hadamard.training.hooks import MonitorFactory
from hadamard.training.resuming import CheckpointSchedule
from hadamard.training.scaling import fit_standardization
from hadamard.training.trainer import Trainer


def resolve_block_config(
    engine: Engine, source: Any, optimizer: Optimizer | None, fit_config: FitConfig
) -> FitConfig:
    """Return `fit_config` with its `epochs`, or raise for an argument that needs all the rows."""
    optimizer = optimizer or (engine.train_state.spec.optimizer if engine.train_state else None)
    values = (
        fit_config.loss_parameters.values() if isinstance(fit_config.loss_parameters, dict) else ()
    )
    schedules = [getattr(optimizer, "lr", None), *values]
    conflicts = {
        "batch_size=None": fit_config.batch_size is None,
        type(optimizer).__name__: getattr(optimizer, "is_full_batch", False),
        "A schedule without steps": any(
            isinstance(schedule, Schedule) and schedule.spans_fit for schedule in schedules
        ),
        "A fraction as validation": not isinstance(fit_config.validation, tuple | list | None),
        'class_weight="balanced"': isinstance(fit_config.class_weight, str),
        "The argument sample_weight": fit_config.sample_weight is not None,
        "A loss with constraints or jacobian": fit_config.has_terms,
    }
    for subject in filter(conflicts.get, conflicts):
        raise ValueError(f"{subject} needs all rows in advance, but x provides them in blocks.")
    is_one_shot = isinstance(source, Iterator)
    if is_one_shot and (fit_config.epochs or 1) > 1:
        raise ValueError(
            f"x is an iterator, which can be read once, but epochs is {fit_config.epochs}. Pass a "
            "function that returns a new iterator, such as the generator function itself."
        )
    if fit_config.epochs is not None:
        return fit_config
    return replace(fit_config, epochs=1 if is_one_shot else DEFAULT_EPOCHS)


class _GuardedLock:
    """Replaces a network's lock, on which its own source of blocks would wait forever."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if threading.current_thread().name.startswith(LOADER_THREAD_PREFIX):
            raise RuntimeError(
                "The source of blocks runs during training, so it cannot call the network that is "
                "being trained. Give it net.copy(), or call net.step in your own loop."
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


@contextmanager
def open_reader(engine: Engine, source: Any, batch_size: int) -> Iterator[BlockReader]:
    spec, lock = engine.train_state.spec if engine.train_state else None, engine.lock
    engine.lock = _GuardedLock(lock)
    try:
        with closing(BlockReader(source, engine.backend, engine.dtype, spec, batch_size)) as reader:
            yield reader
    finally:
        engine.lock = lock


class BlockTrainer(Trainer):
    """Trains on one buffer at a time. Its `plan` is that of the first buffer."""

    can_resume_within_epoch = False

    def __init__(
        self,
        engine: Engine,
        plan: FitPlan,
        fit_config: FitConfig,
        create_monitor: MonitorFactory | None,
        reader: BlockReader,
        first_epoch: tuple[BatchFields, Iterator[BatchFields]],
    ) -> None:
        super().__init__(engine, plan, fit_config, create_monitor)
        first_buffer, other_buffers = first_epoch
        self._reader = reader
        self._buffers: Iterator[BatchFields] | None = chain(iter([first_buffer]), other_buffers)
        assert fit_config.mini_batch_size
        self._batch_size = self._capacity = fit_config.mini_batch_size
        self._weight_scale: float | None = None  # makes the first buffer's mean weight 1
        self._buffer_index = 0

    @property
    def total_row_count(self) -> None:
        return None

    def _run_epoch(self, progress_bar: Any) -> Generator[Chunk, Result, float]:
        engine = self.engine
        buffers, self._buffers = self._buffers or self._reader.iter_buffers(), None
        train_state = self._initial_state or engine.require_state()
        epochs, loss_sum, row_count = train_state.epochs, 0.0, 0
        sample = _RowSample()
        for index, buffer in enumerate(buffers):
            self._loader = loader = self._load_buffer(train_state.spec, buffer)
            self._row_indices, self._row_count = range(loader.row_count), loader.row_count
            self._buffer_index = index
            train_state = fit_standardization(engine, train_state, loader.data, self._row_indices)
            self._initial_state = train_state._replace(epochs=epochs)
            loss_sum += loader.row_count * (yield from super()._run_epoch(progress_bar))
            row_count += loader.row_count
            train_state = engine.require_state()
            if self._fit_config.metrics:
                sample.add_rows(loader.data)
        if self._fit_config.metrics:
            self._metric_rows = DataRows(
                DataLoader(engine.backend, sample.data, engine.dtype), None
            )
        return loss_sum / row_count

    def _load_buffer(self, spec: StateSpec, buffer: BatchFields) -> DataLoader:
        engine, class_weight = self.engine, self._fit_config.class_weight
        if spec.model.unscaled_input_count:
            check_unscaled_inputs(engine.backend, spec.model, buffer["x"])
        data = add_targets(engine.backend, spec, buffer["x"], buffer["y"])
        loader = DataLoader(engine.backend, center_data(engine.backend, spec, data), engine.dtype)
        if "weights" not in buffer and class_weight is None:
            return loader
        rows = range(loader.row_count)
        weights = preparation.compute_weights(
            engine, spec, loader, rows, buffer.get("weights"), class_weight
        )
        self._weight_scale = self._weight_scale or 1 / weights.mean()
        return loader.copy_with_weights((weights * self._weight_scale).astype(engine.dtype))

    def _record_epoch_checkpoint(self, schedule: CheckpointSchedule) -> None:
        """Signals are not deferred, since a source may block. So every epoch is saved."""
        schedule.write_progress(self._get_progress())

    def _can_span_epochs(self) -> bool:
        return False

    def _start_epochs(self, epoch: int, epoch_count: int = 1) -> RowIndices:
        rows, shuffle_index = self._row_indices, epoch + (self._buffer_index << 32)
        is_shuffled = self._fit_config.shuffle and self._batch_size < len(rows)
        return shuffle_rows(rows, self.engine.seed, shuffle_index) if is_shuffled else rows


class _RowSample:
    """A uniform sample of the rows that were added, as long as the longest buffer."""

    def __init__(self) -> None:
        self.data: BatchFields = {}
        self._keys = np.empty(0)  # random. The sample is the rows with the lowest.
        self._rng = np.random.default_rng(0)

    def add_rows(self, data: BatchFields) -> None:
        keys = self._rng.random(len(data["x"]))
        if not self.data:
            self.data, self._keys = {name: array.copy() for name, array in data.items()}, keys
            return
        length = len(self._keys)
        is_kept = np.zeros(length + len(keys), bool)
        is_kept[np.argpartition(np.concatenate([self._keys, keys]), length)[:length]] = True
        replaced, added = ~is_kept[:length], is_kept[length:]
        self._keys[replaced] = keys[added]
        for name, array in data.items():
            self.data[name] = self.data[name].astype(array.dtype, copy=False)
            self.data[name][replaced] = array[added]
