"""Moving averages of parameters: that of `fit(ema=...)`, and `Network.update_from`."""

from hadamard.program import Array, Namespace

AVERAGE_FRACTION = "average_fraction"  # the key of a training step's scalar


def get_raw_key(key: str) -> str:
    """Return the key of the array that training updates, if `key` itself holds its average."""
    return f"raw:{key}"


def blend_arrays(xp: Namespace, target: Array, source: Array, fraction: Array) -> Array:
    """Move `target` toward `source` by `fraction` of their difference."""
    return target + (source - target) * fraction


def select_source(xp: Namespace, target: Array, source: Array, fraction: Array) -> Array:
    """`blend_arrays` for a fraction of 1, without its rounding error."""
    return source


def compute_average_fraction(decay: float, update_count: Array) -> Array:
    """Return the fraction that gives the bias-corrected exponential moving average."""
    return (1 - decay) / (1 - decay**update_count)
