"""Validates `constraints` and `jacobian`, and joins their rows with the data's in one table."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.terms import ConstraintTerm, DataTerm, JacobianTerm, Term
from hadamard.equations.training_step import get_state_key
from hadamard.inputs.arrays import check_finite, convert_to_array, copy_rows_to_host, copy_to_host
from hadamard.inputs.data import BatchFields, center_data, check_dense, validate_inputs
from hadamard.inputs.loader import DataLoader, convert_to_index
from hadamard.inputs.targets import convert_targets
from hadamard.model.constraints import Constraint, create_term, get_scalar_key
from hadamard.model.differentiability import check_derivative
from hadamard.model.random_streams import StreamKind, create_generator, get_constraint_seed
from hadamard.program import Array
from hadamard.runtime.engine import Engine, StateSpec, TrainState

# Each input adds a forward and a backward pass to the compiled step.
_MAX_JACOBIAN_INPUTS = 128


class Segment(NamedTuple):
    """Consecutive rows of the table, and the terms that apply to them."""

    rows: range
    terms: list[Term]
    batch_size: int | None  # None stands for that of `fit`
    seed: int  # of its shuffles


class TermTable(NamedTuple):
    """The weights are such that the mean loss of all rows is the sum of the terms' means."""

    loader: DataLoader
    segments: list[Segment]


class Points(NamedTuple):
    x: Array
    y: Array | None


def validate_constraints(constraints: Any) -> tuple[Constraint, ...]:
    """Return the `constraints` argument as a tuple. It may be None, or a single constraint."""
    if constraints is None:
        return ()
    items = tuple(constraints) if isinstance(constraints, list | tuple) else (constraints,)
    for item in items:
        if not isinstance(item, Constraint):
            raise TypeError(f"constraints must be a list of hd.Constraint, but contains {item!r}.")
    return items


def add_scalars(
    engine: Engine, train_state: TrainState, constraints: Sequence[Constraint]
) -> TrainState:
    """Return `train_state` with those trainable scalars of `constraints` that it lacks."""
    spec, initial_values = train_state.spec, dict[str, float]()
    for constraint in constraints:
        for name, value in (constraint.parameters or {}).items():
            if initial_values.setdefault(get_scalar_key(name), value) != value:
                raise ValueError(
                    f"The constraints share the scalar {name!r}, but give it the initial values "
                    f"{initial_values[get_scalar_key(name)]} and {value}. Give one value."
                )
    changes = {key: value for key, value in initial_values.items() if key not in spec.shapes}
    if not changes:
        return train_state
    model = replace(spec.model, scalar_keys=(*spec.model.scalar_keys, *changes))
    update_offsets = {**spec.update_offsets, **dict.fromkeys(changes, train_state.steps)}
    optimizer_state = spec.optimizer.initialize_state(()) if spec.optimizer else {}
    for key in list(changes):
        changes |= {get_state_key(key, name): array for name, array in optimizer_state.items()}
    return engine.update_state(
        train_state, replace(spec, model=model, update_offsets=update_offsets), changes
    )


