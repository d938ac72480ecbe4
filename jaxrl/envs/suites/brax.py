"""Brax's own envs, by name."""

from __future__ import annotations

from brax import envs

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.brax_env import adapt
from jaxrl.envs.construct import call
from jaxrl.envs.simulated import SimulatedEnv
from jaxrl.envs.suites import check_name


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("brax", name, envs._envs)
    return adapt(call(envs._envs[name], config.kwargs, "env.id", "env.kwargs"), config)
