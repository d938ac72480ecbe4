"""Planning and building the replay regime."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config.regimes import ReplayConfig
from jaxrl.config.sweeps import to_data
from jaxrl.config.values import counted, in_words, values_of
from jaxrl.core.spaces import EnvSpec
from jaxrl.core.types import Learner, Rollout, Settings
from jaxrl.errors import ConfigError
from jaxrl.learn.agent import ReplayAgent
from jaxrl.learn.batch import kept_state
from jaxrl.learn.contract import calling, check_targets
from jaxrl.learn.planner import Backend, Plan, PlannedCounts, Planner
from jaxrl.learn.regime import Regime
from jaxrl.learn.replay.buffer import Window
from jaxrl.learn.replay.frames import Frames, entries_of
from jaxrl.learn.replay.regime import PRIORITY_TERM, ReplayMemory, ReplayRegime
from jaxrl.learn.replay.tables import HostMemory
from jaxrl.learn.updates import GradientStep

_FEW_GRADIENT_STEPS = 5000
_SPARSE_UPDATES = 16  # env steps per gradient step
_SOFT_INTERVAL = 50  # env steps; a target that is copied more often than this steadies nothing
_LARGE_LAG = 0.02  # of the steps after warm-up; a value spreads back about one step per lag
# A block that ends early, as at a log point, has been planned in full. A CPU pays for that.
_LONGEST_BLOCK, _LONGEST_CPU_BLOCK = 64, 16
_BLOCK_NUMBERS, _NUMBERS_PER_STEP = 2**15, 32  # in a block's plan and records; roughly, for a step
# Replay has room for episodes of this many steps, and for as many more as fit into these bytes.
_SHORT_EPISODE, _EPISODE_BYTES = 16, 2**23
_PLANNED_KEYS = (
    "env_steps_per_update",
    "warmup_env_steps",
    "target_every_env_steps",
    "replay_capacity",
    "n_step",
    "target_tau",
)


class ReplayPlanner(Planner):
    members_take_turns = False

    @property
    def keys(self) -> ReplayConfig:
        assert isinstance(self.config.agent, ReplayConfig)
        return self.config.agent

    def build(
        self, step: GradientStep, backend: Backend, diagnostics: Sequence[str]
    ) -> ReplayRegime:
        agent, length = step.actor.agent, self.config.window_length
        assert isinstance(agent, ReplayAgent)
        frames = self._frames(step.actor.spec, backend)
        on_cpu, host = backend.platform == "cpu", HostMemory() if backend.spills else None
        players = self.team.size if self.team else None
        gaps = backend.skips_steps or bool(players)
        return ReplayRegime(agent, self.keys, step, length, on_cpu, frames, gaps, host, players)

    def _frames(self, spec: EnvSpec, backend: Backend) -> Frames | None:
        entries, shards = entries_of(spec), self.config.runtime.env_shards
        if not entries or spec.whole_observations:
            return None
        steps, envs = self.keys.replay_capacity // shards, self.config.collect.num_envs // shards
        if self.keys.replay_episodes:
            episodes = -(-self.keys.replay_episodes // shards)
        else:
            length = max(1, min(_SHORT_EPISODE, 3 * (backend.time_limit or steps) // 4))
            size = sum(frame.size * frame.dtype.itemsize for frame, _ in entries.values())
            episodes = max(steps // length, _EPISODE_BYTES // max(size, 1))
        return Frames(entries, spec.frame_stack, envs, steps, min(steps, episodes + envs))

    def memory_notes(self, regime: Regime) -> Iterator[str]:
        assert isinstance(regime, ReplayRegime)
        if regime.host:
            yield (
                "Replay does not fit the accelerator, so it lives in host memory. Every write and "
                "every draw waits for the host."
            )
        if frames := regime.frames:
            episodes = frames.episodes * self.config.runtime.env_shards
            what = "frame" if frames.stack > 1 else "observation"
            yield f"Replay holds each {what} once, and has room for {counted(episodes, 'episode')}."

    def memory_advice(self) -> str | None:
        if not any("FrameStack" in str(entry.id) for entry in self.config.env.wrappers):
            return None
        return (
            "A wrapper stacks frames, so replay holds each of them many times. Remove it from "
            "env.wrappers, and set env.frame_stack."
        )

    def memory_warnings(self, memory: Any, fetch: Callable[[Any], Any]) -> Iterator[str]:
        most = memory.ring.most_lost if isinstance(memory, ReplayMemory) else None  # not of teams
        if most is not None and (lost := fetch(most).sum(1).max()):
            yield (
                f"Episodes were shorter than replay has room for, so it dropped up to {lost:,} of "
                f"its {self.keys.replay_capacity:,} steps early. In a new run, set "
                "agent.replay_episodes to agent.replay_capacity divided by their mean length."
            )

    def example_targets(
        self, step: GradientStep, learner: Learner, rollout: Rollout, settings: Settings
    ) -> tuple[dict[str, Any], Sequence[str]]:
        # The agent is given the same shapes with any `n_step` and `burn_in`.
        keys = self.keys.model_copy(update={"n_step": 1, "burn_in": 0})
        agent, index, unused = step.actor.agent, jnp.zeros(rollout.valid.shape, jnp.int32), None
        assert isinstance(agent, ReplayAgent)
        regime: Any = ReplayRegime(agent, keys, step, len(index), True)
        learner, window = regime.with_targets(learner), Window(rollout, index, index, index)
        copies = "target_networks" if agent.target_networks else "target_networks=None"
        with calling(agent, f"targets(networks, {copies}, batch, key, settings)"):
            online, targets = regime.targets(
                jax.random.key(0), learner, unused, unused, window, settings
            )
            kept_state(online, jnp.array(True))
        check_targets(agent, targets, index.shape)
        return targets, ()

    def check_terms(self, step: GradientStep) -> None:
        logged = [name for update in step.updates if update.every == 1 for name in update.terms]
        if self.keys.prioritized and PRIORITY_TERM not in logged:
            raise ConfigError.at(
                "agent.prioritized",
                f"priorities are made from a logged value {PRIORITY_TERM}, and "
                f"{self.keys.definition.__name__} logs none on every gradient step. Return it from "
                "the loss, or turn this off.",
            )

    def training_counts(
        self, counts: PlannedCounts, done: PlannedCounts | None = None
    ) -> PlannedCounts:
        keys = self.keys
        learning = max(0, (counts.env_steps or 0) - keys.warmup_env_steps)
        updates = int(learning / keys.update_period)
        return counts._replace(
            gradient_steps=updates,
            # With a core, a window that reaches the newest step is shorter.
            samples_trained=updates * keys.batch_size if self.config.window_length == 1 else None,
            target_updates=learning // keys.target_every_env_steps
            if self.has_target_networks
            else None,
        )

    def warnings(self, counts: PlannedCounts) -> Iterator[str]:
        agent = self.keys
        if advice := self.memory_advice():
            yield advice
        if agent.replay_capacity < agent.batch_size:
            yield (
                f"Replay holds {agent.replay_capacity:,} steps, fewer than a batch of "
                f"{agent.batch_size:,}. Raise agent.replay_capacity."
            )
        tau = max(values_of(agent.target_tau))
        lag = agent.target_every_env_steps / tau * self.has_target_networks
        lag_text = (
            f"The target network lags by about {lag:,.0f} env steps (target_every_env_steps "
            f"{agent.target_every_env_steps:,} / target_tau {tau:g})"
        )
        lag_fix = "Lower agent.target_every_env_steps."
        if tau < 1 and agent.target_every_env_steps < _SOFT_INTERVAL:
            lag_fix = "Raise agent.target_tau, or the budget."
        elif tau < 1:
            lag_fix = "Set agent.target_tau to 1, or lower agent.target_every_env_steps."
        if counts.env_steps is None or counts.gradient_steps is None:
            # The run's length is not known, so only what is large for any run is reported.
            if tau < 1 and lag > 20_000:
                yield f"{lag_text}, so values spread back very slowly. {lag_fix}"
            if agent.env_steps_per_update > _SPARSE_UPDATES:
                yield (
                    f"Only one gradient step is made per {agent.env_steps_per_update:g} env steps. "
                    "Lower agent.env_steps_per_update."
                )
            return
        learning = counts.env_steps - agent.warmup_env_steps
        if learning <= 0:
            yield (
                f"Warm-up lasts {agent.warmup_env_steps:,} env steps and the run "
                f"{counts.env_steps:,}, so no gradient step is made. Lower agent.warmup_env_steps."
            )
            return
        if lag > _LARGE_LAG * learning:
            yield (
                f"{lag_text}, which is {lag / learning:.0%} of the run after warm-up, so values "
                f"cannot spread back far. {lag_fix}"
            )
        if counts.gradient_steps < _FEW_GRADIENT_STEPS:
            yield (
                f"The run makes only {counts.gradient_steps:,} gradient steps, one per "
                f"{counted(agent.env_steps_per_update, 'env step')}. Lower "
                "agent.env_steps_per_update, or raise the budget."
            )

    def iteration(self) -> dict[str, Any]:
        keys, steps = self.keys, self.config.steps_per_iteration or 0
        own = {name: getattr(keys, name) for name in (*keys.own_keys, "prioritized")}
        words = {name: value for name, value in own.items() if isinstance(value, str)}
        defaults = type(keys).model_fields
        return words | {
            **{name: to_data(getattr(keys, name)) for name in _PLANNED_KEYS},
            "choices": {n: word for n, word in words.items() if word != defaults[n].default},
            "options": [name for name, value in own.items() if value is True],
            "options_off": [name for name, value in own.items() if value is False],
            "target_networks": self.has_target_networks,
            "batch_windows": keys.batch_windows(self.config.window_length),
            "gradient_steps": float(steps / keys.update_period),
        }

    @staticmethod
    def explain(iteration: Plan, points: Sequence[Plan]) -> Iterator[str]:
        length, tau = iteration["sequence_length"], iteration["target_tau"]
        unit = "sample" if length == 1 else f"{length}-step window"
        yield (
            f"After a warm-up of {counted(iteration['warmup_env_steps'], 'env step')}, it makes "
            f"one gradient step per {counted(iteration['env_steps_per_update'], 'env step')} "
            f"({iteration['gradient_steps']:.4g} per iteration), on "
            f"{counted(iteration['batch_windows'], unit)} from the last "
            f"{iteration['replay_capacity']:,} steps."
        )
        how = "a scheduled share" if isinstance(tau, dict) else "a copy" if tau == 1 else f"{tau:g}"
        details = [f"{iteration['n_step']}-step targets"]
        details += [f"{word} {name}" for name, word in iteration["choices"].items()]
        details += iteration["options"] or [f"no {in_words(iteration['options_off'], 'or')} replay"]
        every = counted(iteration["target_every_env_steps"], "env step")
        target = f"The target network takes {how} of the online one every {every}"
        target = target if iteration["target_networks"] else "It has no target network"
        yield f"{target}; {', '.join(details)}."

    def most_samples(self, steps: int) -> float:
        keys = self.keys
        return (steps / keys.env_steps_per_update + 1) * max(keys.batch_size, keys.sequence_length)

    def forward_passes(self, steps: int, num_envs: int) -> int:
        keys, length = self.keys, self.config.window_length
        windows = keys.batch_windows(length) // self.config.runtime.env_shards
        return num_envs + 2 * windows * (length + keys.n_step - 1 + keys.burn_in)

    @property
    def batch_key(self) -> str:
        return "agent.batch_size"

    def block_length(self, platform: str) -> int:
        keys, steps = self.keys, self.config.steps_per_iteration or 0
        draws = math.ceil(steps / keys.update_period) * keys.batch_size
        longest = _LONGEST_CPU_BLOCK if platform == "cpu" else _LONGEST_BLOCK
        return max(1, min(longest, _BLOCK_NUMBERS // (draws + _NUMBERS_PER_STEP * steps)))

    def samples_per_inlined_step(self) -> float:
        return self.keys.batch_size + self.config.collect.num_envs