class LossTerms:
    """The terms of one network's loss in one call. Each constraint is traced once."""

    def __init__(
        self,
        engine: Engine,
        spec: StateSpec,
        data: BatchFields,
        constraints: Sequence[Constraint],
        jacobian: Any,
        *,
        is_training: bool = True,
    ) -> None:
        """`data` is the call's validated `x` and `y`, without those that are None."""
        self._engine, self._spec, self.constraints = engine, spec, constraints
        self.has_data_rows = "x" in data
        check_dense(data.get("x"), "a loss on derivatives")
        self.has_drawn_points = any(callable(constraint.x) for constraint in constraints)
        if jacobian is None and list(data) == ["x"]:
            raise ValueError("x is given, but y is None. Pass both, or neither.")
        for layer in spec.model.all_layers:
            if is_training and layer.uses_batch_statistics and layer.name not in spec.frozen:
                raise ValueError(
                    f"{layer.name} couples the rows of a batch, so constraints and jacobian "
                    f"cannot train it. Use layer_norm=True, or call net.freeze({layer.name!r})."
                )
        self.jacobian = None if jacobian is None else self._validate_jacobian(jacobian, data)
        self._points: dict[int, Points] = {}  # by the constraint's index
        self._epoch: int | None = None  # of the drawn points
        self._constraint_terms: dict[int, ConstraintTerm] = {}

    def list_names(self, terms: Sequence[Term]) -> list[str]:
        """Return a distinct name for each of a table's terms."""
        names = [term.key for term in terms[: len(terms) - len(self.constraints)]]
        for number, constraint in enumerate(self.constraints, start=1):
            name = constraint.name or getattr(constraint.function, "__name__", "<lambda>")
            name = f"constraint{number}" if name == "<lambda>" else name
            while name in names:
                name += f"_{number}"
            names.append(name)
        return names

    def load_points(self, epoch: int) -> list[Array]:
        """Return each constraint's points in `epoch`, with no offsets subtracted."""
        for index, constraint in enumerate(self.constraints):
            if index not in self._points or (callable(constraint.x) and epoch != self._epoch):
                with _locate_errors(index):
                    self._points[index] = self._validate_points(index, constraint, epoch)
        self._epoch = epoch
        return [points.x for points in self._points.values()]

    def list_points(self) -> list[Points]:
        """Return each constraint's points and targets from the last `load_points`."""
        return list(self._points.values())

    def create_table(
        self, spec: StateSpec, data: BatchFields, row_indices: RowIndices, epoch: int
    ) -> TermTable:
        """Join the rows `row_indices` of the centered `data` with the constraints' points."""
        engine = self._engine
        parts, segments, start = [], [], 0
        for fields, terms, batch_size, seed in self._iter_parts(spec, data, row_indices, epoch):
            parts.append(fields)
            segments.append(
                Segment(range(start, start + len(fields["x"])), terms, batch_size, seed)
            )
            start = segments[-1].rows.stop

        table: BatchFields = {}
        for fields, (rows, terms, _, _) in zip(parts, segments, strict=True):
            weights_keys = [term.weights_key for term in terms]
            for name, array in fields.items():
                if name not in table:
                    dtype = "uint32" if name == "labels" else engine.dtype
                    # Other terms' rows get a valid target, and no weight.
                    filler = 0 if name in weights_keys else array[0]
                    table[name] = np.full((start, *array.shape[1:]), filler, dtype)
                factor = start / len(rows) if name in weights_keys else 1
                table[name][rows.start : rows.stop] = array * factor
        loader = DataLoader(engine.backend, table, engine.dtype)
        loader.terms = tuple(term for segment in segments for term in segment.terms)
        return TermTable(loader, segments)

    def _iter_parts(
        self, spec: StateSpec, data: BatchFields, row_indices: RowIndices, epoch: int
    ) -> Iterator[tuple[BatchFields, list[Term], int | None, int]]:
        """Yield each segment's fields, terms, batch size and seed."""
        engine = self._engine
        if self.has_data_rows:
            yield *self._select_data_rows(data, row_indices), None, engine.seed
        self.load_points(epoch)
        for index, constraint in enumerate(self.constraints):
            x, y = self._points[index]
            with _locate_errors(index):
                term = self._get_constraint_term(spec, index)
                if y is not None and y.shape[1] not in (1, term.residual_count):
                    raise ValueError(
                        f"y has {y.shape[1]} columns, but function returns {term.residual_count}."
                    )
            fields = center_data(engine.backend, spec, {"x": x})
            fields[term.weights_key] = np.full(len(x), constraint.weight)
            if y is not None:
                fields[term.target_key] = y
            yield fields, [term], constraint.batch_size, get_constraint_seed(engine.seed, index)

    def _select_data_rows(
        self, data: BatchFields, row_indices: RowIndices
    ) -> tuple[BatchFields, list[Term]]:
        backend, model = self._engine.backend, self._spec.model
        fields = {
            name: copy_rows_to_host(array, row_indices, backend) for name, array in data.items()
        }
        weights = fields.pop("weights", np.ones(len(row_indices)))
        terms: list[Term] = [DataTerm(model.outputs)] if len(fields) > 1 else []
        if self.jacobian is not None:
            terms.append(JacobianTerm(model.inputs, model.outputs))
            targets = self.jacobian[convert_to_index(row_indices)]
            for column in range(model.inputs):
                fields[JacobianTerm.get_target_key(column)] = targets[:, :, column]
        return fields | {term.weights_key: weights for term in terms}, terms

    def _get_constraint_term(self, spec: StateSpec, index: int) -> ConstraintTerm:
        if index not in self._constraint_terms:
            self._constraint_terms[index] = create_term(
                self.constraints[index],
                f"constraint{index}",
                spec.model,
                spec.offsets,
                self._points[index].x,
                trace_dtype=spec.dtype if self._engine.traces_functions else None,
            )
        return self._constraint_terms[index]

    def _validate_points(self, index: int, constraint: Constraint, epoch: int) -> Points:
        backend, x, y = self._engine.backend, constraint.x, constraint.y
        if callable(x):
            if not callable(y) and np.ndim(y):
                raise ValueError("x draws new points, so y must be a number or a function of them.")
            seed = get_constraint_seed(self._engine.seed, index)
            takes_generator = bool(inspect.signature(x).parameters)
            x = x(create_generator(seed, StreamKind.POINTS, epoch)) if takes_generator else x()
        check_dense(x, "a constraint")
        x = copy_to_host(validate_inputs(backend, self._spec, x), backend)
        if index in self._points and len(x) != len(self._points[index].x):
            raise ValueError(
                f"x returned {len(self._points[index].x)} points, and then {len(x)}. "
                "Return the same number for each epoch."
            )
        if callable(y):
            y = y(x)
        if y is not None:
            y = y if np.ndim(y) else np.full(len(x), y)
            y = copy_to_host(convert_targets(y, len(x), self._spec.dtype, backend), backend)
        return Points(x, y)

    def _validate_jacobian(self, jacobian: Any, data: BatchFields) -> Array:
        backend, model = self._engine.backend, self._spec.model
        if model.output_units != ("location",):
            raise ValueError(
                f"jacobian needs one output for each target, but loss={model.loss.name!r} has the "
                f"output_units {model.output_units}. Use an hd.Constraint."
            )
        if not self.has_data_rows:
            raise ValueError("jacobian has one entry for each row of x, but x is None.")
        if model.inputs > _MAX_JACOBIAN_INPUTS:
            raise ValueError(
                f"jacobian supports up to {_MAX_JACOBIAN_INPUTS} inputs, but the network has "
                f"{model.inputs}. Use an hd.Constraint on the derivatives that matter."
            )
        check_derivative(model, (0,))
        array = copy_to_host(convert_to_array(jacobian, "jacobian", backend), backend)
        row_count, *widths = shape = data["x"].shape[0], model.outputs, model.inputs
        squeezed_shapes = [(row_count, *(width for width in widths if width > 1))]
        if 1 in widths:
            squeezed_shapes.append((row_count, max(widths)))
        if array.shape not in (shape, *squeezed_shapes):
            raise ValueError(
                f"jacobian must have shape (rows, outputs, inputs) = {shape}, not {array.shape}."
            )
        check_finite(array.reshape(row_count, -1), "jacobian", self._spec.dtype)
        return array.reshape(shape)


@contextmanager
def _locate_errors(constraint_index: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args = (f"In constraints[{constraint_index}]: {error}",)
        raise
