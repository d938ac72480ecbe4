"""Finding the true final observation of a Python env that resets itself."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import VectorEnv, utils

from jaxrl.envs.python.layers import is_wrapped
from jaxrl.errors import ConfigError

# Where Gymnasium, gymnax and Stable-Baselines3 put it in info.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def final_observation(env: Any, obs: Any, info: dict[str, Any]) -> Any:
    """Return the last observation of an episode whose last step returned `obs` and `info`.

    An observation in `info` is used only if the env has no wrapper, since a wrapper would have
    transformed `obs` and left that one as it was.
    """
    for key in _FINAL_KEYS:
        if info.get(key) is not None:
            return obs if is_wrapped(env) else info[key]
    return obs


def is_vector(env: Any) -> bool:
    """Return whether `env` is a Gymnasium vector env."""
    return isinstance(env, VectorEnv)


class OneOfVector:
    """Presents a vector env that holds one env as an ordinary env, which its caller resets.

    Its spaces keep their leading axis of 1.
    """

    def __init__(self, env: VectorEnv) -> None:
        if env.num_envs != 1:
            env.close()
            raise ConfigError.at(
                "env.wrappers",
                "the wrappers make a vector env. Make it in a function that takes "
                "num_envs, and name that in env.id.",
            )
        self.env = env
        self._start: Any = None  # what `reset` returns if the env has already reset itself

    def reset(self, seed: int | None = None) -> Any:
        start, self._start = self._start, None
        return start if start is not None and seed is None else self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if "final_obs" in info:  # AutoresetMode.SAME_STEP
            info = dict(info)
            final, last_info = info.pop("final_obs"), info.pop("final_info", {})
            self._start, space = (obs, info), self.env.single_observation_space
            obs = utils.concatenate(space, list(final), utils.create_empty_array(space, 1))
            info = last_info
        return obs, reward, terminated, truncated, info
