"""`jax.numpy`, with the derivative rules of the equations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from hadamard.equations.autodiff.rules import Partial
from hadamard.program import Array


class JaxNamespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def apply_with_partials(
        self, function: Callable[..., Array], partials: Sequence[Partial], operands: Sequence[Array]
    ) -> Array:
        primitive = jax.custom_jvp(partial(function, jnp))

        def compute_tangent(
            primals: Sequence[Array], tangents: Sequence[Array]
        ) -> tuple[Array, Array]:
            result = primitive(*primals)
            rules = zip(partials, tangents, strict=True)
            return result, sum(
                rule(self, result, *primals) * tangent for rule, tangent in rules if rule
            )

        primitive.defjvp(compute_tangent)
        return primitive(*operands)
