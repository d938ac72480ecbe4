"""Planning and building the epochs regime."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.guidance import LEVEL
from jaxrl.config.players import PAST_SHARE
from jaxrl.config.regimes import EpochConfig
from jaxrl.config.values import Schedule, counted, values_of
from jaxrl.core.schedules import course, rounded
from jaxrl.core.types import Learner, Rollout, Settings
from jaxrl.learn.agent import EpochAgent
from jaxrl.learn.batch import Sample
from jaxrl.learn.contract import calling, check_targets, refuse
from jaxrl.learn.epochs.minibatches import Split
from jaxrl.learn.epochs.regime import EpochRegime
from jaxrl.learn.planner import Backend, Plan, PlannedCounts, Planner
from jaxrl.learn.steering import Steering
from jaxrl.learn.updates import GradientStep

_FEW_GRADIENT_STEPS = 100
_MOST_SCHEDULED_ITERATIONS = 10**7


class EpochPlanner(Planner):
    members_take_turns = True

    @property
    def keys(self) -> EpochConfig:
        assert isinstance(self.config.agent, EpochConfig)
        return self.config.agent

    @property
    def split(self) -> Split:
        """How one shard cuts its rollout into minibatches."""
        keys, length, shards = self.keys, self.config.window_length, self.config.runtime.env_shards
        together = self._players if keys.learns_from_teams else 1
        size = keys.minibatch_size and max(1, keys.minibatch_size // length // together // shards)
        in_turn = self._players if self.team and self.team.game.turns else 1
        return Split(length, size, keys.num_minibatches, keys.shuffle, together, in_turn)

    @property
    def _players(self) -> int:
        return self.team.size if self.team else 1

    @property
    def _is_regular(self) -> bool:
        """Whether every player's every step gives a sample, unless that player dies or leaves."""
        return not (self.team and self.team.game.turns) and PAST_SHARE not in self.config.settings

    def build(
        self, step: GradientStep, backend: Backend, diagnostics: Sequence[str]
    ) -> EpochRegime:
        agent, ragged = step.actor.agent, self.config.steps_per_iteration is None
        ragged |= bool(self.team and self.keys.minibatch_size)
        assert isinstance(agent, EpochAgent)
        with calling(agent, "standardized()"):
            standardized = tuple(agent.standardized())
        if agent.steer_rate and agent.steer_rate[0] in self.config.settings:
            step = dataclasses.replace(step, steering=Steering(*agent.steer_rate))
        epochs = backend.stages.epochs(
            step, self.split, backend.fixed_epochs, ragged, standardized, agent.early_stop
        )
        return EpochRegime(agent, epochs, backend.stages.values, tuple(diagnostics))

    @property
    def example_steps(self) -> int:
        return self.config.collect.steps_per_env or 2 * self.config.window_length

    def example_targets(
        self, step: GradientStep, learner: Learner, rollout: Rollout, settings: Settings
    ) -> tuple[dict[str, Any], Sequence[str]]:
        regime, shape = self.build(step, Backend(), ()), rollout.valid.shape
        agent = regime.agent
        with calling(agent, "targets(networks, batch, key, settings)"):
            _, batch, targets = regime.targets(jax.random.key(0), learner, rollout, settings)
        check_targets(agent, targets, shape)
        for name in regime.epochs.standardized:
            if getattr(targets.get(name), "shape", None) != shape:
                refuse(
                    agent,
                    f"standardized names {name!r}, which is no entry of targets with one number "
                    "for each step. Return a list of such entries' names.",
                )
        with calling(agent, "diagnostics(batch, sample)"):
            logged = agent.diagnostics(batch, Sample(targets))
        if not isinstance(logged, Mapping) or any(map(jnp.ndim, logged.values())):
            refuse(agent, "diagnostics must return a dict of scalars.")
        return targets, list(logged)

    def check_terms(self, step: GradientStep) -> None:
        for name in ("early_stop", "steer_rate"):
            if (rule := getattr(self.keys.definition, name)) and (
                len(rule) != 2
                or rule[0] not in self.keys.traced()
                or rule[1] not in step.metric_names
            ):
                refuse(
                    step.actor.agent,
                    f"{name} is {rule!r}. Give a traced key and one of the logged values "
                    f"{', '.join(step.metric_names)}.",
                )

    @property
    def _limit_key(self) -> str | None:
        return (self.keys.definition.early_stop or (None,))[0]

    @property
    def may_stop_early(self) -> bool:
        return self.config.settings.get(self._limit_key or "") is not None

    @property
    def _epochs_are_searched(self) -> bool:
        searched = self.config.pbt.space if self.config.pbt else {}
        return "agent.epochs" in searched or f"agent.{self._limit_key}" in searched

    def fixed_epochs(self) -> int | None:
        epochs, varies = self.keys.epochs, self.may_stop_early or self._epochs_are_searched
        return epochs if isinstance(epochs, int) and not varies else None

    def training_counts(
        self, counts: PlannedCounts, done: PlannedCounts | None = None
    ) -> PlannedCounts:
        done, each = done or PlannedCounts(), self.config.steps_per_iteration
        assert counts.iterations and counts.env_steps and each
        iterations = counts.iterations - (done.iterations or 0)
        if (epochs := self._epochs(iterations, done)) is None:
            return counts
        earlier, final = epochs
        last = counts.env_steps - (done.env_steps or 0) - (iterations - 1) * each
        steps = earlier * self._minibatches(each) + final * self._minibatches(last)
        samples = (done.samples_trained or 0) + (earlier * each + final * last) * self._players
        known = self._is_regular or self.keys.num_minibatches
        return counts._replace(
            gradient_steps=(done.gradient_steps or 0) + steps if known else None,
            samples_trained=samples if self._is_regular else None,
        )

    def _epochs(self, iterations: int, done: PlannedCounts) -> tuple[int, int] | None:
        """The epochs of the iterations that follow `done`: of all but the last, and of the last."""
        config, setting = self.config, self.keys.epochs
        if self._epochs_are_searched or getattr(setting, "unit", None) == LEVEL:
            return None
        if not isinstance(setting, Schedule):
            return (iterations - 1) * int(setting), int(setting)
        if iterations > _MOST_SCHEDULED_ITERATIONS:
            return None
        unit, scale = config.fraction_budget() if setting.unit == "fraction" else (setting.unit, 1)
        each = (config.steps_per_iteration or 0) if unit == "env_steps" else 1
        epochs = rounded(
            course(setting, scale, (getattr(done, unit) or 0) + np.arange(iterations) * each)
        )
        return int(epochs[:-1].sum()), int(epochs[-1])

    def _minibatches(self, steps: int) -> int:
        """Count an epoch's minibatches over that many steps. The first shard has the most."""
        envs, split = self.config.collect.num_envs, self.split
        per_env = (steps + envs - 1 - np.arange(envs // self.config.runtime.env_shards)) // envs
        windows = int((-(-per_env // split.length)).sum()) * self._players // split.together
        return split.shape(windows)[0]

    def warnings(self, counts: PlannedCounts) -> Iterator[str]:
        if counts.gradient_steps is not None and counts.gradient_steps < _FEW_GRADIENT_STEPS:
            yield (
                f"The run makes only {counts.gradient_steps:,} gradient steps. Raise the budget or "
                "agent.epochs, or make the minibatches smaller."
            )

    def iteration(self) -> dict[str, Any]:
        collect, split, shards = self.config.collect, self.split, self.config.runtime.env_shards
        sizes = None
        if collect.steps_per_env is not None and self._is_regular:
            windows = collect.num_envs // shards * math.ceil(collect.steps_per_env / split.length)
            windows *= self._players // split.together
            spans = split.spans(windows, np.arange(split.shape(windows)[0]))
            sizes = (spans[1] * shards * split.together).tolist()
        return {
            "minibatch_windows": split.size and split.size * shards * split.together,
            "num_minibatches": split.count,
            "shuffle": split.shuffle,
            "minibatches": sizes,
        }

    @staticmethod
    def explain(iteration: Plan, points: Sequence[Plan]) -> Iterator[str]:
        length, sizes = iteration["sequence_length"], iteration["minibatches"]
        each, epochs = iteration["minibatch_windows"], points[0]["epochs"]
        unit = "sample" if length == 1 else "window"
        unit += "s" * (each != 1) + f" of up to {length} consecutive steps" * (length > 1)
        constant = isinstance(epochs, int) and all(point["epochs"] == epochs for point in points)
        passes = counted(epochs, "epoch") if constant else "its scheduled or swept number of epochs"
        order = "shuffled" if iteration["shuffle"] else "in collection order"
        if sizes is not None:
            runs = [f"{len(list(same))} x {size:,}" for size, same in itertools.groupby(sizes)]
            total = f": {counted(epochs * len(sizes), 'gradient step')}" if constant else ""
            yield (
                f"It then trains {passes}, each of {counted(len(sizes), 'minibatch')} "
                f"({' + '.join(runs)} {unit}, {order}){total}."
            )
        elif each:
            yield (
                f"It then trains {passes}, in minibatches of {each:,} {unit} ({order}), and a last "
                "one with the remainder."
            )
        else:
            count = counted(iteration["num_minibatches"], "minibatch")
            yield (
                f"It then trains {passes}, each of {count} with equal shares of the {unit} "
                f"({order})."
            )

    def most_samples(self, steps: int) -> float:
        return steps * self._players * max(values_of(self.keys.epochs))

    def forward_passes(self, steps: int, num_envs: int) -> int:
        return steps * num_envs
