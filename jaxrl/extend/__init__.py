"""Everything for writing an agent of your own. docs/extending.md shows how.

Derive from `EpochAgent` or `ReplayAgent`, and name your class in `agent.name`. It then has
populations, sweeps, schedules, Python envs, `explain`, `tune`, `eval`, `export` and exact resume.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl.config.definitions import built_in
from jaxrl.config.keys import Key
from jaxrl.learn.agent import Agent, EpochAgent, Network, ReplayAgent, Update

if TYPE_CHECKING:
    from jaxrl.core.distributions import Categorical, EpsilonGreedy, Gaussian, Hybrid
    from jaxrl.core.spaces import Box, Discrete
    from jaxrl.extend.conformance import check_agent
    from jaxrl.learn.batch import Batch, Networks, Observations

__all__ = [
    "Agent",
    "Batch",
    "Box",
    "Categorical",
    "Discrete",
    "EpochAgent",
    "EpsilonGreedy",
    "Gaussian",
    "Hybrid",
    "Key",
    "Network",
    "Networks",
    "Observations",
    "ReplayAgent",
    "Update",
    "built_in",
    "check_agent",
]

# Imported on first use, so that reading an agent's keys does not wait for JAX.
_HOMES = {
    "core.spaces": ("Box", "Discrete"),
    "extend.conformance": ("check_agent",),
    "learn.batch": ("Batch", "Networks", "Observations"),
    "core.distributions": ("Categorical", "EpsilonGreedy", "Gaussian", "Hybrid"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxrl.{module}"), name)
    raise AttributeError(f"module 'jaxrl.extend' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
