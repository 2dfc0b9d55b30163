"""The training loss as a function of one flat vector, for full-batch optimizers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hadamard.backend import RowIndices
from hadamard.equations.autodiff.array import unwrap
from hadamard.equations.autodiff.taylor import MultiIndex, TaylorNamespace, list_required_indices
from hadamard.equations.full_batch import JACOBIAN_BLOCK_ROWS, Evaluation, JacobianBlock
from hadamard.equations.layer import Layer, is_user_defined
from hadamard.equations.model import Model
from hadamard.equations.queries import Gradients, ResidualDerivatives
from hadamard.equations.term_model import TermResidualDerivatives
from hadamard.equations.terms import DataTerm, Term, get_derivative_key
from hadamard.inputs.loader import DataLoader
from hadamard.program import Array, Arrays, Field
from hadamard.runtime.engine import Engine, TrainState
from hadamard.runtime.executor import compile_query, iter_results, sum_totals

_JACOBIAN_BLOCK_ELEMENTS = 1 << 20


def _select_term_rows(
    model: Model, loader: DataLoader, row_indices: RowIndices
) -> dict[Term, RowIndices]:
    if not loader.terms:
        return {DataTerm(model.outputs): row_indices}
    return {term: np.flatnonzero(loader.data[term.weights_key]) for term in loader.terms}


def count_residuals(model: Model, loader: DataLoader, row_indices: RowIndices) -> int:
    term_rows = _select_term_rows(model, loader, row_indices)
    return sum(len(rows) * term.residual_count for term, rows in term_rows.items())


class NetworkObjective:
    """Implements `Objective` on the network's backend. Frozen arrays keep their initial values."""

    def __init__(
        self,
        engine: Engine,
        train_state: TrainState,
        loader: DataLoader,
        row_indices: RowIndices,
        reduction: str,
    ) -> None:
        spec = train_state.spec
        self._engine, self._loader, self._row_indices = engine, loader, row_indices
        self._model = spec.model
        # Without the optimizer's state, there is less to transfer for each evaluation.
        if NetworkObjective not in spec.cache:
            spec.cache[NetworkObjective] = replace(spec, optimizer=None)
        self._spec = spec.cache[NetworkObjective]
        self._initial_values = engine.fetch_values(train_state, spec.model.shapes)
        self._reduction_scale = 1 / len(row_indices) if reduction == "mean" else 1.0
        self._slices: dict[str, slice] = {}
        self._parameter_count = 0
        for key in spec.model.get_trainable_parameters(spec.frozen):
            start = self._parameter_count
            self._parameter_count += math.prod(spec.model.shapes[key])
            self._slices[key] = slice(start, self._parameter_count)
        self.initial_parameters = self._flatten_arrays(self._initial_values)

    @property
    def residual_count(self) -> int:
        return count_residuals(self._model, self._loader, self._row_indices)

    @cached_property
    def l2_coefficients(self) -> Array:
        coefficients = np.zeros(self._parameter_count)
        for key in self._slices.keys() & self._model.penalized_keys:
            coefficients[self._slices[key]] = self._model.penalty.l2
        return coefficients

    def unflatten_parameters(self, parameters: Array) -> dict[str, Array]:
        """Return all of the model's arrays, in the network's dtype."""
        values, parameters = dict(self._initial_values), parameters.astype(self._engine.dtype)
        for key, indices in self._slices.items():
            values[key] = parameters[indices].reshape(values[key].shape)
        return values

    def evaluate(self, parameters: Array) -> Evaluation:
        engine, spec, loader = self._engine, self._spec, self._loader
        values = self.unflatten_parameters(parameters)
        scalars = (Field("reduction_scale", (), engine.dtype),)
        includes_loss = True
        query = compile_query(
            engine, spec, loader, Gradients, spec.frozen, includes_loss, scalars=scalars
        )
        train_state = TrainState(spec, engine.backend.store(values))
        totals = sum_totals(
            iter_results(query, train_state, loader, self._row_indices, self._reduction_scale)
        )
        loss = float(totals.pop("loss"))
        term_losses = tuple(float(totals.pop(f"{term.key}.loss")) for term in loader.terms)
        if self._model.penalty:
            exact_values = {key: value.astype(np.float64) for key, value in values.items()}
            loss += float(self._model.compute_penalty(np, exact_values))
            totals = self._model.add_penalty_gradients(np, exact_values, totals)
        return Evaluation(
            self._flatten_arrays(values), loss, self._flatten_arrays(totals), term_losses
        )

    def iter_jacobian_blocks(self, parameters: Array) -> Iterator[JacobianBlock]:
        engine, spec, loader = self._engine, self._spec, self._loader
        values = self.unflatten_parameters(parameters)
        scalars = Field("reduction_scale", (), engine.dtype), Field("output_index", (), "uint32")
        block_rows = max(JACOBIAN_BLOCK_ROWS, _JACOBIAN_BLOCK_ELEMENTS // len(parameters))
        train_state = TrainState(spec, engine.backend.store(values))
        for term, rows in _select_term_rows(self._model, loader, self._row_indices).items():
            arguments: tuple[Any, ...] = (TermResidualDerivatives, spec.frozen, term)
            if isinstance(term, DataTerm):
                arguments = (ResidualDerivatives, spec.frozen)
            query = compile_query(engine, spec, loader, *arguments, scalars=scalars)
            query = query._replace(chunk_rows=min(query.chunk_rows, block_rows))
            for index in range(term.residual_count):
                scale = self._reduction_scale
                for result in iter_results(query, train_state, loader, rows, scale, index):
                    yield self._assemble_block(values, term, result.rows)

    def _assemble_block(self, values: Arrays, term: Term, results: Arrays) -> JacobianBlock:
        # Column-major, so that each parameter's derivatives are one contiguous product.
        arrays = {
            key: np.asarray(self._engine.backend.to_numpy(array), np.float64, order="F")
            for key, array in results.items()
        }
        residuals = arrays["residual"]
        jacobian = np.empty((len(residuals), self._parameter_count), order="F")
        for key in self._slices.keys() & self._model.scalar_keys:
            jacobian[:, self._slices[key].start] = arrays.get(key, 0.0)
        for layer in self._model.select_trainable_layers(self._spec.frozen):
            for key, gradient in _compute_row_gradients(layer, values, term, arrays).items():
                columns = jacobian.T[self._slices[key]].reshape(*gradient.shape[1:], -1)
                columns[...] = np.moveaxis(gradient, 0, -1)
        return JacobianBlock(residuals, jacobian)

    def _flatten_arrays(self, arrays: Arrays) -> Array:
        return np.concatenate([arrays[key].ravel() for key in self._slices], dtype=np.float64)


def _compute_row_gradients(layer: Layer, values: Arrays, term: Term, factors: Arrays) -> Arrays:
    """Return each residual's gradients for `layer`, from the factors that a query returned."""
    if isinstance(term, DataTerm):
        a, gradient = factors[layer.key("input")], factors[layer.key("output_gradient")]
        return layer.compute_per_sample_gradients(values, a, gradient)
    taylor, indices = TaylorNamespace(np), list_required_indices(term.indices)

    def select_derivatives(part: str) -> dict[MultiIndex, Array]:
        keys = {index: layer.key(part) + get_derivative_key(index) for index in indices}
        return {index: factors[key] for index, key in keys.items() if key in factors}

    a = taylor.create_jet(select_derivatives("input"))
    gradient = taylor.create_adjoint_jet(select_derivatives("output_gradient"), indices)
    layer_class = Layer if is_user_defined(layer) else type(layer)  # an override may call NumPy
    gradients = layer_class.compute_per_sample_gradients(
        layer, taylor.create_constants(values), a, gradient
    )
    return {key: unwrap(array) for key, array in gradients.items()}
