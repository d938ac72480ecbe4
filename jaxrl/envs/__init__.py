"""One adapter per ecosystem, behind the contracts in `protocol`.

Worker processes import this package and must not pay for JAX, so imports wait until they are used.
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
    """The gymnax ids that need no download."""
    from jaxrl.envs.gymnax_env import gymnax_ids

    return gymnax_ids()
