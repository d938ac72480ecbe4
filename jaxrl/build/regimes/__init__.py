"""What the builder needs to know about each regime of learning. Only this asks which one it has."""

from __future__ import annotations

from jaxrl.build.regimes.epochs import EpochPlanner
from jaxrl.build.regimes.planner import Planner
from jaxrl.build.regimes.replay import ReplayPlanner
from jaxrl.config.schema import Config

PLANNERS: dict[str, type[Planner]] = {"epochs": EpochPlanner, "replay": ReplayPlanner}


def planner_for(config: Config) -> Planner:
    return PLANNERS[config.agent.regime](config)
