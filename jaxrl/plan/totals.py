"""The counts that a member will end with, worked out from its config."""

from __future__ import annotations

import math
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.core import games
from jaxrl.core.spaces import EnvSpec
from jaxrl.envs.protocol import Env
from jaxrl.learn.planner import PlannedCounts
from jaxrl.learn.registry import planner_for


def totals(
    config: Config, env: Env | None = None, done: PlannedCounts | None = None
) -> PlannedCounts:
    """Count a member's work up to its budget.

    Args:
        config: The member's config.
        env: Its env, whose players count, and whose skipped steps make the counts inexact.
        done: The counts of the checkpoint that it resumes from. An earlier budget may have cut an
            iteration short, so the rest is counted from there.
    """
    stop, planner, per_iteration = config.stop, planner_for(config), config.steps_per_iteration
    exact = stop.mean_return is None and stop.seconds is None and not planner.may_stop_early
    if per_iteration is None:
        episodes = config.collect.num_envs * (config.collect.episodes_per_env or 0)
        by_episodes = stop.episodes and math.ceil(stop.episodes / episodes)
        count = min(filter(None, (stop.iterations, by_episodes)), default=None)
        return PlannedCounts(
            count, None, count and count * episodes, exact=exact and not stop.env_steps
        )
    exact, made, taken = exact and not stop.episodes, 0, 0
    if done:
        made, taken = done.iterations or 0, done.env_steps or 0
    by_steps = stop.env_steps and made - (taken - stop.env_steps) // per_iteration
    iterations = min(filter(None, (stop.iterations, by_steps)), default=None)
    if iterations is None:
        return PlannedCounts()
    if done and iterations <= made:
        return done._replace(episodes=None, exact=exact)
    steps = taken + (iterations - made) * per_iteration
    steps = min(steps, stop.env_steps or steps)
    if env and env.skips_steps:
        return PlannedCounts(stop.iterations, stop.env_steps or steps, exact=False)
    counts = PlannedCounts(iterations, steps, exact=exact)
    if env is None or env.spec.game is None:
        return planner.training_counts(counts, done)
    return _of_teams(config, env.spec, counts, done)


def _of_teams(
    config: Config, spec: EnvSpec, counts: PlannedCounts, done: PlannedCounts | None
) -> PlannedCounts:
    """Sum the teams' training. A player who dies or leaves makes it less than is counted here."""
    first, *others = (planner_for(config, team) for team in games.teams(spec))
    rest = done and PlannedCounts(done.iterations, done.env_steps)
    each = [first.training_counts(counts, done), *(x.training_counts(counts, rest) for x in others)]
    sums: dict[str, Any] = {}
    for name in ("gradient_steps", "samples_trained", "target_updates"):
        values = [getattr(own, name) for own in each]
        sums[name] = None if None in values else sum(values)
    game = games.game_of(spec)
    certain = game.steady or game.turns or config.agent.regime == "replay"
    return counts._replace(**sums, exact=counts.exact and certain)
