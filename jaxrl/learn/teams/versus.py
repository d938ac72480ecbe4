"""Games of two sides, in which another policy plays one side in some of the episodes."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import games
from jaxrl.core.actions import agent_action, env_action, flattened_action
from jaxrl.core.spaces import ActionSpace, EnvSpec
from jaxrl.core.types import Forward, Settings, Weights
from jaxrl.learn.controllers import Player
from jaxrl.learn.teams.lineup import Lineup

SEATING = 2  # numbers at the end of the carry: the shares summed so far, and 1 + the other's side


class Past(NamedTuple):
    """The earlier versions of a member's weights, in a ring."""

    versions: Weights  # [keep, ...]
    stored: Array  # how many there have been, with the first weights


@dataclasses.dataclass(frozen=True, eq=False)
class Versus:
    """A `Player` that is `own`, but for the side that `other` takes in a share of the episodes.

    Its weights are `(own's, other's, the share)`. Nothing is drawn: each env sums the share over
    its episodes, and `other` plays whenever that passes a whole number, on each side in turn.
    The last leading axis of what it is given must be that of the envs.

    Attributes:
        bounds: Those of the game's Box actions.
        greedy: Whether `own` takes its best action, even when it is given noise.
    """

    spec: EnvSpec
    own: Player
    other: Player
    bounds: Any
    greedy: bool = False

    @property
    def carry_size(self) -> int:
        return self.own.carry_size + self.other.carry_size + SEATING

    @property
    def action_space(self) -> ActionSpace:
        return self.own.action_space

    def seating(self, first: Array, carry: Array, share: Array) -> Array:
        """Return the end of the carry `[..., N, SEATING]` as it is after a step."""
        total, env = carry[..., -SEATING], jnp.arange(first.shape[-1])
        phase = (env + 0.5) / len(env)
        passed = jnp.floor(total + phase + share) > jnp.floor(total + phase)
        side = jnp.where(passed, 1 + (jnp.floor(total + phase) + env) % 2, 0)
        new = jnp.stack([(total + share) % 2, side], -1)
        return jnp.where(first[..., None], new, carry[..., -SEATING:])

    def bind(self, weights: tuple[Any, Any, Array]) -> Forward:
        own, other = self.own.bind(weights[0]), self.other.bind(weights[1])

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Any, Array]:
            ours, theirs, _ = jnp.split(carry, [self.own.carry_size, self.carry_size - SEATING], -1)
            (mine, ours), (others, theirs) = own(obs, first, ours), other(obs, first, theirs)
            seating = self.seating(first, carry, weights[2])
            return (mine, others, seating), jnp.concatenate([ours, theirs, seating], -1)

        return forward

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        theirs = self.other.noise(jax.random.fold_in(key, 2**31 + 1), shape)
        return jnp.concatenate([theirs, self.own.noise(key, shape)], -1)

    def choose(self, outputs: Any, obs: Any, noise: Array | None, settings: Settings) -> Array:
        assert noise is not None
        width = jax.eval_shape(lambda: self.other.noise(jax.random.key(0), (1,))).shape[-1]
        ours = self.own.choose(
            outputs[0], obs, None if self.greedy else noise[..., width:], settings
        )
        theirs = self.other.choose(outputs[1], obs, noise[..., :width], settings)
        if self.other.action_space != self.action_space:
            given = env_action(self.other.action_space, theirs, self.bounds)
            flat = flattened_action(self.action_space, given, jnp)
            theirs = agent_action(self.action_space, flat, self.bounds, jnp)
        owners = {c: seat.number for seat in games.seats(self.spec) for c in seat.columns}
        is_own = plays_itself(self.spec, outputs[2])[
            ..., np.array([owners[c] for c in sorted(owners)])
        ]
        return jnp.where(is_own, ours, theirs)


def plays_itself(spec: EnvSpec, carry: Any) -> Any:
    """Return which players `[..., n]` are not the other's, from a `Versus`'s carry after a step."""
    return carry[..., -1:] != 1 + np.array(games.sides(spec))


@dataclasses.dataclass(frozen=True, eq=False)
class Earlier(Lineup):
    """A lineup whose weights are a `Past`. The envs are split evenly among its versions.

    If there are too few envs for all, the versions take turns from one new version to the next.
    """

    num_envs: int

    def bind(self, weights: Any) -> Forward:
        keep = len(weights.versions.flat)
        groups = max(n for n in range(1, keep + 1) if self.num_envs % n == 0)
        slots = (jnp.arange(groups) + groups * weights.stored) % jnp.minimum(weights.stored, keep)
        versions = jax.tree.map(lambda x: x[slots], weights.versions)

        def forward(*inputs: Any) -> tuple[Any, Array]:
            shape = groups, self.num_envs // groups
            grouped = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), inputs)
            results = jax.vmap(lambda own, args: Lineup.bind(self, own)(*args))(versions, grouped)
            return jax.tree.map(lambda x: x.reshape(self.num_envs, *x.shape[2:]), results)

        return forward
