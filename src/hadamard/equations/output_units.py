"""How each kind of output changes when the targets are standardized."""

from collections.abc import Callable, Sequence

from hadamard.program import Array, Namespace

# From the targets' mean and std, each returns the factor and the shift to the data's units.
OUTPUT_UNITS: dict[str, Callable[[Namespace, Array, Array], tuple[Array, Array]]] = {
    "location": lambda xp, mean, std: (std, mean),
    "scale": lambda xp, mean, std: (std, 0.0),
    "variance": lambda xp, mean, std: (std * std, 0.0),
    "log_scale": lambda xp, mean, std: (1.0, xp.log(std)),
    "log_variance": lambda xp, mean, std: (1.0, 2 * xp.log(std)),
    "unitless": lambda xp, mean, std: (1.0, 0.0),
}


def split_columns(array: Array, block_count: int) -> list[Array]:
    if block_count == 1:
        return [array]
    width = array.shape[1] // block_count
    return [array[:, index * width : (index + 1) * width] for index in range(block_count)]


def join_columns(xp: Namespace, blocks: Sequence[Array]) -> Array:
    return xp.concat(blocks, axis=1) if len(blocks) > 1 else blocks[0]
