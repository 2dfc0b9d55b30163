"""Activation functions σ, each with the derivative σ′ that backpropagation multiplies by.

A derivative uses the output `a` where that loses no precision, so that `z` need not be stored.
Where `a` rounds to its asymptote, a difference such as 1 − a is 0 although σ′ is not.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeGuard, cast

from hadamard.equations.autodiff.rules import compute_tanh_derivative, define_partials
from hadamard.equations.autodiff.transforms import AutomaticDerivative
from hadamard.equations.normal_distribution import compute_normal_cdf, compute_normal_density
from hadamard.program import Array, Namespace
from hadamard.utils.validation import check_named_functions, validate_bool, validate_float


@dataclass(frozen=True)
class Activation:
    """A user-defined elementwise activation function, a = σ(z).

    It is fused into the kernels like a built-in activation. A saved file stores only its name, so
    pass the object to `load` in `custom`.

    Parameters
    ----------
    name : str
        The name in `repr` and in saved files.
    forward : callable
        `forward(xp, z)` returns σ(z). `xp` is an Array API namespace.
    derivative : callable, optional
        `derivative(xp, z, a)` returns σ′(z), where `a` is the result of `forward`. By default,
        `forward` is differentiated automatically.
    check : bool, default=True
        Whether to compare `derivative` with finite differences when a network is built. A mismatch
        raises `ValueError`.

    Notes
    -----
    Select a built-in activation by its name:

    | name | σ(z) |
    | --- | --- |
    | `"relu"` | max(z, 0) |
    | `"leaky_relu"` | z if z > 0, otherwise 0.01 z. For another slope, use `LeakyReLU`. |
    | `"elu"` | z if z > 0, otherwise exp(z) − 1 |
    | `"gelu"` | ½ z (1 + tanh(√(2/π) (z + 0.044715 z³))) |
    | `"gelu_exact"` | z Φ(z), where Φ is the normal distribution function: PyTorch's default GELU |
    | `"silu"` | z · sigmoid(z) |
    | `"softplus"` | ln(1 + exp(z)) |
    | `"sigmoid"` | 1 / (1 + exp(−z)) |
    | `"softmax"` | exp(zⱼ) / Σₖ exp(zₖ) |
    | `"tanh"` | tanh(z) |
    | `"sine"` | sin(z) |
    | `"exp"` | exp(z) |
    | `"identity"` | z |

    Examples
    --------
    >>> import hadamard as hd
    >>> square = hd.Activation("square", lambda xp, z: z * z)
    >>> net = hd.Network([1, 1], output=square)
    >>> net.set_parameters({"dense1.weight": [[1.0]]})
    >>> net.predict([3.0]).tolist()
    [[9.0]]
    """

    name: str
    forward: Callable[[Namespace, Array], Array]
    derivative: Callable[[Namespace, Array, Array], Array] = None  # type: ignore[assignment]
    _: KW_ONLY
    check: bool = True

    custom_object_kind: ClassVar[str] = "activation"

    def __post_init__(self) -> None:
        if cast(object, self.derivative) is None:
            object.__setattr__(self, "derivative", AutomaticDerivative(self.forward))
        check_named_functions(
            "Activation", self.name, forward=self.forward, derivative=self.derivative
        )
        validate_bool("Activation's check", self.check)

    def backward(self, xp: Namespace, z: Array, a: Array, gradient: Array) -> Array:
        return gradient * self.derivative(xp, z, a)  # the Hadamard product of BP1 and BP2


@dataclass(frozen=True)
class LeakyReLU:
    """The leaky rectifier: a = z if z > 0, otherwise a = slope · z.

    Parameters
    ----------
    slope : float, default=0.01
        The derivative for negative inputs, PyTorch's `negative_slope`. The activation name
        `"leaky_relu"` selects the default.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 1], output=hd.LeakyReLU(0.25))
    >>> net.set_parameters({"dense1.weight": [[1.0]]})
    >>> net.predict([-2.0, 2.0]).tolist()
    [[-0.5], [2.0]]
    """

    slope: float = 0.01
    name = "leaky_relu"

    custom_object_kind: ClassVar[str] = "activation"  # a subclass is saved by reference

    def __post_init__(self) -> None:
        slope = validate_float("LeakyReLU's slope", self.slope, -math.inf)
        object.__setattr__(self, "slope", slope)

    def forward(self, xp: Namespace, z: Array) -> Array:
        return xp.where(z > 0, z, self.slope * z)

    def backward(self, xp: Namespace, z: Array, a: Array, gradient: Array) -> Array:
        return xp.where(z > 0, gradient, self.slope * gradient)


@dataclass(frozen=True)
class ScaledSine:
    """a = sin(omega · z): the function of the layer `Sine`."""

    omega: float
    name = "scaled_sine"

    def forward(self, xp: Namespace, z: Array) -> Array:
        return xp.sin(self.omega * z)

    def backward(self, xp: Namespace, z: Array, a: Array, gradient: Array) -> Array:
        return gradient * (self.omega * xp.cos(self.omega * z))


@dataclass(frozen=True)
class Softmax:
    """aⱼ = exp zⱼ / Σₖ exp zₖ. It is not elementwise, so it has no σ′ to multiply by."""

    name = "softmax"

    def forward(self, xp: Namespace, z: Array) -> Array:
        exponentials = xp.exp(subtract_row_maximum(xp, z))
        return exponentials / xp.sum(exponentials, axis=1, keepdims=True)

    def backward(self, xp: Namespace, z: Array, a: Array, gradient: Array) -> Array:
        # Subtracting a constant from a row of `gradient` does not change the result. This constant
        # zeroes the entry whose aⱼ is near 1, which avoids cancellation against the sum.
        gradient = gradient - xp.sum(xp.where(a > 0.5, gradient, 0.0), axis=1, keepdims=True)
        return a * (gradient - xp.sum(gradient * a, axis=1, keepdims=True))


@dataclass(frozen=True)
class Identity:
    """a = z."""

    name = "identity"

    def forward(self, xp: Namespace, z: Array) -> Array:
        return z

    def backward(self, xp: Namespace, z: Array, a: Array, gradient: Array) -> Array:
        return gradient


type AnyActivation = Activation | LeakyReLU | ScaledSine | Softmax | Identity


def subtract_row_maximum(xp: Namespace, z: Array) -> Array:
    """Subtract each row's maximum, which preserves the softmax and prevents overflow in `exp`."""
    return z - xp.max(z, axis=1, keepdims=True)


