"""Converting the spaces of gymnax and Gymnasium to jaxrl's.

Spaces are told apart by class name, since several packages ship their own copies of them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.sections import EnvConfig
from jaxrl.core.actions import is_off_centre
from jaxrl.core.spaces import (
    ACTION_MASK,
    UNBOUNDED,
    ActionSpace,
    Box,
    Composite,
    Discrete,
    EnvSpec,
    Space,
    SpaceTree,
    box_size,
    choice_sizes,
    leaves,
    map_leaves,
    named_leaves,
    parts_of,
)
from jaxrl.errors import ConfigError

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")


def kind_of(space: Any) -> str | None:
    """Return the name of the space's type, such as "Box", or None if it is not supported."""
    return next((c.__name__ for c in type(space).__mro__ if c.__name__ in _KINDS), None)


def stored_dtype(dtype: Any) -> str:
    """Return the dtype in which jaxrl stores an observation: bool, uint8, int32 or float32."""
    dtype = np.dtype(dtype)
    if dtype in (np.bool_, np.uint8):
        return dtype.name
    return "int32" if dtype.kind in "iu" else "float32"


def observation_space(space: Any, wide: bool = False) -> SpaceTree:
    """Convert a declared observation space.

    With `wide`, integers whose bounds lie beyond int32 are stored as float32.
    """
    kind = kind_of(space)
    if kind == "Dict":
        if not all(isinstance(name, str) for name in space.spaces):
            raise ConfigError.at("env.id", "the keys of a Dict observation must be strings.")
        return {name: observation_space(space.spaces[name], wide) for name in sorted(space.spaces)}
    if kind == "Tuple":
        return tuple(observation_space(part, wide) for part in space.spaces)
    if kind == "MultiBinary":
        return Box(_shape(space), "bool")
    if kind == "Box":
        dtype = stored_dtype(space.dtype)
        if wide and dtype == "int32" and _beyond_int32(space.low, space.high).any():
            dtype = "float32"
        return Box(_shape(space), dtype, dtype == "uint8" and bool(np.max(space.high) == 255))
    if kind is None:
        raise ConfigError.at(
            "env.id",
            f"the observation space {space!r} is not supported. Use one of "
            f"{', '.join(_KINDS)}, or convert it with a wrapper in env.wrappers.",
        )
    return _choices(space)


def nested(space: Any) -> Any:
    """Return a declared action space with Python's dicts and tuples for its Dicts and Tuples."""
    if isinstance(space, dict | tuple):
        raise ConfigError.at(
            "env.id",
            f"the action space is a {type(space).__name__} of spaces. Put it in a Dict or "
            "Tuple space.",
        )
    if kind_of(space) == "Dict":
        if not all(isinstance(name, str) for name in space.spaces):
            raise ConfigError.at("env.id", "the keys of a Dict action must be strings.")
        return {name: nested(part) for name, part in space.spaces.items()}
    return tuple(map(nested, space.spaces)) if kind_of(space) == "Tuple" else space


def action_space(space: Any) -> ActionSpace:
    """Convert a declared action space."""
    declared = nested(space)
    for name, part in named_leaves(declared):
        if kind_of(part) is None:
            raise ConfigError.at(
                "env.id",
                f"the action space {part!r}{f' of the entry {name}' * bool(name)} is not "
                f"supported. Use one of {', '.join(_KINDS)}, or convert it with a wrapper in "
                "env.wrappers.",
            )
    parts = map_leaves(_action_part, declared)
    if isinstance(parts, Box | Discrete):
        return parts
    if not (action := Composite(parts)).sizes and not action.size:
        raise ConfigError.at("env.id", f"the action space {space!r} is empty. Give it an entry.")
    return action


def _action_part(space: Any) -> Space:
    kind = kind_of(space)
    if kind == "Box":
        dtype = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", None) or "float32")
        return Box(_shape(space), dtype.name)
    if kind == "MultiBinary":
        size = math.prod(_shape(space))
        return Discrete((2,) * size, (0,) * size, _shape(space))
    return _choices(space)


def blank_action(space: ActionSpace) -> Any:
    """Return zeros as a JAX env takes an action."""
    return map_leaves(lambda part: jnp.zeros(part.shape, part.dtype), parts_of(space))


def bounds(space: Any, xp: Any) -> tuple[Any, Any] | None:
    """Return the lower and upper bounds `[A]` of an action's Boxes, or None if it has no Box.

    `xp` is numpy or jax.numpy.
    """
    return _joined(space, lambda box: _box_bounds(box, xp), xp)


def _joined(space: Any, bounds_of: Callable[[Any], Any], xp: Any) -> tuple[Any, Any] | None:
    pairs = [bounds_of(part) for part in leaves(nested(space)) if kind_of(part) == "Box"]
    if not pairs:
        return None
    low, high = map(xp.concatenate, zip(*pairs, strict=True))
    return low, high


