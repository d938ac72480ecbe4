"""Playing a game at random for a while, to see what it shows and whether its sides are rivals."""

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


def play_jax(env: JaxEnv, params: Params, steps: int) -> tuple[Any, StepOutcome]:
    """Return the observations that some envs were acted on at, and the outcomes, `[N, steps]`."""

    def play(key: jax.Array) -> tuple[Any, StepOutcome]:
        fresh, bounds = env.reset(key, params), env.action_bounds(params)

        def step(now: tuple[Any, Any], keys: jax.Array) -> tuple[Any, Any]:
            noise = jax.random.uniform(keys[0], (noise_size(env.spec),))
            action = random_action(env.spec, now[0], noise, bounds, jnp)
            *after, outcome = env.step(keys[1], now[1], action, params, fresh)
            return tuple(after), (now[0], outcome)

        return jax.lax.scan(step, fresh, jax.random.split(key, (steps, 2)))[1]

    return jax.device_get(jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), _JAX_ENVS)))


def play_python(env: HostEnv, pool: EnvPool, steps: int) -> tuple[Any, StepOutcome]:
    """The same as `play_jax` for the one env in `pool`, `[steps, 1]`."""
    obs, played = pool.reset([0]), []
    for noise in np.random.default_rng(0).random((steps, 1, noise_size(env.spec))):
        action = random_action(env.spec, obs, noise, env.action_bounds({}), np)
        before = jax.tree.map(np.array, obs)
        obs, outcome = pool.step(action, np.ones(1, bool))
        played.append((before, jax.tree.map(np.array, outcome)))
    return jax.tree.map(lambda *rows: np.stack(rows), *played)


def are_rivals(spec: EnvSpec, outcomes: StepOutcome) -> bool:
    """Judge whether one of two sides gains where the other loses.

    A gain or a loss is a step's reward less that side's median. The sides are rivals if the other
    side moves against most of one side's gains and losses, which are weighted by their squares. If
    the two never move in the same step, players who take turns count as rivals.
    """
    second, rewards = np.array(games.sides(spec), bool), outcomes.next_obs[games.REWARDS]
    paid = [rewards[..., side].sum(-1, float).ravel() for side in (second, ~second)]
    gains = [x - np.median(x) for x in paid]
    agreement = np.sign(gains[0] * gains[1])
    if not agreement.any():
        return games.game_of(spec).turns
    return any(np.average(agreement, weights=x**2) < -0.5 for x in gains)
