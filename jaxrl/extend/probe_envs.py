"""The small envs on which `check_agent` tries an agent."""

from __future__ import annotations

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array


@struct.dataclass
class SignState(environment.EnvState):
    sign: Array


class MatchTheSign(environment.Environment):
    """Shows -1 or 1, and pays the product of that and the action, of which a choice 0 counts as -1.

    An episode is one step, and the best return is 1.
    """

    def __init__(self, continuous: bool = False) -> None:
        self.continuous = continuous

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=2)

    def reset_env(self, key: Array, params: Any) -> tuple[Array, SignState]:
        sign = jax.random.rademacher(key, (1,), jnp.float32)
        return sign, SignState(time=0, sign=sign)

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> Any:
        taken = action.sum() if self.continuous else 2.0 * action - 1
        return state.sign, state.replace(time=1), state.sign[0] * taken, jnp.array(True), {}

    def action_space(self, params: Any = None) -> Any:
        return spaces.Box(-1.0, 1.0, (1,)) if self.continuous else spaces.Discrete(2)

    def observation_space(self, params: Any) -> Any:
        return spaces.Box(-1.0, 1.0, (1,))


class Fussy(gymnasium.Env):
    """A Python env with a Dict observation and actions of two elements, which checks each action.

    Its Box is not centred on zero, and its choices have a mask. With `single`, it has one choice.
    """

    def __init__(self, continuous: bool = False, single: bool = False) -> None:
        spaces, self.choices = gymnasium.spaces, 3 if single else 5
        parts: dict[str, Any] = {"time": spaces.Box(0, 3, (1,))}
        if continuous:
            self.action_space = spaces.Box(1, 5, (2,))
        else:
            self.action_space = spaces.Discrete(3) if single else spaces.MultiDiscrete([3, 2])
            parts["action_mask"] = spaces.MultiBinary(self.choices)
        self.observation_space, self.continuous = gymnasium.spaces.Dict(parts), continuous

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        forbidden = not self.continuous and np.ravel(action)[0] == self.forbidden
        if forbidden or not self.action_space.contains(action):
            raise ValueError(f"the agent chose {action}, which the space or the mask forbids")
        self.time += 1
        return self._observe(), 1.0, False, self.time == 3, {}

    def _observe(self) -> dict[str, np.ndarray]:
        self.forbidden, time = self.np_random.integers(3), np.array([self.time], np.float32)
        mask = (np.arange(self.choices) != self.forbidden).astype(np.int8)
        return {"time": time} if self.continuous else {"time": time, "action_mask": mask}