@define_partials(lambda xp, a, z: _compute_sigmoid_derivative(xp, z, a))
def sigmoid(xp: Namespace, z: Array) -> Array:
    return 1 / (1 + xp.exp(-z))


@define_partials(None, lambda xp, result, z, a: 1 - 2 * a)
def _compute_sigmoid_derivative(xp: Namespace, z: Array, a: Array) -> Array:
    """a(1 − a), where 1 − a = a · exp(−z). Compiled code reuses the exponential of `sigmoid`."""
    return a * xp.where(a > 0.5, a * xp.exp(-z), 1 - a)


@define_partials(lambda xp, a, z: sigmoid(xp, z))
def softplus(xp: Namespace, z: Array) -> Array:
    return relu(xp, z) + xp.log1p(xp.exp(-xp.abs(z)))


def _compute_relu_derivative(xp: Namespace, z: Array, a: Array) -> Array:
    return xp.astype(a > 0, a.dtype)


@define_partials(lambda xp, a, z: _compute_relu_derivative(xp, z, a))
def relu(xp: Namespace, z: Array) -> Array:
    return xp.maximum(z, 0.0)


def elu(xp: Namespace, z: Array) -> Array:
    return xp.where(z > 0, z, xp.expm1(xp.minimum(z, 0.0)))


# The tanh form of GELU is z · ½(1 + tanh u), which is z · sigmoid(2u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Above this z², the gate is exactly 0 or 1. Clamping z² prevents 0 · ∞ when it overflows.
_GELU_MAX_SQUARE = 1e4


def _compute_gelu_gate(xp: Namespace, z: Array) -> Array:
    return sigmoid(xp, z * (_GELU_LINEAR + _GELU_CUBIC * (z * z)))


