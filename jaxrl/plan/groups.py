"""Sorting members into groups that can share one compiled program, and their numbers as arrays."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config.objects import Tagged, Unsaved, saved
from jaxrl.config.schema import EVALUATION_ENVS, Config
from jaxrl.config.section import Section
from jaxrl.config.sections import EnvConfig
from jaxrl.config.sweeps import Member
from jaxrl.config.values import MAX_COUNT, Range, Schedule, values_of
from jaxrl.core import counters, schedules
from jaxrl.core.actions import is_bounded, is_off_centre
from jaxrl.core.spaces import Composite, EnvSpec, box_size
from jaxrl.engine.state import HParams, StopConditions
from jaxrl.envs import make_env
from jaxrl.envs.protocol import ENV_PARAM, Env, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.registry import planner_for

MAX_PYTHON_ENVS = 1_000_000  # per member
_ONTO_BOUNDS = ("bounded", "squashed")  # the kinds of action that are mapped onto a Box's bounds
_NOT_STRUCTURE = ("env", "agent", "seed", "num_seeds", "stop", "schedule_budget", "sweep", "tune")


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a program depends on, beyond the static keys that its members share."""

    static: str
    knots: int
    cosine: bool  # some schedule is one
    steps: int  # the rollout's length
    fixed_epochs: int | None
    watch_return: bool
    time_limit: int | None  # the lowest of any member
    spills: bool = False  # replay lives in host memory


@dataclasses.dataclass(frozen=True, eq=False)
class CompileGroup:
    members: Sequence[Member]
    env: Env
    structure: Structure

    @property
    def config(self) -> Config:
        """Right for all members in every static key."""
        return self.members[0].config

    @property
    def setting_names(self) -> tuple[str, ...]:
        return tuple(settings_of(self.config, self.env))

    def hparams(self) -> HParams:
        """`[P, ...]` in NumPy."""
        rows = {id(config): self._numbers(config) for config in configs_of(self.members)}
        stacked = jax.tree.map(
            lambda *xs: np.stack(xs), *[rows[id(m.config)] for m in self.members]
        )
        return HParams(np.array([member.seed for member in self.members], np.uint32), *stacked)

    def _numbers(self, config: Config) -> tuple[schedules.ScheduleTable, StopConditions]:
        settings, stop = list(settings_of(config, self.env).values()), config.stop
        knots, cosine = self.structure.knots, self.structure.cosine
        table = schedules.make_table(settings, knots, config.fraction_budget(), cosine)
        return table, StopConditions(
            np.int32(stop.iterations or 2**31 - 1),
            counters.from_int(stop.env_steps or MAX_COUNT),
            counters.from_int(stop.episodes or MAX_COUNT),
            np.float32(math.inf if stop.mean_return is None else stop.mean_return),
        )


def configs_of(members: Iterable[Member]) -> list[Config]:
    """One per point of the sweep."""
    return list({id(member.config): member.config for member in members}.values())


def settings_of(config: Config, env: Env) -> dict[str, schedules.Setting]:
    return config.settings | {
        ENV_PARAM + name: config.env.params[name] for name in env.traced_params
    }


