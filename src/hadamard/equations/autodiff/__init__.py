"""Automatic differentiation of functions that are written against an Array API namespace.

Each mode is a namespace that wraps another one, so it works on every backend, and its result is
traced and fused like any other code. The modes can be nested.
"""
