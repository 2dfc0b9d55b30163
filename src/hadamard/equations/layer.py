"""The interface of a layer.

A network assigns each layer a name, which prefixes the keys of its arrays: `dense1.weight`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from hadamard.equations.activations import AnyActivation
from hadamard.equations.autodiff.array import unwrap
from hadamard.equations.autodiff.reverse import TapeNamespace
from hadamard.equations.initializers import Initializer
from hadamard.program import EMPTY, Array, Arrays, Namespace, Shape


class Mode(NamedTuple):
    """Whether a forward pass is for training or for inference."""

    training: bool = False
    frozen: frozenset[str] = frozenset()  # layer names
    scalars: Arrays = EMPTY  # in training: the batch size as "rows", and layers' random keys


INFERENCE = Mode()


class Backward(NamedTuple):
    """The result of a layer's backward function.

    Parameters
    ----------
    input_gradient : array of shape (rows, input width)
        The gradient of the loss with respect to the layer's input.
    gradients : mapping of str to array, default={}
        The gradient for each key in `Layer.parameter_shapes`, summed over the batch.
    output_gradients : mapping of str to array, default={}
        Only for a container such as `Residual`: the gradient with respect to each sublayer's
        output, by layer name.

    Examples
    --------
    >>> import numpy as np
    >>> import hadamard as hd
    >>> def backward(gradient):  # of a layer that doubles its input
    ...     return hd.Backward(2 * gradient)
    >>> backward(np.ones((1, 2))).input_gradient.tolist()
    [[2.0, 2.0]]
    """

    input_gradient: Array
    gradients: Arrays = EMPTY
    output_gradients: Arrays = EMPTY


class Forward(NamedTuple):
    """The result of `Layer.forward`.

    Parameters
    ----------
    output : array of shape (rows, output width)
        The layer's output.
    backward : callable, optional
        `backward(gradient)` takes the gradient of the loss with respect to `output`, and returns a
        `Backward`. By default, the layer's `forward` is differentiated automatically.
    statistics : mapping of str to array, default={}
        New values for keys in `Layer.statistic_shapes`. A training step stores them.
    outputs : mapping of str to array, default={}
        Only for a container such as `Residual`: each sublayer's output, by layer name.

    Examples
    --------
    >>> import numpy as np
    >>> import hadamard as hd
    >>> a = np.array([[1.0, 2.0]])
    >>> result = hd.Forward(a * a, lambda gradient: hd.Backward(2 * a * gradient))
    >>> result.backward(np.ones((1, 2))).input_gradient.tolist()
    [[2.0, 4.0]]
    """

    output: Array
    backward: Callable[[Array], Backward] = None  # type: ignore[assignment]
    statistics: Arrays = EMPTY
    outputs: Arrays = EMPTY


class InitContext(NamedTuple):
    """The argument of `Layer.initialize`."""

    rng: np.random.Generator  # seeded from the network's seed, separately for each layer
    init: str | Initializer  # the network's `init` argument
    activation: AnyActivation | None  # the activation that follows the layer, if any
    is_first: bool  # whether no dense layer precedes the layer
    input_activation: AnyActivation | None = None  # the last one since the previous dense layer


class Widths(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Layer:
    """Base class of all layers, built-in and user-defined.

    A subclass is a frozen dataclass that implements `forward`. If it has parameters, it also
    implements `parameter_shapes`. Every other method has a default.

    Attributes
    ----------
    name : str
        Assigned by the network: the class's name prefix and a number, as in `gain1`.
    uses_batch_statistics : bool
        Class attribute. True if a row's output in training depends on the other rows.
    uses_random_key : bool
        Class attribute. If true, `mode.scalars[self.key("key")]` is a `uint32` that differs at
        each training step.
    must_be_first : bool
        Class attribute. True if the layer can read only the network's input.

    Examples
    --------
    >>> import hadamard as hd
    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Double(hd.Layer):
    ...     def forward(self, xp, values, a, mode):
    ...         return 2 * a
    >>> hd.Network([Double(), hd.Dense(1, 1)]).predict([3.0], layer="double1").tolist()
    [[6.0]]
    """

    _: KW_ONLY
    name: str = ""
    # Replaces `forward` in a user-defined layer that a network has traced.
    _traced_forward: Callable[..., Forward] | None = field(default=None, repr=False)

    uses_batch_statistics: ClassVar[bool] = False
    uses_random_key: ClassVar[bool] = False
    must_be_first: ClassVar[bool] = False
    is_normalization: ClassVar[bool] = False  # whether it normalizes each row
    is_columnwise: ClassVar[bool] = False  # whether each output column reads only its input column
    custom_object_kind: ClassVar[str] = "layer"
    _is_built_in: ClassVar[bool] = False

    def __init_subclass__(cls, *, is_built_in: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_built_in = is_built_in  # not inherited by a user's subclass of a built-in layer

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        """Compute the layer's output for a batch.

        Parameters
        ----------
        xp : namespace
            The Array API namespace to compute with.
        values : mapping of str to array
            The network's arrays. This layer's are under `self.key(part)`.
        a : array of shape (rows, width)
            The previous layer's output.
        mode : Mode
            `mode.training` is true in `fit` and `step`.

        Returns
        -------
        array or Forward
            The output. A `Forward` can add a backward function, and new statistics.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward.")

    def key(self, part: str) -> str:
        """Return the key of this layer's array `part`, as in `"dense1.weight"`."""
        return f"{self.name}.{part}"

    def parameter_shapes(self) -> dict[str, Shape]:
        """Return the shape of each trainable array, by key. An array has at most two axes."""
        return {}

    def statistic_shapes(self) -> dict[str, Shape]:
        """Return the shape of each array that prediction uses but the optimizer does not update."""
        return {}

    def initialize(self, context: InitContext) -> dict[str, Array]:
        """Return initial NumPy values by key. Omitted arrays are initialized to 0.

        `context.rng` is a seeded NumPy generator. The default sets the array `scale` to 1.
        """
        shape = self.parameter_shapes().get(self.key("scale"))
        return {} if shape is None else {self.key("scale"): np.ones(shape)}

    def get_widths(self) -> tuple[int, int] | None:
        """Return the input and output widths, or None if the layer preserves any width.

        The default reads the integer fields `inputs` and `outputs`, or else `width`.
        """
        for names in (("inputs", "outputs"), ("width", "width")):
            input_width, output_width = (getattr(self, name, None) for name in names)
            if isinstance(input_width, Integral) and isinstance(output_width, Integral):
                return Widths(int(input_width), int(output_width))
        return None

    @classmethod
    def get_name_prefix(cls) -> str:
        """Return the prefix of the layer's names. The default is the class name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def get_config(self) -> dict[str, Any]:
        """Return the arguments to save. They may be numbers, strings, None and tuples of those."""
        base_names = {base_field.name for base_field in fields(Layer)}
        names = [layer_field.name for layer_field in fields(self) if layer_field.init]
        return {name: getattr(self, name) for name in names if name not in base_names}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Return a layer from the result of `get_config`."""
        return cls(**config)

    def compute_per_sample_gradients(
        self, values: Arrays, a: Array, output_gradient: Array
    ) -> dict[str, Array]:
        """Return each parameter's gradient for each row, in NumPy, with the rows on axis 0.

        The default runs `forward` and its backward function on one row at a time.
        """
        xp, row_gradients = a.__array_namespace__(), []
        for index in range(a.shape[0]):
            backward = self.apply(xp, values, a[index : index + 1], INFERENCE).backward
            row_gradients.append(backward(output_gradient[index : index + 1]).gradients)
        stacked_gradients = {}
        for key in self.parameter_shapes():
            stacked_gradients[key] = np.stack([unwrap(row[key]) for row in row_gradients])
        return stacked_gradients

    def count_unscaled_inputs(self) -> int:
        """Return how many leading columns of `x` are not standardized, if this layer is first."""
        return 0

    def check_inputs(self, x: Array) -> None:
        """Raise `ValueError` for invalid values in the NumPy array of those unscaled columns."""

    def check_derivative(self, input_indices: tuple[int, ...]) -> None:
        """Raise `ValueError` if the derivative by these inputs of the network does not exist."""

    def format_details(self) -> str:
        """Return the text that follows the layer's name in the `repr` of a network."""
        return ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())

    def apply(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        """Run `forward`, or its trace. The library calls this method; do not override it."""
        if self._is_built_in:
            return _add_backward(self, xp, values, a, mode, self.forward(xp, values, a, mode))
        run_forward = self._traced_forward or run_checked_forward
        return run_forward(self, xp, values, a, mode)

    def get_activation(self) -> AnyActivation | None:
        """Return the function of an activation layer, or None for any other layer."""
        return None

    def get_sublayers(self) -> tuple[Layer, ...]:
        """Return the layers inside a container. The first one receives the container's input."""
        return ()

    def replace_sublayers(self, sublayers: Sequence[Any]) -> Self:
        """Return a copy of a container with these sublayers. Any other layer returns itself."""
        return self


def validate_widths(layer: Layer, *field_names: str) -> None:
    for field_name in field_names:
        width = getattr(layer, field_name)
        argument = f"{type(layer).__name__}'s {field_name}, a layer width,"
        if isinstance(width, bool) or not hasattr(width, "__index__"):
            raise TypeError(f"{argument} must be an integer, not {width!r}.")
        if width < 1:
            raise ValueError(f"{argument} must be at least 1, not {width}.")
        object.__setattr__(layer, field_name, operator.index(width))


def is_user_defined(layer: Layer) -> bool:
    return not layer._is_built_in


def _call_forward(layer: Layer, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
    result: Any = layer.forward(xp, values, a, mode)
    if isinstance(result, Forward):
        return result
    if not hasattr(result, "shape"):
        raise TypeError(
            f"{type(layer).__name__}.forward returned {type(result).__name__}. "
            "Return hd.Forward(output, backward), or only the output."
        )
    return Forward(result)


def _add_backward(
    layer: Layer, xp: Namespace, values: Arrays, a: Array, mode: Mode, result: Forward
) -> Forward:
    """Return `result`, with an automatic backward function if it has none."""
    if cast(object, result.backward) is not None:
        return result

    def backward(gradient: Array) -> Backward:
        """Repeat the forward pass on a tape. A compiler merges it with the first one."""
        tape = TapeNamespace(xp)
        keys = list(layer.parameter_shapes())
        variables = [tape.create_variable(array) for array in (a, *(values[key] for key in keys))]
        tape_values = tape.create_constants(values) | dict(zip(keys, variables[1:], strict=True))
        tape_mode = mode._replace(scalars=tape.create_constants(mode.scalars))
        output = _call_forward(layer, tape, tape_values, variables[0], tape_mode).output
        input_gradient, *gradients = tape.compute_adjoints(output, gradient, variables)
        return Backward(input_gradient, dict(zip(keys, gradients, strict=True)))

    return result._replace(backward=backward)


def run_checked_forward(
    layer: Layer, xp: Namespace, values: Arrays, a: Array, mode: Mode
) -> Forward:
    """Run a user-defined `forward`, and validate the types and shapes that both passes return."""
    class_name = type(layer).__name__
    result = _add_backward(layer, xp, values, a, mode, _call_forward(layer, xp, values, a, mode))
    _, output_width = layer.get_widths() or (a.shape[1], a.shape[1])
    if tuple(result.output.shape[1:]) != (output_width,):
        raise ValueError(
            f"{class_name}.forward returned shape {result.output.shape}, but the layer's output "
            f"width is {output_width}. To change the width, declare the fields inputs and outputs, "
            "or override get_widths."
        )
    statistic_shapes = layer.statistic_shapes()
    for key, statistic in result.statistics.items():
        if key.startswith(layer.key("")) and statistic.shape != statistic_shapes.get(key):
            raise ValueError(
                f"{class_name}.forward returned statistics[{key!r}] with shape {statistic.shape}, "
                f"but statistic_shapes is {statistic_shapes}. Make them agree."
            )

    def backward(gradient: Array) -> Backward:
        return _validate_backward(layer, result.backward(gradient), a, mode)

    return result._replace(backward=backward)


def _validate_backward(layer: Layer, result: object, a: Array, mode: Mode) -> Backward:
    subject = f"The backward function of {type(layer).__name__}"
    if not isinstance(result, Backward):
        raise TypeError(
            f"{subject} returned {type(result).__name__}. "
            "Return hd.Backward(input_gradient, gradients)."
        )
    if result.input_gradient.shape[1:] != a.shape[1:]:
        raise ValueError(
            f"{subject} returned an input_gradient of shape {result.input_gradient.shape}. "
            f"Return the shape of the input, {a.shape}."
        )
    if layer.name in mode.frozen:
        return result
    for key, shape in layer.parameter_shapes().items():
        if key not in result.gradients:
            raise ValueError(
                f"{subject} returned no gradient for {key}. Return one for each parameter, or "
                "declare the array in statistic_shapes if it is not trained."
            )
        if result.gradients[key].shape != shape:
            raise ValueError(
                f"{subject} returned shape {result.gradients[key].shape} for {key}. "
                f"Sum the gradient over the batch, to the parameter's shape {shape}."
            )
    return result
