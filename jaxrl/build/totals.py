"""The counts that a member will end with, worked out from its config."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jaxrl.build.agents import make_split
from jaxrl.config.agents import DQNConfig
from jaxrl.config.schema import Config, window
from jaxrl.config.values import Schedule
from jaxrl.core.schedules import course, rounded

_MOST_SCHEDULED_ITERATIONS = 10**7


class PlannedCounts(NamedTuple):
    """None where a count depends on what happens in the run."""

    iterations: int | None = None
    env_steps: int | None = None
    episodes: int | None = None
    gradient_steps: int | None = None
    samples_trained: int | None = None
    target_updates: int | None = None
    exact: bool = False  # otherwise something may end the run or its epochs sooner


def totals(config: Config) -> PlannedCounts:
    stop, agent, per_iteration = config.stop, config.agent, config.steps_per_iteration
    exact = (
        stop.mean_return is None and stop.seconds is None and not config.settings.get("target_kl")
    )
    if per_iteration is None:
        episodes = config.collect.num_envs * (config.collect.episodes_per_env or 0)
        by_episodes = stop.episodes and math.ceil(stop.episodes / episodes)
        count = min(filter(None, (stop.iterations, by_episodes)), default=None)
        return PlannedCounts(
            count, None, count and count * episodes, exact=exact and not stop.env_steps
        )
    iterations, exact = config.iterations_of(stop), exact and not stop.episodes
    if iterations is None:
        return PlannedCounts()
    steps = min(iterations * per_iteration, stop.env_steps or iterations * per_iteration)
    if isinstance(agent, DQNConfig):
        learning = max(0, steps - agent.warmup_env_steps)
        updates = int(learning / agent.update_period)
        # With a core, a window that reaches the newest step is shorter.
        samples = updates * agent.batch_size if window(config) == 1 else None
        return PlannedCounts(
            iterations,
            steps,
            None,
            updates,
            samples,
            learning // agent.target_every_env_steps,
            exact,
        )
    epochs = _epochs(config, iterations)
    if epochs is None:
        return PlannedCounts(iterations, steps, exact=exact)
    (earlier, final), last = epochs, steps - (iterations - 1) * per_iteration
    updates = earlier * _minibatches(config, per_iteration) + final * _minibatches(config, last)
    return PlannedCounts(
        iterations, steps, None, updates, earlier * per_iteration + final * last, None, exact
    )


def _epochs(config: Config, iterations: int) -> tuple[int, int] | None:
    """The epochs of all iterations but the last, and of the last."""
    setting = config.settings["epochs"]
    if config.pbt and {"agent.epochs", "agent.target_kl"} & set(config.pbt.space):
        return None
    if not isinstance(setting, Schedule):
        return (iterations - 1) * int(setting or 0), int(setting or 0)
    if iterations > _MOST_SCHEDULED_ITERATIONS:
        return None
    unit, scale = config.fraction_budget() if setting.unit == "fraction" else (setting.unit, 1)
    done = np.arange(iterations) * ((config.steps_per_iteration or 0) if unit == "env_steps" else 1)
    epochs = rounded(course(setting, scale, done))
    return int(epochs[:-1].sum()), int(epochs[-1])


def _minibatches(config: Config, steps: int) -> int:
    """In one epoch over that many steps. The first shard has the most."""
    envs, split = config.collect.num_envs, make_split(config)
    per_env = (steps + envs - 1 - np.arange(envs // config.runtime.env_shards)) // envs
    return split.shape(int((-(-per_env // split.length)).sum()))[0]
