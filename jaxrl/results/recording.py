"""Recording a trained policy's episodes as demonstrations."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl.config.loading import Overrides
from jaxrl.envs.protocol import (
    TRAINING_REWARD,
    TRAINING_TERMINATED,
    Env,
    HostEnv,
    JaxEnv,
    Params,
    StepOutcome,
)
from jaxrl.errors import ConfigError
from jaxrl.plan.batches import EVALUATION_LIMIT
from jaxrl.results.policy import Policy
from jaxrl.results.run import Run
from jaxrl.results.scoring import played_on
from jaxrl.storage import datasets

_MOST_ENVS = 128  # of a JAX env; Python envs are recorded one after the other
# Steps `N` envs with their actions. It returns what to act on next, and what has happened.
Step = Callable[[Any], tuple[Any, StepOutcome]]


def record(
    run: Run,
    overrides: Overrides,
    *,
    episodes: int,
    member: int,
    best: bool,
    greedy: bool | None,
    seed: int,
) -> tuple[datasets.Arrays, float]:
    """Play episodes on the run's training env, and return them as a dataset, with the mean return.

    Args:
        run: The run that holds the policy.
        overrides: Changes to the env's keys.
        episodes: How many to play.
        member: The member's number.
        best: Take its best evaluated policy in place of the final one.
        greedy: Take the best action in place of drawing one. None follows `evaluate.greedy`.
        seed: Chooses the episodes.
    """
    if run._policies.get(member, best).spec.game:
        raise ConfigError(
            "A dataset holds the steps of one player, and this run's env has several. To learn "
            "from this run, name it as the teacher."
        )
    policy = run.policy(member, best=best)
    config, env, params = played_on(run._policies, member, best, overrides, for_evaluation=False)
    env = env if env.time_limit(params) else env.capped(EVALUATION_LIMIT)
    greedy = config.evaluate.greedy if greedy is None else greedy
    env_key, key = jax.random.split(jax.random.key(seed + 2**30))
    noise = (None if greedy else jax.random.fold_in(key, i) for i in itertools.count())
    played: list[datasets.Arrays] = []
    with contextlib.closing(
        _rounds(env, params, min(episodes, _MOST_ENVS), env_key, seed)
    ) as rounds:
        while len(played) < episodes:
            played += _episodes(policy, noise, *next(rounds))
    arrays = {name: np.concatenate([x[name] for x in played[:episodes]]) for name in played[0]}
    return arrays, float(arrays.pop("raw reward").sum(dtype=float) / episodes)


def _rounds(env: Env, params: Params, count: int, key: jax.Array, seed: int) -> Any:
    """Yield the first observations `[N, ...]` of some envs and their `Step`, again and again."""
    if isinstance(env, HostEnv):
        with contextlib.closing(env.open(1)) as pool:
            pool.configure({name: np.array([x]) for name, x in params.items()})
            obs, active = pool.reset([seed + 2**30]), np.ones(1, bool)

            def step_pool(action: Any) -> tuple[Any, StepOutcome]:
                nonlocal obs
                obs, outcome = pool.step(action, active)
                while (waiting := pool.waiting()) is not None and waiting.any():
                    obs, _ = pool.step(action, active)
                return obs, outcome

            while True:
                yield obs, step_pool
    assert isinstance(env, JaxEnv)
    state: Any = None
    reset = jax.jit(
        lambda key: jax.vmap(env.reset, (0, None))(jax.random.split(key, count), params)
    )

    @jax.jit
    def advance(key: jax.Array, state: Any, action: Any, start: Any) -> Any:
        key, own = jax.random.split(key)
        return key, *jax.vmap(env.step, (0, 0, 0, None, 0))(
            jax.random.split(own, count), state, action, params, start
        )

    def step(action: Any) -> tuple[Any, StepOutcome]:
        nonlocal key, state
        key, after, state, outcome = advance(key, state, action, start)
        return jax.device_get((after, outcome))

    while True:
        key, own = jax.random.split(key)
        first, state = start = reset(own)
        yield jax.device_get(first), step


def _episodes(policy: Policy, noise: Iterator[Any], obs: Any, step: Step) -> list[datasets.Arrays]:
    """Play until each env has ended one episode, and return those."""
    count, carry, steps = len(jax.tree.leaves(obs)[0]), None, []
    lengths, playing = np.zeros(count, int), np.ones(count, bool)
    while playing.any():
        action, carry = policy(obs, carry, next(noise))
        after, (next_obs, reward, terminated, truncated, info) = step(action)
        # What learning sees can differ from what is logged, as Atari's clipped rewards do.
        ends = terminated | (info.get(TRAINING_TERMINATED, 0) > 0)
        learnt = {
            "reward": info.get(TRAINING_REWARD, reward),
            "terminated": ends,
            "truncated": truncated & ~ends,
        }
        steps.append(
            datasets.named(obs=obs, action=action, next_obs=next_obs, **learnt)
            | {"raw reward": reward}
        )
        obs, lengths, playing = after, lengths + playing, playing & ~(terminated | truncated)
    whole = {name: np.stack([each[name] for each in steps], 1) for name in steps[0]}
    return [{name: x[i, :length] for name, x in whole.items()} for i, length in enumerate(lengths)]