class EnvCache:
    """Builds an env once for all the configs that differ only in its traced parameters.

    For weights that are already trained, `trained` holds their specs. `rescaled` then says whether
    their Box actions are rescaled, if the bounds may have changed since.
    """

    def __init__(self, trained: Sequence[EnvSpec] = (), rescaled: bool | None = None) -> None:
        self._trained, self._rescaled = trained, rescaled
        self._built: dict[str, list[tuple[EnvConfig, Env]]] = {}

    def get(self, whole: Config) -> Env:
        """The env of a config, with its Box actions rescaled if the agent acts from -1 to 1."""
        kind = whole.agent.actions
        return self._get(whole.env, kind in _ONTO_BOUNDS or self._rescaled, kind == "squashed")

    def for_evaluation(self, whole: Config, key: str = "env") -> Env:
        """The env of `evaluate.env` or `evaluate.test_env`. It takes actions as training's does."""
        trained = self.get(whole)
        if not (getattr(whole.evaluate, key) and whole.evaluate.episodes):
            return trained
        mapping = [getattr(trained.spec.action, name, False) for name in ("rescaled", "squashed")]
        try:
            env = self._get(whole._env_for(key), *mapping)
            check_spaces(env.spec, trained.spec)
        except ConfigError as error:
            section, dot, inner = (error.key or "").partition(".")
            if section != "env":
                raise ConfigError.at(f"evaluate.{key}", str(error)) from error.__cause__
            where, problem = f"evaluate.{key}{dot}{inner}", error.problem or ""
            raise ConfigError.at(where, problem) from error.__cause__
        if isinstance(env, HostEnv) != isinstance(trained, HostEnv):
            raise ConfigError.at(
                f"evaluate.{key}.id",
                "a run cannot mix JAX envs and Python envs. Remove this key, "
                "and after training run: jaxrl eval DIR env.id=...",
            )
        return env

    def _get(self, config: EnvConfig, rescaled: bool | None, squashed: bool) -> Env:
        key = _key([rescaled, squashed, *config.params, *_without(config, ["params"])])
        alike = self._built.setdefault(key, [])
        for index, (first, env) in enumerate(alike):
            same = all(_same_param(first, config, env, name) for name in config.params)
            if same and (rescaled is not None or self._maps_alike(config, env)):
                if _fractions(config) - _fractions(first):
                    # This refuses a fraction where the env declares a whole number.
                    self._make(config, rescaled, squashed)
                    alike[index] = (config, env)
                return env
        alike.append((config, self._make(config, rescaled, squashed)))
        return alike[-1][1]

    def _make(self, config: EnvConfig, rescaled: bool | None, squashed: bool) -> Env:
        env = make_env(config, self._trained)
        env.key = _key([rescaled, squashed, config])
        action: Any = env.spec.action
        if rescaled is not None and box_size(action):
            action = dataclasses.replace(action, rescaled=rescaled, squashed=squashed)
            env.spec = dataclasses.replace(env.spec, action=action)
        return env

    def _maps_alike(self, config: EnvConfig, env: Env) -> bool:
        """Whether `env` rescales actions as one of its own would, so a sweep changes no member."""
        action: Any = env.spec.action
        if env.spec.spaces_fixed or not (box_size(action) and env.traced_params):
            return True
        return is_off_centre(action, first_bounds(config, env)) == action.rescaled


def check_spaces(now: EnvSpec, trained: EnvSpec) -> None:
    """Raise if an env's spaces differ from those that a policy is trained on."""
    pairs = [(spec.observation, spec.action) for spec in (trained, now)]
    if pairs[0] != pairs[1] or now.masked != trained.masked:
        spaces = jax.tree.map(str, pairs)
        raise ConfigError.at(
            "env",
            f"the policy was trained on the spaces {spaces[0]}, and this env has "
            f"{spaces[1]}. Use an env with the same.",
        )


def first_bounds(config: EnvConfig, env: Env) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of a Box action as a run begins."""
    params = {name: np.float32(values_of(config.params[name])[0]) for name in env.traced_params}
    return jax.device_get(_compiled_bounds(env)(params) if params else env.action_bounds({}))


@functools.lru_cache(maxsize=4)
def _compiled_bounds(env: Env) -> Any:
    """A sweep asks for the bounds at each of its points."""
    return jax.jit(env.action_bounds)


def _fractions(config: EnvConfig) -> set[str]:
    return {name for name, x in config.params.items() if isinstance(x, float) and x % 1}


def _same_param(first: EnvConfig, other: EnvConfig, env: Env, name: str) -> bool:
    a, b = first.params[name], other.params[name]
    if name not in env.traced_params:
        return _key(a) == _key(b)
    return isinstance(b, Schedule) or type(b) is float or (type(b) is int and abs(b) <= 2**24)


def _key(value: Any) -> str:
    """Equal only for equal values. An object's `repr` may leave out what sets it apart, as a large
    array's does, so one that a config file cannot hold equals only itself."""
    if isinstance(value, Section | dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(map(_key, items))})"
    if value is None or isinstance(value, str | int | float | Schedule | Range | Tagged):
        return repr(value)
    stored = saved(value)
    return f"object {id(value)}" if isinstance(stored, Unsaved) else repr(stored)


def _without(section: Any, names: Iterable[str]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in section if name not in names]