def _box_bounds(space: Any, xp: Any) -> tuple[Any, Any]:
    low, high = (
        xp.broadcast_to(xp.asarray(bound, "float32"), _shape(space)).reshape(-1)
        for bound in (space.low, space.high)
    )
    return low, high


def inner_bounds(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a Python env's Box bounds as float32 `[A]`, rounded inwards so that they are valid."""
    return _joined(space, _inner_box_bounds, np)


def _inner_box_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore"):
        low, high = _box_bounds(space, np)
    exact_low, exact_high = (
        np.broadcast_to(x, _shape(space)).ravel() for x in (space.low, space.high)
    )
    return (
        np.where(low < exact_low, np.nextafter(low, high), low),
        np.where(high > exact_high, np.nextafter(high, low), high),
    )


def within(action: ActionSpace, bounds: tuple[Any, Any] | None) -> ActionSpace:
    """Complete an action space from its initial bounds, which decide its dtype and rescaling."""
    if bounds is None:
        return action
    ends = np.cumsum([box_size(part) for part in leaves(parts_of(action))])
    own_bounds = iter(np.split(np.abs(bounds), ends, 1))

    def widened(part: Space) -> Space:
        """Make a part float32 if int32 is too small. A Python env's own dtype holds it later."""
        both = next(own_bounds)
        too_small = part.dtype in ("int32", "uint32") and (both[both < UNBOUNDED] > 2**31).any()
        return Box(part.shape) if too_small else part

    parts = map_leaves(widened, parts_of(action))
    wide = Composite(parts) if isinstance(action, Composite) else parts
    return dataclasses.replace(wide, rescaled=is_off_centre(wide, bounds))


def plain(value: Any) -> Any:
    """Turn mappings, named tuples and dataclasses into dicts, and lists into tuples."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(value[name]) for name in sorted(value) if value[name] is not None}
    return tuple(plain(item) for item in value) if isinstance(value, list | tuple) else value


def as_returned(declared: SpaceTree, value: Any) -> SpaceTree:
    """Infer the space of an observation that the env has returned.

    Shapes and dtypes come from `value`. The `declared` space, if there is one, only says whether
    the numbers are discrete choices or pixels.
    """
    if isinstance(value, dict):
        parts = declared if isinstance(declared, dict) else {}
        return {name: as_returned(parts.get(name), item) for name, item in value.items()}
    if isinstance(value, tuple):
        fits = isinstance(declared, tuple) and len(declared) == len(value)
        return tuple(map(as_returned, declared if fits else (None,) * len(value), value))
    if isinstance(declared, Discrete) and len(declared.sizes) == value.size:
        return dataclasses.replace(declared, shape=value.shape)
    dtype = stored_dtype(value.dtype)
    small = isinstance(declared, Box) and declared.dtype == "uint8" and not declared.pixels
    return Box(value.shape, dtype, pixels=dtype == "uint8" and not small)


def env_spec(observation: SpaceTree, action: ActionSpace, config: EnvConfig) -> EnvSpec:
    """Make the env's spec. Actions are masked if the observation has an `action_mask` entry."""
    has_mask = isinstance(observation, dict) and ACTION_MASK in observation
    if not (config.use_action_mask and has_mask and choice_sizes(action)):
        return EnvSpec(observation, action)
    size = sum(math.prod(part.shape) for part in jax.tree.leaves(observation[ACTION_MASK]))
    if size != (choices := sum(choice_sizes(action))):
        raise ConfigError.at(
            "env.id",
            f"the action mask has {size} entries, but {action} needs {choices}, "
            "one per choice. Correct it, or set env.use_action_mask: false.",
        )
    observation = {**observation, ACTION_MASK: Box((size,), "bool")}
    return EnvSpec(observation, action, masked=True)


def mask_note(source: str) -> str:
    """Return the note that tells the user where the action mask comes from."""
    return f"Invalid actions are masked by {source}; env.use_action_mask: false turns that off."


def _beyond_int32(low: Any, high: Any) -> Any:
    return (np.asarray(low, float) < -(2**31)) | (np.asarray(high, float) >= 2**31)


def _shape(space: Any) -> tuple[int, ...]:
    shape = space.shape if isinstance(space.shape, tuple | list) else (space.shape,)
    return tuple(int(size) for size in shape)


def _choices(space: Any) -> Discrete:
    many = "nvec" if hasattr(space, "nvec") else "num_categories"  # the second is JaxMARL's
    sizes = np.asarray(getattr(space, many if kind_of(space) == "MultiDiscrete" else "n"), int)
    starts = np.broadcast_to(getattr(space, "start", 0), sizes.shape)
    return Discrete(tuple(sizes.ravel().tolist()), tuple(starts.ravel().tolist()), sizes.shape)
