"""Fitting a dataset to a run's env, and refusing one that does not fit."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import numpy as np

from jaxrl.config.values import suggestion
from jaxrl.core.actions import agent_action, flattened_action
from jaxrl.core.spaces import (
    ACTION_MASK,
    Box,
    EnvSpec,
    Space,
    box_size,
    choice_sizes,
    conform,
    misfit,
    named_leaves,
    parts_of,
)
from jaxrl.errors import ConfigError
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.imitation import REPLAY_SHARE
from jaxrl.plan.env_cache import first_bounds
from jaxrl.plan.groups import CompileGroup, configs_of
from jaxrl.storage import datasets

_ROUNDING = 1e-5  # of a Box's width, by which an action may lie outside it


def _refuse(problem: str) -> NoReturn:
    raise ConfigError.at(datasets.KEY, problem)


class _Reader:
    """Takes checked arrays out of a dataset, and notes the inputs that it had to make up."""

    def __init__(self, arrays: datasets.Arrays) -> None:
        self.arrays, self.absent = arrays, set[str]()
        sizes = {name: len(x) for name, x in arrays.items() if name.startswith("action") and x.ndim}
        self.steps = next(iter(sizes.values()), 0)

    def array(self, name: str, space: Space, why: str = "") -> np.ndarray:
        if name not in self.arrays:
            has = suggestion(name, self.arrays) or f" It has {', '.join(self.arrays) or 'nothing'}."
            _refuse(f"the dataset has no array {name}{why}.{has}")
        x, shape = self.arrays[name], (self.steps, *space.shape)
        if x.shape != shape and not (x.size == self.steps == np.prod(shape) == len(x)):
            _refuse(
                f"{name} has the shape {x.shape}, and the {self.steps:,} rows of action call for "
                f"{shape} in this env. Give one row for each action, from an env with the same "
                "spaces."
            )
        x = x.reshape(shape)
        if wrong := misfit(space, x, batched=True):
            _refuse(f"{name} is an array {wrong[0]}, and this env's {space} calls for {wrong[1]}.")
        with np.errstate(over="ignore"):
            x = x.astype(space.dtype)
        if not (finite := np.isfinite(x).reshape(self.steps, -1).all(1)).all():
            _refuse(f"{name} is not finite in row {finite.argmin():,}. Remove that episode.")
        return x

    def tree(self, root: str, spaces: Any, optional: tuple[str, ...] = (), why: str = "") -> Any:
        """Read a tree of arrays. The entries of a Dict that are `optional` may be left out."""
        names = iter(name for name, _ in named_leaves({root: spaces}))

        def read(space: Space, _: Any) -> np.ndarray:
            name = next(names)
            entry = name.partition(".")[2].partition(".")[0]
            if name not in self.arrays and entry in optional:
                self.absent.add(name)
                return np.full((self.steps, *space.shape), entry == ACTION_MASK, space.dtype)
            # jaxrl itself wraps the observation of an env whose mask comes apart from it.
            plain = name.replace(f"{root}.observation", root, 1)
            return self.array(
                plain if name not in self.arrays and plain in self.arrays else name, space, why
            )

        return conform(spaces, spaces, read)


def load(group: CompileGroup) -> tuple[Demonstrations, set[str]]:
    """Return a group's demonstrations in NumPy, and the names of the inputs that they lack."""
    config, spec = group.config, group.env.spec
    assert config.demonstrations is not None
    reader, replayed = (
        _Reader(datasets.read(config.demonstrations.source)),
        REPLAY_SHARE in config.settings,
    )
    if not reader.steps:
        reader.array("action", Box(()))
        _refuse("the dataset has no steps. Record some.")
    read = config.network.actor_inputs
    unread = (
        [name for name in spec.observation if name not in read] if read and not replayed else []
    )
    obs = reader.tree("obs", spec.observation, (ACTION_MASK, *unread))
    action = _actions(reader.tree("action", parts_of(spec.action)), obs, group)
    flag, ends, more = Box((), "bool"), np.zeros(reader.steps, bool), tuple[Any, ...]()
    if replayed or config.network.core != "none":
        why = f", which {'replay' if replayed else 'a core'} needs"
        terminated, truncated = (
            reader.array(name, flag, why) for name in ("terminated", "truncated")
        )
        ends = terminated | truncated
    if replayed:
        next_obs = reader.tree("next_obs", spec.observation, (ACTION_MASK,), why)
        terminated = ends if config.env.time_limit_is_terminal else terminated
        more = reader.array("reward", Box(()), why), terminated, ends & ~terminated, next_obs
    index = np.arange(reader.steps, dtype=np.int32)
    age = index - np.maximum.accumulate(np.where(np.roll(ends, 1), index, 0))
    return Demonstrations(obs, action, age, *more), reader.absent


def _actions(given: Any, obs: Any, group: CompileGroup) -> np.ndarray:
    """Return the env's actions in the agent's own terms, after refusing any outside the space."""
    spec: EnvSpec = group.env.spec
    flat, sizes, bounds = flattened_action(spec.action, given, np), choice_sizes(spec.action), None
    if spec.masked:
        places = flat[:, : len(sizes)].astype(int) + np.cumsum([0, *sizes[:-1]])
        if not (allowed := np.take_along_axis(obs[ACTION_MASK], places, 1).all(1)).all():
            _refuse(
                f"the action in row {allowed.argmin():,} is one that its mask forbids. Correct it."
            )
    if size := box_size(spec.action):
        bounds, *others = (first_bounds(each.env, group.env) for each in configs_of(group.members))
        if any(not np.array_equal(bounds, other) for other in others):
            _refuse("the members' actions have different bounds. Train them in runs of their own.")
        (low, high), numbers = jax.tree.map(np.float64, bounds), flat[:, -size:]
        room = _ROUNDING * np.where(np.isfinite(high - low) & (high - low < 1e18), high - low, 1)
        if not (inside := ((numbers >= low - room) & (numbers <= high + room)).all(1)).all():
            row = inside.argmin()
            _refuse(
                f"the action in row {row:,} is {numbers[row].round(6).tolist()}, and the env's run "
                "from "
                f"{low.round(6).tolist()} to {high.round(6).tolist()}. Give actions as the env "
                "took "
                "them, clipped to its bounds."
            )
    return agent_action(spec.action, flat, bounds, np)
