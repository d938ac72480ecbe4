"""Adapters that give the envs of each library one of the two interfaces in `protocol`.

Worker processes import this package and do not need JAX, so its imports wait until they are used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl.config.players import Seating
from jaxrl.envs.light_import import light_gymnax

if TYPE_CHECKING:
    from jaxrl.config.sections import EnvConfig
    from jaxrl.core.spaces import EnvSpec
    from jaxrl.envs.protocol import HostEnv, JaxEnv


def make_env(
    config: EnvConfig, trained: Sequence[EnvSpec] = (), seating: Seating | None = None
) -> JaxEnv | HostEnv:
    """Build the env that `config` describes, or raise a ConfigError that says what is wrong.

    `trained` are the stored specs of the run that it is to serve, if that has begun already.
    """
    with light_gymnax():
        from jaxrl.envs import registry

        return registry.make_env(config, trained, seating or Seating())


def list_envs() -> list[str]:
    """Return the ids of the gymnax envs that need no download."""
    from jaxrl.envs.jax.gymnax_env import gymnax_ids

    return gymnax_ids()
