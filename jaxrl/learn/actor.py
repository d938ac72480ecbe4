"""From raw observations to actions and values: encoding, normalisation and the networks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.agents import ACTOR_FROZEN, AgentConfig
from jaxrl.config.regimes import RANDOM_ACTIONS
from jaxrl.config.schema import Config
from jaxrl.config.sections import NetworkConfig
from jaxrl.core import normalization
from jaxrl.core.distributions import Categorical
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import ACTION_MASK, ActionSpace, Box, EnvSpec, Space, SpaceTree
from jaxrl.core.types import Forward, Moments, Outputs, Rollout, Settings, Weights
from jaxrl.learn.agent import Agent

if TYPE_CHECKING:
    from jaxrl.learn.teams.lineup import Lineup
    from jaxrl.networks.network import Model


def is_scaled(config: NetworkConfig, space: Space) -> bool:
    """Whether the network sees this part of an observation divided by 255."""
    if not isinstance(space, Box) or space.dtype != "uint8":
        return False
    return space.pixels if config.scale_images == "auto" else bool(config.scale_images)


def counts_apart(config: Config, spec: EnvSpec) -> bool:
    """Whether a run may have inputs whose statistics are younger than those of the others."""
    return bool(config.init_from and config.agent.normalize_observations and not spec.shared_counts)


def visible(spec: EnvSpec, obs: Any) -> Any:
    """What a network sees of an observation: not the mask, unless that is all."""
    if not spec.masked or len(obs) == 1:
        return obs
    return {name: part for name, part in obs.items() if name != ACTION_MASK}


def _encode(config: NetworkConfig, space: Space, x: Array) -> Array:
    if isinstance(space, Box):
        return x / jnp.float32(255) if is_scaled(config, space) else x.astype(jnp.float32)
    x = x.reshape(*x.shape[: x.ndim - len(space.shape)], -1)
    parts = enumerate(zip(space.sizes, space.starts, strict=True))
    return jnp.concatenate([jax.nn.one_hot(x[..., i] - start, n) for i, (n, start) in parts], -1)


def flatten_params(params: Any) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(params)])


def unflatten_params(shapes: Any, flat: Any) -> Any:
    """The tree of arrays with these shapes that a flat vector holds."""
    leaves, tree = jax.tree.flatten(shapes)
    pairs = zip(leaves, itertools.accumulate(leaf.size for leaf in leaves), strict=True)
    return jax.tree.unflatten(tree, [flat[end - x.size : end].reshape(x.shape) for x, end in pairs])


def on_single_steps(apply: Callable[..., Any], first: Array, carry: Array, *inputs: Any) -> Any:
    """Call `apply(first, carry, *inputs)`, which takes sequences, on independent steps.

    Every argument and result has the leading axes of `first`.
    """

    def reshaped(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)

    batch = (1, first.size)
    starts, carry, inputs = reshaped((first, carry, inputs), first.shape, batch)
    return reshaped(apply(starts, carry[0], *inputs), batch, first.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Actor:
    """An agent's networks, with its action rule and the statistics of their inputs.

    With several networks, the parameters are a dict with an entry for each, and the carry is
    theirs side by side. Each is kept up while acting, so training starts any window from the
    carry that the network really had there.
    """

    spec: EnvSpec
    config: AgentConfig
    agent: Agent
    models: dict[str, Model]  # the first acts
    counted_apart: bool = False  # each element of an input has its own count of samples

    @property
    def acting(self) -> str:
        return next(iter(self.models))

    @property
    def network(self) -> Model:
        """The one that acts."""
        return self.models[self.acting]

    @property
    def carry_size(self) -> int:
        return sum(model.carry_size for model in self.models.values())

    @property
    def action_space(self) -> ActionSpace:
        return self.spec.action

    @property
    def is_plural(self) -> bool:
        """Whether there are several networks, so that the parameters are a dict by network."""
        return len(self.models) > 1

    def by_network(self, params: Any) -> dict[str, Any]:
        return params if self.is_plural else {self.acting: params}

    def carry_of(self, name: str, carry: Array) -> Array:
        """One network's part of a carry."""
        if not self.is_plural:
            return carry
        before = itertools.takewhile(lambda other: other != name, self.models)
        start = sum(self.models[other].carry_size for other in before)
        return carry[..., start : start + self.models[name].carry_size]

    @functools.cached_property
    def shapes(self) -> Any:
        """The parameters' shapes. `Weights.flat` holds them in this tree's order."""
        return jax.eval_shape(lambda: self.init_params(jax.random.key(0)))

    def init_params(self, key: Array) -> Any:
        features = self.encoded(self.spec.zeros(1, 1), {})
        if not self.is_plural:
            return self.network.first_params(key, features)
        return {
            name: model.first_params(jax.random.fold_in(key, i), features)
            for i, (name, model) in enumerate(self.models.items())
        }

    @functools.cached_property
    def weight_shapes(self) -> Weights:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.shapes))
        return jax.eval_shape(lambda: self.untrained(jnp.zeros(size)))

    def init(self, key: Array) -> Weights:
        """Draw random weights."""
        return self.untrained(flatten_params(self.init_params(key)))

    def untrained(self, flat: Array) -> Weights:
        spaces = enumerate(jax.tree.leaves(visible(self.spec, self.spec.observation)))
        boxes = {str(i): space for i, space in spaces if isinstance(space, Box)}
        normalized = boxes if self.config.normalize_observations else {}
        return Weights(
            flat,
            {
                name: normalization.init_moments(space.shape, self.counted_apart)
                for name, space in normalized.items()
            },
            normalization.init_moments(()) if self.config.normalize_rewards else None,
        )

    def params(self, flat: Any) -> Any:
        """The Flax parameters that a flat vector holds."""
        return unflatten_params(self.shapes, flat)

    @property
    def acting_space(self) -> SpaceTree:
        """The part of the observation space that choosing an action needs."""
        space, names = self.spec.observation, self.network.config.actor_inputs
        if names is None:
            return space
        return {name: part for name, part in space.items() if name in (*names, ACTION_MASK)}

    @property
    def whole_space(self) -> SpaceTree:
        """The observation space that a value needs."""
        return self.spec.observation

    def completed(self, obs: Any) -> Any:
        """An observation of `acting_space`, with zeros for the entries that only critics read."""
        if self.network.config.actor_inputs is None:
            return obs
        name = next(iter(obs))
        part, given = (jax.tree.leaves(x[name])[0] for x in (self.spec.observation, obs))
        lead = given.shape[: given.ndim - len(part.shape)]
        zeros = jax.tree.map(lambda s: jnp.zeros((*lead, *s.shape), s.dtype), self.spec.observation)
        return zeros | obs

    def mask(self, obs: Any) -> Array | None:
        return obs[ACTION_MASK] if self.spec.masked else None

    def encoded(self, obs: Any, moments: dict[str, Moments]) -> Any:
        encode = functools.partial(_encode, self.network.config)
        encoded = jax.tree.map(
            encode, visible(self.spec, self.spec.observation), visible(self.spec, obs)
        )
        leaves, tree = jax.tree.flatten(encoded)
        for name, running in moments.items():
            leaves[int(name)] = normalization.standardize(running, leaves[int(name)])
        return jax.tree.unflatten(tree, leaves)

    def features(self, weights: Weights, obs: Any) -> Any:
        """Return observations as the network sees them."""
        return self.encoded(obs, weights.observations)

    def observe(
        self, weights: Weights, rollout: Rollout, shards: Shards, settings: Settings
    ) -> Weights:
        """Add a rollout to the observation statistics, unless that would move a frozen actor."""
        leaves = jax.tree.leaves(self.encoded(rollout.obs, {}))
        moments = {
            name: normalization.update_inputs(running, leaves[int(name)], rollout.valid, shards)
            for name, running in weights.observations.items()
        }
        if moments and ACTOR_FROZEN in settings:
            # Only inputs that have been seen less than the others go on, and those are new ones.
            most = jnp.stack([x.samples.max() for x in weights.observations.values()]).max()
            for name, old in weights.observations.items():
                held = (
                    (settings[ACTOR_FROZEN] > 0)
                    & (moments[name].samples >= most)
                    & (old.samples > 0)
                )
                moments[name] = jax.tree.map(functools.partial(jnp.where, held), old, moments[name])
        return weights._replace(observations=moments)

    def unroll(
        self, weights: Weights, obs: Any, first: Array, carry: Array
    ) -> tuple[Outputs, Array]:
        """Sequences `[L, B, ...]` from `carry`: the outputs and the carry after each step."""
        return self.apply(self.params(weights.flat), self.features(weights, obs), first, carry)

    def apply(
        self, params: Any, features: Any, first: Array, carry: Array
    ) -> tuple[Outputs, Array]:
        """The acting network's outputs, and the carry of all networks after each step."""
        results: list[Any] = [
            model.apply(
                model.kept.variables(self.by_network(params)[name]),
                features,
                first,
                self.carry_of(name, carry),
            )
            for name, model in self.models.items()
            if name == self.acting or model.carry_size
        ]
        return results[0][0], jnp.concatenate([after for _, after in results], -1)

    def bind(self, weights: Weights) -> Forward:
        """Return the network as a function of independent steps, each from its own carry."""
        params = self.params(weights.flat)  # here, so that a loop does not do it at every step

        def apply(first: Array, carry: Array, obs: Any) -> tuple[Outputs, Array]:
            return self.apply(params, self.features(weights, obs), first, carry)

        return lambda obs, first, carry: on_single_steps(apply, first, carry, obs)

    @property
    def _uniform_size(self) -> int:
        """How many numbers at the end of the noise are for the actions of a random warm-up."""
        if RANDOM_ACTIONS not in self.config.settings:
            return 0
        space = self.spec.action
        return space.size if isinstance(space, Box) else sum(space.sizes)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw ahead the randomness `[*shape, ...]` that `choose` needs."""
        if not self._uniform_size:
            return self.agent.noise(key, shape)
        own, other = jax.random.split(key)
        uniform = jax.random.uniform(other, (*shape, self._uniform_size), minval=-1)
        return jnp.concatenate([self.agent.noise(own, shape), uniform], -1)

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        """Choose the action `[..., A]`, which without noise is the greedy one."""
        mask, size, space = self.mask(obs), self._uniform_size, self.spec.action
        if noise is None or not size:
            return self.agent.act(outputs, mask, noise, settings)
        action, uniform = (
            self.agent.act(outputs, mask, noise[..., :-size], settings),
            noise[..., -size:],
        )
        if not isinstance(space, Box):
            uniform = Categorical(space.sizes).choose({"policy": uniform}, mask, None)
        return jnp.where(settings[RANDOM_ACTIONS] > 0, uniform, action)

    def value(self, outputs: Outputs, obs: Any) -> Array:
        """V, or max Q, in the units of the scaled reward."""
        return self.agent.value(outputs, self.mask(obs))

    def reward_unit(self, weights: Weights) -> Array | float:
        """How much of the env's reward one unit of the scaled reward is."""
        spread = 1.0 if weights.returns is None else normalization.deviation(weights.returns)
        return spread / self.config.reward_scale


class WeightLayout(NamedTuple):
    """The shapes that a policy's weights must have."""

    weights: Weights
    layers: dict[str, list[int]]

    @classmethod
    def of(cls, actor: Actor | Lineup) -> WeightLayout:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), actor.weight_shapes)
        return cls(shapes, parameter_shapes(actor.shapes))


def parameter_shapes(params: Any) -> dict[str, list[int]]:
    """Return the shape of each parameter by its path, in the order of the flat vector."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): list(x.shape)
        for path, x in jax.tree.leaves_with_path(params)
    }
