"""Collecting a rollout from JAX envs. Only the actor and the env are inside the step loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrl.accel import fusing
from jaxrl.core.actions import env_action
from jaxrl.core.control import scan, select
from jaxrl.core.rows import RowFormat
from jaxrl.core.types import Actor, Forward, Outputs, Rollout, Settings, Weights
from jaxrl.engine.setup import TrainingSetup, env_params
from jaxrl.engine.state import EnvStates
from jaxrl.envs.protocol import JaxEnv

_CHEAP_RESET = 64  # numbers in a state and observation, up to which resets are made ahead

Info = dict[str, Array]


class IterationInputs(NamedTuple):
    """What a member is to do in one iteration."""

    active: Array  # false once it has stopped: then the iteration changes nothing
    values: Array  # [S] its settings
    quota: Array  # [N] the steps, or whole episodes, of each env
    keys: Array  # for actions, steps, resets and learning


class RunnerState(NamedTuple):
    """One env as the step loop carries it."""

    obs: Any
    state: Any
    first: Array
    quota: Array


class RandomDraws(NamedTuple):
    """The randomness of one step of one env."""

    noise: Array | None
    key: Array
    fresh: Any  # the start of the next episode, or the key to make it from


def step_env(
    env: JaxEnv,
    actor: Actor,
    whole_episodes: bool,
    runner: RunnerState,
    outputs: Outputs,
    draw: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, tuple[Rollout, Info]]:
    """Choose an action and step one env. One that has met its quota stays as it is."""
    params, active = env_params(settings), runner.quota > 0
    action = actor.choose(outputs, runner.obs, draw.noise, settings)
    taken = env_action(env.spec.action, action, env.action_bounds(params))
    with fusing.as_written():
        fresh = draw.fresh if isinstance(draw.fresh, tuple) else env.reset(draw.fresh, params)
        obs, state, outcome = env.step(draw.key, runner.state, taken, params, fresh)
    next_obs, reward, terminated, truncated, info = outcome
    done = terminated | truncated
    after = RunnerState(obs, state, done, runner.quota - (done if whole_episodes else 1))
    no_carry: Any = None  # the loop adds it
    step = Rollout(
        runner.obs, runner.first, no_carry, action, reward, terminated, truncated, next_obs, active
    )
    return select(active, after, runner), (step, info)


def step_envs(
    env: JaxEnv,
    actor: Actor,
    whole_episodes: bool,
    forward: Forward,
    runners: RunnerState,
    carry: Array,
    draws: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, Array, tuple[Rollout, Info]]:
    """Run the network on all `N` envs, and step each. Returns them, the carry and the record."""
    outputs, after = forward(runners.obs, runners.first, carry)
    step = jax.vmap(functools.partial(step_env, env, actor, whole_episodes), (0, 0, 0, None))
    moved, record = step(runners, outputs, draws, settings)
    return moved, select(runners.quota > 0, after, carry), record


def reset_envs(env: JaxEnv, key: Array, count: int, settings: Settings) -> tuple[Any, Any]:
    """The first observations and states of `count` envs, each `[count, ...]`."""
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), env_params(settings))


def collect(
    setup: TrainingSetup, weights: Weights, envs: EnvStates, inputs: IterationInputs
) -> tuple[EnvStates, Rollout, Info]:
    """Play one iteration's steps. Returns the envs after them, and their record `[T, N, ...]`."""
    return play(setup, weights, envs, inputs, random_draws(setup, envs, inputs))


def play(
    setup: TrainingSetup,
    weights: Weights,
    envs: EnvStates,
    inputs: IterationInputs,
    draws: RandomDraws,
) -> tuple[EnvStates, Rollout, Info]:
    """`collect`, with the iteration's `random_draws` made beforehand."""
    env, actor, settings = setup.env, setup.regime.actor, setup.named(inputs.values)
    assert isinstance(env, JaxEnv)
    runners = RunnerState(envs.obs, envs.state, envs.first, inputs.quota)
    if setup.fused_rollout is not None:
        whole_episodes = setup.episodes_per_env is not None
        step = functools.partial(step_env, env, actor, whole_episodes, settings=settings)
        runners, carry, (rollout, info) = setup.fused_rollout(
            step, weights, runners, envs.carry, draws
        )
    else:
        runners, carry, (rollout, info) = _loop(
            setup, weights, runners, envs.carry, draws, settings
        )
    return (
        envs._replace(obs=runners.obs, state=runners.state, first=runners.first, carry=carry),
        rollout,
        info,
    )


def random_draws(setup: TrainingSetup, envs: EnvStates, inputs: IterationInputs) -> RandomDraws:
    """All of a rollout's randomness, `[T, N, ...]`. Of `envs`, only the sizes matter."""
    assert isinstance(setup.env, JaxEnv)
    shape = (setup.steps, setup.num_envs)
    fresh: Any = jax.random.split(inputs.keys[2], shape)
    if (
        sum(x.size for x in jax.tree.leaves((envs.obs, envs.state)))
        <= _CHEAP_RESET * setup.num_envs
    ):
        reset = functools.partial(setup.env.reset, params=env_params(setup.named(inputs.values)))
        fresh = tuple(jax.vmap(jax.vmap(reset))(fresh))
    return RandomDraws(
        setup.regime.actor.noise(inputs.keys[0], shape),
        jax.random.split(inputs.keys[1], shape),
        fresh,
    )


def packing(setup: TrainingSetup, envs: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that pack a tree `[N, ...]` like this one for a loop to carry, and unpack it.

    On an accelerator each array that a loop replaces costs a copy, so the small ones go as one.
    """
    if setup.unroll == 1 or not RowFormat.takes(envs):
        return lambda x: x, lambda x: x
    row_format = RowFormat.of(envs, 1)
    return row_format.pack, row_format.unpack


def _loop(
    setup: TrainingSetup,
    weights: Weights,
    runners: RunnerState,
    carry: Array,
    draws: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, Array, tuple[Rollout, Info]]:
    env, whole_episodes = setup.env, setup.episodes_per_env is not None
    assert isinstance(env, JaxEnv)
    shapes, forward = setup.rollout_shapes, setup.regime.actor.bind(weights)
    row_format = RowFormat.of((shapes, dict.fromkeys(setup.info_keys, shapes.reward)), 2)

    pack, unpack = packing(setup, runners)

    def step(loop: tuple[Any, Array], inputs: tuple[Array, RandomDraws]) -> tuple[Any, Any]:
        runners, carry, (record, info) = step_envs(
            env,
            setup.regime.actor,
            whole_episodes,
            forward,
            unpack(loop[0]),
            loop[1],
            inputs[1],
            settings,
        )
        return (pack(runners), carry), row_format.pack((record._replace(carry=loop[1]), info))

    playing = (lambda loop, _: (unpack(loop[0]).quota > 0).any()) if whole_episodes else None
    (last, carry), rows = scan(
        step, (pack(runners), carry), draws, setup.steps, playing, setup.unroll
    )
    return unpack(last), carry, row_format.unpack(rows)
