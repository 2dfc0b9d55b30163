"""A model whose loss is a sum of terms, and the queries of its derivatives by the inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from hadamard.equations.autodiff.array import unwrap
from hadamard.equations.autodiff.taylor import (
    MultiIndex,
    TaylorNamespace,
    get_derivatives,
    list_required_indices,
)
from hadamard.equations.layer import INFERENCE, Backward, Mode
from hadamard.equations.layer_sequences import apply_layers, find_predecessors
from hadamard.equations.model import OUTPUT, BackpropResult, Model
from hadamard.equations.terms import (
    DataTerm,
    Derivatives,
    DerivativeTerm,
    MergedDerivative,
    Residuals,
    Term,
    TermGradients,
    find_merged_derivatives,
    get_derivative_key,
)
from hadamard.program import Array, Arrays, Namespace, Outputs


class _JetPass:
    """A forward pass that also computes the derivatives `indices` of the output."""

    def __init__(
        self,
        xp: Namespace,
        model: Model,
        values: Arrays,
        x: Array,
        indices: Iterable[MultiIndex],
        mode: Mode = INFERENCE,
        merged: Sequence[MergedDerivative] = (),
    ) -> None:
        """A derivative that is `merged` into another is 0 in `derivatives`."""
        all_indices = list_required_indices(indices)
        merged_indices = [(derivative.column,) for derivative in merged]
        self.indices = [index for index in all_indices if index not in merged_indices]
        self.taylor = taylor = TaylorNamespace(xp)
        values = taylor.create_constants(values)
        mode = mode._replace(scalars=taylor.create_constants(mode.scalars))
        self.input = taylor.create_input(x, merged)
        self.hidden = apply_layers(taylor, model.layers, values, self.input, mode)
        self.head = model.apply_output(taylor, values, self.hidden.output)
        for output in self.hidden.outputs.values():  # in order, so that the recursion is shallow
            get_derivatives(output, self.indices)
        output = self.head.output
        self.derivatives = dict.fromkeys(all_indices, xp.zeros_like(output.value))
        self.derivatives |= get_derivatives(output, self.indices)

    def backpropagate(self, gradients: Derivatives, delta: Array | None = None) -> Backward:
        """Take the gradients for `derivatives`, and one for the last hidden output. Return jets."""
        taylor = self.taylor
        adjoint = self.head.backward(taylor.create_adjoint_jet(gradients, self.indices))
        gradient = adjoint.input_gradient
        if delta is not None:
            gradient = gradient + taylor.create_adjoint_jet({(): delta}, self.indices)
        return self.hidden.backward(gradient)


@dataclass(frozen=True)
class TermModel(Model):
    """A row's loss is the weighted sum of its `terms`.

    In training, a term is also multiplied by the scalar `{key}.factor`, which adjusts for its share
    of the batch.
    """

    terms: tuple[Term, ...] = ()

    @property
    def weight_field(self) -> None:
        """Each term has its own weights."""

    @cached_property
    def derivative_terms(self) -> list[DerivativeTerm]:
        return [term for term in self.terms if not isinstance(term, DataTerm)]

    def compute_row_losses(self, xp: Namespace, values: Arrays, batch: Arrays) -> Array:
        jets = self._run_forward(xp, values, batch, INFERENCE)
        return self._sum_row_losses(xp, values, batch, jets.hidden.output.value, jets.derivatives)

    def compute_constant_losses(
        self, xp: Namespace, values: Arrays, batch: Arrays, z: Array
    ) -> Array:
        output = self.apply_output(xp, values, z).output
        derivatives = dict.fromkeys(self._list_indices(), xp.zeros_like(output)) | {(): output}
        return self._sum_row_losses(xp, values, batch, z, derivatives)

    def backpropagate(
        self,
        xp: Namespace,
        values: Arrays,
        batch: Arrays,
        reduction_scale: Array,
        mode: Mode = INFERENCE,
    ) -> BackpropResult:
        jets = self._run_forward(xp, values, batch, mode)
        z = jets.hidden.output.value
        a = self.output.forward(xp, z)
        scales = {
            term.key: reduction_scale * mode.scalars.get(f"{term.key}.factor", 1.0)
            for term in self.terms
        }
        term_losses, delta = {}, None
        if DataTerm.key in scales:
            term_losses[DataTerm.key] = xp.sum(self._compute_data_losses(xp, values, batch, z))
            y, weights = self.compute_targets(xp, values, batch, z), batch["weights"][:, None]
            parameters = self.get_loss_parameters(values)
            delta = self.loss.compute_delta(xp, self.output, z, a, y, parameters)  # BP1
            delta = _mask(xp, weights, delta * (weights * scales[DataTerm.key]))

        derivative_gradients: dict[MultiIndex, Array] = {}
        scalar_gradients: dict[str, Array] = {}
        for term in self.derivative_terms:
            weights = batch[term.weights_key]
            residuals = term.compute_residuals(xp, values, batch, jets.derivatives)
            term_losses[term.key] = xp.sum(_compute_term_losses(xp, weights, residuals))
            factors = weights[:, None] * scales[term.key]
            gradients = residuals.backward([block * factors for block in residuals.blocks])
            gradients = _mask_gradients(xp, weights, gradients)
            _accumulate(derivative_gradients, gradients.derivatives)
            _accumulate(scalar_gradients, gradients.scalars)

        backward = jets.backpropagate(derivative_gradients, delta)  # BP2 to BP4
        scalar_sums = {key: xp.sum(gradient) for key, gradient in scalar_gradients.items()}
        return BackpropResult(
            loss=sum(loss * scales[key] for key, loss in term_losses.items()),
            gradients=_unwrap_arrays(backward.gradients) | scalar_sums,
            outputs=_unwrap_arrays(jets.hidden.outputs) | {OUTPUT: a},
            output_gradients=_unwrap_arrays(backward.output_gradients),
            statistics=_unwrap_arrays(jets.hidden.statistics),
            term_losses={f"{key}.loss": loss for key, loss in term_losses.items()},
            list_derivative_gradients=lambda name: list(
                get_derivatives(backward.output_gradients[name], jets.indices[1:]).values()
            ),
        )

    def _list_indices(self) -> list[MultiIndex]:
        return [index for term in self.terms for index in term.indices]

    def _run_forward(self, xp: Namespace, values: Arrays, batch: Arrays, mode: Mode) -> _JetPass:
        return _JetPass(
            xp,
            self,
            values,
            batch["x"],
            self._list_indices(),
            mode,
            find_merged_derivatives(self.terms),
        )

    def _compute_data_losses(self, xp: Namespace, values: Arrays, batch: Arrays, z: Array) -> Array:
        return _mask(xp, batch["weights"], self.compute_output_losses(xp, values, batch, z))

    def _sum_row_losses(
        self, xp: Namespace, values: Arrays, batch: Arrays, z: Array, derivatives: Derivatives
    ) -> Array:
        losses = [self._compute_data_losses(xp, values, batch, z)] if "weights" in batch else []
        for term in self.derivative_terms:
            residuals = term.compute_residuals(xp, values, batch, derivatives)
            losses.append(_compute_term_losses(xp, batch[term.weights_key], residuals))
        return sum(losses[1:], start=losses[0])


def add_terms(model: Model, terms: Sequence[Term]) -> Model:
    """Return `model` with the loss of `terms`, or `model` itself if there are none."""
    if not terms:
        return model
    arguments = {field.name: getattr(model, field.name) for field in fields(Model)}
    return TermModel(**arguments, terms=tuple(terms))


def _mask(xp: Namespace, weights: Array, array: Array) -> Array:
    """Zero the rows of other terms, in which this term's function may not be finite."""
    return xp.where(weights > 0, array, 0.0)


