"""Collecting a rollout from JAX envs. Only the actor and the env are inside the step loop."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.control import scan, select
from jaxrl.core.spaces import env_action
from jaxrl.core.types import Actor, Forward, Outputs, Rollout, Settings, Weights
from jaxrl.envs.protocol import JaxEnv
from jaxrl.ops.rows import RowFormat
from jaxrl.training.job import Job, env_params
from jaxrl.training.state import Envs

_CHEAP_RESET = 64  # numbers in a state and observation, up to which resets are made ahead

Info = dict[str, Array]


class Turn(NamedTuple):
    """What a member is to do in one iteration."""

    active: Array  # false once it has stopped: then the iteration changes nothing
    values: Array  # [S] its settings
    quota: Array  # [N] the steps, or whole episodes, of each env
    keys: Array  # for actions, steps, resets and learning


class Walker(NamedTuple):
    """One env as the step loop carries it."""

    obs: Any
    state: Any
    first: Array
    quota: Array


class Draw(NamedTuple):
    """The randomness of one step of one env."""

    noise: Array | None
    key: Array
    fresh: Any  # the start of the next episode, or the key to make it from


def step_env(
    env: JaxEnv,
    actor: Actor,
    whole_episodes: bool,
    walker: Walker,
    outputs: Outputs,
    draw: Draw,
    settings: Settings,
) -> tuple[Walker, tuple[Rollout, Info]]:
    """Choose an action and step one env. One that has met its quota stays as it is."""
    params, active = env_params(settings), walker.quota > 0
    action = actor.choose(outputs, walker.obs, draw.noise, settings)
    fresh = draw.fresh if isinstance(draw.fresh, tuple) else env.reset(draw.fresh, params)
    taken = env_action(env.spec.action, action, env.action_bounds(params))
    obs, state, (next_obs, reward, terminated, truncated, info) = env.step(
        draw.key, walker.state, taken, params, fresh
    )
    done = terminated | truncated
    after = Walker(obs, state, done, walker.quota - (done if whole_episodes else 1))
    no_carry: Any = None  # the loop adds it
    step = Rollout(
        walker.obs, walker.first, no_carry, action, reward, terminated, truncated, next_obs, active
    )
    return select(active, after, walker), (step, info)


def step_envs(
    env: JaxEnv,
    actor: Actor,
    whole_episodes: bool,
    forward: Forward,
    walkers: Walker,
    carry: Array,
    draws: Draw,
    settings: Settings,
) -> tuple[Walker, Array, tuple[Rollout, Info]]:
    outputs, after = forward(walkers.obs, walkers.first, carry)
    step = jax.vmap(functools.partial(step_env, env, actor, whole_episodes), (0, 0, 0, None))
    moved, record = step(walkers, outputs, draws, settings)
    return moved, select(walkers.quota > 0, after, carry), record


def reset_envs(env: JaxEnv, key: Array, count: int, settings: Settings) -> tuple[Any, Any]:
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), env_params(settings))


def collect(job: Job, weights: Weights, envs: Envs, turn: Turn) -> tuple[Envs, Rollout, Info]:
    env, actor, settings = job.env, job.agent.actor, job.named(turn.values)
    assert isinstance(env, JaxEnv)
    draws = _draws(job, envs, turn, settings)
    walkers = Walker(envs.obs, envs.state, envs.first, turn.quota)
    if job.fused_rollout is not None:
        step = functools.partial(step_env, env, actor, job.episodes_per_env is not None)
        walkers, (rollout, info) = job.fused_rollout(step, weights, walkers, draws, settings)
        carry, rollout = envs.carry, rollout._replace(carry=jnp.zeros((*rollout.valid.shape, 0)))
    else:
        walkers, carry, (rollout, info) = _loop(job, weights, walkers, envs.carry, draws, settings)
    return (
        envs._replace(obs=walkers.obs, state=walkers.state, first=walkers.first, carry=carry),
        rollout,
        info,
    )


def _draws(job: Job, envs: Envs, turn: Turn, settings: Settings) -> Draw:
    """All of a rollout's randomness, `[T, N, ...]`."""
    assert isinstance(job.env, JaxEnv)
    shape = (job.steps, job.num_envs)
    fresh: Any = jax.random.split(turn.keys[2], shape)
    if sum(x.size for x in jax.tree.leaves((envs.obs, envs.state))) <= _CHEAP_RESET * job.num_envs:
        reset = functools.partial(job.env.reset, params=env_params(settings))
        fresh = tuple(jax.vmap(jax.vmap(reset))(fresh))
    return Draw(
        job.agent.actor.noise(turn.keys[0], shape), jax.random.split(turn.keys[1], shape), fresh
    )


def _loop(
    job: Job, weights: Weights, walkers: Walker, carry: Array, draws: Draw, settings: Settings
) -> tuple[Walker, Array, tuple[Rollout, Info]]:
    env, whole_episodes = job.env, job.episodes_per_env is not None
    assert isinstance(env, JaxEnv)
    shapes, forward = job.rollout_shapes, job.agent.actor.bind(weights)
    row_format = RowFormat.of((shapes, dict.fromkeys(job.info_keys, shapes.reward)), 2)

    # On an accelerator each array that a loop replaces costs a copy, so the small ones go as one.
    packed = job.unroll > 1 and RowFormat.takes(walkers)
    walker_format = RowFormat.of(walkers, 1)
    pack, unpack = (walker_format.pack, walker_format.unpack) if packed else (lambda x: x,) * 2

    def step(loop: tuple[Any, Array], inputs: tuple[Array, Draw]) -> tuple[Any, Any]:
        walkers, carry, (record, info) = step_envs(
            env,
            job.agent.actor,
            whole_episodes,
            forward,
            unpack(loop[0]),
            loop[1],
            inputs[1],
            settings,
        )
        return (pack(walkers), carry), row_format.pack((record._replace(carry=loop[1]), info))

    playing = (lambda loop, _: (unpack(loop[0]).quota > 0).any()) if whole_episodes else None
    (last, carry), rows = scan(step, (pack(walkers), carry), draws, job.steps, playing, job.unroll)
    return unpack(last), carry, row_format.unpack(rows)
