"""`Engine`, which owns a network's backend, training state and compiled loops."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hadamard.backend import DirectBackend, Options, State, choose_backend
from hadamard.compiler.recording import record_function
from hadamard.equations.model import Model
from hadamard.equations.moving_average import get_raw_key
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.schedules import Schedule
from hadamard.equations.training_step import GLOBAL_STATE_OWNER, get_gradient_key, get_state_key
from hadamard.inputs.data import DataSpec
from hadamard.inputs.row_history import RowHistory
from hadamard.model.config import ModelConfig
from hadamard.model.initialization import initialize_parameters
from hadamard.model.user_functions import get_target_width, restore_functions, trace_functions
from hadamard.program import EMPTY, Array, Arrays, Namespace, Shape


class MovingAverage(NamedTuple):
    decay: float
    start: int  # the step at which it began


@dataclass(frozen=True, eq=False)
class StateSpec(DataSpec):
    """The properties of a network that a training step does not change."""

    optimizer: Optimizer | None = None
    schedule_start: int = 0  # the step at which the optimizer's schedule was first used
    frozen: frozenset[str] = frozenset()
    # A layer's update count is `steps − offset`, or `−offset` if it is frozen. The default is 0.
    update_offsets: Mapping[str, int] = field(default_factory=dict)
    has_class_targets: bool = True  # False once it has trained on targets that are not classes
    # None for a run from a version 1 file, whose validation split is by row index.
    row_history: RowHistory | None = RowHistory()  # noqa: RUF009 (it is immutable)
    # If it is set, the model's trained arrays hold averages, and training updates raw copies.
    average: MovingAverage | None = None
    has_gradient_inputs: bool = False  # whether the state has arrays for `apply_gradients`

    @cached_property
    def lr_schedule_end_step(self) -> float:
        """The step from which the learning rate stays at 0, or infinity."""
        lr = self.optimizer.lr if self.optimizer else None
        return self.schedule_start + lr.get_end_step() if isinstance(lr, Schedule) else math.inf

    @cached_property
    def min_batch_size(self) -> int:
        """The minimum batch size: 2 if a layer needs batch statistics, and otherwise 1."""
        if not self.model.get_trainable_parameters(self.frozen):
            raise ValueError(
                "Every layer is frozen, so there is nothing to train. Call net.unfreeze() first."
            )
        layers = (layer for layer in self.model.all_layers if layer.name not in self.frozen)
        return 2 if any(layer.uses_batch_statistics for layer in layers) else 1

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each state array."""
        keys = self.model.get_trainable_parameters() if self.has_gradient_inputs else ()
        return self.stored_shapes | {get_gradient_key(key): self.model.shapes[key] for key in keys}

    @cached_property
    def stored_shapes(self) -> dict[str, Shape]:
        """The shape of each array that is saved: the model's, their raw copies, the optimizer's."""
        shapes = dict(self.model.shapes)
        if self.average:
            shapes |= {get_raw_key(key): shapes[key] for key in self.model.trained_keys}
        if self.optimizer:
            for key in self.model.get_trainable_parameters():
                for name, shape in self.optimizer.get_state_shapes(shapes[key]).items():
                    shapes[get_state_key(key, name)] = shape
            global_shapes = self.optimizer.get_global_state_shapes(self.model.count_parameters())
            for name, shape in global_shapes.items():
                shapes[get_state_key(GLOBAL_STATE_OWNER, name)] = shape
        return shapes


class TrainState(NamedTuple):
    """A snapshot of training. It is replaced atomically, so an interrupt cannot corrupt it."""

    spec: StateSpec
    state: State
    steps: int = 0
    epochs: int = 0  # the number started, including an unfinished one


