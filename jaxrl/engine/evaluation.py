"""Evaluation, with a fixed quota for each env: the first episodes to finish are the short ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.control import for_any_member
from jaxrl.core.types import AnyArray, Settings
from jaxrl.engine.jax_collector import RandomDraws, RunnerState, act_and_step, reset_envs
from jaxrl.envs.protocol import Env, JaxEnv
from jaxrl.learn.controllers import Player

MOST_ENVS = 128


class EvaluationEnv(NamedTuple):
    """The env on which a program's members are evaluated."""

    env: Env
    settings: dict[str, Any]  # the env parameters that do not follow a member's own
    capped: bool  # its episodes are cut, since it has no time limit
    info_keys: tuple[str, ...] = ()  # its `log_info`

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for envs on which the same compiled evaluation runs."""
        return self.env.key, self.capped, self.info_keys, *self.settings.items()


class Scores(NamedTuple):
    """The sums of some episodes `[...]`, each of which may still be in play."""

    total: Any
    length: Any
    info: Any  # [..., keys, 3] each one's total, the steps that gave it, and its last value

    @classmethod
    def blank(cls, shape: tuple[int, ...], keys: Sequence[str]) -> Scores:
        zeros = functools.partial(np.zeros, dtype=np.float32)
        return cls(zeros(shape), zeros(shape), zeros((*shape, len(keys), 3)))

    def step(self, reward: Any, info: Sequence[Any], valid: Any, xp: Any = jnp) -> Scores:
        """Add one step. An entry of `info` is NaN where the env gave none."""
        sums = self.info
        if info:
            values = xp.stack(info, -1)
            given = ~xp.isnan(values)
            after = [sums[..., 0] + xp.where(given, values, 0), sums[..., 1] + given, values]
            sums = xp.where(valid[..., None, None], xp.stack(after, -1), sums)
        return Scores(self.total + xp.where(valid, reward, 0), self.length + valid, sums)


class Contestants(NamedTuple):
    """The policies to evaluate, `[P, ...]`. `Program.evaluate` takes them placed on the devices."""

    weights: Any  # a `Weights`, or the numbers of a `Controller`
    seeds: AnyArray
    streams: AnyArray  # uint32; with the seed, this number picks the episodes
    values: AnyArray  # [P, S] the settings


class Evaluation(NamedTuple):
    """The result of each member's episodes, `[P, episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray
    info: Mapping[str, np.ndarray]  # [P, episodes, 3] by key, as in `Scores`

    @classmethod
    def of(cls, scores: Scores, episodes: int, keys: Sequence[str]) -> Evaluation:
        """Read scores `[P, rounds, N]`, in which the last round may have envs that did not play."""
        total, length, info = (
            x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:])[:, :episodes].astype(float)
            for x in scores
        )
        return cls(total, length.astype(int), {key: info[:, :, i] for i, key in enumerate(keys)})

    @property
    def mean(self) -> np.ndarray:
        """Each member's mean return, `[P]`."""
        return self.returns.mean(1)

    def figures(self) -> dict[str, np.ndarray]:
        """Return each member's `eval_info_KEY` over the steps, and `_final` over the episodes."""
        found = {}
        for key, sums in self.info.items():
            total, count, last = np.moveaxis(sums, -1, 0)
            found[f"eval_info_{key}"] = _ratio(total.sum(1), count.sum(1))
            found[f"eval_info_{key}_final"] = _ratio(np.nansum(last, 1), (~np.isnan(last)).sum(1))
        return found

    def by_episode(self) -> dict[str, np.ndarray]:
        """Return the columns of a table with a row for each episode, each `[P, episodes]`."""
        found = {"return": self.returns, "length": self.lengths}
        for key, sums in self.info.items():
            found[f"info_{key}"] = _ratio(sums[..., 0], sums[..., 1])
            found[f"info_{key}_final"] = sums[..., 2]
        return found


def figure_names(keys: Sequence[str]) -> list[str]:
    """List the names of `Evaluation.figures` for these keys of an env's info."""
    return [f"eval_info_{key}{suffix}" for key in keys for suffix in ("", "_final")]


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def quotas(episodes: int, envs: int) -> np.ndarray:
    """Share some episodes out among at most that many envs."""
    envs = min(envs, episodes)
    return (episodes // envs + (np.arange(envs) < episodes % envs)).astype(np.int32)


def evaluate(
    on: EvaluationEnv,
    player: Player,
    episodes: int,
    greedy: bool,
    weights: Any,
    key: Array,
    settings: Settings,
) -> Scores:
    """Play `episodes` episodes with one member's weights, and return their scores `[rounds, N]`.

    In a round each env plays one episode from a reset. So the randomness of an episode does not
    depend on how long others took, and every policy meets the same.
    """
    env, quota, settings = on.env, quotas(episodes, MOST_ENVS), settings | on.settings
    assert isinstance(env, JaxEnv)
    count, forward = len(quota), player.bind(weights)

    def play(number: Array) -> Scores:
        reset_key, own = jax.random.split(jax.random.fold_in(key, number) if quota[0] > 1 else key)
        start = reset_envs(env, reset_key, count, settings)
        runners = RunnerState(*start, jnp.ones(count, bool), jnp.int32(number < quota))

        def step(loop: tuple[Array, RunnerState, Array, Scores]) -> tuple[Any, ...]:
            time, runners, carry, scores = loop
            keys = jax.random.split(jax.random.fold_in(own, time), (3, count))
            draws = RandomDraws(
                None if greedy else player.noise(keys[0, 0], (count,)), keys[1], start
            )
            runners, carry, (seen, info) = act_and_step(
                env, player, True, forward, runners, carry, draws, settings
            )
            scores = scores.step(seen.reward, [info[name] for name in on.info_keys], seen.valid)
            return time + 1, runners, carry, scores

        carry, scores = jnp.zeros((count, player.carry_size)), Scores.blank((count,), on.info_keys)
        first = jnp.int32(0), runners, carry, scores
        return lax.while_loop(lambda loop: for_any_member((loop[1].quota > 0).any()), step, first)[
            3
        ]

    return lax.map(play, jnp.arange(quota[0]))
