"""The one network of every agent: torso, dense layers, core and heads, on sequences."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.sections import NetworkConfig
from jaxrl.core.types import Outputs
from jaxrl.networks import torsos
from jaxrl.networks.cores import KINDS, Core, TimeLoops
from jaxrl.networks.custom import CustomCore, CustomModules
from jaxrl.speedups import product

_GAINS = {"policy": 0.01, "value": 1.0, "q": 1.0}


def _initializers(orthogonal: bool, gain: float, inputs: int) -> dict[str, Any]:
    """CleanRL's: orthogonal for the on-policy agents, and PyTorch's default for DQN."""
    if orthogonal:
        return {"kernel_init": nn.initializers.orthogonal(gain)}

    def uniform(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        bound = (shape[0] if len(shape) > 1 else inputs) ** -0.5
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return {"kernel_init": uniform, "bias_init": uniform}


class Tower(nn.Module):
    config: NetworkConfig
    heads: Mapping[str, int]
    orthogonal: bool
    custom: CustomModules
    loops: TimeLoops

    @nn.compact
    def __call__(self, features: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
        config, steps = self.config, first.size
        x = jax.tree.map(lambda x: x.reshape(steps, *x.shape[2:]), features)
        if self.custom.torso is not None:
            x = self.custom.torso_in(self)(x)
        elif config.torso == "cnn":
            init = _initializers(self.orthogonal, math.sqrt(2), 1)["kernel_init"]
            x = torsos.CNN(config, init, name="torso")(x)
        x = self.layers(torsos.flatten(x), config.hidden, "hidden")
        if config.core == "none":
            carries = jnp.zeros((*first.shape, 0))
        else:
            core = (
                Core(config.core, config.core_size, self.loops, name="core")
                if self.custom.cell is None
                else CustomCore(self.custom, name="core")
            )
            x, carries = core(x.reshape(*first.shape, -1), first, carry)
            x = x.reshape(steps, -1)
        outputs = {
            name: self.dense(self.layers(x, config.head_hidden, name), size, _GAINS[name], name)
            for name, size in self.heads.items()
        }
        return {name: y.reshape(*first.shape, -1) for name, y in outputs.items()}, carries

    @nn.nowrap
    def dense(self, x: Array, size: int, gain: float, name: str) -> Array:
        return nn.Dense(
            size,
            name=name,
            dot_general=product,
            **_initializers(self.orthogonal, gain, x.shape[-1]),
        )(x)

    @nn.nowrap
    def layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        for i, width in enumerate(widths):
            x = self.dense(x, width, math.sqrt(2), f"{name}_{i}")
            if self.config.layer_norm:
                x = nn.LayerNorm(name=f"{name}_{i}_norm")(x)
            x = torsos.activation(self.config)(x)
        return x


class Network(nn.Module):
    config: NetworkConfig
    heads: Mapping[str, int]
    orthogonal: bool
    initial_log_std: float | None = None  # for a Gaussian policy
    loops: TimeLoops = TimeLoops()
    custom: CustomModules = CustomModules()  # see `build.modules.with_custom_modules`

    @property
    def towers(self) -> dict[str, Mapping[str, int]]:
        """The heads of each tower. Towers share nothing."""
        config = self.config
        by_default = config.core != "none" or config.torso == "cnn"
        if "policy" not in self.heads or (by_default if config.shared is None else config.shared):
            return {"shared": self.heads}
        return {"actor": {"policy": self.heads["policy"]}, "critic": {"value": 1}}

    @property
    def carry_size(self) -> int:
        if self.custom.cell is not None:
            return len(self.towers) * self.custom.carry_size
        states = KINDS[self.config.core].states if self.config.core in KINDS else 0
        return len(self.towers) * states * self.config.core_size

    @nn.compact
    def __call__(self, features: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
        """`features` and `first` are `[L, B, ...]`, `carry` `[B, C]`.

        Returns the outputs `[L, B, K]` and the carry after each step `[L, B, C]`.
        """
        outputs: Outputs = {}
        carries = []
        parts = jnp.split(carry, len(self.towers), -1)
        for (name, heads), part in zip(self.towers.items(), parts, strict=True):
            tower = Tower(self.config, heads, self.orthogonal, self.custom, self.loops, name=name)
            more, after = tower(features, first, part)
            outputs |= more
            carries.append(after)
        if self.initial_log_std is not None:
            init = nn.initializers.constant(self.initial_log_std)
            log_std = self.param("log_std", init, (self.heads["policy"],), jnp.float32)
            outputs["log_std"] = jnp.broadcast_to(log_std, outputs["policy"].shape)
        return outputs, jnp.concatenate(carries, -1)
