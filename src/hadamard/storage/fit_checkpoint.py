"""The file of `fit(checkpoint=...)`: a saved network, with the progress of its fit."""

import json
import os
from dataclasses import replace
from typing import Any

from hadamard.equations.optimizer import Optimizer, replace_lr
from hadamard.results.history import History
from hadamard.runtime.engine import Engine, TrainState
from hadamard.storage import files
from hadamard.storage.architecture import write_architecture
from hadamard.storage.checkpoint import (
    LAST_STATE_PREFIX,
    SerializedNetwork,
    read_checkpoint,
    write_checkpoint,
)
from hadamard.storage.custom_objects import CustomObjects, Json
from hadamard.storage.optimizers import write_optimizer
from hadamard.training.compiled_step import raise_missing_schedule
from hadamard.training.resuming import FitProgress, SavedFit, Signature, Snapshot

_HISTORY_FIELDS = (
    "loss", "validation_loss", "term_losses", "metrics", "validation_metrics", "best_epoch",
    "converged",
)  # fmt: skip
_PROGRESS_FIELDS = ("first_step", "epoch_count", "batch_index", "loss_sum")
_ARCHITECTURE_KEYS = ("layers", "output", "loss", "init", "l1", "l2")


def open_checkpoint(path: Any) -> "FitCheckpointFile | None":
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be a path, not {path!r}.")
    return None if path is None else FitCheckpointFile(path)


def open_checkpoints(paths: Any, network_count: int) -> list["FitCheckpointFile | None"]:
    """Return the files of `fit_many(checkpoint=paths)`."""
    is_list = isinstance(paths, list | tuple) and None not in paths
    if not is_list or {len(paths), len(set(map(os.path.realpath, paths)))} != {network_count}:
        raise ValueError(
            f"checkpoint must list a different path for each of the {network_count} networks, "
            f"not {paths!r}."
        )
    return list(map(open_checkpoint, paths))


class FitCheckpointFile:
    """Under `patience`, the file's network is the best epoch's, and the last state is nested."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._signature: Signature = {}
        self._initial_frozen: list[str] = []

    def read_fit(
        self, engine: Engine, train_state: TrainState, optimizer: Any, signature: Signature
    ) -> SavedFit | None:
        spec, custom = train_state.spec, CustomObjects()
        architecture = write_architecture(engine.model_config, spec.model, custom)
        architecture = {key: architecture[key] for key in _ARCHITECTURE_KEYS}
        architecture["loss_parameters"] = dict(engine.model_config.resolve_loss().parameters)
        signature = {"architecture": architecture, "dtype": engine.dtype, **signature}
        self._signature, self._initial_frozen = (
            json.loads(json.dumps(signature)),
            sorted(spec.frozen),
        )
        optimizer = optimizer if isinstance(optimizer, Optimizer) else spec.optimizer
        if optimizer:
            write_optimizer(optimizer, custom)  # adds a user-defined class to `custom`
        if not os.path.exists(self._path):
            if not os.path.isdir(os.path.dirname(self._path)):
                raise FileNotFoundError(f"The directory of checkpoint {self._path} does not exist.")
            return None
        try:
            return self._read_file(engine, train_state, optimizer, custom)
        except ValueError as error:
            raise ValueError(
                f"Cannot resume from {self._path}. {error} To start a new run, pass another "
                "checkpoint path, or delete the file."
            ) from error

    def write_fit(self, engine: Engine, progress: FitProgress) -> None:
        entry: Json = {name: getattr(progress, name) for name in _PROGRESS_FIELDS}
        entry["signature"], entry["frozen"] = self._signature, self._initial_frozen
        # A nested string, because a loss or a metric may be infinite, which JSON lacks.
        entry["history"] = json.dumps({key: vars(progress.history)[key] for key in _HISTORY_FIELDS})
        _, description, arrays = write_checkpoint(engine, CustomObjects())
        if progress.best_snapshot:
            entry["last"] = description
            last_arrays = {LAST_STATE_PREFIX + name: array for name, array in arrays.items()}
            _, description, arrays = write_checkpoint(
                engine, CustomObjects(), progress.best_snapshot
            )
            arrays = {**arrays, **last_arrays}
        description = json.dumps(json.loads(description) | {"fit": entry})
        if engine.backend.is_primary_process:
            files.write_file(SerializedNetwork("2", description, arrays), self._path)

    def _read_file(
        self, engine: Engine, train_state: TrainState, optimizer: Any, custom: CustomObjects
    ) -> SavedFit:
        _, description, arrays = files.read_file(self._path)
        network = json.loads(description)
        entry = network.get("fit")
        if entry is None:
            raise ValueError("It is a saved network, but not a checkpoint that fit wrote.")
        saved = entry["signature"] | {"seed": network["seed"]}
        expected = dict(self._signature)
        if not engine.has_random_seed:
            expected["seed"] = str(engine.seed)
        if engine.model_config.standardize is not None:
            expected["standardize"] = bool(engine.model_config.standardize)
            saved["standardize"] = bool(network["architecture"]["standardize"])
        if train_state.steps == entry["first_step"]:
            expected["set of frozen layers"] = self._initial_frozen
            saved["set of frozen layers"] = entry["frozen"]
        if differences := [name for name, value in expected.items() if saved.get(name) != value]:
            raise ValueError(f"It was saved by a fit with another {' and '.join(differences)}.")

        self._initial_frozen = entry["frozen"]
        best_snapshot = None
        snapshot = _read_snapshot(engine, description, arrays, optimizer, custom)
        if "last" in entry:
            last_arrays = {
                name.removeprefix(LAST_STATE_PREFIX): array
                for name, array in arrays.items()
                if name.startswith(LAST_STATE_PREFIX)
            }
            best_snapshot = snapshot
            snapshot = _read_snapshot(engine, entry["last"], last_arrays, optimizer, custom)
        progress = FitProgress(
            history=History(**json.loads(entry["history"])),
            best_snapshot=best_snapshot,
            **{name: entry[name] for name in _PROGRESS_FIELDS},
        )
        return SavedFit(progress, snapshot, int(network["seed"]))


def _read_snapshot(
    engine: Engine, description: str, arrays: Any, optimizer: Any, custom: CustomObjects
) -> Snapshot:
    """`optimizer` supplies a user-defined schedule, which a file omits."""
    checkpoint = read_checkpoint(description, arrays, custom)
    assert checkpoint.train_state
    spec = checkpoint.train_state.spec
    spec = replace(spec, model=engine.trace_model(spec.model, checkpoint.target_width))
    if spec.optimizer and optimizer and spec.optimizer.lr is raise_missing_schedule:
        spec = replace(spec, optimizer=replace_lr(spec.optimizer, optimizer.lr))
    return Snapshot(checkpoint.train_state._replace(spec=spec), checkpoint.arrays)
