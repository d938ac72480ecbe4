"""The planner of each regime of learning, by the name that an agent's config gives."""

from __future__ import annotations

from jaxrl.config.schema import Config
from jaxrl.core.games import Team
from jaxrl.learn.epochs.planner import EpochPlanner
from jaxrl.learn.planner import Planner
from jaxrl.learn.replay.planner import ReplayPlanner

PLANNERS: dict[str, type[Planner]] = {"epochs": EpochPlanner, "replay": ReplayPlanner}


def planner_for(config: Config, team: Team | None = None) -> Planner:
    return PLANNERS[config.agent.regime](config, team)
