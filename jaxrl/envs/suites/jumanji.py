"""The adapter for Jumanji. One policy acts for all of an env's agents, and sums their rewards."""

from __future__ import annotations

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces as gym

from jaxrl.config.sections import EnvConfig
from jaxrl.core.spaces import ACTION_MASK, Box, SpaceTree
from jaxrl.envs.construct import call
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Simulator, SimulatorStep
from jaxrl.envs.spaces import plain, stored_dtype
from jaxrl.envs.suites import check_name, wrapped


class Jumanji(Simulator):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        # Most of these envs report their limit as a termination, so ours must come first.
        self.default_limit = getattr(env, "time_limit", None)
        if self.default_limit:
            limit = config.max_episode_steps or self.default_limit
            # A wrapper may take several of the env's steps in one.
            env.time_limit = max(self.default_limit if config.wrappers else 0, limit + 1)
        self.env = wrapped(env, config)
        self._example = plain(jax.eval_shape(self.env.reset, jax.random.key(0))[1].observation)
        self._spec = self.env.action_spec
        self._joint: tuple[int, ...] | None = None
        self._actions = self._action_space(config.use_action_mask)
        if self._joint:
            self.notes = (
                f"The mask covers combinations of {list(self._joint)} choices, so they are one "
                "Discrete action, in row-major order.",
            )

    def reset(self, key: jax.Array, params: None) -> tuple[Any, Any]:
        state, timestep = self.env.reset(key)
        return timestep.observation, state

    def step(self, key: jax.Array, state: Any, action: Any, params: None) -> SimulatorStep:
        if self._joint:
            action = jnp.stack(jnp.unravel_index(action, self._joint))
        # Some envs assign to the fields of the state that they are given.
        state = jax.tree.map(lambda leaf: leaf, state)
        state, timestep = self.env.step(state, jnp.asarray(action, self._spec.dtype))
        last, reward = timestep.last(), jnp.sum(timestep.reward)
        terminated = last & jnp.all(timestep.discount == 0)
        return SimulatorStep(
            timestep.observation, state, reward, terminated, last, timestep.extras or {}
        )

    def action_space(self, params: None) -> Any:
        return self._actions

    def observation_space(self, params: None) -> SpaceTree:
        return jax.tree.map(lambda leaf: Box(leaf.shape, stored_dtype(leaf.dtype)), self._example)

    def draw(self, state: Any, params: None) -> Any:
        owned = vars(self.env.unwrapped).values()
        viewer = next((part for part in owned if hasattr(part, "_display")), None)
        if viewer is None:
            return None
        figures: list[Any] = []
        viewer._display = figures.append  # `render` itself returns nothing in several envs
        with warnings.catch_warnings(action="ignore"):  # that there is no window to show
            self.env.render(state)
        return figures[-1] if figures else None

    def _action_space(self, use_mask: bool) -> Any:
        spec = self._spec
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        if not jnp.issubdtype(spec.dtype, jnp.integer):
            return gym.Box(low, high)
        sizes = high.astype(int) - low + 1
        if not spec.shape:
            return gym.Discrete(int(sizes), start=int(low))
        mask = self._example.get(ACTION_MASK) if isinstance(self._example, dict) else None
        if use_mask and mask is not None:
            if mask.shape == tuple(sizes) and not hasattr(self.env, "num_agents"):
                self._joint = mask.shape
                return gym.Discrete(math.prod(mask.shape))
            if mask.shape[:-1] == spec.shape:  # a row per agent; some specs are one too wide
                sizes = np.full(spec.shape, mask.shape[-1])
        return gym.MultiDiscrete(sizes, start=low)


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("jumanji", name, jumanji.registered_environments())
    entry = jumanji.registration._REGISTRY[name]
    kind = jumanji.registration.load(entry.entry_point)
    env = call(kind, {**entry.kwargs, **config.kwargs}, "env.id", "env.kwargs")
    return SimulatedEnv(Jumanji(env, config), config)
