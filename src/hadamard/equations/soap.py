"""SOAP: Adam in the eigenbases of Shampoo's preconditioners."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from hadamard.equations.optimizer import Rate
from hadamard.equations.optimizers import AdamW
from hadamard.program import Array, Arrays, Namespace, Shape
from hadamard.utils.validation import validate_integer

_SIDES = ("left", "right")  # of a matrix's axes 0 and 1
# Added to a covariance's diagonal, relative to its largest eigenvalue. Without it, rounding errors
# would choose the basis of a rank-deficient covariance, differently on each backend.
_EIGENVALUE_SHIFT = 1e-6


@dataclass(frozen=True)
class SOAP(AdamW):
    """Adam in the eigenbases of G Gᵀ and Gᵀ G, for each matrix's gradient G (Vyas et al., 2024).

    On smooth regression it reaches a given error in far fewer steps than Adam. With orthogonal
    bases L and R, the update is L · Adam(Lᵀ G R) · Rᵀ. Vectors, such as biases, are updated by
    Adam. The bases start as the identity, and are refreshed by one power iteration and a QR
    factorization.

    Parameters
    ----------
    lr : float, schedule or callable, default=3e-3
        The learning rate.
    betas : tuple of float, default=(0.95, 0.95)
        The decay rates of the first moment, and of the second moment and the covariances.
    eps : float, default=1e-8
        Added to the square root of the second moment.
    weight_decay : float, default=0
        Decoupled weight decay, as in `AdamW`.
    maximize : bool, default=False
        Negates each gradient, for gradient ascent.
    precondition_frequency : int, default=40
        The bases are refreshed after each multiple of this many updates. Before the first
        multiple, they are also refreshed after updates 1, 2, 4, 8 and so on.
    max_precondition_size : int, default=1024
        An axis that is longer than this is not rotated. An axis of length n keeps two n × n arrays.

    Examples
    --------
    >>> import hadamard as hd
    >>> import numpy as np
    >>> x = np.linspace(-2, 2, 256)
    >>> net = hd.Network([1, 16, 16, 1], activation="tanh", seed=0)
    >>> history = net.fit(x, np.sin(2 * x), epochs=300, optimizer=hd.SOAP(hd.Cosine(0.01)))
    >>> history.loss[-1] < 1e-4
    True
    """

    lr: Rate = 3e-3
    betas: tuple[float, float] = (0.95, 0.95)
    _: KW_ONLY
    precondition_frequency: int = 40
    max_precondition_size: int = 1024

    has_independent_state: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, minimum in (("precondition_frequency", 1), ("max_precondition_size", 0)):
            value = validate_integer(f"SOAP's {name}", getattr(self, name), minimum=minimum)
            object.__setattr__(self, name, value)

    def get_state_shapes(self, parameter_shape: Shape) -> dict[str, Shape]:
        shapes = super().get_state_shapes(parameter_shape)  # the moments, in the rotated basis
        for side, length in self._select_sides(parameter_shape).items():
            shapes[f"{side}_covariance"] = shapes[f"{side}_basis"] = (length, length)
        return shapes

    def initialize_state(self, parameter_shape: Shape) -> dict[str, Array]:
        sides = self._select_sides(parameter_shape)
        return {f"{side}_basis": np.eye(length) for side, length in sides.items()}

    def compute_update(
        self, xp: Namespace, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        rotated, covariances, beta = gradient, {}, self.betas[1]
        sides = self._select_sides(gradient.shape)
        for side in sides:
            product = gradient @ gradient.mT if side == "left" else gradient.mT @ gradient
            covariance = state[f"{side}_covariance"]
            covariances[f"{side}_covariance"] = beta * covariance + (1 - beta) * product
            rotated = _rotate(rotated, state[f"{side}_basis"], side)
        update, moments = super().compute_update(xp, rotated, state, coefficients)
        for side in sides:
            update = _rotate(update, state[f"{side}_basis"].mT, side)
        return update, {**state, **moments, **covariances}

    def find_next_refresh(self, count: int) -> float:
        frequency = self.precondition_frequency
        if count < frequency:
            return min(1 << count.bit_length(), frequency)
        return (count // frequency + 1) * frequency

    def refresh_state(self, xp: Namespace, state: Arrays) -> Arrays:
        changes: dict[str, Array] = {}
        mean, square = state["mean"], state["square"]
        for axis, side in enumerate(_SIDES):
            if f"{side}_basis" not in state:
                continue
            basis = state[f"{side}_basis"]
            product = state[f"{side}_covariance"] @ basis
            eigenvalues = xp.sum(basis * product, axis=0)
            order = xp.argsort(-eigenvalues, stable=True)
            scale = xp.maximum(xp.max(eigenvalues), xp.finfo(basis.dtype).smallest_normal)
            shifted = product / scale + _EIGENVALUE_SHIFT * basis
            new_basis, _ = xp.linalg.qr(xp.take(shifted, order, axis=1))
            mean = _rotate(mean, basis.mT @ new_basis, side)
            square = xp.take(square, order, axis=axis)
            changes |= {f"{side}_basis": new_basis, "mean": mean, "square": square}
        return changes

    def get_typical_lr(self) -> float:
        return 3e-3

    def _select_sides(self, shape: Shape) -> dict[str, int]:
        """Return the length of each axis that is rotated, by side."""
        if len(shape) != 2:
            return {}
        lengths = zip(_SIDES, shape, strict=True)
        return {side: size for side, size in lengths if 1 < size <= self.max_precondition_size}


def _rotate(matrix: Array, basis: Array, side: str) -> Array:
    """Return `matrix` in the coordinates of the columns of `basis`, along one axis."""
    return basis.mT @ matrix if side == "left" else matrix @ basis
