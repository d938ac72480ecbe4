"""Collecting a rollout from JAX envs. Only the actor and the env are inside the step loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrl.accel import fusing
from jaxrl.core.actions import env_action
from jaxrl.core.control import scan, select
from jaxrl.core.rows import RowFormat
from jaxrl.core.types import Forward, Observation, Outputs, Rollout, Settings
from jaxrl.engine.collector import Collector, Info, IterationInputs
from jaxrl.engine.state import EnvStates
from jaxrl.envs.protocol import JaxEnv, env_params
from jaxrl.learn.controllers import Player

_CHEAP_RESET = 64  # numbers in a state and observation, up to which resets are made ahead


class RunnerState(NamedTuple):
    """One env as the step loop carries it."""

    obs: Observation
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
    actor: Player,
    whole_episodes: bool,
    runner: RunnerState,
    outputs: Outputs,
    draw: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, tuple[Rollout, Info]]:
    """Choose an action and step one env. One that has met its quota stays as it is."""
    params, active = env_params(settings), runner.quota > 0
    action = actor.choose(outputs, runner.obs, draw.noise, settings)
    taken = env_action(actor.action_space, action, env.action_bounds(params))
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


def act_and_step(
    env: JaxEnv,
    actor: Player,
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


@dataclasses.dataclass(frozen=True, eq=False)
class JaxCollector(Collector):
    """Steps JAX envs inside the compiled program."""

    env: JaxEnv
    unroll: int = 1  # of the step loop; above 1 on an accelerator
    kernel: Callable[..., Any] | None = None  # in place of `step_loop`

    def reset(self, key: Array, settings: Settings) -> tuple[Observation, Any]:
        return reset_envs(self.env, key, self.num_envs, settings)

    def draws(self, envs: EnvStates, inputs: IterationInputs, settings: Settings) -> RandomDraws:
        shape, keys = (self.steps, self.num_envs), inputs.keys
        fresh: Any = jax.random.split(keys[2], shape)
        size = sum(x.size for x in jax.tree.leaves((envs.obs, envs.state)))
        if size <= _CHEAP_RESET * self.num_envs:
            reset = functools.partial(self.env.reset, params=env_params(settings))
            fresh = tuple(jax.vmap(jax.vmap(reset))(fresh))
        return RandomDraws(self.noise(inputs), jax.random.split(keys[1], shape), fresh)

    def noise_of(self, draws: RandomDraws) -> Any:
        return draws.noise

    def step_envs(
        self,
        weights: Any,
        envs: EnvStates,
        quota: Array,
        draws: RandomDraws,
        settings: Settings,
    ) -> tuple[EnvStates, Rollout, Info]:
        runners = RunnerState(envs.obs, envs.state, envs.first, quota)
        last, carry, (rollout, info) = (self.kernel or step_loop)(
            self, weights, runners, envs.carry, draws, settings
        )
        envs = envs._replace(obs=last.obs, state=last.state, first=last.first, carry=carry)
        return envs, rollout, info

    def packing(self, envs: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        # On an accelerator each array that a loop replaces costs a copy, so small ones go as one.
        if self.unroll == 1 or not RowFormat.takes(envs):
            return super().packing(envs)
        row_format = RowFormat.of(envs, 1)
        return row_format.pack, row_format.unpack


def step_loop(
    collector: JaxCollector,
    weights: Any,
    runners: RunnerState,
    carry: Array,
    draws: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, Array, tuple[Rollout, Info]]:
    """Take a rollout's steps. Return the last runners and carry, and the record `[T, N, ...]`."""
    env, actor, episodes = collector.env, collector.player, bool(collector.episodes_per_env)
    shapes, forward = collector.record_shapes, actor.bind(weights)
    row_format = RowFormat.of((shapes, dict.fromkeys(collector.info_keys, shapes.reward)), 2)
    pack, unpack = collector.packing(runners)

    def step(loop: tuple[Any, Array], inputs: tuple[Array, RandomDraws]) -> tuple[Any, Any]:
        runners, carry, (record, info) = act_and_step(
            env, actor, episodes, forward, unpack(loop[0]), loop[1], inputs[1], settings
        )
        return (pack(runners), carry), row_format.pack((record._replace(carry=loop[1]), info))

    playing = (lambda loop, _: (unpack(loop[0]).quota > 0).any()) if episodes else None
    (last, carry), rows = scan(
        step, (pack(runners), carry), draws, collector.steps, playing, collector.unroll
    )
    return unpack(last), carry, row_format.unpack(rows)
