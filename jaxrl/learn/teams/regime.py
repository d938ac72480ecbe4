"""The regimes of all teams as one. Each trains its own weights on its own players' streams."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Learner, Report, Settings, Weights
from jaxrl.learn.regime import Regime
from jaxrl.learn.teams.lineup import Lineup, join_weights, team_key
from jaxrl.learn.updates import StepSums


@dataclasses.dataclass(frozen=True)
class TeamRegimes(Regime):
    """Rollouts, memories, optimisers and all else but the weights are tuples by team.

    Counts are summed over the teams. With several, each metric is also logged as `NAME/TEAM`.
    """

    lineup: Lineup
    regimes: tuple[Regime, ...]

    @property
    def actor(self) -> Any:
        return self.lineup

    @property
    def parts(self) -> tuple[Regime, ...]:
        return self.regimes

    @property
    def metrics(self) -> tuple[str, ...]:
        pooled = dict.fromkeys(name for regime in self.regimes for name in regime.metrics)
        pairs = zip(self.lineup.teams, self.regimes, strict=True)
        own = [f"{name}/{team.name}" for team, regime in pairs for name in regime.metrics]
        return (*pooled, *own * (len(self.regimes) > 1))

    def _each(self, learner: Learner, *more: Any) -> Any:
        """Zip each team's regime and learner with its part of `more`."""
        parts: Any = self.lineup.split(learner.weights), *learner[1:]
        return zip(self.regimes, map(Learner, *parts), *more, strict=True)

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        own = self.lineup.split(self.lineup.init(key) if weights is None else weights)
        return _joined([x.init(key, w, settings) for x, w in zip(self.regimes, own, strict=True)])

    def init_memory(self, rollout: Any) -> Any:
        return tuple(x.init_memory(own) for x, own in zip(self.regimes, rollout, strict=True))

    def plan(self, keys: Array, learner: Learner, memory: Any, rollout: Any, steps: Array) -> Any:
        return tuple(
            regime.plan(jax.vmap(team_key, (0, None))(keys, i), own, kept, shapes, steps)
            for i, (regime, own, kept, shapes) in enumerate(self._each(learner, memory, rollout))
        )

    def train(
        self,
        due: Any,
        active: Array,
        learner: Learner,
        memory: Any,
        rollout: Any,
        settings: Settings,
        share: Array | float,
        record: int = 0,
    ) -> tuple[Learner, Any, StepSums, Any]:
        results = [
            regime.train(work, active, own, kept, streams, settings, share, record)
            for regime, own, work, kept, streams in self._each(learner, due, memory, rollout)
        ]
        learners, memories, sums, batches = zip(*results, strict=True)
        by_team = {team.name: x for team, x in zip(self.lineup.teams, batches, strict=True)}
        recorded = by_team if len(batches) > 1 else batches[0]
        return _joined(learners), memories, StepSums._make(zip(*sums, strict=True)), recorded

    def report(self, due: Any, sums: Any) -> Report:
        own = map(StepSums, *sums)
        reports = [x.report(*args) for x, *args in zip(self.regimes, due, own, strict=True)]
        metrics: dict[str, Array] = {}
        for team, report in zip(self.lineup.teams, reports, strict=True):
            for name, row in report.metrics.items():
                metrics |= {name: metrics.get(name, 0) + row, f"{name}/{team.name}": row}
        steps, samples, targets = jnp.array([report[:3] for report in reports]).sum(0)
        return Report(steps, samples, targets, metrics)

    def as_stored(self, memory: Any, rollout: Any) -> Any:
        return tuple(
            x.as_stored(*own) for x, *own in zip(self.regimes, memory, rollout, strict=True)
        )

    def moved_on(
        self, learner: Learner, memory: Any, rollout: Any, steps: Array
    ) -> tuple[Learner, Any]:
        moved = [x.moved_on(*own, steps) for x, *own in self._each(learner, memory, rollout)]
        learners, memories = zip(*moved, strict=True)
        return learner._replace(extra=tuple(each.extra for each in learners)), memories


def _joined(learners: Any) -> Learner:
    weights, *rest = zip(*learners, strict=True)
    return Learner._make((join_weights(weights), *rest))
