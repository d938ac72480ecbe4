"""The adapter for Navix. Its own auto-reset is not used, because that takes up a step."""

from __future__ import annotations

from typing import Any

import jax
import navix
from gymnasium.spaces import Discrete
from navix import observations
from navix.rendering.cache import RenderingCache

from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import suggestion
from jaxrl.core.calling import blame
from jaxrl.core.spaces import Box, SpaceTree
from jaxrl.envs.construct import call
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Simulator, SimulatorStep, inner_steps
from jaxrl.envs.suites import check_name, wrapped
from jaxrl.errors import ConfigError

_VIEWS = {
    name: getattr(observations, name)
    for kind in ("symbolic", "categorical", "rgb")
    for name in (kind, f"{kind}_first_person")
}


class Navix(Simulator):
    def __init__(self, env: Any, config: EnvConfig, max_steps: int) -> None:
        self.limit = max_steps
        env = env.replace(max_steps=max_steps)
        if hasattr(env, "disable_autoreset"):  # Navix 0.7.4 lacks it; no ended episode is stepped
            env = env.replace(disable_autoreset=True)
        self.env = wrapped(env, config)
        # Under vmap, `step` computes a reset even when it is turned off.
        self._step = self.env.step if config.wrappers else env._step
        view = next((name for name, fn in _VIEWS.items() if fn is env.observation_fn), "rgb")
        self._pixels = view.startswith("rgb")
        self._keeps_cache = self._pixels or bool(config.wrappers)

    def reset(self, key: jax.Array, params: None) -> tuple[Any, Any]:
        timestep = self.env.reset(key)
        if not self._keeps_cache:  # an image of the grid, far larger than the rest of the state
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return timestep.observation, timestep

    def step(self, key: jax.Array, state: Any, action: Any, params: None) -> SimulatorStep:
        new = self._step(state, action)
        ends = new.is_termination(), new.is_truncation()
        return SimulatorStep(new.observation, new, new.reward, *ends, new.info)

    def action_space(self, params: None) -> Any:
        return Discrete(len(self.env.action_set))

    def observation_space(self, params: None) -> SpaceTree:
        return Box(self.env.observation_space.shape, "uint8", self._pixels)

    def draw(self, state: Any, params: None) -> Any:
        return _picture(state.state)


@jax.jit
def _picture(state: Any) -> jax.Array:
    return observations.rgb(state.replace(cache=RenderingCache.init(state.grid)))


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("navix", name, navix.registry())
    kwargs = dict(config.kwargs)
    if isinstance(view := kwargs.get("observation_fn"), str):
        if view not in _VIEWS:
            raise ConfigError.at(
                "env.kwargs.observation_fn",
                f"Navix has no view {view}.{suggestion(view, _VIEWS)} It has {', '.join(_VIEWS)}.",
            )
        kwargs["observation_fn"] = _VIEWS[view]
    env = call(navix.registry()[name], kwargs, "env.id", "env.kwargs")
    limit = config.max_episode_steps
    if limit and config.wrappers:
        with blame("env.wrappers", "tracing the env"):
            limit *= inner_steps(Navix(env, config, env.max_steps), None)
    return SimulatedEnv(Navix(env, config, limit or env.max_steps), config)
