"""The base of an env that changes one thing about another, for JAX and Python envs alike."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self

from jaxrl.envs.protocol import Env, Params


class Layered(Env):
    """An env that is its `inner` env in all that a subclass does not replace."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        for name in Env.__annotations__:
            setattr(self, name, getattr(inner, name))

    def around(self, inner: Env) -> Self:
        """Return this env with another inner one, which has the same spaces."""
        env = copy.copy(self)
        env.inner, env.traced_params = inner, inner.traced_params
        return env

    def time_limit(self, params: Mapping[str, float]) -> int | None:
        return self.inner.time_limit(params)

    def capped(self, steps: int) -> Env:
        return self.around(self.inner.capped(steps))

    def with_every_param(self) -> tuple[Env, dict[str, float]]:
        inner, values = self.inner.with_every_param()
        return self.around(inner), values

    def action_bounds(self, params: Params) -> tuple[Any, Any] | None:
        return self.inner.action_bounds(params)

    def raise_failure(self) -> None:
        self.inner.raise_failure()

    def check(self, params: Mapping[str, float]) -> None:
        self.inner.check(params)
