"""The adapter for Craftax, which follows gymnax's older API."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax
from craftax.craftax_env import make_craftax_env_from_name

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.construct import call
from jaxrl.envs.jax.gymnax_env import BareGymnax, from_object
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.suites import check_name

_NAMES = [
    f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")
]
_TILE_PIXELS = 16


class Craftax(BareGymnax):
    def done_under(self, params: Any, key: jax.Array, before: Any, action: Any, after: Any) -> Any:
        return self.env.is_terminal(after, params)

    def draw(self, state: Any, params: Any) -> Any:
        return self._renderer(state).astype("uint8")

    @functools.cached_property
    def _renderer(self) -> Any:
        game = type(self.env).__module__.partition(".envs.")[0]
        renderer = importlib.import_module(f"{game}.renderer")
        return jax.jit(renderer.make_craftax_pixel_renderer(_TILE_PIXELS))


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("craftax", name, _NAMES)
    kind = type(make_craftax_env_from_name(name, auto_reset=True))
    env = call(kind, config.kwargs, "env.id", "env.kwargs")
    if config.wrappers:
        return from_object(config, env)
    return SimulatedEnv(Craftax(env, env.default_params), config)
