"""What an env observes and accepts, as plain data that a run folder can store.

Env workers check observations with this module, so it imports JAX only where that is needed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.errors import ConfigError

ACTION_MASK = "action_mask"
# Envs write "no bound" as infinity or as their dtype's largest value.
UNBOUNDED = 1e18
_SPACES = ("observation", "action")  # the fields of an `EnvSpec` that hold them


@dataclasses.dataclass(frozen=True)
class Box:
    """An array of numbers. Gymnasium's MultiBinary is a Box of bool.

    Attributes:
        shape: The array's shape.
        dtype: The name of its dtype. An observation's is float32, int32, uint8 or bool.
        pixels: Whether it is uint8 from 0 to 255, which networks see as 0 to 1.
        rescaled: For an action, whether the agent's -1 to 1 is mapped onto the env's bounds.
        squashed: For a rescaled action, whether the agent's passes through tanh first.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    pixels: bool = False
    rescaled: bool = False
    squashed: bool = False

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        how = ", squashed" if self.squashed else ", rescaled" if self.rescaled else ""
        return f"Box({list(self.shape)}, {self.dtype}{how})"


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One choice, or an array of choices, which is Gymnasium's MultiDiscrete.

    Attributes:
        sizes: The number of choices of each element, in row-major order.
        starts: The lowest value of each element in the env. An agent counts its choices from 0.
        shape: The array's shape, which is `()` for one choice.
        dtype: The name of its dtype.
    """

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int32"

    @functools.cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each element."""
        low = np.reshape(self.starts, self.shape)
        return low, low + np.reshape(self.sizes, self.shape) - 1

    def __str__(self) -> str:
        sizes, starts = (list(x) if self.shape else x[0] for x in (self.sizes, self.starts))
        start = f", start={starts}" if any(self.starts) else ""
        return f"{'Multi' if self.shape else ''}Discrete({sizes}{start})"


Space = Box | Discrete
SpaceTree = Any  # a Space, or dicts (string keys) and tuples of them, nested


