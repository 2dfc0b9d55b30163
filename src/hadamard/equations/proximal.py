"""AdamW with a decoupled L1 penalty, which sets weights without a significant gradient to zero."""

from dataclasses import KW_ONLY, dataclass

from hadamard.equations.optimizers import AdamW
from hadamard.program import Array, Arrays, Namespace, Shape


@dataclass(frozen=True)
class ProximalAdamW(AdamW):
    """AdamW, followed by soft thresholding: θ ← θ − clip(θ, −η τ, η τ), for τ = `threshold`.

    Adam divides a gradient by its root mean square, so a weight stays at zero while its mean
    gradient is below τ times that. Unlike an L1 penalty in the loss, this adapts to the noise of
    the targets and to the scale of each input.
    """

    _: KW_ONLY
    threshold: float = 0.0
    shapes: tuple[Shape, ...] = ()  # only parameters with one of these shapes are thresholded

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_floats("threshold")
        object.__setattr__(self, "shapes", tuple(map(tuple, self.shapes)))  # JSON has only lists

    def compute_coefficients(self, lr: Array, count: Array) -> dict[str, Array]:
        return {**super().compute_coefficients(lr, count), "shrinkage": lr * self.threshold}

    def apply_update(
        self, xp: Namespace, parameter: Array, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        parameter, state = super().apply_update(xp, parameter, gradient, state, coefficients)
        if parameter.shape not in self.shapes:
            return parameter, state
        shrinkage = coefficients["shrinkage"]
        return parameter - xp.clip(parameter, -shrinkage, shrinkage), state
