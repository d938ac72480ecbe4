"""The config's search space: Optuna's distributions, and a trial's values as config keys."""

from __future__ import annotations

import json
import math
from typing import Any

from optuna import distributions

from jaxrl.config.layers import flatten, place_of
from jaxrl.config.names import resolve
from jaxrl.config.regimes import ReplayConfig
from jaxrl.config.schema import MAX_MEMBERS, Config, has_budget
from jaxrl.config.secrets import from_environment, masked, variables_in
from jaxrl.config.sections import TuneConfig
from jaxrl.config.sweeps import WHOLE_RUN, layer_of, point_at, to_data
from jaxrl.config.values import Range, Schedule
from jaxrl.core.calling import Arguments
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.plan.env_cache import EnvCache

# For each kind of argument, the key that names the code which takes it.
_TAKEN_BY = {
    "env.kwargs": "env.id",
    "network.kwargs": "network.torso",
    "network.core_kwargs": "network.core",
    "agent.optimizer.kwargs": "agent.optimizer.id",
}
_WARM_UP_KEYS = {"agent.name", "agent.warmup_env_steps", "agent.env_steps_per_update"}


class SearchSpace:
    """A config's `tune` section, checked and translated into Optuna's distributions."""

    def __init__(self, config: Config, envs: EnvCache) -> None:
        if config.tune is None:
            raise ConfigError.at(
                "tune",
                "there is nothing to search. Add tune.space, like {agent.learning_rate: "
                "{low: 1e-4, high: 1e-2, log: true}}.",
            )
        for key in ("sweep", "pbt"):
            if getattr(config, key):
                raise ConfigError.at(
                    key,
                    f"tune chooses each trial's settings itself. Remove {key}, or move its "
                    "keys to tune.space.",
                )
        if config.runtime.distributed:
            raise ConfigError.at(
                "runtime.distributed", "start one tune worker per host, with a shared tune.storage."
            )
        if not has_budget(config.stop):
            raise ConfigError.at(
                "stop", "trials get shares of a budget. Set stop.env_steps or stop.iterations."
            )
        self.config, self.tune = config, TuneConfig.model_validate(config.tune)
        self._envs, self._choices = envs, dict[str, dict[str, Any]]()
        for key, written in variables_in(to_data(config)):  # or else every trial would fail
            from_environment(written, key)
        if not any(key in _WARM_UP_KEYS or key.startswith("collect") for key in self.tune.space):
            self.budget(config, 0)
        if self.tune.trials_per_round * self.tune.seeds > MAX_MEMBERS:
            raise ConfigError.at(
                "tune.trials_per_round",
                f"{self.tune.trials_per_round:,} trials times "
                f"{self.tune.seeds:,} seeds is more than {MAX_MEMBERS:,} members. Lower this or "
                "tune.seeds.",
            )
        self.distributions = {
            key: self._distribution(key, domain) for key, domain in self.tune.space.items()
        }

    @property
    def whole_keys(self) -> list[str]:
        """The keys of whose ranges only the whole numbers are drawn."""
        kinds = self.distributions.items()
        return [key for key, kind in kinds if isinstance(kind, distributions.IntDistribution)]

    def _distribution(
        self, key: str, domain: Range | tuple[Any, ...]
    ) -> distributions.BaseDistribution:
        if key.startswith(("stop", "seed", "evaluate", *WHOLE_RUN)):
            raise ConfigError.at("tune.space", f"{key} is the same for all trials. Remove it here.")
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
            names = [json.dumps(value) for value in masked({key: read})[key]]
            self._choices[key] = dict(zip(names, read, strict=True))
            return distributions.CategoricalDistribution(names)
        if self._is_whole(key, domain):
            return distributions.IntDistribution(int(domain.low), int(domain.high), log=domain.log)
        return distributions.FloatDistribution(domain.low, domain.high, log=domain.log)

    def _is_whole(self, key: str, domain: Range) -> bool:
        """Return whether a key takes only whole numbers from this range."""
        if domain.low % 1 or domain.high % 1:
            return False
        section, _, name = key.rpartition(".")
        if not any(key.startswith(f"{arguments}.") for arguments in _TAKEN_BY):
            return not self._accepts(key, domain.low + 0.5) and self._accepts(key, int(domain.low))
        # Only the user's code knows what it takes. What it declares counts for more than a value.
        keys = flatten(to_data(self.config))
        kind = _declared_type(keys.get(_TAKEN_BY.get(section, "")), name) or type(keys.get(key))
        spelt_whole = isinstance(domain.low, int) and (domain.low, domain.high) != (0, 1)
        return spelt_whole and kind is not float

    def _accepts(self, key: str, value: float) -> bool:
        try:
            config = point_at(layer_of(self.config), {key: value}).config
            if key.startswith("env.params."):
                self._envs.get(config)
        except JaxrlError:
            return False
        return True

    def settings(self, params: dict[str, Any]) -> dict[str, Any]:
        """Turn the values that Optuna chose for a trial into config overrides.

        If a key has a schedule, the chosen value becomes its peak, and the schedule keeps its
        shape.
        """
        result = {}
        for key, domain in self.tune.space.items():
            value, now = params[key], self.config.settings.get(key.removeprefix("agent."))
            if not isinstance(domain, Range):
                value = self._choices[key][value]
            elif isinstance(now, Schedule) and isinstance(value, float):
                peak = max(knot for _, knot in now.knots) or 1.0
                value = Schedule(
                    now.unit,
                    now.kind,
                    tuple((at, value * (knot / peak)) for at, knot in now.knots),
                ).to_data()
            result[key] = value
        return result

    def budget(self, config: Config, rung: int) -> dict[str, int]:
        """Return the `stop` keys for a trial's config on a rung.

        Every rung has the whole warm-up, and its share of the steps after that. The last has all.

        Raises:
            ConfigError: The whole budget ends before the first gradient step.
        """
        share = self.tune.reduction ** (self.tune.rungs - 1 - rung)
        agent, each = config.agent, config.steps_per_iteration or 1
        idle, least = 0, each  # in env steps
        if isinstance(agent, ReplayConfig):
            idle, least = agent.warmup_env_steps, math.ceil(agent.update_period)
        played = 0 if config.evaluate.episodes else each  # training's returns lag an iteration
        result = {}
        for key, size in (("env_steps", 1), ("iterations", each)):
            if not (steps := (getattr(config.stop, key) or 0) * size):
                continue
            if idle and steps < idle + least:
                raise ConfigError.at(
                    "agent.warmup_env_steps",
                    f"the budget of {steps:,} env steps ends before the "
                    f"first gradient step, so there is nothing to compare. Lower this, or raise "
                    f"stop.{key}.",
                )
            shortest = -(-(idle + least + played) // size)
            own = (idle + (steps - idle) // share) // size
            result[f"stop.{key}"] = min(max(own, shortest), steps // size)
        return result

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
        return json.loads(json.dumps(masked(data)))


def _declared_type(target: Any, argument: str) -> type | None:
    """Return int or float if the named code annotates an argument so, or has such a default."""
    try:
        parameter = Arguments.of(resolve(target, "tune.space")).named[argument]
    except (JaxrlError, KeyError):
        return None
    hint = f"{parameter.annotation} {type(parameter.default)}"
    return next((kind for kind in (float, int) if kind.__name__ in hint), None)
