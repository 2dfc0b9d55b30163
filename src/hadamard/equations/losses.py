"""Loss functions: each row's loss Cₓ, and δᴸ = ∂Cₓ/∂zᴸ, which starts backpropagation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, cast

import numpy as np

from hadamard.equations.activations import AnyActivation, softplus, subtract_row_maximum
from hadamard.equations.autodiff.transforms import AutomaticGradient
from hadamard.equations.output_units import OUTPUT_UNITS, split_columns
from hadamard.program import EMPTY, Array, Arrays, Namespace
from hadamard.utils.validation import check_named_functions, validate_bool, validate_float

# "any" targets may have any width. The other kinds have one column per output: real numbers, a
# probability distribution over the columns, independent probabilities, or non-negative counts.
type TargetKind = Literal["any", "real", "categorical", "binary", "count"]


@dataclass(frozen=True)
class Loss:
    """A user-defined loss function of the network's output `a` and the targets `y`.

    It is fused into the kernels like a built-in loss. `y` has shape `(rows, k)` for any k. Each
    row's result must depend on that row only. A saved file stores only the name, so pass the object
    to `load` in `custom`.

    Parameters
    ----------
    name : str
        The name in `repr` and in saved files.
    value : callable
        `value(xp, a, y)` returns each row's loss Cₓ, with shape `(rows,)`. `xp` is an Array API
        namespace.
    gradient : callable, optional
        `gradient(xp, a, y)` returns ∂Cₓ/∂a, with the shape of `a`. By default, `value` is
        differentiated automatically.
    check : bool, default=True
        Whether to compare `gradient` with finite differences when the network first receives
        targets. A mismatch raises `ValueError`.
    parameters : dict of str to float, optional
        The initial values of scalars that `value` and `gradient` receive as keyword arguments. The
        `loss_parameters` of `fit` and `step` change them, with no compilation.
    output_units : list of str, optional
        Lets `standardize` scale `y`, which it otherwise does not. The outputs are then one block of
        k columns for each entry: `"location"`, `"scale"`, `"variance"`, `"log_scale"`,
        `"log_variance"` or `"unitless"`. `predict` converts each block to the data's units.

    Examples
    --------
    >>> import hadamard as hd
    >>> quartic = hd.Loss("quartic", lambda xp, a, y: xp.sum((a - y) ** 4, axis=1))
    >>> hd.Network([1, 1], loss=quartic).cost([0.0], [2.0])
    16.0
    """

    name: str
    value: Callable[..., Array]
    gradient: Callable[..., Array] = None  # type: ignore[assignment]
    _: KW_ONLY
    check: bool = True
    # The values are part of a network's state, so losses that differ in them share compiled code.
    parameters: Mapping[str, float] = field(default=EMPTY, compare=False)
    parameter_names: tuple[str, ...] = field(default=(), init=False, repr=False)
    output_units: Sequence[str] = ()

    custom_object_kind: ClassVar[str] = "loss"
    is_user_defined: ClassVar[bool] = True
    is_least_squares: ClassVar[bool] = False
    output_activation: ClassVar[str | None] = None  # the activation that the loss requires
    target_kind: ClassVar[TargetKind] = "any"
    accepts_labels: ClassVar[bool] = False  # whether class indices may replace one-hot rows

    def __post_init__(self) -> None:
        if cast(object, self.gradient) is None:
            object.__setattr__(self, "gradient", AutomaticGradient(self.value))
        check_named_functions("Loss", self.name, value=self.value, gradient=self.gradient)
        validate_bool("Loss's check", self.check)
        names = self.parameters if isinstance(self.parameters, Mapping) else [None]
        if not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise TypeError(
                f"Loss's parameters must map identifiers to numbers, not {self.parameters!r}."
            )
        parameters = {
            name: validate_float(f"Loss's parameter {name}", value, -math.inf)
            for name, value in self.parameters.items()
        }
        object.__setattr__(self, "parameters", parameters)
        object.__setattr__(self, "parameter_names", tuple(parameters))
        if not all(unit in OUTPUT_UNITS for unit in self.output_units):
            raise ValueError(
                f"Loss's output_units must be a list of {', '.join(OUTPUT_UNITS)}, "
                f"not {self.output_units!r}."
            )
        object.__setattr__(self, "output_units", tuple(self.output_units))

    def compute_row_losses(
        self, xp: Namespace, z: Array, a: Array, y: Array, parameters: Arrays = EMPTY
    ) -> Array:
        return self.value(xp, a, y, **parameters)

    def compute_delta(
        self,
        xp: Namespace,
        output: AnyActivation,
        z: Array,
        a: Array,
        y: Array,
        parameters: Arrays = EMPTY,
    ) -> Array:
        return output.backward(xp, z, a, self.gradient(xp, a, y, **parameters))  # BP1


@dataclass(frozen=True)
class LogitLoss:
    """A loss that is fused with its output activation, whose derivative σ′ cancels in BP1.

    It is computed from the logits `z`, so it stays finite where `a` rounds to 0 or 1.
    """

    name: str
    output_activation: str
    target_kind: TargetKind
    value: Callable[[Namespace, Array, Array], Array]  # value(xp, z, y)
    delta: Callable[[Namespace, Array, Array], Array]  # delta(xp, a, y)

    is_user_defined: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False
    parameters: ClassVar[Mapping[str, float]] = EMPTY
    output_units: ClassVar[Sequence[str]] = ()

    @property
    def accepts_labels(self) -> bool:
        return self.target_kind != "count"

    def compute_row_losses(
        self, xp: Namespace, z: Array, a: Array, y: Array, parameters: Arrays = EMPTY
    ) -> Array:
        return self.value(xp, z, y)

    def compute_delta(
        self,
        xp: Namespace,
        output: AnyActivation,
        z: Array,
        a: Array,
        y: Array,
        parameters: Arrays = EMPTY,
    ) -> Array:
        return self.delta(xp, a, y)  # BP1

    def __reduce__(self) -> tuple[object, ...]:
        return get_loss, (self.name,)


type AnyLoss = Loss | LogitLoss


class _RegressionLoss(Loss):
    is_user_defined = False
    target_kind = "real"

    def __reduce__(self) -> tuple[object, ...]:
        return get_loss, (self.name,)


class _QuadraticLoss(_RegressionLoss):
    accepts_labels = True
    is_least_squares = True


class _GaussianLoss(_RegressionLoss):
    output_activation = "mean_and_std"


class Quantile(Loss):
    """The pinball loss, whose minimum is at the given quantiles of the target.

    Cₓ = Σ max(q d, (q − 1) d), over the levels q and the errors d = y − a. For k targets, the
    network has one block of k outputs for each level, and predicts in the data's units. The levels
    are the loss parameters `level1`, `level2` and so on.

    Parameters
    ----------
    levels : float or list of float
        Each is between 0 and 1.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.Network([1, 2], loss=hd.Quantile([0.25, 0.5])).cost([0.0], [2.0])
    1.5
    """

    is_user_defined = False
    target_kind = "real"

    def __init__(self, levels: float | Sequence[float]) -> None:
        values = [validate_float("A level", level) for level in np.atleast_1d(levels).tolist()]
        if not values or not all(0 < level < 1 for level in values):
            raise ValueError(f"Quantile's levels must be above 0 and below 1, not {levels!r}.")
        parameters = {f"level{number}": level for number, level in enumerate(values, start=1)}
        super().__init__(
            "quantile",
            _pinball_loss,
            parameters=parameters,
            output_units=["location"] * len(values),
        )

    def __repr__(self) -> str:
        return f"Quantile({list(self.parameters.values())})"


def _subtract_targets(xp: Namespace, a: Array, y: Array) -> Array:
    return a - y


def _quadratic_loss(xp: Namespace, a: Array, y: Array) -> Array:
    """½ ‖y − a‖²."""
    return 0.5 * xp.sum(xp.square(a - y), axis=1)


def _absolute_loss(xp: Namespace, a: Array, y: Array) -> Array:
    """Σⱼ |yⱼ − aⱼ|."""
    return xp.sum(xp.abs(a - y), axis=1)


def _huber_loss(xp: Namespace, a: Array, y: Array) -> Array:
    """Σⱼ ½dⱼ² where dⱼ = |aⱼ − yⱼ| < 1, and dⱼ − ½ elsewhere."""
    distance = xp.abs(a - y)
    return xp.sum(xp.where(distance < 1, 0.5 * distance * distance, distance - 0.5), axis=1)


def _gaussian_loss(xp: Namespace, a: Array, y: Array) -> Array:
    """Σⱼ ½((yⱼ − μⱼ) / σⱼ)² + ln(σⱼ √(2π)), for a = [μ, σ]."""
    mean, std = split_columns(a, 2)
    return xp.sum(0.5 * xp.square((y - mean) / std) + xp.log(std * math.sqrt(2 * math.pi)), axis=1)


def _pinball_loss(xp: Namespace, a: Array, y: Array, **levels: Array) -> Array:
    errors = (y - block for block in split_columns(a, len(levels)))
    first, *others = (
        error * xp.where(error > 0, level, level - 1)
        for error, level in zip(errors, levels.values(), strict=True)
    )
    return xp.sum(sum(others, start=first), axis=1)


def _cross_entropy(xp: Namespace, z: Array, y: Array) -> Array:
    """−Σⱼ yⱼ ln aⱼ, where ln aⱼ = zⱼ − ln Σₖ exp zₖ."""
    z = subtract_row_maximum(xp, z)
    return xp.sum(y, axis=1) * xp.log(xp.sum(xp.exp(z), axis=1)) - xp.sum(y * z, axis=1)


def _cross_entropy_delta(xp: Namespace, a: Array, y: Array) -> Array:
    """a − y, for targets that sum to 1."""
    return a * xp.sum(y, axis=1, keepdims=True) - y


def _binary_cross_entropy(xp: Namespace, z: Array, y: Array) -> Array:
    """−Σⱼ [yⱼ ln aⱼ + (1 − yⱼ) ln(1 − aⱼ)]."""
    return xp.sum(softplus(xp, z) - y * z, axis=1)


def _poisson_loss(xp: Namespace, z: Array, y: Array) -> Array:
    """Σⱼ (aⱼ − yⱼ zⱼ)."""
    return xp.sum(xp.exp(z) - y * z, axis=1)


_BUILT_IN_LOSSES: list[AnyLoss] = [
    _QuadraticLoss("quadratic", _quadratic_loss, _subtract_targets),
    LogitLoss("cross_entropy", "softmax", "categorical", _cross_entropy, _cross_entropy_delta),
    LogitLoss(
        "binary_cross_entropy", "sigmoid", "binary", _binary_cross_entropy, _subtract_targets
    ),
    _RegressionLoss("absolute", _absolute_loss, lambda xp, a, y: xp.sign(a - y)),
    _RegressionLoss("huber", _huber_loss, lambda xp, a, y: xp.clip(a - y, -1.0, 1.0)),
    LogitLoss("poisson", "exp", "count", _poisson_loss, _subtract_targets),
    _GaussianLoss("gaussian", _gaussian_loss, output_units=("location", "scale")),
]
LOSSES = {loss.name: loss for loss in _BUILT_IN_LOSSES}


def get_loss(name: str) -> AnyLoss:
    if name not in LOSSES:
        raise ValueError(
            f"There is no loss called {name!r}. "
            f"Choose from {', '.join(LOSSES)}, or pass an hd.Loss."
        )
    return LOSSES[name]


def resolve_loss(loss: object) -> AnyLoss:
    """Return the loss for the `loss` argument of `Network`."""
    if isinstance(loss, Loss | LogitLoss):
        return loss
    if isinstance(loss, str | None):
        return get_loss(loss or "quadratic")
    raise TypeError(f"loss must be a name or an hd.Loss, not {loss!r}.")


def encode_one_hot(xp: Namespace, labels: Array, logits: Array) -> Array:
    """Return `labels` as one-hot rows, with the shape and dtype of `logits`."""
    is_target_class = labels[:, None] == xp.arange(logits.shape[1], dtype=labels.dtype)
    return xp.astype(is_target_class, logits.dtype)
