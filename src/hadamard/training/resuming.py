"""`fit(checkpoint=...)`: when to save, and how to recognize the call that saved a file."""

import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from hadamard.equations.metrics import Metric
from hadamard.inputs.arrays import convert_to_array, copy_rows_to_host, is_sparse
from hadamard.inputs.data import BatchFields, validate_training_data
from hadamard.program import Arrays
from hadamard.results.history import History
from hadamard.runtime.engine import Engine, TrainState
from hadamard.training.config import FitConfig
from hadamard.utils.indexing import iter_blocks

type Signature = dict[str, Any]  # JSON, by the name that an error message reports

_MIN_INTERVAL_SECONDS = 5.0
_INTERVAL_PER_WRITE_TIME = 20  # so that saving takes at most 5% of the time
_UNCHECKED_ARGUMENTS = ("epochs", "monitor", "callback", "progress", "checkpoint")


class Snapshot(NamedTuple):
    """A host copy of a training state, which stays valid while training continues."""

    train_state: TrainState  # without its backend arrays
    values: Arrays


class FitProgress(NamedTuple):
    """What a fit needs, besides the network's state, to continue."""

    first_step: int
    epoch_count: int
    history: History
    best_snapshot: Snapshot | None = None
    batch_index: int = 0  # of the next batch in the epoch
    loss_sum: float = 0.0  # of the epoch's earlier batches


class SavedFit(NamedTuple):
    progress: FitProgress
    snapshot: Snapshot
    seed: int


class CheckpointFile(Protocol):
    def read_fit(
        self, engine: Engine, train_state: TrainState, optimizer: Any, signature: Signature
    ) -> SavedFit | None:
        """Return the file's content, or None if there is none. Raise if another call saved it."""

    def write_fit(self, engine: Engine, progress: FitProgress) -> None:
        """Replace the file, for the call that `read_fit` described."""


class FitCall(NamedTuple):
    """The arguments of a fit that are specific to one network."""

    engine: Engine
    optimizer: Any
    fit_config: FitConfig
    rows: Any = None


def resume_fits(
    calls: Sequence[FitCall], train_states: Sequence[TrainState], data: BatchFields | None
) -> list[FitProgress | None]:
    """Restore each network that has a checkpoint, after validating all of the files.

    `data` is validated, or None for blocks, whose order may differ between calls.
    """
    first_engine, validation = calls[0].engine, calls[0].fit_config.validation
    if isinstance(validation, tuple | list):
        x, y, *weights = validation
        spec = train_states[0].spec
        validation = [validate_training_data(first_engine.backend, spec, x, y), *weights]
    shared = {
        "data": _describe(data, first_engine),
        "validation": _describe(validation, first_engine),
    }
    saved_fits = []
    for (engine, optimizer, fit_config, rows), train_state in zip(calls, train_states, strict=True):
        arguments = {"optimizer": optimizer, "rows": rows, **vars(fit_config)}
        arguments["constraints"] = list(fit_config.constraints)
        signature = shared | {
            name: _describe(value, engine)
            for name, value in arguments.items()
            if name not in (*_UNCHECKED_ARGUMENTS, *shared)
        }
        saved_fits.append(fit_config.checkpoint.read_fit(engine, train_state, optimizer, signature))
    for call, saved_fit in zip(calls, saved_fits, strict=True):
        if saved_fit:
            call.engine.seed = saved_fit.seed
            call.engine.restore_state(*saved_fit.snapshot)
    return [saved_fit.progress if saved_fit else None for saved_fit in saved_fits]


def _describe(value: Any, engine: Engine) -> Any:
    """Return JSON that identifies `value`. A function is identified only by its name."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return repr(float(value))
    if isinstance(value, Metric):
        return value.name
    if isinstance(value, range):
        return repr(value)
    if isinstance(value, Mapping):
        return {str(key): _describe(item, engine) for key, item in value.items()}
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Real | list)):
        return [_describe(item, engine) for item in value]
    if is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in fields(value)}
        return [type(value).__name__, _describe(arguments, engine)]
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if is_sparse(value):
        return _describe([value.data, value.indices, value.indptr], engine)
    array = convert_to_array(value, "An argument of fit", engine.backend)
    if not array.ndim:
        return repr(float(array))
    checksum = 0
    for block in iter_blocks(array.shape[0], max(1, array.size // max(1, array.shape[0]))):
        rows = copy_rows_to_host(array, range(block.start, block.stop), engine.backend)
        checksum = zlib.crc32(np.ascontiguousarray(rows).data, checksum)
    return f"{tuple(array.shape)}, CRC-32 {checksum:08x}"


class Termination(Exception):
    """Unwinds a job that has saved its checkpoint after a signal."""


class CheckpointSchedule:
    """Saves at the first opportunity, and then at intervals."""

    def __init__(self, engine: Engine, file: CheckpointFile) -> None:
        self._engine, self._file = engine, file
        self._next_time = 0.0
        self.received_signals: Sequence[int] = ()

    def write_progress(self, progress: FitProgress) -> None:
        start_time = time.monotonic()
        self._file.write_fit(self._engine, progress)
        interval = _INTERVAL_PER_WRITE_TIME * (time.monotonic() - start_time)
        self._next_time = start_time + max(_MIN_INTERVAL_SECONDS, interval)

    def write_if_due(self, get_progress: Callable[[], FitProgress]) -> None:
        is_terminated = bool(self.received_signals)
        if is_terminated or time.monotonic() >= self._next_time:
            self.write_progress(get_progress())
        if is_terminated:
            raise Termination


@contextmanager
def defer_signals(schedules: Sequence[CheckpointSchedule]) -> Iterator[None]:
    """Hold the first SIGTERM or SIGINT until the `schedules` have saved, and then deliver it."""
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, frame: object) -> None:
        received.append(number)
        if number == signal.SIGINT:  # a second one interrupts at once
            signal.signal(number, handlers[number])

    for schedule in schedules:
        schedule.received_signals = received
    try:
        if schedules and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers[number] = signal.getsignal(number)
                    signal.signal(number, record_signal)
        yield
    finally:
        restore_handlers()
    if received:
        signal.raise_signal(received[0])
        raise InterruptedError(
            f"Training stopped on {signal.Signals(received[0]).name}, and saved its checkpoint. "
            "Repeat the call to resume."
        )