@dataclasses.dataclass(frozen=True)
class Composite:
    """A Dict or Tuple of action spaces.

    To an agent it is one float32 vector: the choices of all Discrete parts, and then the numbers of
    all Boxes, each in the order in which the env declares them. The Boxes count as one.

    Attributes:
        parts: The spaces, in the env's dicts and tuples.
        rescaled: As for a `Box`.
        squashed: As for a `Box`.
        names: The path of each part, such as "arm.0".
    """

    parts: SpaceTree
    rescaled: bool = False
    squashed: bool = False
    names: tuple[str, ...] = dataclasses.field(init=False)  # equal dicts may differ in their order

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(name for name, _ in named_leaves(self.parts)))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of choices of each discrete element."""
        return tuple(n for part in leaves(self.parts) for n in choice_sizes(part))

    @property
    def size(self) -> int:
        """The number of elements in the Boxes."""
        return sum(map(box_size, leaves(self.parts)))

    def __str__(self) -> str:
        how = ", squashed" if self.squashed else ", rescaled" if self.rescaled else ""
        return str(map_leaves(str, self.parts)).replace("'", "") + how


ActionSpace = Box | Discrete | Composite


@dataclasses.dataclass(frozen=True)
class Game:
    """The players of an env that has several. `core.games` describes its spaces."""

    players: tuple[str, ...]
    masked: tuple[str, ...] = ()  # those whose observation has an action mask that is obeyed
    turns: bool = False  # one player acts in each step
    steady: bool = False  # it is known that all act in every step
    teams: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each one's name and players, by name
    identify: bool = True
    world_state: bool = False  # a network reads it


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """An env's spaces, and how a run reads them. A run keeps the spec that it began with."""

    observation: SpaceTree
    action: ActionSpace
    # If set, the observation is a dict whose ACTION_MASK entry is a bool Box of shape
    # (sum(action.sizes),): each element's allowed choices, one after the other.
    masked: bool = False
    # The NumPy dtype in which a Python env takes its actions. JAX may lack it, as it does int64.
    # A `Composite` has one for each part.
    action_dtype: str | tuple[str, ...] | None = None
    frame_stack: int = 1  # the length of the first axis of each `stacked` entry
    game: Game | None = None
    warp: bool = False  # the physics is MuJoCo Warp
    whole_observations: bool = False  # replay holds each step's observations, and no frames
    # Only `migrate` sets these three, for runs that began under other rules.
    lenient: bool = False  # what a new run is refused is only warned of
    spaces_fixed: bool = False  # these spaces hold, whatever dtypes and scaling the env would get
    shared_counts: bool = False  # all elements of an input share its count of samples

    @property
    def stacked(self) -> Any:
        """For each entry of the observation, whether it is a stack of frames. The mask never is."""
        flags = conform(self.observation, self.observation, lambda *_: self.frame_stack > 1)
        return {**flags, ACTION_MASK: False} if self.masked else flags

    def zeros(self, *batch: int) -> Any:
        """A blank observation with the given leading axes."""
        import jax

        return jax.tree.map(lambda s: np.zeros((*batch, *s.shape), s.dtype), self.observation)

    def cast(self, action: Any, convert: Callable[[Any, Space, str | None], Any]) -> Any:
        """An env's action, with `convert(array, its space, its action_dtype)` for each array."""
        dtype = self.action_dtype
        dtypes = iter(dtype) if isinstance(dtype, tuple) else itertools.repeat(dtype)
        return conform(parts_of(self.action), action, lambda s, x: convert(x, s, next(dtypes)))

    def to_json(self) -> dict[str, Any]:
        spaces = {name: _to_json(getattr(self, name)) for name in _SPACES}
        return vars(self) | spaces | {"game": self.game and vars(self.game)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> EnvSpec:
        fields = _with_tuples(data) | {name: _from_json(data[name]) for name in _SPACES}
        return cls(**fields | {"game": data.get("game") and Game(**fields["game"])})


def conform(space: SpaceTree, value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """`value` in the containers of `space`, with `convert(space, leaf)` for each leaf."""
    if isinstance(space, dict):
        return {name: conform(part, value[name], convert) for name, part in space.items()}
    if isinstance(space, tuple):
        return tuple(conform(*pair, convert) for pair in zip(space, value, strict=True))
    return convert(space, value)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map` for dicts and tuples, which keeps the order of a dict and needs no JAX."""
    return conform(tree, tree, lambda _, leaf: function(leaf))


def named_leaves(tree: Any, path: tuple[Any, ...] = ()) -> list[tuple[str, Any]]:
    """The leaves of dicts and tuples in their own order, each with its dotted path."""
    if not isinstance(tree, dict | tuple):
        return [(".".join(map(str, path)), tree)]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [pair for name, part in items for pair in named_leaves(part, (*path, name))]


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]


def parts_of(space: ActionSpace) -> SpaceTree:
    """An action space in the containers that the env's actions have."""
    return space.parts if isinstance(space, Composite) else space


def choice_sizes(space: ActionSpace) -> tuple[int, ...]:
    """The number of choices of each discrete element. These come first in an agent's action."""
    return () if isinstance(space, Box) else space.sizes


def box_size(space: ActionSpace) -> int:
    """The number of continuous elements. These come last in an agent's action."""
    return 0 if isinstance(space, Discrete) else space.size


def flat_action(space: ActionSpace) -> Box:
    """The shape and the dtype of an agent's action."""
    size = len(choice_sizes(space)) + box_size(space)
    return Box((size,), "int32" if isinstance(space, Discrete) else "float32")


def mask_parts(parts: SpaceTree, mask: Any) -> list[Any]:
    """The arrays of an action mask, in the order of the action's `parts`. None is left out."""
    if isinstance(mask, Mapping):
        own = parts if isinstance(parts, dict) else dict.fromkeys(sorted(mask))
        if unknown := [name for name in mask if name not in own]:
            raise ConfigError.at(
                "env.id",
                f"the action mask has an entry {unknown[0]}, and the action space has "
                f"{', '.join(own)}. Make the two agree.",
            )
        return [x for name, part in own.items() for x in mask_parts(part, mask.get(name))]
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        fits = isinstance(parts, tuple) and len(parts) == len(mask)
        pairs = zip(parts if fits else itertools.repeat(None), mask, strict=False)
        return [x for pair in pairs for x in mask_parts(*pair)]
    return [] if mask is None else [mask]


def misfit(space: Space, value: np.ndarray, batched: bool = False) -> tuple[str, str] | None:
    """What is wrong with `value` and what `space` calls for, in words; None if it fits.

    A value fits if it has the space's shape, after any leading axes if `batched`, and can be
    stored in the space's dtype with no more loss than a float's rounding.
    """
    if value.dtype.kind not in "biuf":
        return f"of dtype {value.dtype}", "numbers"
    shape = value.shape[max(0, value.ndim - len(space.shape)) :] if batched else value.shape
    if shape != space.shape:
        return f"of shape {value.shape}", f"shape {space.shape}"
    if type(space) is Discrete:
        low, high = space.ends
        if (wrong := (value < low) | (value > high)).any():
            return f"that holds {value[wrong].flat[0]}", f"values from {low} to {high}"
        if value.dtype.kind == "f" and (wrong := value != np.floor(value)).any():
            return f"that holds {value[wrong].flat[0]}", f"whole numbers from {low} to {high}"
        return None
    if space.dtype != "float32" and value.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            wrong = value.astype(space.dtype) != value
        if wrong.any():
            ends = (0, 1) if space.dtype == "bool" else _integer_range(space.dtype)
            return f"that holds {value[wrong].flat[0]}", "whole numbers from {} to {}".format(*ends)
    return None


def _integer_range(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _to_json(space: SpaceTree) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"kind": "dict", "parts": {name: _to_json(part) for name, part in space.items()}}
    if isinstance(space, tuple):
        return {"kind": "tuple", "parts": [_to_json(part) for part in space]}
    if isinstance(space, Composite):
        how = {"rescaled": space.rescaled, "squashed": space.squashed}
        return {"kind": "composite", "parts": _to_json(space.parts), **how}
    fields = {
        k: list(v) if isinstance(v, tuple) else v for k, v in dataclasses.asdict(space).items()
    }
    return {"kind": type(space).__name__.lower(), **fields}


def _with_tuples(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: _with_tuples(x) for name, x in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data


def _from_json(data: Mapping[str, Any]) -> SpaceTree:
    if data["kind"] == "dict":
        return {name: _from_json(part) for name, part in data["parts"].items()}
    if data["kind"] == "tuple":
        return tuple(_from_json(part) for part in data["parts"])
    if data["kind"] == "composite":
        return Composite(_from_json(data["parts"]), data["rescaled"], data["squashed"])
    fields = _with_tuples(data)
    return Box(**fields) if fields.pop("kind") == "box" else Discrete(**fields)
