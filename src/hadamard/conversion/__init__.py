"""Converts networks to and from other forms: other libraries' models, functions and slices."""

from hadamard.conversion.description import NetworkDescription
from hadamard.conversion.pure_function import PureFunction
from hadamard.conversion.slicing import describe_slice

__all__ = ["NetworkDescription", "PureFunction", "describe_slice"]
