"""The pickle state of a network: a checkpoint, the user-defined objects, and the backend."""

import importlib
import pickle
import warnings
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from hadamard.equations.optimizer import replace_lr
from hadamard.errors import BackendError
from hadamard.runtime.engine import Engine
from hadamard.storage.checkpoint import Checkpoint, check_version, read_checkpoint, write_checkpoint
from hadamard.storage.custom_objects import CustomObjects
from hadamard.training.compiled_step import raise_missing_schedule


@dataclass(frozen=True)
class _OptionalPickle:
    """Wraps a value that prediction does not need, so that it cannot make pickling fail.

    `value` is None after loading if it could not be pickled, such as a lambda, or cannot be
    imported, such as a function of another script.
    """

    value: Any

    def __deepcopy__(self, memo: object) -> "_OptionalPickle":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _load_optional_pickle, (pickle.dumps(self.value),)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _OptionalPickle, (None,)


def _load_optional_pickle(content: bytes) -> _OptionalPickle:
    try:
        return _OptionalPickle(pickle.loads(content))
    except (AttributeError, ImportError):
        return _OptionalPickle(None)


def get_pickle_state(engine: Engine) -> dict[str, Any]:
    custom = CustomObjects()
    serialized = write_checkpoint(engine, custom)
    state: dict[str, Any] = {
        "version": serialized.version,
        "network": serialized.description,
        "arrays": serialized.arrays,
        "custom": custom.items,
        "threads": engine.options.threads,
    }
    if isinstance(engine.backend_argument, ModuleType):
        state["module"] = engine.backend_argument.__name__
    else:
        state["backend"] = engine.backend_argument
    if engine.options.devices is not None:
        state["devices"] = _OptionalPickle(engine.options.devices)
    if engine.train_state and engine.train_state.spec.optimizer:
        state["rate"] = _OptionalPickle(engine.train_state.spec.optimizer.lr)
    return state


def restore_engine(state: dict[str, Any]) -> Engine:
    """Return an engine from the result of `get_pickle_state`."""
    check_version(state["version"])
    checkpoint = read_checkpoint(state["network"], state["arrays"], CustomObjects(state["custom"]))
    if "rate" in state:
        checkpoint = _restore_schedule(checkpoint, state["rate"].value)
    devices = state["devices"].value if "devices" in state else None
    try:
        if "module" in state:
            backend_argument = importlib.import_module(state["module"])
        else:
            backend_argument = state["backend"]
        engine = checkpoint.create_engine(
            backend_argument, threads=state["threads"], devices=devices
        )
    except (BackendError, ImportError) as error:
        engine = checkpoint.create_engine("numpy", threads=state["threads"])
        message = f"This network's backend cannot run here, so it is now on NumPy. {error}"
        warnings.warn(message, stacklevel=3)
        return engine
    if "devices" in state and devices is None:
        message = "This network's `devices` could not be pickled, so it uses the default device."
        warnings.warn(message, stacklevel=3)
    return engine


def _restore_schedule(checkpoint: Checkpoint, schedule: Any) -> Checkpoint:
    """Restore a user-defined `schedule`, which the JSON description omits."""
    train_state = checkpoint.train_state
    assert train_state and train_state.spec.optimizer
    if schedule is None or train_state.spec.optimizer.lr is not raise_missing_schedule:
        return checkpoint
    optimizer = replace_lr(train_state.spec.optimizer, schedule)
    spec = replace(train_state.spec, optimizer=optimizer)
    return checkpoint._replace(train_state=train_state._replace(spec=spec))
