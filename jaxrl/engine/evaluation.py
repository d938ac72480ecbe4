"""Evaluation, with a fixed quota for each env: the first episodes to finish are the short ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.control import for_any_member
from jaxrl.core.types import AnyArray, Settings, Weights
from jaxrl.engine.jax_collector import RandomDraws, RunnerState, act_and_step, reset_envs
from jaxrl.envs.protocol import Env, JaxEnv
from jaxrl.learn.actor import Actor

MOST_ENVS = 128


class EvaluationEnv(NamedTuple):
    """The env on which a program's members are evaluated."""

    env: Env
    settings: dict[str, Any]  # the env parameters that do not follow a member's own
    capped: bool  # its episodes are cut, since it has no time limit

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for envs on which the same compiled evaluation runs."""
        return self.env.key, self.capped, *self.settings.items()


class Scores(NamedTuple):
    """For each env `[..., N]`, the episode in play and Welford's sums over those that ended."""

    total: Any
    length: Any
    episodes: Any
    mean: Any
    squares: Any
    longest: Any

    @classmethod
    def blank(cls, envs: int) -> Scores:
        return cls(*[np.zeros(envs, np.float32)] * len(cls._fields))

    def step(self, reward: Any, done: Any, valid: Any, xp: Any = jnp) -> Scores:
        total, length = self.total + xp.where(valid, reward, 0), self.length + valid
        ended = done & valid
        count, shift = self.episodes + ended, xp.where(ended, total - self.mean, 0)
        mean = self.mean + shift / xp.maximum(count, 1)
        squares = self.squares + shift * (total - mean)
        longest = xp.maximum(self.longest, length)
        return Scores(
            xp.where(ended, 0, total), xp.where(ended, 0, length), count, mean, squares, longest
        )


class Contestants(NamedTuple):
    """The policies to evaluate, `[P, ...]`. `Program.evaluate` takes them placed on the devices."""

    weights: Weights
    seeds: AnyArray
    streams: AnyArray  # uint32; with the seed, this number picks the episodes
    values: AnyArray  # [P, S] the settings


class Evaluation(NamedTuple):
    """The result for each member, `[P]`."""

    mean: np.ndarray
    deviation: np.ndarray  # of one episode's return
    episodes: np.ndarray
    longest: np.ndarray

    @classmethod
    def of(cls, scores: Scores) -> Evaluation:
        count, means = scores.episodes.astype(float), scores.mean.astype(float)
        episodes = count.sum(-1)
        mean = (count * means).sum(-1) / episodes
        squares = (scores.squares + count * np.square(means - mean[:, None])).sum(-1)
        deviation = np.sqrt(squares.clip(0) / np.maximum(episodes - 1, 1))
        return cls(mean, deviation, episodes.astype(int), scores.longest.max(-1).astype(int))


def quotas(episodes: int, envs: int) -> np.ndarray:
    """Share some episodes out among at most that many envs."""
    envs = min(envs, episodes)
    return (episodes // envs + (np.arange(envs) < episodes % envs)).astype(np.int32)


def evaluate(
    env: JaxEnv,
    actor: Actor,
    episodes: int,
    greedy: bool,
    weights: Weights,
    key: Array,
    settings: Settings,
) -> Scores:
    """Play `episodes` episodes with one member's weights on envs of their own, and score them."""
    quota = quotas(episodes, MOST_ENVS)
    count, forward = len(quota), actor.bind(weights)
    reset_key, key = jax.random.split(key)
    runners = RunnerState(
        *reset_envs(env, reset_key, count, settings), jnp.ones(count, bool), jnp.asarray(quota)
    )

    def step(
        loop: tuple[Array, RunnerState, Array, Scores],
    ) -> tuple[Array, RunnerState, Array, Scores]:
        time, runners, carry, scores = loop
        keys = jax.random.split(jax.random.fold_in(key, time), (3, count))
        draws = RandomDraws(None if greedy else actor.noise(keys[0, 0], (count,)), keys[1], keys[2])
        runners, carry, (seen, _) = act_and_step(
            env, actor, True, forward, runners, carry, draws, settings
        )
        return time + 1, runners, carry, scores.step(seen.reward, seen.done, seen.valid)

    start = (jnp.int32(0), runners, jnp.zeros((count, actor.carry_size)), Scores.blank(count))
    return lax.while_loop(lambda loop: for_any_member((loop[1].quota > 0).any()), step, start)[3]
