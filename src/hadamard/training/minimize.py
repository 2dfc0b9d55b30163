"""Implements `descend`, which runs an optimizer on a function of one array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hadamard.equations.optimizer import Optimizer
from hadamard.equations.schedules import Schedule
from hadamard.errors import DivergenceError
from hadamard.program import Array, Arrays
from hadamard.training.compiled_step import compute_learning_rates
from hadamard.utils.validation import validate_integer


def descend(
    gradient: Callable[[Array], Any], start: Any, optimizer: Optimizer, steps: int
) -> Array:
    """Run an optimizer on a function of one array, and return every iterate.

    It runs in NumPy, in float64, with the same update rule that trains a network.

    Parameters
    ----------
    gradient : callable
        `gradient(point)` returns the gradient of the objective at `point`, with the same shape.
    start : float or array_like
        The initial point. It must be finite.
    optimizer : Optimizer
        The update rule, such as `hd.SGD(0.1)`. Its state starts at zero. Its learning rate may be
        a schedule, and a `Cosine` without `steps` spans this call.
    steps : int
        The number of updates, at least 0.

    Returns
    -------
    numpy.ndarray
        A float64 array of shape `(steps + 1, *np.shape(start))`. Entry `i` is the point after `i`
        updates, so entry 0 is `start`.

    Raises
    ------
    DivergenceError
        If an iterate is not finite.

    Examples
    --------
    Minimize f(p) = p², whose gradient is 2p:

    >>> import hadamard as hd
    >>> hd.descend(lambda point: 2 * point, 1.0, hd.SGD(0.25), steps=3).tolist()
    [1.0, 0.5, 0.25, 0.125]
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer such as hd.SGD(0.1), not {optimizer!r}.")
    if optimizer.is_full_batch:
        raise TypeError(
            f"{type(optimizer).__name__} needs the loss, but descend has only its gradient. "
            "Use an optimizer such as hd.Adam(0.1)."
        )
    steps = validate_integer("steps", steps, minimum=0)
    shape = np.shape(start)
    iterates = np.empty((steps + 1, *shape))
    iterates[0] = start
    if not np.isfinite(iterates[0]).all():
        raise ValueError(f"start must be finite, not {iterates[0]}.")

    schedule = optimizer.lr
    if isinstance(schedule, Schedule):
        schedule = schedule.resolve_length(max(1, steps))
    learning_rates = np.broadcast_to(compute_learning_rates(schedule, np.arange(steps)), steps)
    state_shapes = optimizer.get_state_shapes(shape)
    optimizer_state: Arrays = {name: np.zeros(state_shapes[name]) for name in state_shapes}
    optimizer_state = {**optimizer_state, **optimizer.initialize_state(shape)}
    for step, lr in enumerate(learning_rates):
        with np.errstate(all="ignore"):
            gradient_value = np.asarray(gradient(iterates[step].copy()), np.float64)
            if gradient_value.shape != shape:
                raise ValueError(
                    f"gradient returned shape {gradient_value.shape}, not {shape}. "
                    "Return an array with the shape of start."
                )
            coefficients = optimizer.compute_coefficients(lr, step + 1)
            iterates[step + 1], optimizer_state = optimizer.apply_update(
                np, iterates[step], gradient_value, optimizer_state, coefficients
            )
        if not np.isfinite(iterates[step + 1]).all():
            raise DivergenceError(
                f"descend diverged at step {step + 1}, with lr={lr:g}. Try a lower learning rate."
            )
        if optimizer.find_next_refresh(step) == step + 1:
            optimizer_state = {**optimizer_state, **optimizer.refresh_state(np, optimizer_state)}
    return iterates
