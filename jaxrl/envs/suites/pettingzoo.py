"""PettingZoo's registered envs."""

from __future__ import annotations

import pettingzoo

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.suites import check_name


def make(name: str, config: EnvConfig) -> EnvConfig:
    """Return a config that names the library's own factory, which workers can call too."""
    check_name("pettingzoo", name, {*pettingzoo.aec_registry, *pettingzoo.parallel_registry})
    at_once = name in pettingzoo.parallel_registry
    kwargs = {"env_type": "parallel" if at_once else "aec", "id": name, **config.kwargs}
    return config.model_copy(update={"id": "pettingzoo:make", "kwargs": kwargs})