def make_groups(members: Sequence[Member], envs: EnvCache) -> list[CompileGroup]:
    """In the order of their first members."""
    static, env_of = {}, {}
    several_seeds = len({member.seed for member in members}) > 1
    for config in configs_of(members):
        env = envs.get(config)
        _check_bounds(config, env)
        if isinstance(env, HostEnv) and config.collect.num_envs > MAX_PYTHON_ENVS:
            raise ConfigError.at(
                "collect.num_envs",
                f"Python envs are built and stepped one by one, and the limit is "
                f"{MAX_PYTHON_ENVS:,}. Lower it; for a longer run, raise stop.env_steps.",
            )
        _check_vector(config, env)
        if env.seed_fault and several_seeds:
            raise env.seed_fault
        agent = _without(config.agent, config.settings)
        evaluated = [id(envs.for_evaluation(config, key)) for key in EVALUATION_ENVS]
        static[id(config)] = _key([id(env), evaluated, agent, _without(config, _NOT_STRUCTURE)])
        env_of[static[id(config)]] = env
    grouped: dict[str, list[Member]] = {key: [] for key in env_of}
    for member in members:
        grouped[static[id(member.config)]].append(member)
    return [
        CompileGroup(some, env_of[key], _structure(key, configs_of(some), env_of[key]))
        for key, some in grouped.items()
    ]


def _check_vector(config: Config, env: Env) -> None:
    if env.vector_size is None:
        return
    if config.collect.num_envs % env.vector_size:
        raise ConfigError.at(
            "collect.num_envs",
            f"env.id is a vector env of {env.vector_size} envs. Set this to "
            f"{env.vector_size} or a multiple of it, or name a factory that takes num_envs.",
        )
    if config.collect.episodes_per_env:
        raise ConfigError.at(
            "collect.episodes_per_env",
            "the envs of a vector env move together, so none can wait "
            "for another's episode to end. Set collect.steps_per_env instead.",
        )
    if env.skips_steps and (key := planner_for(config).needs_lockstep()):
        raise ConfigError.at(
            key,
            "replay reads sequences only from envs that all take every step, and this "
            "vector env spends a step on each reset. Make it with autoreset_mode SAME_STEP or "
            "DISABLED, or remove this key.",
        )


def _check_bounds(config: Config, env: Env) -> None:
    action = env.spec.action
    if isinstance(action, Composite) and not config.agent.definition.composite_actions:
        return  # building the agent gives that cause, which bounds would not mend
    if config.agent.actions in _ONTO_BOUNDS and box_size(action):
        low, high = first_bounds(config.env, env)
        if not is_bounded(action, (low, high)).all():
            raise ConfigError(
                f"{config.agent.action_rule} needs actions with finite bounds, and the env's run "
                f"from {np.min(low):g} to {np.max(high):g}. Give the env's Box bounds."
            )


def with_every_param(group: CompileGroup) -> CompileGroup:
    """A group of one member, in which the env traces each of its float parameters that it can."""
    (member,), (env, more) = group.members, group.env.with_every_param()
    section = member.config.env.model_copy(update={"params": member.config.env.params | more})
    config = member.config.model_copy(update={"env": section})
    return dataclasses.replace(group, members=[member._replace(config=config)], env=env)


def _structure(static: str, configs: list[Config], env: Env) -> Structure:
    settings = [settings_of(config, env) for config in configs]
    knots = max(schedules.knots_needed(value) for each in settings for value in each.values())
    cosine = any(schedules.is_cosine(value) for each in settings for value in each.values())
    epochs = {planner_for(config).fixed_epochs() for config in configs}
    watch_return = any(config.stop.mean_return is not None for config in configs)
    steps = max(rollout_length(config, env) for config in configs)
    fixed_epochs = epochs.pop() if len(epochs) == 1 else None
    limit = min(filter(None, (time_limit(config, env) for config in configs)), default=None)
    return Structure(static, knots, cosine, steps, fixed_epochs, watch_return, limit)


def time_limit(config: Config, env: Env) -> int | None:
    return env.time_limit(
        {name: max(values_of(config.env.params[name])) for name in env.traced_params}
    )


def rollout_length(config: Config, env: Env) -> int:
    if config.collect.episodes_per_env is None:
        return config.collect.steps_per_env or 0
    limit = time_limit(config, env)
    if limit is None:
        raise ConfigError.at(
            "collect.episodes_per_env",
            "whole episodes need a longest episode, and this env has no "
            "time limit of its own. Set env.max_episode_steps.",
        )
    return limit * config.collect.episodes_per_env
