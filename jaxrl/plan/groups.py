"""Sorting members into groups that can share one compiled program, and their numbers as arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config.identity import key_of, without
from jaxrl.config.schema import EVALUATION_ENVS, GUIDANCE, Config
from jaxrl.config.sweeps import Member
from jaxrl.config.values import MAX_COUNT, values_of
from jaxrl.core import counters, games, schedules
from jaxrl.core.actions import is_bounded
from jaxrl.core.spaces import Composite, box_size
from jaxrl.engine.state import HParams, StopConditions
from jaxrl.envs.protocol import ENV_PARAM, Env, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.kept.trust import is_built_in
from jaxrl.learn.actor import counts_apart
from jaxrl.learn.registry import planner_for
from jaxrl.plan.env_cache import ONTO_BOUNDS, EnvCache, first_bounds
from jaxrl.plan.players import check_players, opponent_of

MAX_PYTHON_ENVS = 1_000_000  # per member
_NOT_STRUCTURE = ("env", "agent", "seed", "num_seeds", "stop", "schedule_budget", "sweep", "tune")
_NOT_COMPILED = (*_NOT_STRUCTURE, "log", "checkpoint", "evaluate", "init_from", "callbacks")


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
    """Members that one compiled program can train."""

    members: Sequence[Member]
    env: Env
    structure: Structure

    @property
    def config(self) -> Config:
        """The first member's config, which has the same static keys as every other's."""
        return self.members[0].config

    @property
    def setting_names(self) -> tuple[str, ...]:
        return tuple(settings_of(self.config, self.env))

    @property
    def key(self) -> str:
        """Equal, in any process, for groups that the same compiled program trains."""
        config, env, structure = self.config, self.env, vars(self.structure) | {"static": None}
        if config.agent.regime != "replay":  # which sizes its frames by the time limit
            structure["time_limit"] = None
        own = [_static(config, _NOT_COMPILED), counts_apart(config, env.spec)]
        seeds = config.num_seeds if config.pbt else None
        stepping = env.metrics, env.shaped, env.skips_steps
        return key_of([env.key, stepping, self.setting_names, structure, seeds, *own])

    @property
    def is_built_in(self) -> bool:
        """Whether no code of the user's is traced for this group."""
        guided = self.config.teacher or self.config.demonstrations  # whose shapes are in no key
        own = dict(without(self.config, _NOT_COMPILED)) | {"agent": self.config.agent}
        return self.env.is_built_in and is_built_in(own) and not guided

    def hparams(self) -> HParams:
        """Return the numbers in which the members differ, as NumPy arrays `[P, ...]`."""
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
            np.float32(stop.mean_return if _watches_return(config, self.env) else math.inf),
        )


def _static(config: Config, ignored: tuple[str, ...]) -> list[Any]:
    """List a config's keys but for the `ignored` sections, and for numbers that are arguments."""
    sections = [each for name in ("agent", *GUIDANCE) if (each := getattr(config, name))]
    own = [without(each, [*each.settings, "critic_warmup_env_steps"]) for each in sections]
    return [*own, [*config.settings], without(config, (*ignored, *GUIDANCE))]


def unguided(group: CompileGroup) -> CompileGroup:
    """Return the group as it would be without a teacher and demonstrations."""
    changes = {"teacher": None, "demonstrations": None}
    plain = {id(config): config.model_copy(update=changes) for config in configs_of(group.members)}
    return dataclasses.replace(
        group, members=[m._replace(config=plain[id(m.config)]) for m in group.members]
    )


def configs_of(members: Iterable[Member]) -> list[Config]:
    """List the members' configs, of which there is one for each point of the sweep."""
    return list({id(member.config): member.config for member in members}.values())


def settings_of(config: Config, env: Env) -> dict[str, schedules.Setting]:
    return config.settings | {
        ENV_PARAM + name: config.env.params[name] for name in env.traced_params
    }


def make_groups(members: Sequence[Member], envs: EnvCache) -> list[CompileGroup]:
    """Sort members into groups, which stand in the order of their first members."""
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
        check_players(config, env)
        if env.seed_fault and several_seeds:
            raise env.seed_fault
        evaluated = [id(envs.for_evaluation(config, key)) for key in EVALUATION_ENVS]
        static[id(config)] = key_of([id(env), evaluated, _static(config, _NOT_STRUCTURE)])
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


def _check_bounds(config: Config, env: Env) -> None:
    action = env.spec.action
    own = [seat.spec.action for seat in games.seats(env.spec)] if env.spec.game else [action]
    if any(isinstance(x, Composite) for x in own) and not config.agent.definition.composite_actions:
        return  # building the agent gives that cause, which bounds would not mend
    if config.agent.actions in ONTO_BOUNDS and box_size(action):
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
    watch_return = any(_watches_return(config, env) for config in configs)
    steps = max(rollout_length(config, env) for config in configs)
    fixed_epochs = epochs.pop() if len(epochs) == 1 else None
    limit = min(filter(None, (time_limit(config, env) for config in configs)), default=None)
    return Structure(static, knots, cosine, steps, fixed_epochs, watch_return, limit)


def _watches_return(config: Config, env: Env) -> bool:
    """Return whether the device checks `stop.mean_return`, and not the driver at evaluations."""
    return config.stop.mean_return is not None and opponent_of(config, env) is None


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
