"""Checks user-defined derivatives against finite differences."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from hadamard.equations.activations import Activation, AnyActivation
from hadamard.equations.configurable import replace_fields
from hadamard.equations.losses import Loss
from hadamard.program import Array

_STEP_SIZE = 1e-6
_SIGNED_STEP_SIZES = (-_STEP_SIZE, _STEP_SIZE)


@lru_cache(maxsize=256)
def check_activation(activation: Activation) -> None:
    """Check the result shapes of `activation`, and its derivative at random points."""
    z = 3 * np.random.default_rng(0).standard_normal((16, 16))
    with np.errstate(all="ignore"):
        a = activation.forward(np, z)
        _check_shape(f"The activation {activation.name!r}", a, z.shape)
        analytic = activation.derivative(np, z, a)
        if np.ndim(analytic):
            _check_shape(f"The derivative of {activation.name!r}", analytic, z.shape)
        analytic = np.broadcast_to(analytic, z.shape)
        one_sided_differences = [
            (activation.forward(np, z + step) - a) / step for step in _SIGNED_STEP_SIZES
        ]
        _check_derivative(
            f"derivative of the activation {activation.name!r}",
            "z",
            z,
            a,
            analytic,
            one_sided_differences,
        )


def check_loss(loss: Loss, output: AnyActivation, output_width: int, y: Array) -> None:
    """Check the result shapes of `loss`, the independence of its rows, and its gradient.

    `y` is a sample of the real targets. The predictions are random values in the range of `output`.
    """
    y = np.resize(y.astype(np.float64), (16, y.shape[1]))
    parameters = {name: np.asarray(value) for name, value in loss.parameters.items()}
    loss = replace_fields(
        loss, value=partial(loss.value, **parameters), gradient=partial(loss.gradient, **parameters)
    )
    rng = np.random.default_rng(0)
    columns = rng.permutation(output_width)[:64]
    with np.errstate(all="ignore"):
        a = output.forward(np, rng.standard_normal((len(y), output_width)))
        value, analytic = loss.value(np, a, y), loss.gradient(np, a, y)
        _check_shape(f"The value of the loss {loss.name!r}", value, a.shape[:1])
        _check_shape(f"The gradient of the loss {loss.name!r}", analytic, a.shape)
        for part, function in (("value", loss.value), ("gradient", loss.gradient)):
            check_rows_are_independent(
                f"The {part} of the loss {loss.name!r}", partial(_apply_to_rows, function, a, y)
            )
        if not loss.check:
            return
        unit_vectors = np.arange(output_width) == columns[:, None]
        one_sided_differences = []
        for step in _SIGNED_STEP_SIZES:
            changes = [loss.value(np, a + step * vector, y) - value for vector in unit_vectors]
            one_sided_differences.append(np.stack(changes, axis=1) / step)
        _check_derivative(
            f"gradient of the loss {loss.name!r}",
            "a",
            a[:, columns],
            value[:, None],
            analytic[:, columns],
            one_sided_differences,
        )


def _apply_to_rows(function: Callable[..., Array], a: Array, y: Array, rows: slice) -> Array:
    return function(np, a[rows], y[rows])


def check_rows_are_independent(subject: str, compute_rows: Callable[[slice], Array]) -> None:
    """Raise if a row's result depends on other rows, and therefore on the batch size."""
    results = compute_rows(slice(None))
    for rows in (slice(None, 1), slice(None, None, -3)):
        if not np.allclose(compute_rows(rows), results[rows], 1e-6, 1e-12, equal_nan=True):
            raise ValueError(
                f"{subject} couples the rows of a batch, so the loss would depend on how the rows "
                "are divided into batches. Compute each row's result from that row only: reduce "
                "only along axis=1, and precompute any statistics of the targets."
            )


def _check_shape(subject: str, array: Array, shape: tuple[int, ...]) -> None:
    if np.shape(array) != shape:
        raise ValueError(f"{subject} has shape {np.shape(array)}, but must have shape {shape}.")


def _check_derivative(
    subject: str,
    variable: str,
    points: Array,
    values: Array,
    analytic: Array,
    one_sided_differences: list[Array],
) -> None:
    """Compare `analytic` with the backward and forward differences at `points`.

    At a non-differentiable point, any value between the two differences is accepted.
    """
    numerical: Array = np.mean(one_sided_differences, axis=0)
    rounding_error = 1e-14 / _STEP_SIZE * np.abs(values)
    half_range = np.ptp(one_sided_differences, axis=0) / 2
    tolerance = half_range + 1e-3 * np.abs(numerical) + 1e-6 + rounding_error
    is_mismatch = np.isfinite(numerical) & ~(np.abs(analytic - numerical) <= tolerance)
    if is_mismatch.any():
        index = tuple(np.argwhere(is_mismatch)[0])
        raise ValueError(
            f"The {subject} is {analytic[index]:.6g} at {variable} = {points[index]:.6g}, but "
            f"finite differences give {numerical[index]:.6g}. Correct it, or pass check=False if "
            "the difference is intentional."
        )
