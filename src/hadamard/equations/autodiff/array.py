"""The array that a function receives while it is differentiated."""

from typing import Any, NoReturn

from hadamard.program import Array, Namespace
from hadamard.utils.operators import NamespaceOperators

HINT = "Write the function with the supported functions of `xp`, or write its derivative by hand."


class WrappedArray(NamespaceOperators):
    """An array `value` of the wrapped namespace. Unless a mode subclasses it, it is a constant."""

    is_constant = True

    def __init__(self, namespace: Namespace, value: Array) -> None:
        self.namespace, self.value = namespace, value

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def device(self) -> Any:
        return getattr(self.value, "device", None)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"An array has no `.{name}` in automatic differentiation. {HINT}")

    def _raise_concretization_error(self) -> NoReturn:
        raise TypeError(
            f"Automatic differentiation cannot read or modify an array's values. {HINT}"
        )


def unwrap(value: Any) -> Any:
    """Return `value`, or the items of a sequence, without the outermost wrapper."""
    if isinstance(value, list | tuple):
        return [unwrap(item) for item in value] if any(map(is_wrapped, value)) else value
    return value.value if is_wrapped(value) else value


def is_wrapped(value: object) -> bool:
    return isinstance(value, WrappedArray)


def is_variable(value: object) -> bool:
    """Return whether `value` may have a nonzero derivative."""
    return isinstance(value, WrappedArray) and not value.is_constant
