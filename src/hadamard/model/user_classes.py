"""Traces user-defined layers and optimizers, so that compiled code is keyed by their graphs."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from hadamard.compiler.recording import ProgramRecording
from hadamard.equations.configurable import replace_fields
from hadamard.equations.layer import Backward, Forward, Layer, Mode, run_checked_forward
from hadamard.equations.model import Model
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.optimizer_registry import BUILT_IN_OPTIMIZERS
from hadamard.program import Array, Arrays, Field, Namespace, Outputs, Program, Shape

_TRACE_NAME = "layer"  # so that a trace still applies after pretraining renames its layer


class _RecordedPasses(NamedTuple):
    forward: ProgramRecording
    backward: ProgramRecording  # repeats the forward pass, which the compiler then merges


@dataclass(frozen=True)
class _TracedForward:
    inference: _RecordedPasses
    training: _RecordedPasses
    frozen: _RecordedPasses

    def __call__(
        self, layer: Layer, xp: Namespace, values: Arrays, a: Array, mode: Mode
    ) -> Forward:
        passes = self.inference
        if mode.training:
            passes = self.frozen if layer.name in mode.frozen else self.training
        keys = layer.parameter_shapes() | layer.statistic_shapes()
        # A backend may omit the arrays that the program does not read.
        state = _rename_keys({key: values[key] for key in keys if key in values}, _TRACE_NAME)
        scalars = {"rows": mode.scalars.get("rows", a.shape[0])}
        if mode.training and layer.uses_random_key:
            scalars[f"{_TRACE_NAME}.key"] = mode.scalars[layer.key("key")]

        def backward(gradient: Array) -> Backward:
            outputs = passes.backward(xp, state, {"a": a, "gradient": gradient}, scalars)
            return Backward(outputs.rows["gradient"], _rename_keys(outputs.totals, layer.name))

        outputs = passes.forward(xp, state, {"a": a}, scalars)
        return Forward(outputs.rows["a"], backward, _rename_keys(outputs.state, layer.name))


class _UntracedForward:
    """Calls `forward` directly. No two instances are equal, so they share no compiled code."""

    def __call__(
        self, layer: Layer, xp: Namespace, values: Arrays, a: Array, mode: Mode
    ) -> Forward:
        return run_checked_forward(layer, xp, values, a, mode)


def trace_layer(layer: Layer, input_width: int, dtype: str) -> Layer:
    """Return a copy of `layer` that replays a trace of its `forward`, recorded by this call."""
    template = replace_fields(layer, name=_TRACE_NAME)
    modes = Mode(), Mode(training=True), Mode(training=True, frozen=frozenset([_TRACE_NAME]))
    traced_forward: object = _UntracedForward()
    with suppress(Exception):  # the backend may support the code, or else reports the error
        traced_forward = _TracedForward(
            *(_record_passes(template, mode, input_width, dtype) for mode in modes)
        )
    return replace_fields(layer, _traced_forward=traced_forward)


def remove_trace(layer: Layer) -> Layer:
    return replace_fields(layer, _traced_forward=None)


def _record_passes(layer: Layer, mode: Mode, input_width: int, dtype: str) -> _RecordedPasses:
    def run_forward(xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        result = run_checked_forward(layer, xp, state, batch["a"], mode._replace(scalars=scalars))
        return Outputs(state=result.statistics, rows={"a": result.output})

    def run_backward(xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        forward = run_checked_forward(layer, xp, state, batch["a"], mode._replace(scalars=scalars))
        result = forward.backward(batch["gradient"])
        return Outputs(rows={"gradient": result.input_gradient}, totals=result.gradients)

    _, output_width = layer.get_widths() or (input_width, input_width)
    state = _create_fields(layer.parameter_shapes() | layer.statistic_shapes(), dtype)
    batch = _create_fields({"a": (input_width,), "gradient": (output_width,)}, dtype)
    scalars = Field("rows", (), dtype), Field(layer.key("key"), (), "uint32")
    return _RecordedPasses(
        forward=ProgramRecording(Program(run_forward, dtype, state, batch, scalars, 1)),
        backward=ProgramRecording(Program(run_backward, dtype, state, batch, scalars, 1)),
    )


def fingerprint_optimizer(optimizer: Optimizer, model: Model, dtype: str) -> Hashable:
    """Return a value that is equal only for optimizers whose updates have equal graphs."""
    if type(optimizer) in BUILT_IN_OPTIMIZERS.values():
        return None
    shapes = dict.fromkeys(model.shapes[key] for key in model.get_trainable_parameters())
    try:
        return tuple(_record_update(optimizer, shape, dtype) for shape in shapes)
    except Exception:  # the backend may support the code, or else reports the error
        return object()


def _record_update(optimizer: Optimizer, shape: Shape, dtype: str) -> ProgramRecording:
    def run_update(xp: Namespace, arrays: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        state = {name: arrays[name] for name in optimizer.get_state_shapes(shape)}
        parameter, next_state = optimizer.apply_update(
            xp, arrays[":parameter"], arrays[":gradient"], state, scalars
        )
        return Outputs(totals={":parameter": parameter, **next_state})

    shapes = {":parameter": shape, ":gradient": shape, **optimizer.get_state_shapes(shape)}
    scalars = dict.fromkeys(["rows", *optimizer.compute_coefficients(0.0, 1)], ())
    state_fields, scalar_fields = _create_fields(shapes, dtype), _create_fields(scalars, dtype)
    return ProgramRecording(Program(run_update, dtype, state_fields, (), scalar_fields, 1))


def _create_fields(shapes: Arrays, dtype: str) -> tuple[Field, ...]:
    return tuple(Field(name, shape, dtype) for name, shape in shapes.items())


def _rename_keys(arrays: Arrays, layer_name: str) -> dict[str, Array]:
    return {f"{layer_name}.{key.partition('.')[2]}": array for key, array in arrays.items()}
