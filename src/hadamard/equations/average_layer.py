"""A layer that keeps a running average of a network's arrays during training."""

from dataclasses import dataclass
from typing import ClassVar

from hadamard.equations.layer import Backward, Forward, Layer, Mode
from hadamard.equations.moving_average import blend_arrays
from hadamard.program import Array, Arrays, Namespace, Shape

# Step t has a weight proportional to about t ** (_RECENCY - 1) in the average.
_RECENCY = 6.0


@dataclass(frozen=True)
class WeightAverage(Layer, is_built_in=True):
    """The identity. Each training step updates an average of other layers' arrays.

    This is polynomial-decay averaging (Shamir and Zhang, 2013). It removes the noise of a constant
    learning rate, and needs no step count in advance.
    """

    shapes: tuple[tuple[str, Shape], ...]  # the key and the shape of each averaged array

    is_columnwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        shapes = tuple((key, tuple(shape)) for key, shape in self.shapes)  # JSON has only lists
        object.__setattr__(self, "shapes", shapes)

    def get_average_key(self, key: str) -> str:
        """Return the key of the average of the array `key`."""
        return self.key(key.replace(".", "_"))

    def statistic_shapes(self) -> dict[str, Shape]:
        shapes = {self.get_average_key(key): shape for key, shape in self.shapes}
        return shapes | {self.key("count"): (1,)}

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        if not mode.training:
            return Forward(a, Backward)
        count = values[self.key("count")]
        rate = _RECENCY / (count + _RECENCY)
        statistics = {self.key("count"): count + 1}
        for key, _ in self.shapes:
            average = values[self.get_average_key(key)]
            statistics[self.get_average_key(key)] = blend_arrays(xp, average, values[key], rate)
        return Forward(a, Backward, statistics)

    def format_details(self) -> str:
        return ""
