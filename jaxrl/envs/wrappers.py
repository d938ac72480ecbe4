"""Wrappers that presets use. Their names are public, since configs and run folders hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper


class KeepObservations(GymnaxWrapper):
    """Shows only some entries of a gymnax env's flat observation."""

    def __init__(self, env: Any, indices: Sequence[int]) -> None:
        super().__init__(env)
        self._indices = np.array(indices, int)
        (size,) = env.observation_space(env.default_params).shape
        if not all(0 <= index < size for index in indices):
            raise ValueError(f"indices must be from 0 to {size - 1}, got {indices}")

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, self._indices.shape)

    def reset(self, key: Any, params: Any = None) -> tuple[Any, Any]:
        obs, state = self._env.reset(key, params)
        return obs[self._indices], state

    def step(self, key: Any, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        obs, *outcome, info = self._env.step(key, state, action, params)
        final = info["final_observation"][self._indices]
        return obs[self._indices], *outcome, {**info, "final_observation": final}
