"""What all ways of stepping Python envs share: their methods, their checks, and splitting rows."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.actions import rows_of


class StepArrays(NamedTuple):
    """The results of a step, with a row for each env. An observation is a list of its leaves."""

    obs: list[np.ndarray]
    next_obs: list[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: list[np.ndarray]


class Group(abc.ABC):
    """Envs with the methods of `protocol.EnvPool`, except that an observation is a flat list."""

    @property
    def waiting(self) -> np.ndarray | None:
        """The envs whose next step gives no transition, if there can be any."""
        return None

    @abc.abstractmethod
    def configure(self, params: dict[str, np.ndarray], apart: bool) -> None: ...

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def step(self, actions: Any, active: np.ndarray) -> StepArrays: ...

    @abc.abstractmethod
    def save(self) -> list[bytes] | None: ...

    @abc.abstractmethod
    def restore(self, saved: Sequence[bytes]) -> bool: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class SplitGroup(Group):
    """Divides its rows among some parts of these `sizes`. A subclass says how they are called."""

    def __init__(self, sizes: Iterable[int]) -> None:
        edges = itertools.accumulate(sizes, initial=0)
        self.rows = list(itertools.starmap(slice, itertools.pairwise(edges)))

    @abc.abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of each part with its own arguments, and list the results."""

    def configure(self, params: dict[str, np.ndarray], apart: bool) -> None:
        self.call("configure", [(rows_of(params, rows), apart) for rows in self.rows])

    def reset(self, seeds: Sequence[int]) -> list[np.ndarray]:
        return joined(self.call("reset", [(seeds[rows],) for rows in self.rows]))

    def step(self, actions: Any, active: np.ndarray) -> StepArrays:
        return joined(self.call("step", [(rows_of(actions, at), active[at]) for at in self.rows]))

    def save(self) -> list[bytes] | None:
        parts = self.call("save", [()] * len(self.rows))
        return None if None in parts else list(itertools.chain(*parts))

    def restore(self, saved: Sequence[bytes]) -> bool:
        return all(self.call("restore", [(saved[rows],) for rows in self.rows]))


def joined(parts: Sequence[Any]) -> Any:
    """Join arrays, or lists or `StepArrays` of them, along their first axis."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    items = [joined(each) for each in zip(*parts, strict=True)]
    return StepArrays(*items) if isinstance(first, StepArrays) else items
