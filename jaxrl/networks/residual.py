"""The `residual` torso, after FlashSAC (arXiv 2604.04539)."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cpu import product
from jaxrl.config.sections import NetworkConfig, ResidualConfig
from jaxrl.networks import torsos


class Residual(nn.Module):
    """A linear layer, blocks that widen and narrow again and add their input, and an RMS norm."""

    network: NetworkConfig
    config: ResidualConfig

    @nn.compact
    def __call__(self, obs: Any, action: Array | None = None, train: bool = False) -> Array:
        own, dtype = self.config, jnp.dtype(self.network.dtype)

        def dense(x: Array, width: int, name: str) -> Array:
            first = (
                nn.initializers.orthogonal() if self.is_initializing() else nn.initializers.zeros
            )
            return nn.Dense(width, False, dtype, kernel_init=first, dot_general=product, name=name)(
                x
            )

        def norm(x: Array, name: str) -> Array:
            if own.norm == "batch":
                return nn.BatchNorm(not train, dtype=dtype, name=f"{name}_norm")(x)
            kind = nn.LayerNorm if own.norm == "layer" else nn.RMSNorm
            return kind(dtype=dtype, name=f"{name}_norm")(x)

        def layer(x: Array, width: int, name: str) -> Array:
            return torsos.activation(self.network)(norm(dense(x, width, name), name))

        width = own.width if action is None else own.critic_width or own.width
        x = torsos.flatten((obs, action))
        x = dense(norm(x, "input") if own.norm == "batch" else x, width, "input")
        for i in range(own.blocks):
            wide = layer(x, own.expansion * width, f"block_{i}_0")
            x += layer(nn.Dropout(own.dropout)(wide, not train), width, f"block_{i}_1")
        return nn.RMSNorm(dtype=dtype, name="output_norm")(x)
