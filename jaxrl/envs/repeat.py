"""`env.action_repeat`: one decision of the agent is several steps of the env.

The rewards of those steps are summed, and the repetition stops where the episode ends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.layered import Layered
from jaxrl.envs.protocol import Env, EnvPool, HostEnv, JaxEnv, Params, StepOutcome
from jaxrl.errors import ConfigError


def repeated(env: JaxEnv | HostEnv, times: int) -> JaxEnv | HostEnv:
    """Return an env of which each step is `times` steps of `env`."""
    if times == 1:
        return env
    if env.vector_size is not None:
        raise ConfigError.at(
            "env.action_repeat",
            "the envs of a vector env move together, so a repetition cannot "
            "stop where an episode ends. Repeat in the env itself, as Atari's frameskip does.",
        )
    return _RepeatedJax(env, times) if isinstance(env, JaxEnv) else _RepeatedHost(env, times)


class Repeated(Layered):
    """What the two kinds of env share. The limits of `inner` count its own steps."""

    def __init__(self, inner: Any, times: int) -> None:
        super().__init__(inner)
        self.times = times
        self.notes = (*inner.notes, f"Each env step repeats its action {times} times.")

    def time_limit(self, params: Mapping[str, float]) -> int | None:
        limit = self.inner.time_limit(params)
        return limit and -(-limit // self.times)

    def capped(self, steps: int) -> Env:
        return super().capped(steps * self.times)


def _joined(so_far: StepOutcome, new: StepOutcome, metrics: Sequence[str], xp: Any) -> StepOutcome:
    """Add a step to those before it. Terms of the reward are summed, and other info is replaced."""
    info = {
        name: so_far.info[name] + value
        if name in metrics and "reward" in name
        else xp.where(xp.isnan(value), so_far.info[name], value)
        for name, value in new.info.items()
    }
    return new._replace(reward=so_far.reward + new.reward, info=info)


class _RepeatedJax(Repeated, JaxEnv):
    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        return self.inner.reset(key, params)

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        @jax.jit  # traced once, for the shapes and for the loop
        def once(key: jax.Array, state: Any) -> tuple[Any, Any, StepOutcome]:
            return self.inner.step(key, state, action, params, fresh)

        def again(before: Any, key: jax.Array) -> tuple[Any, None]:
            obs, state, outcome = once(key, before[1])
            after = obs, state, _joined(before[2], outcome, self.metrics, jnp)
            ended = before[2].terminated | before[2].truncated
            return jax.tree.map(lambda a, b: jnp.where(ended, a, b), before, after), None

        obs, _, outcome = once.eval_shape(key, state)
        obs, outcome = jax.tree.map(jnp.zeros_like, (obs, outcome))
        return jax.lax.scan(again, (obs, state, outcome), jax.random.split(key, self.times))[0]


class _RepeatedHost(Repeated, HostEnv):
    def instance_bytes(self) -> int:
        return self.inner.instance_bytes()

    def open(self, count: int, members: int = 1) -> EnvPool:
        return _RepeatedPool(self.inner.open(count, members), self.times)


class _RepeatedPool(EnvPool):
    def __init__(self, pool: EnvPool, times: int) -> None:
        self._pool, self._times = pool, times

    def configure(self, params: Mapping[str, np.ndarray], apart: bool = False) -> None:
        self._pool.configure(params, apart)

    def reset(self, seeds: Sequence[int]) -> Any:
        return self._pool.reset(seeds)

    def step(self, actions: Any, active: np.ndarray) -> tuple[Any, StepOutcome]:
        def where_active(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(active.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        obs, outcome = self._pool.step(actions, active)
        for _ in range(self._times - 1):
            active = active & ~(outcome.terminated | outcome.truncated)
            if not active.any():
                break
            obs, new = self._pool.step(actions, active)
            outcome = jax.tree.map(where_active, _joined(outcome, new, (), np), outcome)
        return obs, outcome

    def save(self) -> list[bytes] | None:
        return self._pool.save()

    def restore(self, saved: Sequence[bytes]) -> bool:
        return self._pool.restore(saved)

    def close(self) -> None:
        self._pool.close()