def _compute_gelu_derivative(xp: Namespace, z: Array, a: Array) -> Array:
    gate = _compute_gelu_gate(xp, z)
    square = xp.minimum(z * z, _GELU_MAX_SQUARE)
    return gate + a * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * square)


def _compute_silu_derivative(xp: Namespace, z: Array, a: Array) -> Array:
    gate = sigmoid(xp, z)
    return gate + a * (1 - gate)


def _is_mean_column(xp: Namespace, z: Array) -> Array:
    return xp.arange(z.shape[1], dtype=xp.uint32) < z.shape[1] // 2


def _compute_mean_and_std(xp: Namespace, z: Array) -> Array:
    """z for the first half of the columns, and exp z for the second."""
    is_mean = _is_mean_column(xp, z)
    return xp.where(is_mean, z, xp.exp(xp.where(is_mean, 0.0, z)))


class _BuiltInActivation(Activation):
    def __reduce__(self) -> tuple[object, ...]:
        return get_activation, (self.name,)


_BUILT_IN_ACTIVATIONS: list[AnyActivation] = [
    _BuiltInActivation("sigmoid", sigmoid, _compute_sigmoid_derivative),
    _BuiltInActivation("tanh", lambda xp, z: xp.tanh(z), compute_tanh_derivative),
    _BuiltInActivation("relu", relu, _compute_relu_derivative),
    LeakyReLU(),
    _BuiltInActivation("elu", elu, lambda xp, z, a: xp.exp(xp.minimum(z, 0.0))),
    Softmax(),
    _BuiltInActivation(
        "gelu", lambda xp, z: z * _compute_gelu_gate(xp, z), _compute_gelu_derivative
    ),
    _BuiltInActivation(
        "gelu_exact",
        lambda xp, z: z * compute_normal_cdf(xp, z),
        lambda xp, z, a: compute_normal_cdf(xp, z) + z * compute_normal_density(xp, z),
    ),
    _BuiltInActivation("silu", lambda xp, z: z * sigmoid(xp, z), _compute_silu_derivative),
    _BuiltInActivation("softplus", softplus, lambda xp, z, a: -xp.expm1(-a)),
    _BuiltInActivation("sine", lambda xp, z: xp.sin(z), lambda xp, z, a: xp.cos(z)),
    _BuiltInActivation("exp", lambda xp, z: xp.exp(z), lambda xp, z, a: a),
    Identity(),
]
ACTIVATIONS = {activation.name: activation for activation in _BUILT_IN_ACTIVATIONS}
# The output activation of the loss "gaussian". It differs by column, so it is not in `ACTIVATIONS`.
MEAN_AND_STD = _BuiltInActivation(
    "mean_and_std", _compute_mean_and_std, lambda xp, z, a: xp.where(_is_mean_column(xp, z), 1.0, a)
)


def get_activation(name: str) -> AnyActivation:
    if name == MEAN_AND_STD.name:
        return MEAN_AND_STD
    if name not in ACTIVATIONS:
        raise ValueError(
            f"There is no activation called {name!r}. "
            f"Choose from {', '.join(ACTIVATIONS)}, or pass an hd.Activation."
        )
    return ACTIVATIONS[name]


def is_user_activation(activation: AnyActivation | None) -> TypeGuard[Activation]:
    """Return whether `activation` is a user's instance of `Activation` or of a subclass."""
    return isinstance(activation, Activation) and not isinstance(activation, _BuiltInActivation)


def get_negative_slope(activation: AnyActivation | None) -> float:
    """Return the slope of a `LeakyReLU`, or 0 for any other activation."""
    return activation.slope if isinstance(activation, LeakyReLU) else 0.0


def get_omega(activation: AnyActivation | None) -> float | None:
    """Return the frequency of a `ScaledSine`, or None for any other activation."""
    return activation.omega if isinstance(activation, ScaledSine) else None


def format_activation(activation: AnyActivation) -> str:
    if isinstance(activation, LeakyReLU):
        return f"{activation.name}, slope {activation.slope:g}"
    if isinstance(activation, ScaledSine):
        return f"sine, omega {activation.omega:g}"
    return activation.name
