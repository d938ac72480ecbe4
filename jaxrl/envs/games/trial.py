"""Playing a game at random for a while, to learn whether its sides are rivals."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import games
from jaxrl.core.actions import env_action
from jaxrl.core.spaces import EnvSpec, box_size, choice_sizes
from jaxrl.envs.protocol import EnvPool, HostEnv, JaxEnv, Params, StepOutcome

STEPS = 256
_JAX_ENVS = 16


def random_action(spec: EnvSpec, obs: Any, noise: Any, bounds: Any, xp: Any) -> Any:
    """Return allowed actions of all players, from `noise` `[..., noise_size]` between 0 and 1."""
    sizes, mask = choice_sizes(spec.action), games.mask_of(spec, obs, xp)
    scores = (1 + noise[..., : sum(sizes)]) * (1 if mask is None else mask)
    ends = np.cumsum(sizes, dtype=int)
    choices = [
        scores[..., b - n : b].argmax(-1)[..., None] for n, b in zip(sizes, ends, strict=True)
    ]
    flat = xp.concatenate([*choices, 2 * noise[..., sum(sizes) :] - 1], -1).astype("float32")
    return env_action(spec.action, flat, bounds)


def noise_size(spec: EnvSpec) -> int:
    return sum(choice_sizes(spec.action)) + box_size(spec.action)


def play_jax(env: JaxEnv, params: Params, steps: int) -> StepOutcome:
    """Return what some envs give in that many steps, `[N, steps]`, with rewards `[N, steps, n]`."""

    def play(key: jax.Array) -> StepOutcome:
        fresh, bounds = env.reset(key, params), env.action_bounds(params)

        def step(now: tuple[Any, Any], keys: jax.Array) -> tuple[Any, StepOutcome]:
            noise = jax.random.uniform(keys[0], (noise_size(env.spec),))
            action = random_action(env.spec, now[0], noise, bounds, jnp)
            *after, outcome = env.step(keys[1], now[1], action, params, fresh)
            rewards = outcome.next_obs[games.REWARDS]
            return tuple(after), outcome._replace(next_obs=None, reward=rewards)

        return jax.lax.scan(step, fresh, jax.random.split(key, (steps, 2)))[1]

    return jax.device_get(jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), _JAX_ENVS)))


def play_python(env: HostEnv, pool: EnvPool) -> np.ndarray:
    """Return the rewards `[STEPS, 1, n]` of the one env in `pool`."""
    obs, rewards = pool.reset([0]), []
    for noise in np.random.default_rng(0).random((STEPS, 1, noise_size(env.spec))):
        action = random_action(env.spec, obs, noise, env.action_bounds({}), np)
        obs, outcome = pool.step(action, np.ones(1, bool))
        rewards.append(outcome.next_obs[games.REWARDS])
    return np.stack(rewards)


def are_rivals(spec: EnvSpec, rewards: np.ndarray) -> bool:
    """Judge from rewards `[..., n]` whether one of two sides gains where the other loses.

    If they show nothing, players who take turns count as rivals.
    """
    second = np.array(games.sides(spec), bool)
    agreement = (rewards[..., second].sum(-1, float) * rewards[..., ~second].sum(-1, float)).sum()
    return bool(agreement < 0 or (agreement == 0 and games.game_of(spec).turns))
