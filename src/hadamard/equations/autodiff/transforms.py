"""The derivatives of a user's activation and loss. Each is hashable and can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass

from hadamard.equations.autodiff.reverse import TapeNamespace
from hadamard.equations.autodiff.taylor import TaylorNamespace, get_derivative
from hadamard.program import Array, Namespace


def differentiate_elementwise(
    xp: Namespace, function: Callable[[Namespace, Array], Array], z: Array, order: int
) -> Array:
    """Return the derivative of this `order` of the elementwise `function(xp, z)`."""
    taylor = TaylorNamespace(xp)
    result = function(taylor, taylor.create_jet({(): z, (0,): xp.ones_like(z)}))
    derivative = get_derivative(result, (0,) * order)
    return xp.zeros_like(z) if derivative is None else derivative


@dataclass(frozen=True)
class AutomaticDerivative:
    """The `derivative` of an `Activation`."""

    forward: Callable[[Namespace, Array], Array]

    def __call__(self, xp: Namespace, z: Array, a: Array) -> Array:
        return differentiate_elementwise(xp, self.forward, z, order=1)


@dataclass(frozen=True)
class AutomaticGradient:
    """The `gradient` of a `Loss`."""

    value: Callable[..., Array]

    def __call__(self, xp: Namespace, a: Array, y: Array, /, **parameters: Array) -> Array:
        tape = TapeNamespace(xp)
        variable = tape.create_variable(a)
        constants = tape.create_constants(parameters)
        losses = tape.asarray(self.value(tape, variable, tape.create_constant(y), **constants))
        [gradient] = tape.compute_adjoints(losses, xp.ones_like(losses.value), [variable])
        return gradient
