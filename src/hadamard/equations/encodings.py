"""Layers that encode indices or coordinates as features. Their backward passes are automatic."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from hadamard.equations.layer import Forward, InitContext, Layer, Mode, Widths, validate_widths
from hadamard.program import Array, Arrays, Namespace, Shape
from hadamard.utils.validation import validate_float, validate_integer

_MAX_EXACT_INTEGER = 1 << 24  # in float32
_HASH_MULTIPLIERS = (1, 2654435761, 805459861, 3674653429)  # for each coordinate


@dataclass(frozen=True)
class FourierFeatures(Layer, is_built_in=True):
    """Random Fourier features, [sin(2π B x), cos(2π B x)] (Tancik et al., 2020).

    The rows of B are drawn from a normal distribution, and are not trained. The array
    `fourier_features1.frequencies` has each of them twice: for the sine, and for the cosine.

    Parameters
    ----------
    inputs : int
        The number of input features.
    outputs : int
        The number of output features. It must be even.
    scale : float, default=10
        The standard deviation of the frequencies, in cycles for each unit of the input.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.FourierFeatures(2, 4), hd.Dense(4, 1)])
    >>> net.predict([[0.0, 0.0]], layer="fourier_features1").round(6).tolist()
    [[0.0, 0.0, 1.0, 1.0]]
    """

    inputs: int
    outputs: int
    scale: float = 10.0

    def __post_init__(self) -> None:
        validate_widths(self, "inputs", "outputs")
        object.__setattr__(self, "scale", validate_float("FourierFeatures's scale", self.scale))
        if self.outputs % 2 or not self.scale:
            raise ValueError(
                "FourierFeatures needs an even number of outputs and a scale above 0, not "
                f"outputs={self.outputs} and scale={self.scale:g}."
            )

    def statistic_shapes(self) -> dict[str, Shape]:
        return {self.key("frequencies"): (self.outputs, self.inputs)}

    def initialize(self, context: InitContext) -> dict[str, Array]:
        frequencies = context.rng.normal(0, self.scale, (self.outputs // 2, self.inputs))
        return {self.key("frequencies"): np.tile(frequencies, (2, 1))}

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        phases = xp.asarray(np.repeat([0, math.pi / 2], self.outputs // 2), dtype=a.dtype)
        return Forward(xp.sin(2 * math.pi * (a @ values[self.key("frequencies")].mT) + phases))


@dataclass(frozen=True)
class Embedding(Layer, is_built_in=True):
    """A trained vector for each index, like PyTorch's `nn.Embedding`.

    It must be the first layer. The leading columns of `x` hold integers from 0 to `count - 1`, and
    any other value raises `ValueError`. `standardize` leaves those columns unchanged. The table
    `embedding1.weight` has shape `(count, width)`, and starts from a standard normal distribution.

    Parameters
    ----------
    count : int or tuple of int
        The number of distinct indices, at most 2²⁴. A tuple gives it for each of several index
        columns, whose tables are `weight1`, `weight2` and so on.
    width : int
        The length of each vector.
    numeric_inputs : int, default=0
        The number of columns after the indices. They follow the vectors in the output.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.Embedding(3, 2, numeric_inputs=1), hd.Dense(3, 1)])
    >>> net.set_parameters({"embedding1.weight": [[1, 2], [3, 4], [5, 6]]})
    >>> net.predict([[2, 0.5]], layer="embedding1").tolist()
    [[5.0, 6.0, 0.5]]
    """

    count: int | tuple[int, ...]
    width: int
    numeric_inputs: int = 0

    must_be_first: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_widths(self, "width")
        is_sequence = bool(np.ndim(self.count))
        counts = tuple(
            validate_integer("Embedding's count", count, minimum=1)
            for count in np.atleast_1d(self.count).tolist()
        )
        if not counts or max(counts) > _MAX_EXACT_INTEGER:
            raise ValueError(
                f"Embedding's count must be from 1 to {_MAX_EXACT_INTEGER:,}, not {self.count}."
            )
        object.__setattr__(self, "count", counts if is_sequence else counts[0])
        numeric_inputs = validate_integer(
            "Embedding's numeric_inputs", self.numeric_inputs, minimum=0
        )
        object.__setattr__(self, "numeric_inputs", numeric_inputs)

    def parameter_shapes(self) -> dict[str, Shape]:
        if isinstance(self.count, int):
            return {self.key("weight"): (self.count, self.width)}
        numbered_counts = enumerate(self.count, start=1)
        return {self.key(f"weight{n}"): (count, self.width) for n, count in numbered_counts}

    def initialize(self, context: InitContext) -> dict[str, Array]:
        shapes = self.parameter_shapes()
        return {key: context.rng.standard_normal(shape) for key, shape in shapes.items()}

    def get_widths(self) -> Widths:
        index_count, numeric_count = self.count_unscaled_inputs(), self.numeric_inputs
        return Widths(index_count + numeric_count, index_count * self.width + numeric_count)

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        parts = []
        for column, key in enumerate(self.parameter_shapes()):
            indices = xp.astype(a[:, column : column + 1], xp.uint32)
            indices = xp.broadcast_to(indices, (a.shape[0], self.width))
            parts.append(xp.take_along_axis(values[key], indices, axis=0))
        if self.numeric_inputs:
            parts.append(a[:, len(parts) :])
        return Forward(xp.concat(parts, axis=1) if len(parts) > 1 else parts[0])

    def count_unscaled_inputs(self) -> int:
        return 1 if isinstance(self.count, int) else len(self.count)

    def check_inputs(self, x: Array) -> None:
        counts = np.atleast_1d(self.count)
        is_valid = (x >= 0) & (x < counts) & (x == np.floor(x))
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            raise ValueError(
                f"x contains {x[row, column]:.10g} at row {row}, column {column}, but {self.name} "
                f"needs an integer from 0 to {counts[column] - 1} there."
            )

    def check_derivative(self, input_indices: tuple[int, ...]) -> None:
        if input_indices[0] < self.count_unscaled_inputs():
            raise ValueError(
                f"Input {input_indices[0]} is an index of {self.name}, so it has no derivative. "
                "Differentiate by the numeric inputs."
            )


@dataclass(frozen=True)
class HashGrid(Layer, is_built_in=True):
    """The multiresolution hash encoding of Instant NGP and tiny-cuda-nn (Müller et al., 2022).

    Each level is a grid with trained features at its vertices, which are interpolated linearly. A
    level with more vertices than `table_size` hashes them. The output has `levels * features`
    columns, like the table `hash_grid1.weight`.

    As the first layer, it raises `ValueError` for a coordinate outside `bounds`, and `standardize`
    leaves its inputs unchanged. After another layer, it clips its inputs to `bounds`.

    Parameters
    ----------
    inputs : int
        The number of coordinates, from 1 to 4.
    levels : int, default=12
        The number of grids. Their resolutions are a geometric sequence.
    features : int, default=2
        The number of features in each level.
    table_size : int, default=16384
        The maximum number of entries in a level: a power of two, up to 2²⁴.
    min_resolution : int, default=16
        The number of cells along each axis of the first level.
    max_resolution : int, default=512
        The same for the last level. For an image, use about its number of pixels on a side.
    bounds : tuple of float, default=(0, 1)
        The lowest and the highest value of every coordinate.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([hd.HashGrid(2), hd.Dense(24, 64), "relu", hd.Dense(64, 3)])
    >>> net.parameters["hash_grid1.weight"].shape
    (16384, 24)
    """

    inputs: int
    levels: int = 12
    features: int = 2
    _: KW_ONLY
    table_size: int = 1 << 14
    min_resolution: int = 16
    max_resolution: int = 512
    bounds: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        for name in ("inputs", "levels", "features", "table_size", "min_resolution"):
            self._validate_size(name, minimum=1)
        self._validate_size("max_resolution", minimum=self.min_resolution)
        if self.inputs > len(_HASH_MULTIPLIERS):
            raise ValueError(f"HashGrid's inputs must be from 1 to 4, not {self.inputs}.")
        if self.table_size.bit_count() != 1:
            raise ValueError(f"HashGrid's table_size must be a power of 2, not {self.table_size}.")
        if np.shape(self.bounds) != (2,) or not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"HashGrid's bounds must be (lowest, highest), not {self.bounds!r}.")
        bounds = (validate_float("HashGrid's bounds", bound, -math.inf) for bound in self.bounds)
        object.__setattr__(self, "bounds", tuple(bounds))

    def parameter_shapes(self) -> dict[str, Shape]:
        length = min(self.table_size, (self.max_resolution + 1) ** self.inputs)
        return {self.key("weight"): (length, self.levels * self.features)}

    def initialize(self, context: InitContext) -> dict[str, Array]:
        shapes = self.parameter_shapes()
        return {key: context.rng.uniform(-1e-4, 1e-4, shape) for key, shape in shapes.items()}

    def get_widths(self) -> Widths:
        return Widths(self.inputs, self.levels * self.features)

    def forward(self, xp: Namespace, values: Arrays, a: Array, mode: Mode) -> Forward:
        # Each of these constants has one entry for each output column.
        level_resolutions = np.geomspace(self.min_resolution, self.max_resolution, self.levels)
        resolutions = np.repeat(level_resolutions.round(), self.features)
        is_hashed = (resolutions + 1) ** self.inputs > self.table_size
        hash_mask, cell_counts = xp.asarray(is_hashed), xp.asarray(resolutions, dtype=a.dtype)

        lowest, highest = self.bounds
        coordinates = xp.clip((a - lowest) / (highest - lowest), 0.0, 1.0)
        corners: list[tuple[Array, Array]] = []  # the table index and the interpolation weight
        for axis in range(self.inputs):
            strides = np.where(is_hashed, _HASH_MULTIPLIERS[axis], (resolutions + 1) ** axis)
            stride = xp.asarray(strides.astype(np.uint32))
            position = coordinates[:, axis : axis + 1] * cell_counts
            cell = xp.minimum(xp.floor(position), cell_counts - 1)
            offset, fraction = xp.astype(cell, xp.uint32) * stride, position - cell
            sides = [(offset, 1 - fraction), (offset + stride, fraction)]
            combined_corners = [
                (xp.where(hash_mask, index ^ side_index, index + side_index), weight * side_weight)
                for index, weight in corners
                for side_index, side_weight in sides
            ]
            corners = combined_corners or sides

        table = values[self.key("weight")]
        first, *others = (
            weight * xp.take_along_axis(table, index & (self.table_size - 1), axis=0)
            for index, weight in corners
        )
        return Forward(sum(others, start=first))

    def count_unscaled_inputs(self) -> int:
        return self.inputs

    def check_inputs(self, x: Array) -> None:
        lowest, highest = self.bounds
        tolerance = 1e-6 * (highest - lowest)  # for coordinates that were rounded to float32
        if x.min() < lowest - tolerance or x.max() > highest + tolerance:
            row, column = np.argwhere((x < lowest - tolerance) | (x > highest + tolerance))[0]
            raise ValueError(
                f"x contains {x[row, column]:g} at row {row}, column {column}, but {self.name} has "
                f"bounds={self.bounds}. Rescale the coordinates, or pass other bounds."
            )

    def check_derivative(self, input_indices: tuple[int, ...]) -> None:
        if len(input_indices) > 1:
            raise ValueError(
                f"{self.name} is piecewise linear, so it has no derivative of order "
                f"{len(input_indices)}. Use hd.FourierFeatures or hd.Sine instead."
            )

    def _validate_size(self, name: str, minimum: int) -> None:
        size = validate_integer(f"HashGrid's {name}", getattr(self, name), minimum=minimum)
        if size > _MAX_EXACT_INTEGER:
            raise ValueError(
                f"HashGrid's {name} must be at most {_MAX_EXACT_INTEGER:,}, not {size}."
            )
        object.__setattr__(self, name, size)
