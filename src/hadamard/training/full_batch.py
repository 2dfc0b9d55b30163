"""Runs the iterations of a `FullBatchOptimizer` on a network."""

import math
from typing import cast

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.full_batch import FullBatchOptimizer
from hadamard.equations.layers import is_user_defined
from hadamard.equations.training_step import GLOBAL_STATE_OWNER, get_state_key
from hadamard.errors import DivergenceError
from hadamard.inputs.data import check_dense
from hadamard.inputs.loader import DataLoader
from hadamard.runtime.engine import Engine, StateSpec, TrainState
from hadamard.training.config import GradientConfig
from hadamard.training.objective import NetworkObjective, count_residuals
from hadamard.training.preparation import check_batch_size


def check_full_batch_problem(
    spec: StateSpec, loader: DataLoader, row_indices: RowIndices, gradient_config: GradientConfig
) -> None:
    """Raise unless the loss is a deterministic function that the optimizer can minimize."""
    optimizer, model = cast(FullBatchOptimizer, spec.optimizer), spec.model
    name = type(optimizer).__name__
    if spec.average:
        raise ValueError(f"{name} has no noise for ema to average out. Pass ema=0 to fit.")
    if model.random_layers:
        layer = model.random_layers[0]
        raise ValueError(
            f"{name} compares losses between steps, but {layer.name} makes the loss random. "
            "Build the network without dropout, or use hd.SOAP() or hd.Adam()."
        )
    check_batch_size(spec, len(row_indices))  # also raises if every layer is frozen
    for layer in model.all_layers:
        tracks_statistics = is_user_defined(layer) and layer.statistic_shapes()
        if (layer.uses_batch_statistics or tracks_statistics) and layer.name not in spec.frozen:
            remedy = (
                f"Call net.freeze({layer.name!r}), or use" if layer.parameter_shapes() else "Use"
            )
            raise ValueError(
                f"{name} sums the loss over blocks of rows, but {layer.name} couples the rows of a "
                f"batch in training mode, or tracks their statistics. {remedy} hd.SOAP()."
            )
    clip_limits = gradient_config.validate().get_clip_limits()
    if clip_limits:
        argument = next(iter(clip_limits))
        raise ValueError(
            f"{name} needs the exact gradient, and limits its own steps. Omit {argument}."
        )
    if optimizer.needs_jacobian:
        check_dense(loader.data["x"], name)
    residual_count = count_residuals(model, loader, row_indices)
    optimizer.check_problem(model, model.count_parameters(spec.frozen), residual_count)


class FullBatchRun:
    """Consecutive iterations from one `TrainState`. Each one is committed to the engine."""

    def __init__(
        self,
        engine: Engine,
        train_state: TrainState,
        loader: DataLoader,
        row_indices: RowIndices,
        gradient_config: GradientConfig,
    ) -> None:
        spec = train_state.spec
        check_full_batch_problem(spec, loader, row_indices, gradient_config)
        self._engine, self.train_state = engine, train_state
        self._optimizer = cast(FullBatchOptimizer, spec.optimizer)
        self._objective = NetworkObjective(
            engine, train_state, loader, row_indices, gradient_config.reduction
        )
        names = self._optimizer.get_global_state_shapes(spec.model.count_parameters())
        self._keys = {name: get_state_key(GLOBAL_STATE_OWNER, name) for name in names}
        values = engine.fetch_values(train_state, self._keys.values())
        self._state = {name: values[key] for name, key in self._keys.items()}
        with np.errstate(all="ignore"):
            self._evaluation = self._objective.evaluate(self._objective.initial_parameters)
            is_finite = math.isfinite(self.loss + self._evaluation.gradient.sum())
        if not is_finite:
            raise DivergenceError(
                f"The loss or its gradient is non-finite before step {train_state.steps + 1}, so "
                "the network is unchanged. Try standardize=True, or smaller initial weights."
            )

    @property
    def loss(self) -> float:
        return self._evaluation.loss

    @property
    def term_losses(self) -> tuple[float, ...]:
        """The sum of each term's weighted losses."""
        return self._evaluation.term_losses

    def iterate(self, epoch_increment: int) -> bool:
        """Run one iteration and commit it. Return whether it lowered the loss."""
        engine = self._engine
        spec, state, steps, epochs = self.train_state
        with np.errstate(all="ignore"):  # a trial step may overflow, and is then rejected
            iteration = self._optimizer.iterate(self._objective, self._evaluation, self._state)
            if iteration:
                self._evaluation = iteration.evaluation
                # Rounded as it is stored, so that a resumed run continues with the same values.
                for name, array in iteration.state.items():
                    self._state[name] = array.astype(engine.dtype, copy=False)
        if iteration:
            values = self._objective.unflatten_parameters(self._evaluation.parameters)
            values |= {key: self._state[name] for name, key in self._keys.items()}
            state, steps, epochs = engine.backend.store(values), steps + 1, epochs + epoch_increment
        self.train_state = TrainState(spec, state, steps, epochs)
        engine.commit(self.train_state)
        return iteration is not None
