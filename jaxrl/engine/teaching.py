"""Playing beside a teacher, which advises at every step and may take some steps itself."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.actions import agent_action
from jaxrl.core.distributions import pick
from jaxrl.core.spaces import ActionSpace, choice_sizes
from jaxrl.core.types import Advice, Forward, Outputs, Rollout, Settings, Weights
from jaxrl.envs.protocol import Env, env_params
from jaxrl.learn.actor import Actor
from jaxrl.learn.controllers import ACTION, Controller
from jaxrl.learn.imitation import ACTS
from jaxrl.learn.teams.lineup import Lineup


@dataclasses.dataclass(frozen=True, eq=False)
class Taught:
    """A `Player` that is an actor and its teacher.

    Its weights are the pair of theirs, its carry is theirs side by side, and the last number of its
    noise decides who acts.
    """

    env: Env
    actor: Actor | Lineup
    teacher: Controller
    acts: bool  # whether the teacher ever does

    @property
    def carry_size(self) -> int:
        return self.actor.carry_size + self.teacher.carry_size

    @property
    def action_space(self) -> ActionSpace:
        return self.actor.action_space

    def bind(self, weights: tuple[Weights, Any]) -> Forward:
        own, advise = self.actor.bind(weights[0]), self.teacher.bind(weights[1])
        if not (self.acts or self.teacher.carry_size):
            return own

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            ours, theirs = jnp.split(carry, [self.actor.carry_size], -1)
            (outputs, ours), (advice, theirs) = own(obs, first, ours), advise(obs, first, theirs)
            return outputs | advice, jnp.concatenate([ours, theirs], -1)

        return forward

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        turn = jax.random.uniform(jax.random.fold_in(key, 2**31), (*shape, 1))
        return jnp.concatenate([self.actor.noise(key, shape), turn], -1)

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        assert noise is not None
        heads = {name: x for name, x in outputs.items() if name != ACTION}
        action = self.actor.choose(heads, obs, noise[..., :-1], settings)
        if not self.acts:
            return action
        advised = self._in_own_terms(outputs[ACTION], settings)
        takes = (noise[..., -1] < settings[ACTS]) & self.is_sound(advised, obs)
        return jnp.where(takes[..., None], advised, action)

    def advised(self, numbers: Any, rollout: Rollout, turns: Array, settings: Settings) -> Rollout:
        """Return a rollout with the teacher's advice, and with the actor's own carry alone.

        Args:
            numbers: The teacher's.
            rollout: As it was played.
            turns: The last number of each step's noise, `[T, N]`.
            settings: The iteration's.
        """
        ours, theirs = jnp.split(rollout.carry, [self.actor.carry_size], -1)
        outputs, _ = self.teacher.bind(numbers)(rollout.obs, rollout.first, theirs)
        action = self._in_own_terms(outputs[ACTION], settings)
        action = jnp.where(rollout.valid[..., None], action, 0)  # padding is no real observation
        return rollout._replace(carry=ours, advice=Advice(action, turns < settings.get(ACTS, 0)))

    def is_sound(self, action: Array, obs: Any) -> Array:
        """Return whether each of the teacher's actions `[..., A]` is finite, and is allowed."""
        sound, sizes = jnp.isfinite(action).all(-1), choice_sizes(self.action_space)
        mask = self.actor.mask(obs)
        for i, (size, end) in enumerate(zip(sizes, np.cumsum(sizes, dtype=int), strict=True)):
            sound &= (action[..., i] >= 0) & (action[..., i] < size)
            if mask is not None:
                sound &= pick(mask[..., end - size : end], action[..., i]) > 0
        return sound

    def _in_own_terms(self, action: Array, settings: Settings) -> Array:
        bounds = self.env.action_bounds(env_params(settings))
        return agent_action(self.action_space, action, bounds, jnp)
