"""From `env.id` to the adapter that serves it."""

from __future__ import annotations

from jaxrl.config.names import resolve
from jaxrl.config.sections import EnvConfig
from jaxrl.envs.construct import instantiate
from jaxrl.envs.protocol import HostEnv, JaxEnv


def make_env(config: EnvConfig) -> JaxEnv | HostEnv:
    from jaxrl.envs import gymnax_env

    if isinstance(config.id, str) and ":" not in config.id and not config.id.startswith("<"):
        return gymnax_env.from_id(config)
    return gymnax_env.from_object(config, instantiate(resolve(config.id, "env.id"), config.kwargs))
