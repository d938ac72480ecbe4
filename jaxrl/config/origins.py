"""Telling the keys that a user set from those that a preset or a stored config filled in."""

from __future__ import annotations

import re

from jaxrl.config.layers import has, place_of
from jaxrl.config.loading import presets
from jaxrl.config.schema import Config

_FILLED_IN = ("schedule_budget", "num_seeds", "sweep", "tune")  # only a stored config has them all


def set_by_user(config: Config, key: str) -> bool:
    """Whether a dotted key comes from the user's own file, dict or overrides."""

    def source(key: str) -> str:
        return re.sub(r":\d+$", "", place_of(config._places, key))

    if not has(config._given, key):
        return False
    stored = all(name in config._given for name in _FILLED_IN) and source("tune") == source(key)
    return not stored and source(key) not in map(str, presets().values())
