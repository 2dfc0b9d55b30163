"""Python's operators, for an array class whose namespace implements them."""

from collections.abc import Callable
from typing import Any, NoReturn

# The Array API name of each ufunc that NumPy calls when an operator's left operand is an ndarray.
_NUMPY_OPERATORS = {"power": "pow"} | {
    name: name
    for name in (
        "add", "bitwise_and", "bitwise_or", "bitwise_xor", "divide", "equal", "floor_divide",
        "greater", "greater_equal", "less", "less_equal", "matmul", "multiply", "not_equal",
        "remainder", "subtract",
    )
}  # fmt: skip


def _create_operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(self: Any, *other_operands: Any) -> Any:
        operands = (*other_operands, self) if reflected else (self, *other_operands)
        return getattr(self.namespace, name)(*operands)

    return apply_operator


def _create_operator_pair(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the methods of a binary operator and of its reflection."""
    return _create_operator(name), _create_operator(name, reflected=True)


class NamespaceOperators:
    """Each operator calls its Array API function in `namespace`. Indexing calls `subscript`."""

    namespace: Any

    __add__, __radd__ = _create_operator_pair("add")
    __sub__, __rsub__ = _create_operator_pair("subtract")
    __mul__, __rmul__ = _create_operator_pair("multiply")
    __truediv__, __rtruediv__ = _create_operator_pair("divide")
    __floordiv__, __rfloordiv__ = _create_operator_pair("floor_divide")
    __mod__, __rmod__ = _create_operator_pair("remainder")
    __pow__, __rpow__ = _create_operator_pair("pow")
    __matmul__, __rmatmul__ = _create_operator_pair("matmul")
    __and__, __rand__ = _create_operator_pair("bitwise_and")
    __or__, __ror__ = _create_operator_pair("bitwise_or")
    __xor__, __rxor__ = _create_operator_pair("bitwise_xor")
    __lshift__, __rlshift__ = _create_operator_pair("bitwise_left_shift")
    __rshift__, __rrshift__ = _create_operator_pair("bitwise_right_shift")
    __lt__, __gt__ = _create_operator_pair("less")
    __le__, __ge__ = _create_operator_pair("less_equal")
    __eq__ = _create_operator("equal")
    __ne__ = _create_operator("not_equal")
    __neg__ = _create_operator("negative")
    __pos__ = _create_operator("positive")
    __abs__ = _create_operator("abs")
    __invert__ = _create_operator("bitwise_invert")
    __getitem__ = _create_operator("subscript")
    T = mT = property(_create_operator("matrix_transpose"))

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.namespace

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _NUMPY_OPERATORS:
            self._raise_concretization_error()
        return getattr(self.namespace, _NUMPY_OPERATORS[ufunc.__name__])(*operands)

    def _raise_concretization_error(self) -> NoReturn:
        """Raise `TypeError` for an operation that needs the array's values."""
        raise NotImplementedError

    def _read_values(self, *arguments: object, **options: object) -> NoReturn:
        self._raise_concretization_error()

    __bool__ = __float__ = __int__ = __iter__ = __array__ = __setitem__ = _read_values
