"""Adapters that give the envs of each library one of the two interfaces in `protocol`.

Worker processes import this package and do not need JAX, so its imports wait until they are used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl.config.sections import EnvConfig
    from jaxrl.envs.protocol import HostEnv, JaxEnv


def make_env(config: EnvConfig) -> JaxEnv | HostEnv:
    """Build the env that `config` describes, or raise a ConfigError that says what is wrong."""
    from jaxrl.envs import registry

    return registry.make_env(config)


def list_envs() -> list[str]:
    """Return the ids of the gymnax envs that need no download."""
    from jaxrl.envs.jax.gymnax_env import gymnax_ids

    return gymnax_ids()
