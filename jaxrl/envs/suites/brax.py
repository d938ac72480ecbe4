"""Brax's own envs, by name."""

from __future__ import annotations

import mujoco
from brax import envs

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.construct import call
from jaxrl.envs.jax.brax_env import adapt
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.suites import check_name
from jaxrl.errors import ConfigError


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("brax", name, envs._envs)
    try:
        return adapt(call(envs._envs[name], config.kwargs, "env.id", "env.kwargs"), config)
    except ConfigError as error:
        if "MjModel' object has no attribute" not in str(error):
            raise
        raise ConfigError.at(
            "env.id",
            f"Brax's own physics cannot load {name} with MuJoCo {mujoco.__version__}. Set "
            "env.kwargs.backend to mjx, or install an older MuJoCo. In a clone of jaxrl, run: "
            'pip install ".[brax]"',
        ) from None
