"""What an env observes and accepts, as plain data that a run folder can store."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

ACTION_MASK = "action_mask"


@dataclasses.dataclass(frozen=True)
class Box:
    """An array of numbers. MultiBinary is a Box of bool."""

    shape: tuple[int, ...]
    dtype: str = "float32"  # float32, int32, uint8 or bool
    pixels: bool = False  # uint8 over 0..255, which networks see as 0..1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"Box({list(self.shape)}, {self.dtype})"


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One choice (shape `()`) or an array of choices, which is Gymnasium's MultiDiscrete."""

    sizes: tuple[int, ...]  # one per element, in row-major order
    starts: tuple[int, ...]  # the lowest value of each element
    shape: tuple[int, ...] = ()
    dtype: str = "int32"

    def __str__(self) -> str:
        sizes, starts = (list(x) if self.shape else x[0] for x in (self.sizes, self.starts))
        start = f", start={starts}" if any(self.starts) else ""
        return f"{'Multi' if self.shape else ''}Discrete({sizes}{start})"


Space = Box | Discrete
SpaceTree = Any  # a Space, or dicts (string keys) and tuples of them, nested


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    observation: SpaceTree
    action: Space
    # If set, the observation is a dict whose ACTION_MASK entry is a bool Box of shape
    # (sum(action.sizes),): each element's allowed choices, one after the other.
    masked: bool = False

    def zeros(self, *batch: int) -> Any:
        """A blank observation with the given leading axes."""
        return jax.tree.map(lambda s: np.zeros((*batch, *s.shape), s.dtype), self.observation)

    def to_json(self) -> dict[str, Any]:
        observation, action = _to_json(self.observation), _to_json(self.action)
        return {"observation": observation, "action": action, "masked": self.masked}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> EnvSpec:
        return cls(_from_json(data["observation"]), _from_json(data["action"]), data["masked"])


def conform(space: SpaceTree, value: Any, xp: Any = np, check: Any = None) -> Any:
    """Give `value` the containers and dtypes of `space`. `xp` is numpy or jax.numpy.

    `check(space, array)` sees each leaf before it is cast.
    """
    if isinstance(space, dict):
        return {name: conform(part, value[name], xp, check) for name, part in space.items()}
    if isinstance(space, tuple):
        return tuple(
            conform(part, item, xp, check) for part, item in zip(space, value, strict=True)
        )
    array = xp.asarray(value)
    if check is not None:
        check(space, array)
    return array.astype(space.dtype)


def env_action(space: Space, action: Any, bounds: tuple[Any, Any] | None) -> Any:
    """Turn an agent's flat action `[..., A]` into the env's: offset or clipped, and reshaped."""
    if isinstance(space, Discrete):
        action = action + np.asarray(space.starts, np.int32) if any(space.starts) else action
    elif bounds is not None:
        action = action.clip(*bounds)
    return action.reshape(action.shape[:-1] + space.shape)


def _to_json(space: SpaceTree) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"kind": "dict", "parts": {name: _to_json(part) for name, part in space.items()}}
    if isinstance(space, tuple):
        return {"kind": "tuple", "parts": [_to_json(part) for part in space]}
    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(space).items()}
    return {"kind": type(space).__name__.lower(), **fields}


def _from_json(data: Mapping[str, Any]) -> SpaceTree:
    if data["kind"] == "dict":
        return {name: _from_json(part) for name, part in data["parts"].items()}
    if data["kind"] == "tuple":
        return tuple(_from_json(part) for part in data["parts"])
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
    return Box(**fields) if fields.pop("kind") == "box" else Discrete(**fields)
