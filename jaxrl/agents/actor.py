"""From raw observations to actions and values: encoding, normalisation, network and rule."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.agents import AgentConfig
from jaxrl.config.sections import NetworkConfig
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import ACTION_MASK, Box, EnvSpec, Space
from jaxrl.core.types import Forward, Moments, Outputs, Rollout, Settings, Weights
from jaxrl.networks.network import Network
from jaxrl.ops import normalization
from jaxrl.ops.distributions import Rule


def is_scaled(config: NetworkConfig, space: Space) -> bool:
    """Whether the network sees this part of an observation divided by 255."""
    if not isinstance(space, Box) or space.dtype != "uint8":
        return False
    return space.pixels if config.scale_images == "auto" else bool(config.scale_images)


def _encode(config: NetworkConfig, space: Space, x: Array) -> Array:
    if isinstance(space, Box):
        return x / jnp.float32(255) if is_scaled(config, space) else x.astype(jnp.float32)
    x = x.reshape(*x.shape[: x.ndim - len(space.shape)], -1)
    parts = enumerate(zip(space.sizes, space.starts, strict=True))
    return jnp.concatenate([jax.nn.one_hot(x[..., i] - start, n) for i, (n, start) in parts], -1)


def flatten_params(params: Any) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(params)])


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkActor:
    spec: EnvSpec
    config: AgentConfig
    network: Network
    rule: Rule

    @property
    def carry_size(self) -> int:
        return self.network.carry_size

    @functools.cached_property
    def shapes(self) -> Any:
        """The parameters' shapes. `Weights.flat` holds them in this tree's order."""
        return jax.eval_shape(lambda: self.init_variables(jax.random.key(0)))["params"]

    def init_variables(self, key: Array) -> Any:
        features = self.encoded(self.spec.zeros(1, 1), {})
        return self.network.init(
            key, features, jnp.ones((1, 1), bool), jnp.zeros((1, self.carry_size))
        )

    @property
    def weight_shapes(self) -> Weights:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.shapes))
        return jax.eval_shape(lambda: self.untrained(jnp.zeros(size)))

    def init(self, key: Array) -> Weights:
        return self.untrained(flatten_params(self.init_variables(key)["params"]))

    def untrained(self, flat: Array) -> Weights:
        spaces = enumerate(jax.tree.leaves(self._visible(self.spec.observation)))
        boxes = {str(i): space for i, space in spaces if isinstance(space, Box)}
        normalized = boxes if self.config.normalize_observations else {}
        return Weights(
            flat,
            {name: normalization.init_moments(space.shape) for name, space in normalized.items()},
            normalization.init_moments(())
            if getattr(self.config, "normalize_rewards", False)
            else None,
        )

    def params(self, flat: Any) -> Any:
        """The Flax parameters that a flat vector holds."""
        leaves, tree = jax.tree.flatten(self.shapes)
        ends = itertools.accumulate(leaf.size for leaf in leaves)
        pairs = zip(leaves, ends, strict=True)
        return jax.tree.unflatten(
            tree, [flat[end - x.size : end].reshape(x.shape) for x, end in pairs]
        )

    def remapped(self, weights: Weights, shift: Any, scale: Any) -> Weights:
        """Weights whose Gaussian action is `shift + scale * action`, with both `[A]`."""
        params = self.params(weights.flat)
        head = params[next(iter(self.network.towers))]["policy"]
        head.update(kernel=head["kernel"] * scale, bias=shift + head["bias"] * scale)
        params["log_std"] = params["log_std"] + jnp.log(jnp.where(scale > 0, scale, 1))
        return weights._replace(flat=jax.device_get(flatten_params(params)))

    def mask(self, obs: Any) -> Array | None:
        return obs[ACTION_MASK] if self.spec.masked else None

    def _visible(self, obs: Any) -> Any:
        """What the network sees of an observation: not the mask, unless that is all."""
        if not self.spec.masked or len(obs) == 1:
            return obs
        return {name: part for name, part in obs.items() if name != ACTION_MASK}

    def encoded(self, obs: Any, moments: dict[str, Moments]) -> Any:
        encode = functools.partial(_encode, self.network.config)
        encoded = jax.tree.map(encode, self._visible(self.spec.observation), self._visible(obs))
        leaves, tree = jax.tree.flatten(encoded)
        for name, running in moments.items():
            leaves[int(name)] = normalization.standardize(running, leaves[int(name)])
        return jax.tree.unflatten(tree, leaves)

    def features(self, weights: Weights, obs: Any) -> Any:
        return self.encoded(obs, weights.observations)

    def observe(self, weights: Weights, rollout: Rollout, shards: Shards) -> Weights:
        """Add a rollout to the observation statistics."""
        leaves = jax.tree.leaves(self.encoded(rollout.obs, {}))
        moments = {
            name: normalization.update_moments(running, leaves[int(name)], rollout.valid, shards)
            for name, running in weights.observations.items()
        }
        return weights._replace(observations=moments)

    def unroll(
        self, weights: Weights, obs: Any, first: Array, carry: Array
    ) -> tuple[Outputs, Array]:
        """Sequences `[L, B, ...]` from `carry`: the outputs and the carry after each step."""
        return self.apply(self.params(weights.flat), self.features(weights, obs), first, carry)

    def apply(
        self, params: Any, features: Any, first: Array, carry: Array
    ) -> tuple[Outputs, Array]:
        result: Any = self.network.apply({"params": params}, features, first, carry)
        return result

    def bind(self, weights: Weights) -> Forward:
        params = self.params(weights.flat)  # here, so that a loop does not do it at every step

        def reshaped(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
            return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            batch = (1, first.size)
            obs, starts, carry = reshaped((obs, first, carry), first.shape, batch)
            result = self.apply(params, self.features(weights, obs), starts, carry[0])
            return reshaped(result, batch, first.shape)

        return forward

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.rule.noise(key, shape)

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        return self.rule.choose(outputs, self.mask(obs), noise, settings)

    def value(self, outputs: Outputs, obs: Any) -> Array:
        """V, or max Q, in the units of the scaled reward."""
        return self.rule.value(outputs, self.mask(obs))

    def reward_unit(self, weights: Weights) -> Array | float:
        """How much of the env's reward one unit of the scaled reward is."""
        spread = 1.0 if weights.returns is None else normalization.deviation(weights.returns)
        return spread / self.config.reward_scale
