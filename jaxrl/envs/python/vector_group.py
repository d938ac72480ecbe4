"""Stepping Gymnasium vector envs, with no false transition and the true final observation.

Two things set a vector env apart from a group of single ones.

None of its envs can stand still while another moves. An env that is not active therefore gets a
spare action, and is *adrift* until the next `reset`: its episode is no longer the agent's.

Nor can each be reset at will. Under `AutoresetMode.NEXT_STEP`, an env whose episode has ended is
*waiting*: its next step ignores the action, and only gives the new episode's first observation.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from jaxrl.core.spaces import ACTION_MASK, Box, Space, conform, leaves, map_leaves
from jaxrl.envs.python import contract, pickling, vector_contract
from jaxrl.envs.python.contract import Contract
from jaxrl.envs.python.group import Group, SplitGroup, StepArrays, joined
from jaxrl.envs.python.layers import attribute, is_wrapped, layers
from jaxrl.envs.python.settings import write_params
from jaxrl.envs.python.single_group import close
from jaxrl.errors import ConfigError


def can_reset_some(env: Any) -> bool:
    """Return whether `env` is known to obey `options={"reset_mask": ...}`.

    Others ignore it and reset every env, and so does the state of many a vector wrapper.
    """
    own = isinstance(list(layers(env))[-1], SyncVectorEnv | AsyncVectorEnv) and not is_wrapped(env)
    return own or vector_contract.reset_mode(env) is AutoresetMode.DISABLED


class VectorGroup(Group):
    """Steps the first `count` envs of one vector env.

    Args:
        env: The vector env, with its wrappers.
        limit: The number of steps after which the group truncates an episode, or None.
        terms: What the env must return.
        count: How many of its envs are used.
        rebuild: Makes the env anew from a seed, if its factory takes one.
        files: Gives the modules that the config names by path, as `pickling.loads` takes them.
    """

    def __init__(
        self,
        env: Any,
        limit: int | None,
        terms: Contract,
        count: int = 1,
        rebuild: Callable[[int], Any] | None = None,
        files: Callable[[], Sequence[ModuleType]] = tuple,
    ) -> None:
        self._rebuild, self._files = rebuild, files
        self._env, self._limit, self._terms, self.count = env, limit, terms, count
        self._mode, self._resets_some = vector_contract.reset_mode(env), can_reset_some(env)
        self._size: int = attribute(env, "num_envs")
        self._mask = terms.mask
        self._spare = vector_contract.some_actions(
            attribute(env, "single_action_space"), self._size
        )
        self.last_info: dict[str, Any] = {}
        self._params: dict[str, Any] = {}

    @property
    def waiting(self) -> np.ndarray:
        return self._waiting[: self.count]

    def configure(self, params: dict[str, np.ndarray], apart: bool) -> None:
        self._params = {name: values[0] for name, values in params.items()}  # it is one member's
        write_params(self._env, self._params)

    def reset(self, seeds: Sequence[int]) -> list[np.ndarray]:
        # A vector env takes one seed, and gives its envs that and the next numbers.
        seed = int(seeds[0]) % 2**30
        if self._rebuild:
            close(self._env)
            self._env = self._rebuild(seed)
            write_params(self._env, self._params)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")  # its factory has the seed
            self._obs = self._shown = self._restart(seed=seed)
        self._steps = np.zeros(self._size, int)
        self._over, self._waiting, self._adrift = np.zeros((3, self._size), bool)
        return self._used(self._shown)

    def step(self, actions: Any, active: np.ndarray) -> StepArrays:
        active = self._padded(active)
        if not active.any():
            nothing, shown = np.zeros(self._size, np.float32), self._shown
            logged = [nothing + np.nan for _ in self._terms.log_info]
            return self._used(StepArrays(shown, shown, nothing, active, active, logged))
        assert not (active & self._adrift).any(), "the envs of a vector env move together"
        self._adrift, valid = ~active, active & ~self._waiting
        result = self._env.step(self._with_spares(actions, valid))
        obs, reward, terminated, truncated, info = vector_contract.step(result, self._size)
        over, self.last_info = terminated | truncated, info
        self._obs = next_obs = self._read(obs, info, "step")
        logged = [vector_contract.column(info, key, self._size) for key in self._terms.log_info]
        if self._mode is AutoresetMode.SAME_STEP and over.any():
            next_obs = vector_contract.final_observations(self._terms, next_obs, info, over)
            if "final_info" in info:
                self.last_info = {**info, **info["final_info"]}
                for key, column in zip(self._terms.log_info, logged, strict=True):
                    column[over] = vector_contract.column(info["final_info"], key, self._size)[over]
        elif "final_obs" in info and over.any():
            raise vector_contract.wrong_mode(self._mode)

        self._steps = self._steps + 1
        ended = valid & (over | (self._steps >= self._limit) if self._limit else over)
        self._begin_episodes(over, ended, active)
        if self._mask is not None:
            self._terms.check_mask(self._obs, active & ~self._waiting, "step")
        terminated = ended & (terminated | self._terms.time_limit_is_terminal)
        next_obs = _chosen(valid, next_obs, self._shown)
        self._shown = _chosen(active, self._obs, self._shown)
        logged = [np.where(valid, column, np.float32("nan")) for column in logged]
        reward = np.where(valid, reward, np.float32(0))
        flags = terminated, ended & ~terminated
        return self._used(StepArrays(self._shown, next_obs, reward, *flags, logged))

    def save(self) -> list[bytes] | None:
        """The whole state as the first env's, and nothing for each of the others."""
        state = {name: vars(self)[name] for name in _SAVED}
        data = None if self._adrift[: self.count].any() else pickling.dumps(state)
        return None if data is None else [data, *[b""] * (self.count - 1)]

    def restore(self, saved: Sequence[bytes]) -> bool:
        state = pickling.loads(saved[0], self._files())
        if state is None or len(state["_steps"]) != self._size:
            return False
        close(self._env)
        vars(self).update(state)
        return True

    def close(self) -> None:
        close(self._env)

    def _begin_episodes(self, over: np.ndarray, ended: np.ndarray, active: np.ndarray) -> None:
        """Start a new episode wherever one has `ended`, or else mark that env as waiting.

        `over` marks the ends that the env itself has reported.
        """
        if self._mode is AutoresetMode.SAME_STEP:
            fresh = over
        elif self._resets_some:
            fresh = np.zeros_like(over)
        else:
            fresh, self._over = self._over, over
        waiting = (self._waiting | ended) & ~fresh
        if self._resets_some and (due := (waiting | over) & ~fresh).any():
            self._obs = _chosen(due, self._restart(options={"reset_mask": due.copy()}), self._obs)
            fresh = fresh | due
        elif waiting[active].all():  # nothing is lost by resetting them all
            self._obs, fresh, self._over = self._restart(), np.ones_like(over), np.zeros_like(over)
        self._steps, self._waiting = np.where(fresh, 0, self._steps), waiting & ~fresh

    def _restart(self, **arguments: Any) -> list[np.ndarray]:
        return self._read(*contract.reset(self._env, **arguments), "reset")

    def _read(self, obs: Any, info: dict[str, Any], method: str) -> list[np.ndarray]:
        if self._terms.mask_source in ("method", "info"):
            assert self._mask is not None
            leaf = self._terms.leaves[self._mask]
            mask = vector_contract.masks(self._env, info, self._terms.mask_source, leaf, self._size)
            obs = {"observation": obs, ACTION_MASK: mask}
        return [contract.read(leaf, obs, method, self._size) for leaf in self._terms.leaves]

    def _with_spares(self, actions: Any, valid: np.ndarray) -> Any:
        """The actions as the env takes them, with an allowed one for each env that has none."""
        actions = self._terms.cast(map_leaves(self._padded, actions))
        if valid.all():
            return actions
        spare = self._spare
        if self._mask is not None:
            parts = np.split(self._obs[self._mask], self._terms.mask_starts[1:], 1)
            choices = (part.argmax(1) for part in parts)

            def allowed(space: Space, drawn: np.ndarray) -> np.ndarray:
                if isinstance(space, Box):
                    return drawn
                chosen = [next(choices) + start for start in space.starts]
                return np.stack(chosen, 1).reshape(drawn.shape)

            spare = conform(self._terms.leaves[self._mask].actions, spare, allowed)
        for own, other in zip(leaves(actions), leaves(self._terms.cast(spare)), strict=True):
            own[~valid] = other[~valid]
        return actions

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        if self.count == self._size:
            return rows
        return np.pad(rows, [(0, self._size - self.count), *[(0, 0)] * (rows.ndim - 1)])

    def _used(self, tree: Any) -> Any:
        return tree if self.count == self._size else jax.tree.map(lambda x: x[: self.count], tree)


