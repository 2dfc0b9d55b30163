"""Weight initializers. They run on the host, so every backend starts from the same values."""

import math
from collections.abc import Callable

import numpy as np

from hadamard.equations.activations import AnyActivation, get_negative_slope
from hadamard.program import Array, Shape

type Initializer = Callable[[np.random.Generator, Shape], Array]

_RELU_FAMILY = ("relu", "leaky_relu", "elu", "gelu", "gelu_exact", "silu", "softplus")
_FIRST_OMEGA = 30
INITIALIZERS = ("auto", "xavier", "he", "lecun", "standard_normal")


def xavier(rng: np.random.Generator, shape: Shape) -> Array:
    """Sample uniformly from ±√(6 / (fan_in + fan_out)) (Glorot and Bengio, 2010)."""
    bound = math.sqrt(6 / sum(shape))
    return rng.uniform(-bound, bound, shape)


def he(rng: np.random.Generator, shape: Shape, slope: float = 0.0) -> Array:
    """Sample from a normal with std √(2 / ((1 + slope²) · fan_in)) (He et al., 2015)."""
    return rng.normal(0, math.sqrt(2 / ((1 + slope**2) * shape[1])), shape)


def lecun(rng: np.random.Generator, shape: Shape) -> Array:
    """Sample from a normal with std √(1 / fan_in)."""
    return rng.normal(0, math.sqrt(1 / shape[1]), shape)


def siren(rng: np.random.Generator, shape: Shape, *, is_first: bool) -> Array:
    """Sample uniformly from ±√(6 / fan_in) (Sitzmann et al., 2020).

    In the first layer, the bound is 30 / fan_in.
    """
    bound = _FIRST_OMEGA / shape[1] if is_first else math.sqrt(6 / shape[1])
    return rng.uniform(-bound, bound, shape)


def initialize_siren_layer(
    rng: np.random.Generator, shape: Shape, omega: float, *, is_first: bool
) -> tuple[Array, Array]:
    """Return the weight and the bias of a dense layer before or after sin(omega · z)."""
    weight = siren(rng, shape, is_first=is_first) / (_FIRST_OMEGA if is_first else omega)
    return weight, rng.uniform(-1, 1, shape[0]) / math.sqrt(shape[1])


def choose_initializer(activation: AnyActivation | None) -> str:
    """Return the initializer that `init="auto"` selects for a layer followed by `activation`."""
    name = activation.name if activation else None
    if name in _RELU_FAMILY:
        return "he"
    return "siren" if name in ("sine", "scaled_sine") else "xavier"


def initialize_weight(
    init: str | Initializer,
    rng: np.random.Generator,
    shape: Shape,
    activation: AnyActivation | None,
    *,
    is_first: bool,
) -> Array:
    """Return the `(outputs, inputs)` weight matrix of a dense layer followed by `activation`."""
    if callable(init):
        return init(rng, shape)
    initializer_name = choose_initializer(activation) if init == "auto" else init
    match initializer_name:
        case "he":
            return he(rng, shape, get_negative_slope(activation))
        case "siren":
            return siren(rng, shape, is_first=is_first)
        case "lecun":
            return lecun(rng, shape)
        case "standard_normal":
            return rng.standard_normal(shape)
        case _:
            return xavier(rng, shape)


def initialize_bias(init: str | Initializer, rng: np.random.Generator, shape: Shape) -> Array:
    return rng.standard_normal(shape) if init == "standard_normal" else np.zeros(shape)
