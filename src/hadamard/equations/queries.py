"""Read-only queries of a network. Each is a program function of one batch."""

from dataclasses import dataclass

from hadamard.equations.layer import INFERENCE
from hadamard.equations.layer_sequences import apply_layers, find_predecessors
from hadamard.equations.model import Model
from hadamard.program import Arrays, Namespace, Outputs


@dataclass(frozen=True)
class Prediction:
    """The output, or the output of one named layer."""

    model: Model
    layer: str | None = None

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = self.model.forward(xp, state, batch["x"])
        return Outputs(rows={"a": result.outputs[self.layer] if self.layer else result.output})


@dataclass(frozen=True)
class TotalLoss:
    """The sum of the batch's row losses, and the L1 and L2 penalty."""

    model: Model

    @property
    def weight_field(self) -> str | None:
        return self.model.weight_field

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        totals = {"loss": xp.sum(self.model.compute_row_losses(xp, state, batch))}
        if self.model.penalty:
            totals["penalty"] = self.model.compute_penalty(xp, state)
        return Outputs(totals=totals)


@dataclass(frozen=True)
class Gradients:
    """The batch's contribution to the gradient of the mean loss. `reduction_scale` is 1/n."""

    model: Model
    frozen_names: frozenset[str]
    includes_loss: bool = False  # adds the total "loss" and its terms, without the penalties

    @property
    def weight_field(self) -> str | None:
        return self.model.weight_field

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = self.model.backpropagate(xp, state, batch, scalars["reduction_scale"])
        names = self.model.get_trainable_parameters(self.frozen_names)
        totals = {"loss": result.loss, **result.term_losses} if self.includes_loss else {}
        # A trainable scalar has no gradient in a loss without its constraint.
        zero = xp.zeros_like(result.loss)
        return Outputs(totals=totals | {name: result.gradients.get(name, zero) for name in names})


@dataclass(frozen=True)
class VectorJacobianProduct:
    """The gradients of Σ output ⊙ `batch["output_gradient"]`, by the inputs and the parameters."""

    model: Model
    frozen_names: frozenset[str]

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = self.model.forward(xp, state, batch["x"]).backward(batch["output_gradient"])
        names = filter(
            result.gradients.__contains__, self.model.get_trainable_parameters(self.frozen_names)
        )
        totals = {name: result.gradients[name] for name in names}
        return Outputs(rows={"input_gradient": result.input_gradient}, totals=totals)


@dataclass(frozen=True)
class LayerActivations:
    """For each row, the outputs of some layers, and the loss gradient at the outputs of others."""

    model: Model
    output_layers: tuple[str, ...]  # each gives the result "{name}.output"
    gradient_layers: tuple[str, ...]  # each gives the result "{name}.output_gradient"

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = self.model.backpropagate(xp, state, batch, 1.0)
        rows = {f"{name}.output": result.outputs[name] for name in self.output_layers}
        for name in self.gradient_layers:
            rows[f"{name}.output_gradient"] = result.output_gradients[name]
        return Outputs(rows=rows)


@dataclass(frozen=True)
class JacobianRows:
    """∂aⱼ/∂x for each row, for `output_count` outputs j that start at the scalar `first_output`.

    The outputs share one forward pass, and each has a separate backward pass.
    """

    model: Model
    output_count: int

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = self.model.forward(xp, state, batch["x"])
        output = result.output
        derivatives = {}
        for offset in range(self.output_count):
            output_indices = xp.arange(self.model.outputs, dtype=xp.uint32)
            is_selected = output_indices == scalars["first_output"] + offset
            output_gradient = xp.broadcast_to(xp.astype(is_selected, output.dtype), output.shape)
            derivatives[f"derivatives{offset}"] = result.backward(output_gradient).input_gradient
        return Outputs(rows=derivatives)


@dataclass(frozen=True)
class ResidualDerivatives:
    """For each row, one output's residual r and the factors of ∂r/∂parameters.

    r = √(`reduction_scale` · weight) · (aⱼ − yⱼ) for j = `output_index`, so that the quadratic loss
    is ½ Σ r². The factors are each trainable layer's input, and ∂r/∂(its output).
    """

    model: Model
    frozen_names: frozenset[str]

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        model = self.model
        hidden = apply_layers(xp, model.layers, state, batch["x"], INFERENCE)
        z = hidden.output
        a = model.output.forward(xp, z)
        is_selected = xp.arange(model.outputs, dtype=xp.uint32) == scalars["output_index"]
        factors = xp.astype(is_selected, a.dtype) * xp.sqrt(scalars["reduction_scale"])
        factors = xp.broadcast_to(factors, a.shape)
        if "weights" in batch:
            factors = factors * xp.sqrt(batch["weights"])[:, None]
        y = model.compute_targets(xp, state, batch, z)
        rows = {"residual": xp.sum(factors * (a - y), axis=1)}
        backward = hidden.backward(model.output.backward(xp, z, a, factors))
        predecessors = find_predecessors(model.layers, previous_name="")
        outputs = {"": batch["x"], **hidden.outputs}
        for layer in model.select_trainable_layers(self.frozen_names):
            rows[layer.key("input")] = outputs[predecessors[layer.name]]
            rows[layer.key("output_gradient")] = backward.output_gradients[layer.name]
        return Outputs(rows=rows)
