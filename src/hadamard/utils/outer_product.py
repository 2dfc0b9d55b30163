"""The outer product of corresponding rows."""

from typing import Any

import numpy as np


def compute_outer_products(left: Any, right: Any) -> Any:
    """Return `left[:, :, None] * right[:, None, :]`, which NumPy's `einsum` computes faster."""
    if type(left) is type(right) is np.ndarray:
        return np.einsum("ri,rj->rij", left, right)
    return left[:, :, None] * right[:, None, :]
