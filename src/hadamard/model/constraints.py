"""`Constraint`, and the conversion of its function to a term of the loss."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from math import inf
from typing import Any

import numpy as np

from hadamard.compiler.linearity import find_linear_coefficients
from hadamard.compiler.recording import ProgramRecording
from hadamard.equations.autodiff.taylor import MultiIndex
from hadamard.equations.model import Model
from hadamard.equations.terms import ConstraintTerm, get_derivative_key
from hadamard.model.derivative_check import check_rows_are_independent
from hadamard.model.differentiability import validate_derivative
from hadamard.program import Array, Arrays, Field, Function, Namespace, Outputs, Program
from hadamard.utils.validation import validate_float, validate_integer

_SAMPLE_ROW_COUNT = 13  # of the call that finds a function's derivatives and its width


@dataclass(frozen=True, eq=False)
class Constraint:
    """A term of the loss on the network's derivatives, such as a differential equation.

    It adds `weight` × the mean of ½‖function − y‖² over its points. See docs/derivatives.md.

    Parameters
    ----------
    function : callable
        `function(xp, x, u)` returns an array of shape `(rows,)` or `(rows, k)`, or a tuple of them.
        `x` has shape `(rows, inputs)`. `u.value` is the network's output, and `u.derivative(i, j)`
        its partial derivative by inputs i and j, up to fourth order. Both have shape
        `(rows, outputs)`. All are in the data's units.
    x : array-like of shape (rows, inputs), or callable
        The points. A function `x(rng)` draws the same number of new points for each epoch, from a
        seeded NumPy generator.
    y : float, array-like or callable, optional
        The target: a number, one row for each point, or a function of the points. The default is 0.
    weight : float, default=1
        The factor of this term.
    batch_size : int, optional
        The number of points in each update. The default is the `batch_size` of `fit`.
    parameters : mapping of str to float, optional
        Trainable scalars, which `function` receives as keyword arguments, and their initial values.
        The scalar `nu` becomes `net.parameters["constraint.nu"]`. A network that has it already
        keeps its value.
    name : str, optional
        The key in `History.term_losses`. The default is the function's name.

    Examples
    --------
    Solve u′ = u with u(0) = 1:

    >>> import hadamard as hd
    >>> import numpy as np
    >>> growth = hd.Constraint(lambda xp, x, u: u.derivative(0) - u.value, np.linspace(0, 1, 32))
    >>> net = hd.Network([1, 8, 1], activation="tanh", seed=0)
    >>> history = net.fit([0.0], [1.0], constraints=[growth], optimizer=hd.LevenbergMarquardt())
    >>> round(net.predict([1.0]).item(), 3)
    2.718
    """

    function: Callable[..., Any]
    x: Any
    y: Any = None
    _: KW_ONLY
    weight: float = 1.0
    batch_size: int | None = None
    parameters: Mapping[str, float] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Constraint takes a function(xp, x, u) first, not {self.function!r}.")
        if not isinstance(self.name, str | None):
            raise TypeError(f"Constraint's name must be a string, not {self.name!r}.")
        object.__setattr__(self, "weight", validate_float("Constraint's weight", self.weight))
        if self.batch_size is not None:
            batch_size = validate_integer("Constraint's batch_size", self.batch_size, minimum=1)
            object.__setattr__(self, "batch_size", batch_size)
        if not isinstance(self.parameters, Mapping | None):
            raise TypeError(
                "Constraint's parameters must be a dict of initial values, such as {'nu': 0.1}, "
                f"not {self.parameters!r}."
            )
        parameters = {}
        for name, value in (self.parameters or {}).items():
            if not (isinstance(name, str) and name.isidentifier()):
                raise ValueError(f"A key of parameters must be an argument's name, not {name!r}.")
            parameters[name] = validate_float(f"parameters[{name!r}]", value, -inf)
        object.__setattr__(self, "parameters", parameters)


def get_scalar_key(name: str) -> str:
    """Return the key of a constraint's trainable scalar in `Network.parameters`."""
    return f"constraint.{name}"


class NetworkOutput:
    """The argument `u` of a constraint's function."""

    def __init__(self, get_array: Callable[[MultiIndex], Array], model: Model) -> None:
        self._get_array, self._model = get_array, model

    @property
    def value(self) -> Array:
        return self._get_array(())

    def derivative(self, *inputs: int) -> Array:
        return self._get_array(validate_derivative(self._model, inputs))