class Engine:
    """The implementation of a `Network`. Its methods are the only writers of `train_state`."""

    def __init__(
        self,
        model_config: ModelConfig,
        backend_argument: str | Namespace,
        options: Options,
        seed: int,
    ) -> None:
        self.model_config = model_config
        self.backend_argument = backend_argument  # as passed to `Network`
        self.backend = choose_backend(backend_argument, options)
        self.traces_functions = not isinstance(self.backend, DirectBackend)
        self._is_subnetwork = False  # whether its layers come from a model that is already traced
        self.options = options
        self.dtype = options.dtype
        self.seed, self.has_random_seed = seed, False  # a checkpoint may replace a random seed
        self._train_state: TrainState | None = None
        self.lock: AbstractContextManager[object] = threading.RLock()
        self.compile = lru_cache(maxsize=32)(self.backend.compile)

    @property
    def train_state(self) -> TrainState | None:
        """The current state, or None until the input and output widths are known."""
        return self._train_state

    def commit(self, train_state: TrainState) -> None:
        """Make `train_state` the network's state. Nothing else changes a network."""
        self._train_state = train_state

    def derive_subnetwork(self, model_config: ModelConfig, seed: int) -> Engine:
        """Return an engine without a state, for a model made of this one's traced layers.

        It shares the backend and the compiled loops.
        """
        engine = copy.copy(self)
        engine.model_config, engine.seed = model_config, seed
        engine._train_state, engine._is_subnetwork = None, True
        return engine

    def activate(self) -> AbstractContextManager[object]:
        """Return a context manager that acquires the lock and selects the backend's device."""
        return self._activate_device() if self.backend.has_device_memory else self.lock

    @contextmanager
    def _activate_device(self) -> Iterator[None]:
        with self.lock, self.backend.activate():
            yield

    def copy(self, backend_argument: str | Namespace, dtype: str) -> Engine:
        """Return an independent engine with the same training state."""
        devices = self.options.devices if backend_argument == self.backend_argument else None
        options = replace(self.options, dtype=dtype, devices=devices)
        engine = Engine(self.model_config, backend_argument, options, self.seed)
        with self.activate():
            train_state = self._train_state
            if train_state:
                model = train_state.spec.model
                if (dtype, engine.traces_functions) != (self.dtype, self.traces_functions):
                    model = engine.trace_model(model, get_target_width(model))
                spec = replace(train_state.spec, model=model, dtype=dtype)
                train_state, state = train_state._replace(spec=spec), None
                if type(engine.backend) is type(self.backend) and options == self.options:
                    state = engine.backend.copy_state(train_state.state)
                if state is None:
                    engine.restore_state(train_state, self.fetch_values(train_state))
                else:
                    engine.commit(train_state._replace(state=state))
        return engine

    def restore_state(self, train_state: TrainState, values: Arrays) -> None:
        """Commit `train_state`, with the NumPy arrays `values` as its state arrays."""
        arrays = {name: np.asarray(values[name], self.dtype) for name in train_state.spec.shapes}
        self._train_state = train_state._replace(state=self.backend.store(arrays))

    def create_initial_state(self, model: Model) -> TrainState:
        """Return a TrainState at step 0, with the parameters initialized from `self.seed`."""
        values = initialize_parameters(model, self.model_config.init, self.seed, self.dtype)
        spec = StateSpec(self.trace_model(model), self.dtype, has_initial_weights=True)
        return TrainState(spec, self.backend.store(values))

    def trace_model(self, model: Model, target_width: int | None = None) -> Model:
        """Return `model` with new traces of its user-defined functions, if the backend traces."""
        if self._is_subnetwork:
            return model
        if not self.traces_functions:
            return restore_functions(model)
        return trace_functions(model, self.record_function, self.dtype, target_width)

    def record_function(
        self, function: Callable[..., Array], widths: tuple[int, ...]
    ) -> Callable[..., Array]:
        """Record `function` for arguments of `widths`, with the compiler or else the backend."""
        try:
            return record_function(function, widths, self.dtype)
        except Exception:
            recording = self.backend.record_native_function(function, widths)
            if recording:
                return recording
            raise

    def require_state(self) -> TrainState:
        """Return `train_state`, or raise ValueError if the widths are not yet known."""
        if self._train_state is None:
            raise ValueError(
                "This network takes its widths from its first training data. "
                "Call fit first, or give the widths, as in Network([784, 100, 10])."
            )
        return self._train_state

    def fetch_values(
        self, train_state: TrainState, names: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """Return NumPy copies of the state arrays `names`, by default all of them."""
        if names is None:
            names = train_state.spec.shapes
        return self.backend.fetch(train_state.state, names)

    def update_state(
        self, train_state: TrainState, spec: StateSpec, changes: Arrays = EMPTY
    ) -> TrainState:
        """Return `train_state` with a new `spec`, and with the arrays in `changes` replaced.

        Arrays that the new `spec` adds or resizes, such as optimizer state, start at zero. A
        change to an averaged array also replaces its raw copy.
        """
        old_shapes = train_state.spec.shapes
        if spec.average:
            changes = {get_raw_key(key): array for key, array in changes.items()} | dict(changes)
        unchanged_names = [
            name
            for name, shape in spec.shapes.items()
            if old_shapes.get(name) == shape and name not in changes
        ]
        known_values = {**self.fetch_values(train_state, unchanged_names), **changes}
        values = {}
        for name, shape in spec.shapes.items():
            if name in known_values:
                values[name] = np.asarray(known_values[name], self.dtype)
            else:
                values[name] = np.zeros(shape, self.dtype)
        return train_state._replace(spec=spec, state=self.backend.store(values))
