"""From an agent's flat action to the env's. Env workers use this, so it imports no JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.core.spaces import (
    UNBOUNDED,
    ActionSpace,
    Composite,
    Discrete,
    Space,
    box_size,
    conform,
    flat_action,
    leaves,
    map_leaves,
    parts_of,
)

_UNBOUNDED_INTEGER = 2e9  # as `UNBOUNDED`, for 32-bit integers
_NEAR_ONE = 1 - 1e-6  # tanh never reaches 1


def _largest_bound(space: ActionSpace) -> Any:
    if isinstance(space, Composite):
        parts = leaves(space.parts)
        return np.array([_largest_bound(x) for x in parts for _ in range(box_size(x))], np.float32)
    return _UNBOUNDED_INTEGER if space.dtype in ("int32", "uint32") else UNBOUNDED


def is_bounded(space: ActionSpace, bounds: tuple[Any, Any]) -> Any:
    """Which elements of a Box action have both bounds, from its flat bounds `[A]`."""
    return (bounds[0] > -_largest_bound(space)) & (bounds[1] < _largest_bound(space))


def action_frame(space: ActionSpace, bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    """The centre and the half width of each element of a Box action, from its flat bounds `[A]`.

    An element that lacks a bound is centred on its value nearest to zero, with a half width of 1.
    """
    low, high = (bound.clip(-_largest_bound(space), _largest_bound(space)) for bound in bounds)
    bounded = is_bounded(space, (low, high))
    nearest = low.clip(min=0) + high.clip(max=0)
    return bounded * (low + high) / 2 + ~bounded * nearest, bounded * (high - low) / 2 + ~bounded


def is_off_centre(space: ActionSpace, bounds: tuple[Any, Any]) -> bool:
    """Whether a policy that starts at zero would start away from the middle of these bounds."""
    return bool(action_frame(space, (np.asarray(bounds[0]), np.asarray(bounds[1])))[0].any())


def action_mapping(space: ActionSpace, bounds: tuple[Any, Any] | None) -> Callable[[Any], Any]:
    """The function from an agent's flat action `[..., A]` to the env's, in NumPy or in JAX.

    A choice is offset by its start. A Box action is squashed and rescaled if the space says so,
    clipped to `bounds`, and rounded if the space holds integers. A `Composite` gives its dicts and
    tuples.
    """
    if isinstance(space, Composite):
        return _composite_mapping(space, bounds)
    if isinstance(space, Discrete):
        starts = np.asarray(space.starts, np.int32) if any(space.starts) else None
        return lambda action: (action if starts is None else action + starts).reshape(
            action.shape[:-1] + space.shape
        )
    assert bounds is not None
    frame = action_frame(space, bounds) if space.rescaled else None

    def to_box(action: Any) -> Any:
        if space.squashed:
            action = action.__array_namespace__().tanh(action)
        if frame is not None:
            action = frame[0] + frame[1] * action
        action = action.clip(*bounds)
        if space.dtype != "float32":
            action = cast_action(action, np.dtype(space.dtype))
        return action.reshape(action.shape[:-1] + space.shape)

    return to_box


def _composite_mapping(space: Composite, bounds: Any) -> Callable[[Any], Any]:
    choices, numbers = 0, 0  # the elements of each kind that earlier parts have taken

    def mapping(part: Space) -> Callable[[Any], Any]:
        nonlocal choices, numbers
        if isinstance(part, Discrete):
            to_env = action_mapping(part, None)
            own = slice(choices, choices := choices + len(part.sizes))
            return lambda action: to_env(action[..., own].astype(np.int32))
        part = dataclasses.replace(part, rescaled=space.rescaled, squashed=space.squashed)
        own, start = slice(numbers, numbers := numbers + part.size), len(space.sizes)
        to_env = action_mapping(part, (bounds[0][own], bounds[1][own]))
        return lambda action: to_env(action[..., start + own.start : start + own.stop])

    mappings = map_leaves(mapping, space.parts)
    return lambda action: map_leaves(lambda to_env: to_env(action), mappings)


def env_action(space: ActionSpace, action: Any, bounds: tuple[Any, Any] | None) -> Any:
    """Turn an agent's flat action `[..., A]` into the env's, as `action_mapping` describes."""
    return action_mapping(space, bounds)(action)


def plain_space(space: ActionSpace) -> ActionSpace:
    """Return the space in which a flat action holds the env's own numbers."""
    if isinstance(space, Discrete):
        return space
    return dataclasses.replace(space, rescaled=False, squashed=False)


def flattened_action(space: ActionSpace, action: Any, xp: Any) -> Any:
    """Turn an env's action into a flat one `[..., A]` of `plain_space`. `xp` is NumPy or JAX's."""
    choices, numbers = [], []

    def add(part: Space, x: Any) -> None:
        x = xp.reshape(x, (*x.shape[: x.ndim - len(part.shape)], -1))
        if isinstance(part, Discrete):
            choices.append(x.astype("int32") - np.asarray(part.starts, np.int32))
        else:
            numbers.append(x)

    conform(parts_of(space), action, add)
    return xp.concatenate([x.astype(flat_action(space).dtype) for x in choices + numbers], -1)


def agent_action(space: ActionSpace, flat: Any, bounds: Any, xp: Any) -> Any:
    """Return the agent's action that gives the env the same as a `flattened_action` would."""
    if not (size := box_size(space)):
        return flat
    numbers = flat[..., -size:].clip(*bounds)
    if getattr(space, "rescaled", False):
        centre, half = action_frame(space, bounds)
        numbers = (numbers - centre) / xp.where(half > 0, half, 1)
    if getattr(space, "squashed", False):
        numbers = xp.arctanh(numbers.clip(-_NEAR_ONE, _NEAR_ONE))
    return xp.concatenate([flat[..., :-size], numbers], -1).astype(flat.dtype)


def cast_action(action: Any, dtype: np.dtype) -> Any:
    """`action` in `dtype`, as the nearest whole numbers if that holds no fractions."""
    rounds = dtype.kind in "biu" and action.dtype.kind == "f"
    return (action.round() if rounds else action).astype(dtype)


def rows_of(actions: Any, rows: Any) -> Any:
    """`actions[rows]`, also for a dict or tuple of arrays."""
    return map_leaves(lambda x: x[rows], actions)
