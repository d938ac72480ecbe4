"""Reading what a Python env returns, with a clear error wherever it breaks Gymnasium's API."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxrl.config.names import user_traceback
from jaxrl.core.actions import cast_action
from jaxrl.core.spaces import Space, SpaceTree, conform, mask_parts, misfit
from jaxrl.errors import ConfigError, EnvError, JaxrlError


class Leaf(NamedTuple):
    """One array of an observation."""

    path: tuple[str | int, ...]
    space: Space
    is_mask: bool = False
    actions: SpaceTree = None  # of a mask: the parts of the action, in whose order it is read

    def __str__(self) -> str:
        entry = "".join(f"[{part!r}]" for part in self.path)
        return "an action mask" if self.is_mask else f"an observation{entry}"


@dataclasses.dataclass(frozen=True)
class Contract:
    """What a `Group` needs from the spec and the config, in a form that needs no JAX."""

    leaves: tuple[Leaf, ...]
    action_dtype: Any  # a dtype, or dicts and tuples of them
    log_info: tuple[str, ...]
    time_limit_is_terminal: bool
    mask_source: str | None = None  # "observation", "method" or "info"
    mask_starts: tuple[int, ...] = ()  # where each action element's choices begin in the mask

    def cast(self, actions: Any) -> Any:
        """Return actions in the dtypes of the env's space, and with its order of keys."""
        return conform(self.action_dtype, actions, lambda dtype, x: cast_action(x, dtype))

    @property
    def mask(self) -> int | None:
        """The position of the action mask among the `leaves`, if there is one."""
        return next((i for i, leaf in enumerate(self.leaves) if leaf.is_mask), None)

    def check_mask(self, obs: list[np.ndarray], rows: Any, method: str) -> None:
        """Refuse an action mask that allows nothing, in some rows of what `method` returned."""
        mask = obs[self.mask or 0][rows]
        if not np.logical_or.reduceat(mask, self.mask_starts, -1).all():
            raise ConfigError.at(
                "env.id",
                f"after {method}, the action mask allows nothing. Allow at least one "
                "action, or end the episode.",
            )


def as_env_error(error: BaseException) -> JaxrlError:
    """Turn an exception from the env's code into an `EnvError` that shows its traceback."""
    if isinstance(error, JaxrlError):
        return error
    if isinstance(error, SystemExit):
        return EnvError(
            f"The env called sys.exit({error.code!r}). To end an episode, return terminated or "
            f"truncated from step.\n{user_traceback(error)}"
        )
    return EnvError(f"The env raised an exception:\n{user_traceback(error)}")


def reset(env: Any, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Reset the env, and check that it returns an observation and an info dict."""
    try:
        result = env.reset(**options) if seed is None else env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error) or "reset()" not in str(error):
            raise
        raise ConfigError.at(
            "env.id",
            f"{error}. Write reset(self, *, seed=None, options=None), and return "
            "(observation, info).",
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ConfigError.at(
            "env.id",
            f"reset returned {described(result)} and no info. Return two values: "
            "(observation, info), where info is a dict.",
        )
    return result


def wrong_step(result: Any) -> ConfigError:
    """Return the error for a `step` that did not return Gymnasium's five values."""
    count = len(result) if isinstance(result, tuple | list) else 1
    found = f"{described(result[4])} as info" if count == 5 else f"{count} values"
    return ConfigError.at(
        "env.id",
        f"step returned {found}. Return 5: (observation, reward, terminated, truncated, "
        "info), where info is a dict.",
    )


def number(value: Any) -> float | None:
    """Return `value` as a float, or None if it is not a single number."""
    if isinstance(value, int | float | np.floating | np.integer | np.bool_):
        return float(value)
    array = _array(value)
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


def scalar(value: Any, name: str) -> float:
    """Return a step's reward or flag as a float. `name` says which it is, for the error."""
    result = number(value)
    if result is None:
        raise ConfigError.at(
            "env.id", f"step returned {described(value)} as {name}. Return a scalar."
        )
    return result


def read(leaf: Leaf, obs: Any, method: str, envs: int | None = None) -> np.ndarray:
    """Take one array from the observation that `method` returned, and check its space.

    That of a vector env has a first axis of its number of `envs`, and is copied.
    """
    batched = envs is not None
    try:
        for part in leaf.path:
            obs = obs[part]
    except (KeyError, IndexError, TypeError):
        raise ConfigError.at(
            "env.id",
            f"{method} did not return {leaf}, which observation_space declares. "
            "Make the two agree.",
        ) from None
    value = flat_mask(leaf, obs, batched) if leaf.is_mask else _array(obs)
    if breach := misfit(leaf.space, value, batched):
        source = "action_space" if leaf.is_mask else "observation_space"
        raise ConfigError.at(
            "env.id",
            f"{method} returned {leaf} {breach[0]}, but {source} calls for {breach[1]}. "
            "Make the two agree.",
        )
    if batched and value.shape != (envs, *leaf.space.shape):
        raise ConfigError.at(
            "env.id",
            f"{method} returned {leaf} of shape {value.shape}. Return one for each of the "
            f"{envs} envs, with the shape {(envs, *leaf.space.shape)}.",
        )
    return value.astype(leaf.space.dtype, order="C") if batched else value


def described(value: Any) -> str:
    """Describe a value's type or shape, for an error message."""
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" if shape is None else f"an array of shape {shape}"


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # ragged
        return np.asarray(None)


def flat_mask(leaf: Leaf, mask: Any, batched: bool = False) -> np.ndarray:
    """Join the parts of an action mask along one axis, which follows that of a batch."""
    parts = map(_array, mask_parts(leaf.actions, mask) or [None])
    return np.concatenate([x.reshape(*x.shape[:batched], -1) for x in parts], -1)
