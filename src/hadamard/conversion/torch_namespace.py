"""PyTorch's Array API, with the derivative rules of the equations."""

from collections.abc import Callable, Sequence
from typing import Any

from hadamard.equations.autodiff.rules import Partial
from hadamard.program import Array

try:
    import torch
    from array_api_compat import torch as torch_array_api
    from torch import nn
except ImportError as error:
    raise ImportError("from_torch and to_torch need PyTorch. Run: pip install torch") from error

__all__ = ["TorchNamespace", "nn", "torch"]


class TorchNamespace:
    uint32 = torch.int64  # PyTorch's uint32 lacks arithmetic

    def __init__(self, device: object) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(torch_array_api, name)

    def asarray(self, values: Any, *, dtype: Any = None) -> Array:
        array = torch.as_tensor(values, dtype=dtype, device=self._device)
        return array.to(torch.int64) if array.dtype == torch.uint32 else array

    def arange(self, *bounds: int, dtype: Any = None) -> Array:
        return torch.arange(*bounds, dtype=dtype, device=self._device)

    def apply_with_partials(
        self, function: Callable[..., Array], partials: Sequence[Partial], operands: Sequence[Array]
    ) -> Array:
        return _FunctionWithPartials.apply(function, partials, *operands)


class _FunctionWithPartials(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        function: Callable[..., Array], partials: Sequence[Partial], *operands: Array
    ) -> Array:
        return function(torch_array_api, *operands)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Array) -> None:
        _, context.partials, *operands = inputs
        context.save_for_backward(output, *operands)

    @staticmethod
    def backward(context: Any, gradient: Array) -> tuple[Array, ...]:
        xp, arrays = TorchNamespace(gradient.device), context.saved_tensors
        return None, None, *(rule and gradient * rule(xp, *arrays) for rule in context.partials)
