"""The settings that a caller of `jaxrl.make` may pass: their keys, their checks, their effect."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.agents import ACTOR_FROZEN
from jaxrl.config.guidance import LEVEL
from jaxrl.config.layers import flatten, has
from jaxrl.config.schema import GUIDANCE, setting_key
from jaxrl.config.sweeps import to_data
from jaxrl.config.values import NumberLimits, Schedule, is_null, shown, suggestion, values_of
from jaxrl.core import schedules
from jaxrl.envs.protocol import ENV_PARAM
from jaxrl.errors import ConfigError
from jaxrl.plan.groups import CompileGroup, settings_of


class OpenSettings:
    """A member's traced settings, which the caller of `jaxrl.make` may change.

    Attributes:
        defaults: The config's value of each by dotted key: `[]`, or `[K]` for `K` knots.
        loop_keys: The keys that decide how many epochs run: their number, and any early stop.
    """

    def __init__(self, group: CompileGroup) -> None:
        self._group, self._marks = group, dict[str, Any]()
        for name in ("agent", *GUIDANCE):
            marks = section.traced() if (section := getattr(group.config, name)) else {}
            self._marks |= {f"{name}.{key}": mark for key, mark in marks.items()}
        named = settings_of(group.config, group.env)
        self._all = {setting_key(name): value for name, value in named.items()}
        derived = map(setting_key, (LEVEL, ACTOR_FROZEN))
        self.defaults = {
            key: _as_array(setting) for key, setting in self._all.items() if not self._sizes(key)
        }
        for key in derived:
            self.defaults.pop(key, None)
        limit = getattr(group.config.agent.definition, "early_stop", None) or ()
        self.loop_keys = frozenset(f"agent.{name}" for name in ("epochs", *limit[:1]))

    def _sizes(self, key: str) -> bool:
        """Whether a setting is a time limit, by which a rollout of whole episodes is sized."""
        config, env = self._group.config, self._group.env
        if not (config.collect.episodes_per_env and key.startswith(ENV_PARAM)):
            return False
        params = {name: values_of(config.env.params[name])[0] for name in env.traced_params}
        name = key.removeprefix(ENV_PARAM)
        return env.time_limit(params | {name: 1}) != env.time_limit(params | {name: 2})

    def listed(self) -> dict[str, Any]:
        """The defaults, but for those that would free a fixed loop if they were passed back."""
        hidden = self.loop_keys if self._group.structure.fixed_epochs else ()
        return {key: x.copy()[()] for key, x in self.defaults.items() if key not in hidden}

    def changes(self, settings: Mapping[str, Any] | None) -> dict[str, Array]:
        """The caller's settings as float32 arrays, without those known to equal the config's."""
        if not isinstance(settings, Mapping | None):
            raise ConfigError(
                'settings: expected a dict like {"agent.gamma": 0.9}, or None; got '
                f"{type(settings).__name__}."
            )
        read = {key: self._read(key, value) for key, value in flatten(settings or {}).items()}
        return {
            key: value
            for key, value in read.items()
            if isinstance(value, jax.core.Tracer) or not np.array_equal(value, self.defaults[key])
        }

    def _read(self, key: str, value: Any) -> Any:
        if key not in self.defaults:
            raise self._unknown(key)
        if isinstance(value, Mapping | Schedule):
            raise ConfigError(
                f"settings: {key}: a schedule is part of the program. Give it in the overrides of "
                "jaxrl.make; here you can then pass other values for its knots."
            )
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            value = jnp.asarray(value, jnp.float32)
        else:
            numbers = np.asarray(value, object)
            read = [self._number(key, x) for x in numbers.flat]
            value = np.array(read, np.float32).reshape(numbers.shape)
        if value.shape not in ((), knots := self.defaults[key].shape):
            other = f", or the {knots[0]} values of its schedule's knots" if knots else ""
            raise ConfigError(
                f"settings: {key}: expected one number{other}; got the shape {value.shape}. To "
                "try several, use jax.vmap."
            )
        return value

    def _number(self, key: str, value: Any) -> float:
        mark = self._marks.get(key)
        if mark and mark.optional and (is_null(value) or value == math.inf):
            return math.inf
        try:
            return (mark.limits if mark else NumberLimits())(value)
        except ValueError as error:
            raise ConfigError(f"settings: {key}: {error}.") from None

    def _unknown(self, key: str) -> ConfigError:
        if has(to_data(self._group.config), key):
            return ConfigError(
                f"settings: {key} is fixed when the program is made. Set it in the overrides of "
                "jaxrl.make."
            )
        exact = [known for known in self.defaults if known.endswith(f".{key}")]
        hint = f" Did you mean {exact[0]}?" if exact else suggestion(key, self.defaults)
        return ConfigError(
            f"settings: this program has no setting {shown(key)}.{hint} It has "
            f"{', '.join(self.defaults)}."
        )

    def applied(
        self, table: schedules.ScheduleTable, changes: Mapping[str, Array]
    ) -> schedules.ScheduleTable:
        """The member's table with `changes` in it."""
        budget = self._group.config.fraction_budget()
        for row, (key, setting) in enumerate(self._all.items()):
            if key in changes:
                table = schedules.with_values(table, row, setting, budget, changes[key])
        return table


def _as_array(setting: schedules.Setting) -> np.ndarray:
    if isinstance(setting, Schedule):
        return np.array(values_of(setting), np.float32)
    return np.array(math.inf if setting is None else setting, np.float32)
