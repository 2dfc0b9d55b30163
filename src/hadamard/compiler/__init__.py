"""Compiles a pure Array API function to stages of fused kernels. It is not network-specific."""

from hadamard.compiler.interpreter import evaluate
from hadamard.compiler.plan import make_plan
from hadamard.compiler.tracing import trace

__all__ = ["evaluate", "make_plan", "trace"]
