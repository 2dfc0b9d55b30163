"""Another library's model, or part of a network, in the terms of `Network`."""

from dataclasses import dataclass, field, replace
from typing import Any

from hadamard.equations.layer_sequences import iter_layers
from hadamard.inputs.features import Labels
from hadamard.program import Array
from hadamard.runtime import updates
from hadamard.runtime.engine import Engine


@dataclass(frozen=True)
class LayerState:
    values: dict[str, Array] = field(default_factory=dict)  # by part, such as "weight"
    is_frozen: bool = False


@dataclass(frozen=True)
class NetworkDescription:
    arguments: dict[str, Any]  # of `Network`
    layer_states: list[LayerState]  # of the layers that have arrays, in post-order
    other_values: dict[str, Array] = field(default_factory=dict)  # by key, such as the scaling's
    columns: Labels | None = None
    target_columns: Labels | None = None
    has_class_targets: bool = True
    is_scaling_fitted: bool = True

    def merge_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `Network`, with the caller's `options`."""
        if conflicts := options.keys() & {"layers", "activation", "output"}:
            raise TypeError(f"{min(conflicts)} is read from the converted model. Omit it.")
        return self.arguments | options

    def load_into(self, engine: Engine) -> None:
        """Set the arrays, frozen layers and column labels of a network built from `arguments`."""
        layers = [
            layer
            for layer in iter_layers(engine.require_state().spec.model.configured_layers)
            if layer.parameter_shapes() or layer.statistic_shapes()
        ]
        values, frozen_names = dict(self.other_values), []
        for layer, state in zip(layers, self.layer_states, strict=True):
            values |= {layer.key(part): array for part, array in state.values.items()}
            if state.is_frozen:
                frozen_names.append(layer.name)
        with engine.activate():
            updates.set_parameters(engine, values)
            if frozen_names:
                updates.set_frozen(engine, frozen_names, frozen=True)
            train_state = engine.require_state()
            spec = replace(
                train_state.spec,
                columns=self.columns,
                target_columns=self.target_columns,
                has_class_targets=self.has_class_targets,
                is_scaling_fitted=self.is_scaling_fitted
                and bool(train_state.spec.model.input_scaling),
            )
            engine.commit(train_state._replace(spec=spec))
