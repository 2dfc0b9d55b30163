"""Differential equations and an image, against JAX and PyTorch: `python -m bench.fields`."""