def _mask_gradients(xp: Namespace, weights: Array, gradients: TermGradients) -> TermGradients:
    return TermGradients(
        {
            index: _mask(xp, weights[:, None], array)
            for index, array in gradients.derivatives.items()
        },
        {key: _mask(xp, weights, array) for key, array in gradients.scalars.items()},
    )


def _compute_term_losses(xp: Namespace, weights: Array, residuals: Residuals) -> Array:
    first, *others = (xp.square(block) for block in residuals.blocks)
    return _mask(xp, weights, 0.5 * weights * xp.sum(sum(others, start=first), axis=1))


def _accumulate[K](totals: dict[K, Array], arrays: Mapping[K, Array]) -> None:
    for key, array in arrays.items():
        totals[key] = totals[key] + array if key in totals else array


def _unwrap_arrays(arrays: Arrays) -> dict[str, Array]:
    return {name: unwrap(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class PartialDerivative:
    """The query for one derivative of the output."""

    model: Model
    index: MultiIndex

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        jets = _JetPass(xp, self.model, state, batch["x"], [self.index])
        return Outputs(rows={"derivative": jets.derivatives[self.index]})


@dataclass(frozen=True)
class TermResidualDerivatives:
    """`ResidualDerivatives` for the rows of `term`, where `output_index` selects a residual.

    Each layer's factors are jets, with one result for each nonzero derivative.
    """

    model: Model
    frozen_names: frozenset[str]
    term: DerivativeTerm

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        model, term = self.model, self.term
        jets = _JetPass(
            xp, model, state, batch["x"], term.indices, merged=find_merged_derivatives([term])
        )
        residuals = term.compute_residuals(xp, state, batch, jets.derivatives)
        row_factors = xp.sqrt(scalars["reduction_scale"] * batch[term.weights_key])[:, None]
        factors, residual = [], 0.0
        for position, block in enumerate(residuals.blocks):
            numbers = xp.arange(block.shape[1], dtype=xp.uint32) + position * block.shape[1]
            factors.append(xp.astype(numbers == scalars["output_index"], block.dtype) * row_factors)
            residual = residual + xp.sum(factors[-1] * block, axis=1)
        gradients = residuals.backward(factors)
        output_gradients = jets.backpropagate(gradients.derivatives).output_gradients

        rows = {"residual": residual, **gradients.scalars}
        predecessors = find_predecessors(model.layers, previous_name="")
        outputs = {"": jets.input, **jets.hidden.outputs}
        for layer in model.select_trainable_layers(self.frozen_names):
            factor_jets = {
                "input": outputs[predecessors[layer.name]],
                "output_gradient": output_gradients[layer.name],
            }
            for part, jet in factor_jets.items():
                for index, array in get_derivatives(jet, jets.indices).items():
                    rows[layer.key(part) + get_derivative_key(index)] = array
        return Outputs(rows=rows)
