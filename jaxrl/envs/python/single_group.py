"""Python envs stepped one after the other, in the trainer's process or in a worker."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core.actions import rows_of
from jaxrl.core.calling import FAILURES
from jaxrl.core.spaces import Box
from jaxrl.envs.info import lookup, not_a_number, reported_cut
from jaxrl.envs.python import contract, pickling
from jaxrl.envs.python.autoreset import final_observation
from jaxrl.envs.python.contract import Contract
from jaxrl.envs.python.group import Group, StepArrays
from jaxrl.envs.python.layers import attribute, layers
from jaxrl.envs.python.recipe import Recipe
from jaxrl.envs.python.settings import reseed, write_params
from jaxrl.errors import ConfigError

_FLAGS = (bool, np.bool_)


class EnvGroup(Group):
    """Steps several Python envs in turn, and resets each one whose episode ends.

    Args:
        envs: The envs, with their wrappers.
        limit: The number of steps after which the group truncates an episode, or None.
        terms: What the envs must return.
        recipe: What the envs were built from. Without it they are never built again.
    """

    def __init__(
        self, envs: Sequence[Any], limit: int | None, terms: Contract, recipe: Recipe | None = None
    ) -> None:
        self._envs, self._limit, self._terms, self._recipe = list(envs), limit, terms, recipe
        self._steps = [0] * len(envs)
        self._obs = [
            np.zeros((len(envs), *leaf.space.shape), leaf.space.dtype) for leaf in terms.leaves
        ]
        path, space, *_ = terms.leaves[0]
        one_box = not path and isinstance(space, Box)
        self._plain = (space.shape, np.dtype(space.dtype)) if one_box else None
        self._mask = terms.mask
        self.last_info: dict[str, Any] = {}
        self._params: dict[str, np.ndarray] = {}
        self._apart, self._seeds = False, list[np.random.Generator]()

    @classmethod
    def build(cls, recipe: Recipe, terms: Contract, count: int) -> EnvGroup:
        """Build `count` new envs. If one fails, those before it are closed."""
        envs, limit = [], None
        with contextlib.ExitStack() as on_failure:
            for _ in range(count):
                env, limit = recipe.build()
                on_failure.callback(close, env)
                envs.append(env)
            if len({id(list(layers(env))[-1]) for env in envs}) < count:
                raise ConfigError.at(
                    "env.id", "the factory returned one env twice. Make a new one."
                )
            on_failure.pop_all()
        return cls(envs, limit, terms, recipe)

    def configure(self, params: dict[str, np.ndarray], apart: bool) -> None:
        self._params, self._apart = params, apart
        for index, env in enumerate(self._envs):
            write_params(env, rows_of(params, index))

    def reset(self, seeds: Sequence[int]) -> list[np.ndarray]:
        self._seeds = [np.random.default_rng([seed, 1]) for seed in seeds if self._apart]
        for index, seed in zip(range(len(self._envs)), seeds, strict=True):
            if self._recipe and self._recipe.seeded:
                close(self._envs[index])
                self._envs[index] = self._recipe.build(seed=int(seed))[0]
                write_params(self._envs[index], rows_of(self._params, index))
            self._restart(index, int(seed))
        return self._snapshot()

    def step(self, actions: Any, active: np.ndarray) -> StepArrays:
        count, terms = len(self._envs), self._terms
        actions = terms.cast(actions)
        if type(actions) is not np.ndarray:
            actions = [rows_of(actions, index) for index in range(count)]
        rewards = np.zeros(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        logged = [np.full(count, np.nan, np.float32) for _ in terms.log_info]
        ended = []
        for index in itertools.compress(range(count), active.tobytes()):
            rewards[index], terminal, cut = self._step(index, actions[index])
            if logged:
                self._log(logged, index)
            if terminal or cut:
                ended.append(index)
                flags = terminated if terminal or terms.time_limit_is_terminal else truncated
                flags[index] = True
        next_obs = self._snapshot()
        for index in ended:
            if self._seeds:
                reseed(self._envs[index], self._seeds[index])
            self._restart(index, None)
        obs = self._snapshot() if ended else next_obs
        return StepArrays(obs, next_obs, rewards, terminated, truncated, logged)

    def save(self) -> list[bytes] | None:
        saved = []
        for index, env in enumerate(self._envs):
            data = pickling.dumps((env, self._steps[index], [leaf[index] for leaf in self._obs]))
            if data is None:
                return None
            saved.append(data)
        return saved

    def restore(self, saved: Sequence[bytes]) -> bool:
        assert self._recipe is not None
        files = self._recipe.files()
        for index, data in zip(range(len(self._envs)), saved, strict=True):
            # An env with its own pickling hooks may reopen a file or port as it is loaded, so the
            # present env must release it first. A plain env opens nothing: it takes over what the
            # present one has claimed, and releases that when it is closed.
            reopens = not pickling.is_plain_data(self._envs[index])
            if reopens:
                close(self._envs[index])
            state = pickling.loads(data, files)
            if state is None:
                if reopens:
                    self._envs[index] = self._recipe.build()[0]
                return False
            self._envs[index], self._steps[index], obs = state
            for leaf, row in zip(self._obs, obs, strict=True):
                leaf[index] = row
        return True

    def close(self) -> None:
        while self._envs:
            close(self._envs.pop())

    def _step(self, index: int, action: Any) -> tuple[float, Any, Any]:
        result = self._envs[index].step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise contract.wrong_step(result) from None
        if not isinstance(info, dict):
            raise contract.wrong_step(result)
        if type(reward) is not float:
            reward = contract.scalar(reward, "reward")
        if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
            terminated = contract.scalar(terminated, "terminated")
            truncated = contract.scalar(truncated, "truncated")
        self._steps[index] = steps = self._steps[index] + 1
        truncated = truncated or (self._limit is not None and steps >= self._limit)
        self.last_info = info
        if terminated or truncated:
            if terminated and reported_cut(info):
                terminated, truncated = False, True
            obs = final_observation(self._envs[index], obs, info)
        self._store(index, obs, info, "step", terminated)
        if self._mask is not None and not (terminated or truncated):
            self._terms.check_mask(self._obs, index, "step")
        return reward, terminated, truncated

    def _restart(self, index: int, seed: int | None) -> None:
        obs, info = contract.reset(self._envs[index], seed)
        self._steps[index] = 0
        self._store(index, obs, info, "reset", False)
        if self._mask is not None:
            self._terms.check_mask(self._obs, index, "reset")

    def _store(self, index: int, obs: Any, info: Any, method: str, terminal: Any) -> None:
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._plain:
            self._obs[0][index] = obs
            return
        source = self._terms.mask_source
        if source in ("method", "info"):
            assert self._mask is not None
            mask = info.get("action_mask") if source == "info" else None
            if source == "method" and not terminal:  # it need not work on a finished game
                mask = attribute(self._envs[index], "action_masks")()
            everything = np.ones(self._terms.leaves[self._mask].space.shape, bool)
            obs = {"observation": obs, "action_mask": everything if mask is None else mask}
        for leaf, rows in zip(self._terms.leaves, self._obs, strict=True):
            rows[index] = contract.read(leaf, obs, method)

    def _log(self, logged: list[np.ndarray], index: int) -> None:
        for key, column in zip(self._terms.log_info, logged, strict=True):
            value = lookup(self.last_info, key)
            if value is None:
                continue
            number = contract.number(value)
            if number is None:
                raise not_a_number(key, contract.described(value))
            column[index] = number

    def _snapshot(self) -> list[np.ndarray]:
        return list(map(np.ndarray.copy, self._obs))


def close(env: Any) -> None:
    """Close an env if it can be closed, and ignore any error."""
    # This also runs after a failure, whose message matters more than one from close.
    with contextlib.suppress(*FAILURES):
        attribute(env, "close")()
