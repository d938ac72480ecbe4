"""The config's search space: Optuna's distributions, and a trial's values as config keys."""

from __future__ import annotations

import json
from typing import Any

from optuna import distributions

from jaxrl.config.layers import flatten, place_of
from jaxrl.config.schema import MAX_MEMBERS, Config, has_budget
from jaxrl.config.sections import TuneConfig
from jaxrl.config.sweeps import WHOLE_RUN, layer_of, point_at, to_data
from jaxrl.config.values import Range, Schedule
from jaxrl.errors import ConfigError


class SearchSpace:
    """A config's `tune` section, checked and translated into Optuna's distributions."""

    def __init__(self, config: Config) -> None:
        if config.tune is None:
            raise ConfigError(
                "tune: there is nothing to search. Add tune.space, like {agent.learning_rate: "
                "{low: 1e-4, high: 1e-2, log: true}}."
            )
        for key in ("sweep", "pbt"):
            if getattr(config, key):
                raise ConfigError(
                    f"{key}: tune chooses each trial's settings itself. Remove {key}, or move its "
                    "keys to tune.space."
                )
        if config.runtime.distributed:
            raise ConfigError(
                "runtime.distributed: start one tune worker per host, with a shared tune.storage."
            )
        if not has_budget(config.stop):
            raise ConfigError(
                "stop: trials get shares of a budget. Set stop.env_steps or stop.iterations."
            )
        self.config, self.tune = config, TuneConfig.model_validate(config.tune)
        if self.tune.trials_per_round * self.tune.seeds > MAX_MEMBERS:
            raise ConfigError(
                f"tune.trials_per_round: {self.tune.trials_per_round:,} trials times "
                f"{self.tune.seeds:,} seeds is more than {MAX_MEMBERS:,} members. Lower this or "
                "tune.seeds."
            )
        self.distributions = {
            key: self._distribution(key, domain) for key, domain in self.tune.space.items()
        }

    def _distribution(
        self, key: str, domain: Range | tuple[Any, ...]
    ) -> distributions.BaseDistribution:
        if key.startswith(("stop", "seed", "evaluate", *WHOLE_RUN)):
            raise ConfigError(f"tune.space: {key} is the same for all trials. Remove it here.")
        values = (domain.low, domain.high) if isinstance(domain, Range) else domain
        layer = layer_of(self.config)
        places = {
            **layer.places,
            tuple(key.split(".")): place_of(layer.places, f"tune.space.{key}"),
        }
        read = [
            point_at(layer._replace(places=places), {key: value}).settings[key] for value in values
        ]
        if not isinstance(domain, Range):
            # A storage holds only plain choices, so lists and schedules go in as their JSON.
            return distributions.CategoricalDistribution([json.dumps(value) for value in read])
        if all(isinstance(value, int) for value in read) and not key.startswith(
            ("env.", "network.kwargs", "network.core_kwargs")
        ):
            return distributions.IntDistribution(read[0], read[1], log=domain.log)
        return distributions.FloatDistribution(domain.low, domain.high, log=domain.log)

    def settings(self, params: dict[str, Any]) -> dict[str, Any]:
        """Turn the values that Optuna chose for a trial into config overrides.

        If a key has a schedule, the chosen value becomes its peak, and the schedule keeps its
        shape.
        """
        result = {}
        for key, domain in self.tune.space.items():
            value, now = params[key], self.config.settings.get(key.removeprefix("agent."))
            if not isinstance(domain, Range):
                value = json.loads(value)
            elif isinstance(now, Schedule) and isinstance(value, float):
                peak = max(knot for _, knot in now.knots) or 1.0
                value = Schedule(
                    now.unit,
                    now.kind,
                    tuple((at, value * (knot / peak)) for at, knot in now.knots),
                ).to_data()
            result[key] = value
        return result

    def budget(self, rung: int) -> dict[str, int]:
        """Return the `stop` keys for a rung. The last rung trains for the config's whole budget."""
        share = self.tune.reduction ** (self.tune.rungs - 1 - rung)
        keys = {
            f"stop.{key}": getattr(self.config.stop, key) for key in ("env_steps", "iterations")
        }
        return {key: max(1, value // share) for key, value in keys.items() if value}

    def identity(self) -> dict[str, Any]:
        """Return the config keys that must stay fixed for a study's trials to be comparable."""
        free = (
            "runtime.",
            "log.",
            "callbacks",
            "checkpoint.",
            "env.workers",
            "tune.trials",
            "tune.storage",
            "tune.final_seeds",
        )
        data = {
            key: value
            for key, value in flatten(to_data(self.config)).items()
            if not key.startswith(free)
        }
        return json.loads(json.dumps(data))
