"""The counts that a member will end with, worked out from its config."""

from __future__ import annotations

import math

from jaxrl.build.regimes import planner_for
from jaxrl.build.regimes.planner import PlannedCounts
from jaxrl.config.schema import Config


def totals(config: Config, skips_steps: bool = False) -> PlannedCounts:
    """`skips_steps` is the env's attribute of that name, which makes the counts inexact."""
    stop, planner, per_iteration = config.stop, planner_for(config), config.steps_per_iteration
    exact = stop.mean_return is None and stop.seconds is None and not planner.may_stop_early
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
    if skips_steps:
        return PlannedCounts(stop.iterations, stop.env_steps or steps, exact=False)
    return planner.training_counts(PlannedCounts(iterations, steps, exact=exact))
