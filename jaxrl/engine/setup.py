"""The structure of a training program: everything that is closed over, not passed in."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.sections import PBTConfig
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import EnvSpec, flat_action
from jaxrl.core.types import Regime, Rollout, Settings
from jaxrl.envs.protocol import Env

ENV_PARAM = "env.params."  # the prefix of env parameters among the settings


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSetup:
    """One member's env, regime and sizes: all that a compiled program holds fixed."""

    env: Env
    regime: Regime
    num_envs: int  # on one shard
    steps: int  # the rollout's length; with whole episodes, the most it can be
    episodes_per_env: int | None
    setting_names: tuple[str, ...]
    info_keys: tuple[str, ...] = ()
    shards: Shards = dataclasses.field(default_factory=Shards)
    watch_return: bool = False  # some member stops on its mean return
    pbt: PBTConfig | None = None
    unroll: int = 1  # of the step loop
    # A forward pass's multiply-adds, or infinity if an iteration is not to be inlined.
    gradient_work: float = math.inf
    fused_rollout: Callable[..., Any] | None = None  # a kernel in place of the step loop
    block_length: int | None = None  # the iterations in a block, for a `BlockRegime`
    fused_block: Callable[..., Any] | None = None  # a kernel in place of a block's loop
    undoes_faults: bool = False  # the agent itself takes back an update that is not finite

    def named(self, values: Array) -> Settings:
        """The settings by name, from their values `[S]`."""
        return {name: values[i] for i, name in enumerate(self.setting_names)}

    @functools.cached_property
    def rollout_shapes(self) -> Rollout:
        carry_size = self.regime.actor.carry_size
        return rollout_shapes(self.env.spec, self.steps, self.num_envs, carry_size)


def rollout_shapes(spec: EnvSpec, steps: int, num_envs: int, carry_size: int) -> Rollout:
    """The shapes and dtypes of a rollout."""

    def array(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((steps, num_envs, *shape), jnp.dtype(dtype))

    obs = jax.tree.map(lambda space: array(space.dtype, *space.shape), spec.observation)
    flat = flat_action(spec.action)
    action = array(flat.dtype, flat.size)
    flag, carry = array(bool), array("float32", carry_size)
    return Rollout(obs, flag, carry, action, array("float32"), flag, flag, obs, flag)


def env_params(settings: Settings) -> Settings:
    """The settings that are the env's parameters, under the env's own names for them."""
    return {k.removeprefix(ENV_PARAM): v for k, v in settings.items() if k.startswith(ENV_PARAM)}
