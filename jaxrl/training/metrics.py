"""The figures that are logged for every agent, each as `[total, count]`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.reductions import tally
from jaxrl.core.spaces import Discrete
from jaxrl.core.types import Rollout, Weights
from jaxrl.ops.returns import episode_sums
from jaxrl.training.setup import TrainingSetup
from jaxrl.training.state import EnvStates

_MOST_SHARES = 64


def _shares(setup: TrainingSetup) -> dict[str, tuple[int, int]]:
    """Each action share's name, to the action element and the choice from 0."""
    space = setup.env.spec.action
    if not isinstance(space, Discrete) or sum(space.sizes) > _MOST_SHARES:
        return {}
    return {
        f"action_share_{f'{i}_' if space.shape else ''}{start + choice}": (i, choice)
        for i, (size, start) in enumerate(zip(space.sizes, space.starts, strict=True))
        for choice in range(size)
    }


def metric_names(setup: TrainingSetup) -> tuple[str, ...]:
    """The rows of `State.window`."""
    info = [f"info_{key}{suffix}" for key in setup.info_keys for suffix in ("", "_final")]
    own = ("train_return", "episode_length", "reward_size", *info, *_shares(setup))
    return (*own, "observation_size", *setup.regime.metrics)


def measure(
    setup: TrainingSetup,
    weights: Weights,
    envs: EnvStates,
    rollout: Rollout,
    info: dict[str, Array],
) -> tuple[EnvStates, Array]:
    """Carry the episodes' sums on, and return the rows of the window up to the agent's own."""
    valid, ended = rollout.valid, rollout.done & rollout.valid
    ones = jnp.ones_like(rollout.reward)
    returns, return_so_far = episode_sums(rollout.reward, ended, valid, envs.episode_return)
    lengths, length_so_far = episode_sums(ones, ended, valid, envs.episode_length)
    episodes = ended.sum(dtype=jnp.float32)
    columns = [(jnp.abs(rollout.reward), valid & (rollout.reward != 0))]
    for key in setup.info_keys:
        columns += [(info[key], steps & ~jnp.isnan(info[key])) for steps in (valid, ended)]
    columns += [(rollout.action[..., i] == a, valid) for i, a in _shares(setup).values()]
    # A sum of its own for each, which XLA fuses. Stacked first, they would be written to memory.
    rows = [jnp.stack([sums.sum(), episodes]) for sums in (returns, lengths)]
    rows += [tally(*column) for column in columns]

    features = jax.tree.leaves(setup.regime.actor.features(weights, envs.obs))
    size = jnp.concatenate([jnp.abs(x).reshape(len(x), -1) for x in features], -1).max(-1)
    envs = envs._replace(episode_return=return_so_far, episode_length=length_so_far)
    return envs, setup.shards.sum(jnp.stack([*rows, tally(size)]))
