"""The compiled half of collecting from Python envs: choosing actions, and reading what they did."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.control import for_each, select
from jaxrl.core.types import Observation, Rollout, Settings
from jaxrl.engine.collector import Collector, Info, IterationInputs
from jaxrl.engine.python.stepping import Decision, HostStep, Timestep, by_member
from jaxrl.engine.state import EnvStates
from jaxrl.engine.status import Names
from jaxrl.learn.controllers import Player

# One member's steps `[T, N, ...]`, what follows them, and the noise that chose their actions.
Collected = tuple[HostStep, Timestep, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class PythonCollector(Collector):
    """The host steps the envs between two compiled calls, with the noise of `draws`.

    The loop is then given the steps that were taken, in the place of those random numbers.
    """

    def reset(self, key: Array, settings: Settings) -> tuple[Observation, None]:
        return self.env.spec.zeros(self.num_envs), None  # the host puts the real ones in

    def draws(self, envs: EnvStates, inputs: IterationInputs, settings: Settings) -> Array:
        return self.noise(inputs)

    def steps_taken(self, quota: Array, draws: Collected) -> Array:
        return draws[0].valid.sum()

    def noise_of(self, draws: Collected) -> Array:
        return self._in_order(draws[0].valid, draws[2])

    def _in_order(self, valid: Array, steps: Any) -> Any:
        """Move each env's valid steps `[T, N, ...]` to the front, in their order."""
        if not self.env.skips_steps:
            return steps
        order = jnp.argsort(~valid, axis=0, stable=True)
        return jax.tree.map(lambda x: x[order, jnp.arange(self.num_envs)], steps)

    def step_envs(
        self, weights: Any, envs: EnvStates, quota: Array, draws: Collected, settings: Settings
    ) -> tuple[EnvStates, Rollout, Info]:
        steps, end = self._in_order(draws[0].valid, draws[0]), draws[1]
        (obs, first, carry), (next_obs, *flags, info) = steps.timestep, steps.outcome
        carry = jnp.zeros((*first.shape, 0)) if carry is None else carry
        rollout = Rollout._make(
            (obs, first, carry, steps.action, *flags, next_obs, steps.valid, None)
        )
        carry = envs.carry if end.carry is None else end.carry
        return envs._replace(obs=end.obs, first=end.first, carry=carry), rollout, info


def act(
    player: Player,
    names: Names,
    weights: Any,
    values: Array,
    noise: Any,
    obs: Any,
    time: Array,
    memory: Any,
) -> Decision:
    """Choose the actions of all members' envs for one step.

    Args:
        player: what acts.
        names: those of the settings.
        weights: the members' weights, `[P, ...]`.
        values: their settings, `[P, S]`.
        noise: the noise of a whole rollout `[P, T, N, ...]`, or a key for each member, or None for
            greedy actions.
        obs: the observations, `[P * N, ...]`.
        time: the number of this step within the rollout.
        memory: `(first, active, carry)`, each `[P * N, ...]`, or None for a network with no core.
    """
    if noise is not None and noise.ndim > 1:
        noise = lax.dynamic_index_in_dim(noise, time, 1, False, allow_negative_indices=False)

    def member(weights: Any, values: Array, noise: Any, obs: Any, memory: Any) -> Any:
        count = len(jax.tree.leaves(obs)[0])
        first, active, carry = memory or (*jnp.ones((2, count), bool), jnp.zeros((count, 0)))
        if noise is not None and noise.ndim == 0:
            noise = player.noise(jax.random.fold_in(noise, time), (count,))
        outputs, after = player.bind(weights)(obs, first, carry)
        action = player.choose(outputs, obs, noise, names.named(values))
        return action, None if memory is None else select(active, after, carry)

    result = for_each(member, weights, values, noise, *by_member((obs, memory), len(values)))
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), result)
