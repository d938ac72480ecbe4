"""JAX and optax, imported on first use.

Reading a config imports the agent's file for its keys, and an error in a config should not wait
for JAX. An agent of your own can simply import them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import optax
    from jax import lax, nn
else:
    jax, jnp, lax, nn, optax = map(_Deferred, ("jax", "jax.numpy", "jax.lax", "jax.nn", "optax"))

__all__ = ["jax", "jnp", "lax", "nn", "optax"]
