"""The figures that are logged for every agent, each as `[total, count]`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.reductions import tally
from jaxrl.core.returns import episode_sums
from jaxrl.core.spaces import Discrete, choice_sizes, named_leaves, parts_of
from jaxrl.core.types import Rollout, Weights
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import EnvStates
from jaxrl.envs.protocol import TRAINING_REWARD

_MOST_SHARES = 64


class Played(NamedTuple):
    """All that the metrics need of a rollout. It holds no observations, so it is small."""

    reward: Array  # [T, N]
    ended: Array  # [T, N] the step is valid, and the last of its episode
    action: Array  # [T, N, A]
    info: dict[str, Array]  # [T, N]
    returns: Array  # [N] each env's total over the episodes that ended
    lengths: Array  # [N] the same for their lengths
    observation_size: Array  # [N] the largest input of the network after the rollout


def _shares(setup: TrainingSetup) -> dict[str, tuple[int, int]]:
    """Each action share's name, to the action element and the choice from 0."""
    space = setup.env.spec.action
    if sum(choice_sizes(space)) > _MOST_SHARES:
        return {}
    elements = [
        (f"{name}_" * bool(name) + f"{i}_" * bool(part.shape), size, start)
        for name, part in named_leaves(parts_of(space))
        if isinstance(part, Discrete)
        for i, (size, start) in enumerate(zip(part.sizes, part.starts, strict=True))
    ]
    return {
        f"action_share_{prefix}{start + choice}": (i, choice)
        for i, (prefix, size, start) in enumerate(elements)
        for choice in range(size)
    }


def metric_names(setup: TrainingSetup) -> tuple[str, ...]:
    """The rows of `State.window`."""
    info = [f"info_{key}{suffix}" for key in setup.info_keys for suffix in ("", "_final")]
    own = ("train_return", "episode_length", "reward_size", *info, *_shares(setup))
    return (*own, "observation_size", *setup.regime.metrics)


def follow(
    setup: TrainingSetup,
    weights: Weights,
    envs: EnvStates,
    rollout: Rollout,
    info: dict[str, Array],
) -> tuple[EnvStates, Played]:
    """Carry the episodes' sums on through a rollout, after which the envs stand at `envs`."""
    valid, ended = rollout.valid, rollout.done & rollout.valid
    ones = jnp.ones_like(rollout.reward)
    returns, return_so_far = episode_sums(rollout.reward, ended, valid, envs.episode_return)
    lengths, length_so_far = episode_sums(ones, ended, valid, envs.episode_length)
    size = observation_size(setup, weights, envs.obs, valid.shape[1:])
    envs = envs._replace(episode_return=return_so_far, episode_length=length_so_far)
    reward = info[TRAINING_REWARD] if setup.env.shaped else rollout.reward
    return envs, Played(reward, ended, rollout.action, info, returns, lengths, size)


def observation_size(
    setup: TrainingSetup, weights: Weights, obs: Any, leading: tuple[int, ...]
) -> Array:
    """The largest input of the network, for each of the observations `[*leading, ...]`."""
    features = jax.tree.leaves(setup.regime.actor.features(weights, obs))
    return jnp.concatenate([jnp.abs(x).reshape(*leading, -1) for x in features], -1).max(-1)


def returns_row(played: Played) -> Array:
    """The first of `rows`, on one shard: the total of the returns, and the number of episodes."""
    return jnp.stack([played.returns.sum(), played.ended.sum(dtype=jnp.float32)])


def rows(setup: TrainingSetup, played: Played, valid: Array) -> Array:
    """The rows of the window up to the agent's own, for a rollout with these valid steps."""
    reward, ended, info = played.reward, played.ended, played.info
    columns = [(jnp.abs(reward), valid & (reward != 0))]
    for key in setup.info_keys:
        columns += [(info[key], steps & ~jnp.isnan(info[key])) for steps in (valid, ended)]
    columns += [(played.action[..., i] == a, valid) for i, a in _shares(setup).values()]
    # A sum of its own for each, which XLA fuses. Stacked first, they would be written to memory.
    own = [returns_row(played), jnp.stack([played.lengths.sum(), ended.sum(dtype=jnp.float32)])]
    own += [tally(*column) for column in columns]
    return setup.shards.sum(jnp.stack([*own, tally(played.observation_size)]))


def written(window: Any) -> Any:
    """Windows `[..., metrics, 2]` that the log has had, in NumPy or in JAX.

    They are marked by negative counts and not cleared, since a short iteration may follow.
    """
    xp = window.__array_namespace__()
    return xp.where(xp.arange(2) == 1, -xp.abs(window), window)


def extended(setup: TrainingSetup, window: Array, rows: Array, share: Array) -> Array:
    """A window with the `rows` of one more iteration, which has that share of a full one's steps.

    A window that is `written` starts anew. But the few steps of a short iteration would make a
    wild last row of the log by themselves, so the written figures stand in for those it lacks.
    """
    lacking = jnp.where(share < 1, (1 - share) * jnp.where(jnp.arange(2) == 1, -window, window), 0)
    # The rows before this one count steps or episodes, and so already weigh less.
    by_step = jnp.arange(len(rows))[:, None] < metric_names(setup).index("observation_size")
    return jnp.where(window[:, 1:] < 0, lacking, window) + jnp.where(by_step, rows, share * rows)
