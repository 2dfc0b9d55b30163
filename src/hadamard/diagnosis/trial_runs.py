"""Trains copies of a network on a sample of the rows, and measures them in common units."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hadamard.backend import Options, RowIndices
from hadamard.diagnosis.probe import sample_rows
from hadamard.equations.layer import INFERENCE
from hadamard.equations.lbfgs import LBFGS
from hadamard.equations.losses import encode_one_hot
from hadamard.equations.optimizer import Optimizer
from hadamard.errors import DivergenceError
from hadamard.inputs.arrays import copy_rows_to_host
from hadamard.inputs.data import BatchFields
from hadamard.inputs.targets import extract_classes
from hadamard.model.constraints import Constraint
from hadamard.model.user_functions import restore_functions
from hadamard.program import Array
from hadamard.runtime import inference, prediction
from hadamard.runtime.engine import Engine
from hadamard.runtime.loss_terms import LossTerms
from hadamard.runtime.updates import get_parameters
from hadamard.training import fitting
from hadamard.training.config import FitConfig
from hadamard.utils.indexing import ceil_div

_SAMPLE_ROW_COUNT = 8192  # or one batch, if that is more
_EVALUATION_ROW_COUNT = 384  # of the training rows, and of the held-out rows
_MIN_ROWS_FOR_HOLDOUT = 200
_MAX_CONSTRAINT_BATCHES = 20


class TrialSample:
    """The rows of a trial, and the loss by which it compares networks with the `reference`."""

    def __init__(
        self, reference: Engine, data: BatchFields, terms: LossTerms | None, batch_size: int | None
    ) -> None:
        """`data` is validated and not centered. `reference` has its scaling fitted."""
        self._model_config, backend = reference.model_config, reference.backend
        self._model = reference.require_state().spec.model
        self._parameters = get_parameters(reference, reference.require_state())
        has_rows = not terms or terms.has_data_rows
        row_count = data["x"].shape[0] if has_rows else 0
        rows = sample_rows(range(row_count), max(_SAMPLE_ROW_COUNT, batch_size or row_count))
        self._data = {name: copy_rows_to_host(array, rows, backend) for name, array in data.items()}
        self.x: Array = self._data["x"] if has_rows else None
        self.y: Array = self._data.get("y", self._data.get("labels"))

        self.has_terms = terms is not None
        self._jacobian: Array | None = None
        self.constraints: list[Constraint] = []
        if terms:
            self._jacobian = None if terms.jacobian is None else terms.jacobian[np.asarray(rows)]
            self.constraints = _sample_constraints(terms, batch_size)

        order = np.random.default_rng(0).permutation(len(rows))
        holdout_count = min(len(rows) // 5, _EVALUATION_ROW_COUNT)
        if len(rows) < _MIN_ROWS_FOR_HOLDOUT or terms:
            holdout_count = 0
        self._training_rows = order[holdout_count:]
        self._evaluation_rows = self._training_rows[:_EVALUATION_ROW_COUNT]
        self._holdout_rows = order[:holdout_count] if holdout_count else None
        self.batch_size = batch_size

    def select_steps(self, first_step: int, step_count: int) -> tuple[RowIndices | None, FitConfig]:
        """Return the row indices and the options of a fit that takes `step_count` steps."""
        rows, batch_size = self._training_rows, self.batch_size
        if batch_size and batch_size < len(rows):
            rng = np.random.default_rng(first_step)
            rows, epochs = rng.choice(rows, step_count * batch_size), 1
        else:
            epochs = ceil_div(step_count, self._count_constraint_batches())
        fit_config = FitConfig(
            epochs=epochs,
            batch_size=batch_size,
            shuffle=False,
            progress=False,
            constraints=self.constraints,
            jacobian=self._jacobian,
        )
        return None if self.x is None else rows, fit_config

    def measure_losses(self, engine: Engine) -> tuple[float, float]:
        """Return the loss on training rows, and that on held-out rows or else −∞."""
        training_loss = self._compute_loss(engine, self._evaluation_rows)
        if self._holdout_rows is None:
            return training_loss, -math.inf
        return training_loss, self._compute_loss(engine, self._holdout_rows)

    def measure_accuracy_gain(self, engine: Engine) -> float | None:
        """Return the accuracy minus that of the most frequent class, or None without classes."""
        field = "labels" if "labels" in self._data else "y"
        if self.y is None:
            return None
        rows = self._evaluation_rows if self._holdout_rows is None else self._holdout_rows
        classes = extract_classes(field, self.y[rows], self._model, engine.backend)
        if classes is None:
            return None
        accuracy = np.mean(prediction.classify(engine, self.x[rows]) == classes)
        return float(accuracy - np.bincount(classes).max() / len(rows))

    def compute_constant_loss(self) -> float:
        """Return the loss of the best constant prediction: a network that has only zero inputs."""
        model = restore_functions(self._model)
        model_config = replace(
            self._model_config,
            layers=(1, model.outputs),
            activation="relu",
            output=model.output,
            loss=model.loss,
            init="auto",
            standardize=False,
            l1=0.0,
            l2=0.0,
        )
        engine = Engine(model_config, np, Options("float64", jit=False), seed=0)
        engine.commit(engine.create_initial_state(model_config.build_model()))
        self.copy_loss_parameters(engine)
        y = self._scale_targets(self.y[self._evaluation_rows])
        fit_config = FitConfig(epochs=30, progress=False)
        return fitting.fit(engine, None, np.zeros((len(y), 1)), y, LBFGS(), fit_config).loss[-1]

    def _compute_loss(self, engine: Engine, rows: Array) -> float:
        model, reference = engine.require_state().spec.model, self._model
        x: Array
        y: Array
        x, y, jacobian = (
            None if array is None else array[rows] for array in (self.x, self.y, self._jacobian)
        )
        has_same_units = model.loss.name == reference.loss.name and not model.target_scaling
        with np.errstate(all="ignore"):
            if self.has_terms or has_same_units:
                loss = inference.compute_loss(
                    engine, x, y, self.constraints, jacobian, includes_penalty=False
                )
            else:
                a = self._scale_outputs(np.asarray(prediction.predict(engine, x), np.float64))
                parameters = reference.get_loss_parameters(self._parameters)
                y = encode_one_hot(np, y, a) if y.ndim == 1 else self._scale_targets(y)
                loss = float(np.mean(reference.loss.compute_row_losses(np, a, a, y, parameters)))
        return loss if math.isfinite(loss) else math.inf

    def _scale_targets(self, y: Array) -> Array:
        """Convert targets from the data's units to those of the reference's loss."""
        scaling = self._model.target_scaling
        if scaling is None or y.ndim == 1:
            return y
        return scaling.apply(np, self._parameters, y, INFERENCE).output

    def _scale_outputs(self, a: Array) -> Array:
        """Invert the reference's target scaling, which is affine in each output."""
        scaling, units = self._model.target_scaling, self._model.output_units
        if scaling is None:
            return a
        zero_and_one = np.outer([0.0, 1.0], np.ones(a.shape[1]))
        shift, shifted_one = scaling.apply_inverse(np, self._parameters, zero_and_one, units).output
        return (a - shift) / (shifted_one - shift)

    def copy_loss_parameters(self, engine: Engine) -> None:
        """Give the new network `engine` the current parameters of the reference's loss."""
        train_state = engine.require_state()
        values = {key: self._parameters[key] for key in self._model.loss_parameter_keys.values()}
        if values:
            engine.commit(engine.update_state(train_state, train_state.spec, values))

    def _count_constraint_batches(self) -> int:
        counts = [
            ceil_div(len(each.x), each.batch_size or self.batch_size or len(each.x))
            for each in self.constraints
        ]
        return max(counts, default=1)


