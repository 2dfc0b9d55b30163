"""Detects that a loss has stopped decreasing."""

import math
from dataclasses import dataclass


@dataclass
class Plateau:
    """Counts consecutive epochs that lower the best loss by no more than `tolerance`."""

    tolerance: float
    patience: float  # a number of epochs, or infinity
    best_loss: float = math.inf
    stall_count: int = 0

    @property
    def is_reached(self) -> bool:
        return self.stall_count >= self.patience

    def record_loss(self, loss: float) -> bool:
        """Return whether `loss` is the lowest so far."""
        gain = self.best_loss - loss
        self.stall_count = 0 if gain > self.tolerance else self.stall_count + 1
        self.best_loss = min(self.best_loss, loss)
        return gain > 0
