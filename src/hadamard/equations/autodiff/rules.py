"""The partial derivatives of the Array API's elementwise functions."""

import math
from collections.abc import Callable
from functools import wraps

from hadamard.program import Array, Namespace

# `partial(xp, result, *operands)` is the derivative by one operand. None stands for 0.
type Partial = Callable[..., Array] | None


def define_partials(*partials: Partial) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Decorate an elementwise `function(xp, *operands)`, like `jax.custom_jvp`.

    Automatic differentiation then uses `partials`, instead of the function's operations.
    """

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        @wraps(function)
        def apply_function(xp: Namespace, *operands: Array) -> Array:
            if hasattr(type(xp), "apply_with_partials"):
                return xp.apply_with_partials(apply_function, partials, operands)
            return function(xp, *operands)

        return apply_function

    return decorate


@define_partials(None, lambda xp, result, z, a: -2 * a)
def compute_tanh_derivative(xp: Namespace, z: Array, a: Array) -> Array:
    """1 − a² = (1 − |a|)(1 + |a|), where 1 − |a| = (1 + |a|) · exp(−2|z|)."""
    return xp.square(1 + xp.abs(a)) * xp.exp(-2 * xp.abs(z))


def _compute_base_partial(xp: Namespace, result: Array, x: Array, exponent: Array) -> Array:
    return exponent * x ** xp.where(exponent == 0, 1.0, exponent - 1)


def _compute_exponent_partial(xp: Namespace, result: Array, x: Array, exponent: Array) -> Array:
    return result * xp.log(xp.where(x == 0, 1.0, x))


PARTIALS: dict[str, tuple[Partial, ...]] = {
    "acos": (lambda xp, result, x: -1 / xp.sqrt((1 - x) * (1 + x)),),
    "acosh": (lambda xp, result, x: 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),),
    "asin": (lambda xp, result, x: 1 / xp.sqrt((1 - x) * (1 + x)),),
    "asinh": (lambda xp, result, x: 1 / xp.sqrt(1 + x * x),),
    "atan": (lambda xp, result, x: 1 / (1 + x * x),),
    "atan2": (
        lambda xp, result, y, x: x / (x * x + y * y),
        lambda xp, result, y, x: -y / (x * x + y * y),
    ),
    "atanh": (lambda xp, result, x: 1 / ((1 - x) * (1 + x)),),
    "cos": (lambda xp, result, x: -xp.sin(x),),
    "cosh": (lambda xp, result, x: xp.sinh(x),),
    "exp": (lambda xp, result, x: result,),
    "expm1": (lambda xp, result, x: xp.exp(x),),
    "hypot": (lambda xp, result, x, y: x / result, lambda xp, result, x, y: y / result),
    "log": (lambda xp, result, x: 1 / x,),
    "log1p": (lambda xp, result, x: 1 / (1 + x),),
    "log2": (lambda xp, result, x: (1 / math.log(2)) / x,),
    "log10": (lambda xp, result, x: (1 / math.log(10)) / x,),
    "logaddexp": (
        lambda xp, result, x, y: xp.exp(x - result),
        lambda xp, result, x, y: xp.exp(y - result),
    ),
    "pow": (_compute_base_partial, _compute_exponent_partial),
    "reciprocal": (lambda xp, result, x: -(result * result),),
    "sin": (lambda xp, result, x: xp.cos(x),),
    "sinh": (lambda xp, result, x: xp.cosh(x),),
    "sqrt": (lambda xp, result, x: 0.5 / result,),
    "square": (lambda xp, result, x: 2 * x,),
    "tan": (lambda xp, result, x: 1 + result * result,),
    "tanh": (lambda xp, result, x: compute_tanh_derivative(xp, x, result),),
}

# Their derivative is 0 wherever it exists.
PIECEWISE_CONSTANT_FUNCTIONS = frozenset({
    "all", "any", "argmax", "argmin", "ceil", "equal", "floor", "floor_divide", "full_like",
    "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal", "logical_and",
    "logical_not", "logical_or", "logical_xor", "not_equal", "ones_like", "round", "sign",
    "signbit", "trunc", "zeros_like",
})  # fmt: skip
