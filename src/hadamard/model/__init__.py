"""Builds and initializes a model from the arguments of `Network`."""
