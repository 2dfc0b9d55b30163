"""L1 and L2 penalties on the weights: l1 · Σ|w| + l2/2 · Σw²."""

from dataclasses import dataclass

from hadamard.program import Array, Namespace


@dataclass(frozen=True)
class Penalty:
    l1: float = 0.0
    l2: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2)

    def compute_loss(self, xp: Namespace, weight: Array) -> Array:
        """Return the penalty on one weight matrix. `l1` or `l2` must be nonzero."""
        terms = []
        if self.l1:
            terms.append(self.l1 * xp.abs(weight))
        if self.l2:
            terms.append(self.l2 / 2 * xp.square(weight))
        return xp.sum(sum(terms[1:], start=terms[0]))

    def add_to_gradient(self, xp: Namespace, gradient: Array, weight: Array) -> Array:
        if self.l1:
            gradient = gradient + self.l1 * xp.sign(weight)
        if self.l2:
            gradient = gradient + self.l2 * weight
        return gradient
