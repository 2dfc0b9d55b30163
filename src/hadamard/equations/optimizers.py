"""The first-order optimizers, with PyTorch's formulas and defaults."""

from collections.abc import Sized
from dataclasses import KW_ONLY, dataclass

from hadamard.equations.optimizer import Optimizer, Rate
from hadamard.program import Array, Arrays, Namespace
from hadamard.utils.validation import validate_float


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with the formula and defaults of PyTorch's `SGD`.

    For a parameter θ with gradient g, the update is θ ← θ − η g. With momentum, it is v ← μ v + g
    and θ ← θ − η v.

    Parameters
    ----------
    lr : float, schedule or callable, default=1e-3
        The learning rate η: a number, `Cosine`, `StepDecay`, `WarmUp`, or a function of
        `net.steps`.
    momentum : float, default=0
        The momentum μ: at least 0, and below 1.
    nesterov : bool, default=False
        Uses Nesterov momentum, θ ← θ − η (g + μ v). It requires a nonzero `momentum`.
    weight_decay : float, default=0
        Adds `weight_decay * parameter` to each gradient, which is L2 regularization.
    maximize : bool, default=False
        Performs gradient ascent. It cannot be combined with `l1`, `l2` or `patience`.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.descend(lambda point: 2 * point, 1.0, hd.SGD(0.25), 2).round(3).tolist()
    [1.0, 0.5, 0.25]
    """

    lr: Rate = 1e-3
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_floats("momentum", limit=1)
        self._validate_bools("nesterov")
        if self.nesterov and not self.momentum:
            raise ValueError(
                "nesterov=True requires momentum above 0, but momentum is 0. "
                "Pass momentum=0.9, for example."
            )

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def compute_update(
        self, xp: Namespace, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        if not self.momentum:
            return coefficients["lr"] * gradient, {}
        velocity = self.momentum * state["velocity"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return coefficients["lr"] * direction, {"velocity": velocity}

    def get_typical_lr(self) -> float:
        return 0.1 * (1 - self.momentum)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the formula and defaults of PyTorch's `Adam`.

    For a parameter θ with gradient g, the moving averages are m ← β₁ m + (1 − β₁) g and
    v ← β₂ v + (1 − β₂) g². Update number t is θ ← θ − η m̂ / (√v̂ + ε), with the bias corrections
    m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ).

    Parameters
    ----------
    lr : float, schedule or callable, default=1e-3
        The learning rate η: a number, `Cosine`, `StepDecay`, `WarmUp`, or a function of
        `net.steps`.
    betas : tuple of two floats, default=(0.9, 0.999)
        The decay rates β₁ and β₂ of the moving averages, each at least 0 and below 1.
    eps : float, default=1e-8
        The term ε in the denominator.
    weight_decay : float, default=0
        Adds `weight_decay * parameter` to each gradient, which is L2 regularization.
    maximize : bool, default=False
        Performs gradient ascent. It cannot be combined with `l1`, `l2` or `patience`.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.descend(lambda point: 2 * point, 1.0, hd.Adam(0.1), 2).round(3).tolist()
    [1.0, 0.9, 0.8]
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_floats("eps")
        if not isinstance(self.betas, Sized) or len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas}.")
        betas = tuple(validate_float("betas", beta, limit=1) for beta in self.betas)
        object.__setattr__(self, "betas", betas)

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("mean", "square")

    def compute_coefficients(self, lr: Array, count: Array) -> dict[str, Array]:
        # Bias correction, for moving averages that are initialized to zero.
        beta1, beta2 = self.betas
        return {"step": lr / (1 - beta1**count), "correction": (1 - beta2**count) ** -0.5}

    def compute_update(
        self, xp: Namespace, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        beta1, beta2 = self.betas
        mean = beta1 * state["mean"] + (1 - beta1) * gradient
        square = beta2 * state["square"] + (1 - beta2) * gradient * gradient
        direction = mean / (xp.sqrt(square) * coefficients["correction"] + self.eps)
        return coefficients["step"] * direction, {"mean": mean, "square": square}


@dataclass(frozen=True, init=False)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), like PyTorch's `AdamW`.

    Each step applies θ ← (1 − η λ) θ to a parameter θ, and then the update of `Adam`.

    Parameters
    ----------
    lr : float, schedule or callable, default=1e-3
        The learning rate η: a number, `Cosine`, `StepDecay`, `WarmUp`, or a function of
        `net.steps`.
    weight_decay : float, default=0.01
        The decay coefficient λ. It does not enter the moving averages.
    betas : tuple of two floats, default=(0.9, 0.999)
        The decay rates β₁ and β₂ of the moving averages, each at least 0 and below 1.
    eps : float, default=1e-8
        The term ε in the denominator.
    maximize : bool, default=False
        Performs gradient ascent. It cannot be combined with `l1`, `l2` or `patience`.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.descend(lambda point: 2 * point, 1.0, hd.AdamW(0.1, 0.5), 2).round(3).tolist()
    [1.0, 0.85, 0.708]
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        weight_decay: float = 0.01,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay=weight_decay, maximize=maximize)

    def compute_coefficients(self, lr: Array, count: Array) -> dict[str, Array]:
        return {
            **super().compute_coefficients(lr, count),
            "decay_factor": 1 - lr * self.weight_decay,
        }

    def _apply_decay(
        self, parameter: Array, gradient: Array, coefficients: Arrays
    ) -> tuple[Array, Array]:
        return parameter * coefficients["decay_factor"], gradient


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012), with the formula and defaults of PyTorch's `RMSprop`.

    For a parameter θ with gradient g, the update is v ← α v + (1 − α) g² and
    θ ← θ − η g / (√v + ε).

    Parameters
    ----------
    lr : float, schedule or callable, default=1e-2
        The learning rate η: a number, `Cosine`, `StepDecay`, `WarmUp`, or a function of
        `net.steps`.
    alpha : float, default=0.99
        The decay rate α of the moving average: at least 0, and below 1.
    eps : float, default=1e-8
        The term ε in the denominator.
    momentum : float, default=0
        The momentum μ: at least 0, and below 1. The update becomes b ← μ b + g / (√v + ε) and
        θ ← θ − η b.
    weight_decay : float, default=0
        Adds `weight_decay * parameter` to each gradient, which is L2 regularization.
    maximize : bool, default=False
        Performs gradient ascent. It cannot be combined with `l1`, `l2` or `patience`.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.descend(lambda point: 2 * point, 1.0, hd.RMSProp(0.01), 2).round(3).tolist()
    [1.0, 0.9, 0.833]
    """

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_floats("alpha", "momentum", limit=1)
        self._validate_floats("eps")

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("square", "velocity") if self.momentum else ("square",)

    def compute_update(
        self, xp: Namespace, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        square = self.alpha * state["square"] + (1 - self.alpha) * gradient * gradient
        direction = gradient / (xp.sqrt(square) + self.eps)
        if not self.momentum:
            return coefficients["lr"] * direction, {"square": square}
        velocity = self.momentum * state["velocity"] + direction
        return coefficients["lr"] * velocity, {"square": square, "velocity": velocity}
