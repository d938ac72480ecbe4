"""The `EnvPool` that training uses, whether its envs run in this process or in workers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.calling import FAILURES
from jaxrl.core.spaces import EnvSpec
from jaxrl.envs.protocol import EnvPool, StepOutcome
from jaxrl.envs.python.contract import as_env_error
from jaxrl.envs.python.group import Group


class Pool(EnvPool):
    """Gives a group's observations their dicts and tuples, and closes the group if an env fails."""

    def __init__(self, group: Group, spec: EnvSpec, log_info: Sequence[str]) -> None:
        self._group, self._log_info = group, log_info
        structure: Any = jax.tree.structure(spec.observation)
        plain = jax.tree_util.treedef_is_leaf(structure)
        self._nest = operator.itemgetter(0) if plain else structure.unflatten

    def waiting(self) -> np.ndarray | None:
        return self._group.waiting

    def configure(self, params: Mapping[str, np.ndarray], apart: bool = False) -> None:
        self._guard(self._group.configure, dict(params), apart)

    def reset(self, seeds: Sequence[int]) -> Any:
        return self._nest(self._guard(self._group.reset, [int(seed) for seed in seeds]))

    def step(self, actions: Any, active: np.ndarray) -> tuple[Any, StepOutcome]:
        obs, after, reward, terminated, truncated, logged = self._guard(
            self._group.step, actions, active
        )
        info = dict(zip(self._log_info, logged, strict=True)) if logged else {}
        return self._nest(obs), StepOutcome(self._nest(after), reward, terminated, truncated, info)

    def save(self) -> list[bytes] | None:
        return self._guard(self._group.save)

    def restore(self, saved: Sequence[bytes]) -> bool:
        return self._guard(self._group.restore, list(saved))

    def close(self) -> None:
        self._group.close()

    def _guard(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except FAILURES as error:
            self.close()
            raise as_env_error(error) from None
