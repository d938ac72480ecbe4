"""A JAX env that is known by what an earlier start found out, and is built only if it is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxrl.envs.protocol import Env, JaxEnv, Params, StepOutcome
from jaxrl.kept.shelf import Shelf


class EnvFacts(NamedTuple):
    """All that planning reads of an env, as plain data."""

    attributes: dict[str, Any]  # those that `Env` declares
    bounds: tuple[Any, Any] | None  # of its actions, with the first values of its params
    limit_params: tuple[str, ...]  # the traced params on which its time limit depends

    @classmethod
    def of(cls, env: Env, params: Mapping[str, float]) -> EnvFacts:
        """`params` are the first values of the env's traced params."""
        short, limit = dict.fromkeys(params, 1.0), env.time_limit
        varies = tuple(name for name in params if limit({**short, name: 1e6}) != limit(short))
        attributes = {name: getattr(env, name) for name in Env.__annotations__}
        return cls(attributes, jax.device_get(env.action_bounds(params)), varies)


class KnownEnv(JaxEnv):
    """Answers from `facts` where it can, and otherwise asks the env that `build` makes."""

    def __init__(self, facts: EnvFacts, build: Callable[[], JaxEnv], shelf: Shelf) -> None:
        vars(self).update(facts.attributes)
        self._facts, self._build, self._shelf = facts, build, shelf

    @functools.cached_property
    def real(self) -> JaxEnv:
        with jax.core.eval_context():  # its arrays must be real, even if a trace asks first
            return self._build()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as that of the kernels' check, gets the env itself."""
        return next, (iter([self.real]),)

    def time_limit(self, params: Mapping[str, float]) -> int | None:
        name = "time limit", *(float(params[name]) for name in self._facts.limit_params)
        return self._shelf.value(name, lambda: self.real.time_limit(params))

    def capped(self, steps: int) -> Env:
        def build() -> Any:
            return self.real.capped(steps)

        return KnownEnv(self._facts, build, self._shelf.within("capped", steps))

    def action_bounds(self, params: Params) -> tuple[Any, Any] | None:
        return self.real.action_bounds(params) if self.bounds_vary else self._facts.bounds

    def raise_failure(self) -> None:
        if self.calls_python:
            self.real.raise_failure()

    def check(self, params: Mapping[str, float]) -> None:
        if self.has_trial:
            self.real.check(params)

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        return self.real.reset(key, params)

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        return self.real.step(key, state, action, params, fresh)