def _sample_constraints(terms: LossTerms, batch_size: int | None) -> list[Constraint]:
    """Return the constraints on fixed points, and with few batches in an epoch."""
    constraints = []
    for constraint, (x, y) in zip(terms.constraints, terms.list_points(), strict=True):
        count = _MAX_CONSTRAINT_BATCHES * (constraint.batch_size or batch_size or len(x))
        rows = np.random.default_rng(0).permutation(len(x))[:count]
        constraints.append(replace(constraint, x=x[rows], y=None if y is None else y[rows]))
    return constraints


class TrialRun:
    """One network in training.

    Its loss is the higher of its current training loss and its best held-out loss. So neither a
    memorized sample nor a good state that was lost later counts as progress.
    """

    def __init__(
        self, engine: Engine, sample: TrialSample, optimizer: Optimizer, clip_norm: float | None
    ) -> None:
        self._engine: Engine | None = engine
        self._sample = sample
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self.steps: list[int] = []
        self.losses: list[float] = []
        self._best_holdout_loss = math.inf

    @property
    def engine(self) -> Engine:
        assert self._engine
        return self._engine

    @property
    def is_active(self) -> bool:
        return self._engine is not None

    def release_network(self) -> None:
        self._engine = None

    @property
    def has_diverged(self) -> bool:
        return math.inf in self.losses

    def train_to(self, step: int) -> None:
        """Train until `step` steps are done in total, and measure the loss."""
        sample, first_step = self._sample, self.steps[-1] if self.steps else 0
        rows, fit_config = sample.select_steps(first_step, step - first_step)
        fit_config = replace(fit_config, clip_norm=self._clip_norm)
        loss = math.inf
        with self.engine.activate(), suppress(DivergenceError):
            fitting.fit(
                self.engine, None, sample.x, sample.y, self._optimizer, fit_config, rows=rows
            )
            training_loss, holdout_loss = sample.measure_losses(self.engine)
            self._best_holdout_loss = min(self._best_holdout_loss, holdout_loss)
            loss = max(training_loss, self._best_holdout_loss)
        self.steps.append(step)
        self.losses.append(loss)
