"""Traces user-defined activations and losses, which captures the variables that they read.

A model's user-defined functions are replaced by their recordings. Compiled code is keyed by the
model, and so by the recorded operations and constants rather than by the functions' identity.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from hadamard.equations.activations import Activation, is_user_activation
from hadamard.equations.configurable import replace_fields
from hadamard.equations.layer import Layer
from hadamard.equations.layer_sequences import map_layers
from hadamard.equations.layers import Activate, is_user_defined
from hadamard.equations.losses import Loss
from hadamard.equations.model import Model
from hadamard.model.user_classes import remove_trace, trace_layer
from hadamard.program import Array, Namespace

type Signature = tuple[int, ...]  # the width of each array argument, or 0 for a scalar
type Recorder = Callable[[Callable[..., Array], Signature], Callable[..., Array]]


class TracedFunction:
    """Records `function` once for each of `signatures`, and replays the recordings.

    If `function` is itself a `TracedFunction`, its recordings are kept. `scalar_names` are its
    keyword arguments, which a signature omits.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        signatures: Iterable[Signature],
        record: Recorder,
        scalar_names: tuple[str, ...] = (),
    ) -> None:
        existing_recordings: dict[Signature, Callable[..., Array]] = {}
        if isinstance(function, TracedFunction):
            existing_recordings = function.recordings
            function = function.function
        self.function: Callable[..., Array] = function
        self.signatures, self._scalar_names = sorted(signatures), scalar_names
        self.recordings: dict[Signature, Callable[..., Array]] = {}
        for widths in self.signatures:
            # After a failure, the backend calls `function` directly and reports any error.
            with suppress(Exception):
                self.recordings[widths] = existing_recordings.get(widths) or record(
                    self._call_with_scalars, widths + (0,) * len(scalar_names)
                )
        # A missing recording makes the key unique, because equivalence cannot be verified.
        self._key = tuple(self.recordings.get(widths, object()) for widths in self.signatures)
        self._hash = hash(self._key)

    def __call__(self, xp: Namespace, /, *arrays: Array, **scalars: Array) -> Array:
        widths = tuple(array.shape[1] for array in arrays if array.ndim == 2)
        function = self.recordings.get(widths, self._call_with_scalars)
        return function(xp, *arrays, *(scalars[name] for name in self._scalar_names))

    def _call_with_scalars(self, xp: Namespace, *arguments: Array) -> Array:
        array_count = len(arguments) - len(self._scalar_names)
        scalars = dict(zip(self._scalar_names, arguments[array_count:], strict=True))
        return self.function(xp, *arguments[:array_count], **scalars)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedFunction) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


def trace_functions(
    model: Model, record: Recorder, dtype: str, target_width: int | None = None
) -> Model:
    """Return `model` with new traces of its user-defined activations, layers and loss."""
    model = restore_functions(model)
    activation_widths: defaultdict[Activation, set[int]] = defaultdict(set)
    input_widths = {}
    width = model.inputs
    for layer in (*model.all_layers, Activate(model.output)):
        input_widths[layer.name] = width
        _, width = layer.get_widths() or (width, width)
        activation = layer.get_activation()
        if is_user_activation(activation):
            activation_widths[activation].add(width)
    traced_activations = {
        activation: _trace_activation(activation, widths, record)
        for activation, widths in activation_widths.items()
    }
    model = _replace_user_code(
        model,
        traced_activations.__getitem__,
        lambda layer: trace_layer(layer, input_widths[layer.name], dtype),
    )
    return trace_loss(model, record, target_width)


def _trace_activation(activation: Activation, widths: set[int], record: Recorder) -> Activation:
    forward = TracedFunction(activation.forward, [(width,) for width in widths], record)
    derivative = TracedFunction(activation.derivative, [(width, width) for width in widths], record)
    return replace_fields(activation, forward=forward, derivative=derivative)


def trace_loss(model: Model, record: Recorder, target_width: int | None) -> Model:
    """Return `model` with its loss traced for `target_width`. An existing trace is reused.

    If `target_width` is None, the widths are 1, 2, `model.outputs` and `2 * model.outputs`.
    """
    if not model.loss.is_user_defined:
        return model
    loss = cast(Loss, model.loss)
    target_widths = {target_width} if target_width else {1, 2, model.outputs, 2 * model.outputs}
    if loss.output_units:
        target_widths = {model.target_count}
    signatures = sorted((model.outputs, width) for width in target_widths)
    if isinstance(loss.value, TracedFunction) and loss.value.signatures == signatures:
        return model
    value = TracedFunction(loss.value, signatures, record, loss.parameter_names)
    gradient = TracedFunction(loss.gradient, signatures, record, loss.parameter_names)
    return replace(model, loss=replace_fields(loss, value=value, gradient=gradient))


def get_target_width(model: Model) -> int | None:
    """Return the target width for which a user-defined loss was last traced, if any."""
    value = getattr(model.loss, "value", None)
    if isinstance(value, TracedFunction) and len(value.signatures) == 1:
        return value.signatures[0][1]
    return None


def restore_functions(model: Model) -> Model:
    """Return `model` with the user's original functions instead of their traces."""
    model = _replace_user_code(model, _restore_activation, remove_trace)
    if not model.loss.is_user_defined:
        return model
    loss = cast(Loss, model.loss)
    value, gradient = _unwrap_function(loss.value), _unwrap_function(loss.gradient)
    return replace(model, loss=replace_fields(loss, value=value, gradient=gradient))


def _restore_activation(activation: Activation) -> Activation:
    return replace_fields(
        activation,
        forward=_unwrap_function(activation.forward),
        derivative=_unwrap_function(activation.derivative),
    )


def _unwrap_function(function: Callable[..., Array]) -> Callable[..., Array]:
    return function.function if isinstance(function, TracedFunction) else function


def _replace_user_code(
    model: Model,
    transform_activation: Callable[[Activation], Activation],
    transform_layer: Callable[[Layer], Layer],
) -> Model:
    """Apply the transforms to each user-defined activation and layer."""

    def has_user_code(layer: Layer) -> bool:
        return is_user_defined(layer) or is_user_activation(layer.get_activation())

    def transform(layer: Layer) -> list[Layer]:
        activation = layer.get_activation()
        if is_user_activation(activation):
            return [Activate(transform_activation(activation), name=layer.name)]
        return [transform_layer(layer) if is_user_defined(layer) else layer]

    if not any(map(has_user_code, (*model.all_layers, Activate(model.output)))):
        return model
    output = model.output
    if is_user_activation(output):
        output = transform_activation(output)
    return replace(model, layers=tuple(map_layers(model.layers, transform)), output=output)