@dataclass(frozen=True, eq=False)
class _ResidualFunction:
    """A constraint's function as the `function` of a `ConstraintTerm`."""

    constraint: Constraint
    model: Model
    offsets: Arrays

    def __call__(self, xp: Namespace, state: Arrays, batch: Arrays, scalars: Arrays) -> Outputs:
        def get_array(index: MultiIndex) -> Array:
            return batch[get_derivative_key(index)]

        return Outputs(rows={"residual": self.compute_residual(xp, state, batch["x"], get_array)})

    def compute_residual(
        self, xp: Namespace, state: Arrays, x: Array, get_array: Callable[[MultiIndex], Array]
    ) -> Array:
        def add_offset(field: str, array: Array) -> Array:
            if field not in self.offsets:
                return array
            return array + xp.asarray(self.offsets[field], dtype=array.dtype)

        def get_uncentered_array(index: MultiIndex) -> Array:
            return get_array(index) if index else add_offset("y", get_array(index))

        scalars = {name: state[get_scalar_key(name)] for name in self.constraint.parameters or ()}
        output = NetworkOutput(get_uncentered_array, self.model)
        result = self.constraint.function(xp, add_offset("x", x), output, **scalars)
        blocks = []
        for block in result if isinstance(result, tuple | list) else [result]:
            shape: tuple[Any, ...] = getattr(block, "shape", ())
            if len(shape) not in (1, 2) or shape[0] != x.shape[0]:
                raise ValueError(
                    "function must return an array of shape (rows,) or (rows, k), or a tuple of "
                    f"them, but returned {type(block).__name__} of shape {shape}."
                )
            blocks.append(block if block.ndim == 2 else block[:, None])
        return xp.concat(blocks, axis=1) if len(blocks) > 1 else blocks[0]


def create_term(
    constraint: Constraint,
    key: str,
    model: Model,
    offsets: Arrays,
    points: Array,
    trace_dtype: str | None,
) -> ConstraintTerm:
    """Check the function on a sample of `points`, and trace it unless `trace_dtype` is None."""
    function = _ResidualFunction(constraint, model, offsets)
    scalars = {
        get_scalar_key(name): np.asarray(value)
        for name, value in (constraint.parameters or {}).items()
    }
    indices, width = _inspect_function(function, scalars, points)
    traced_function: Function = function
    coefficients = []
    if trace_dtype:
        widths = {"x": model.inputs} | dict.fromkeys(
            map(get_derivative_key, indices), model.outputs
        )
        state = tuple(Field(name, (), trace_dtype) for name in scalars)
        batch = tuple(Field(name, (width,), trace_dtype) for name, width in widths.items())
        program = Program(function, trace_dtype, state, batch, (Field("rows", (), trace_dtype),), 1)
        with suppress(Exception):  # the backend may support the code, or else reports the error
            traced_function = ProgramRecording(program)
    if isinstance(traced_function, ProgramRecording):
        by_key = find_linear_coefficients(traced_function.nodes)
        coefficients = [(index, by_key.get(get_derivative_key(index), 0.0)) for index in indices]
    return ConstraintTerm(key, traced_function, indices, tuple(scalars), width, tuple(coefficients))


def _inspect_function(
    function: _ResidualFunction, scalars: Arrays, points: Array
) -> tuple[tuple[MultiIndex, ...], int]:
    """Return the derivatives that `function` reads, and the number of its residuals in a row."""
    rng = np.random.default_rng(0)
    x = points[rng.integers(len(points), size=_SAMPLE_ROW_COUNT)] - function.offsets.get("x", 0.0)
    samples: dict[MultiIndex, Array] = {}

    def compute_residual(rows: slice) -> Array:
        def get_array(index: MultiIndex) -> Array:
            if index not in samples:
                samples[index] = rng.uniform(0.1, 1, (len(x), function.model.outputs))
            return samples[index][rows]

        return function.compute_residual(np, scalars, x[rows].astype(np.float64), get_array)

    with np.errstate(all="ignore"):
        residual = compute_residual(slice(None))
        if residual.shape[1] != compute_residual(slice(1)).shape[1]:
            raise ValueError(
                "function broadcasts shape (rows,) with (rows, 1), which gives (rows, rows). "
                "Write x[:, :1] instead of x[:, 0], because u.value has two axes."
            )
        check_rows_are_independent("function", compute_residual)
    if not samples:
        raise ValueError("function reads neither u.value nor u.derivative, so it trains nothing.")
    return tuple(sorted(samples)), residual.shape[1]
