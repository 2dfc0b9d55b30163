"""The library's exceptions. Invalid input raises the built-in `ValueError` or `TypeError`."""

import warnings
from typing import Any


class BackendError(RuntimeError):
    """The requested backend cannot run on this machine. The message says how to fix that.

    It is a subclass of `RuntimeError`.

    Examples
    --------
    >>> import hadamard as hd
    >>> try:
    ...     net = hd.Network([2, 1], backend="cupy")
    ... except hd.BackendError:
    ...     net = hd.Network([2, 1], backend="numpy")
    """


class DivergenceError(ArithmeticError):
    """Training produced a NaN or an infinity.

    The network has been restored to its last finite snapshot. It is a subclass of
    `ArithmeticError`.

    Attributes
    ----------
    history : History or None
        When raised by `fit`, the epochs before the divergence.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([1, 1], seed=0)
    >>> try:
    ...     net.fit([1.0, 2.0], [0.5, 1.5], epochs=100, optimizer=hd.SGD(1e6), progress=False)
    ... except hd.DivergenceError as error:
    ...     print(len(error.history.loss) < 100)
    True
    """

    history: Any = None


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Emit a warning that is attributed to the first stack frame outside this package."""
    package_directory = __file__.removesuffix("errors.py")
    warnings.warn(message, category, skip_file_prefixes=(package_directory,), stacklevel=2)