_SAVED = ("_env", "_obs", "_shown", "_steps", "_over", "_waiting", "_adrift")


def _chosen(rows: np.ndarray, new: list[np.ndarray], old: list[np.ndarray]) -> list[np.ndarray]:
    """An observation with the marked `rows` of `new`, and the other rows of `old`."""
    if rows.all():
        return new
    pairs = zip(new, old, strict=True)
    return [np.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs]


class VectorGroups(SplitGroup):
    """Several vector envs as one group. No member shares one with another."""

    def __init__(self, groups: Sequence[VectorGroup]) -> None:
        super().__init__(group.count for group in groups)
        self._groups = list(groups)

    @property
    def waiting(self) -> np.ndarray:
        return joined([group.waiting for group in self._groups])

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        pairs = zip(self._groups, arguments, strict=True)
        return [getattr(group, method)(*own) for group, own in pairs]

    def close(self) -> None:
        while self._groups:
            self._groups.pop().close()


def check_partial_reset(env: Any) -> None:
    """Refuse a vector env that leaves its resets to the caller, and cannot reset just one env."""
    bare = list(layers(env))[-1]
    if vector_contract.reset_mode(bare) is not AutoresetMode.DISABLED or bare.num_envs == 1:
        return
    contract.reset(bare, 0)
    actions = vector_contract.some_actions(bare.single_action_space, bare.num_envs)
    before = [np.array(x) for x in jax.tree.leaves(bare.step(actions)[0])]
    after, _ = contract.reset(bare, options={"reset_mask": np.arange(bare.num_envs) == 0})
    pairs = zip(before, jax.tree.leaves(after), strict=True)
    if not all(np.array_equal(old[1:], new[1:]) for old, new in pairs):
        raise ConfigError.at(
            "env.id",
            "this vector env's autoreset_mode is DISABLED, but its reset changed envs "
            'outside options["reset_mask"]. Reset only the marked envs, or use SAME_STEP.',
        )
