"""Support for gymnax's older API, in which one `done` means termination or truncation."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from gymnax.wrappers.purerl import GymnaxWrapper

from jaxrl.envs.info import reported_cut
from jaxrl.envs.jax.params import one_step_longer


def done_includes_limit(env: Any) -> bool:
    """Return whether the env's `step_env` is `done` at the time limit too, as in the older API."""
    if getattr(env, "tells_limit_apart", False):
        return False
    if not hasattr(env, "is_truncated"):
        return hasattr(env, "step_env")
    return overrides(env, "is_terminal") and not overrides(env, "is_terminated")


def overrides(env: Any, method: str) -> bool:
    """Return whether the env replaces this method of gymnax's base class."""
    base = getattr(Environment, method)
    return getattr(getattr(env, method, None), "__func__", base) is not base


def innermost(env: Any) -> Any:
    """Return the env beneath gymnax wrappers, which keep it in `_env` or `env`."""
    own = getattr(env, "__dict__", {})
    inner = own.get("_env", own.get("env"))
    return innermost(inner) if hasattr(inner, "step") and hasattr(inner, "default_params") else env


def restore_discount(env: Any) -> None:
    """Let `discount` read `is_terminal`, as it did in the older API, if the env has only that."""
    if (
        done_includes_limit(env)
        and overrides(env, "is_terminal")
        and not overrides(env, "discount")
    ):
        vars(env)["discount"] = functools.partial(_discount, env.is_terminal)


def _discount(is_terminal: Any, state: Any, params: Any) -> jax.Array:
    return jnp.where(is_terminal(state, params), 0.0, 1.0)


class SixValues(GymnaxWrapper):
    """Gives an env or wrapper for the older API a `step` that returns the current six values.

    With `trust_final` false, the final observation is not taken from `info` or `step_env`. It is
    then still correct at a time limit, which is the only place where learning uses it.
    """

    tells_limit_apart = True

    def __init__(self, env: Any, trust_final: bool) -> None:
        super().__init__(env)
        self._trust_final = trust_final

    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        env = self._env
        params = env.default_params if params is None else params
        obs, new_state, reward, *flags, info = env.step(key, state, action, params)
        final, _, _, *later_flags, _ = env.step(key, state, action, one_step_longer(params))
        done = _any(flags)
        if "truncated" in info and not done_includes_limit(env):
            truncated = done & _any([info["truncated"]]) & ~_any([info.get("terminated", False)])
        else:
            truncated = done & (~_any(later_flags) | _any([reported_cut(info)]))
        if not self._trust_final or not ("final_observation" in info or has_parts(env)):
            final = jax.tree.map(functools.partial(jnp.where, done), final, obs)
        elif "final_observation" in info:
            final = info["final_observation"]
        else:  # the older base class steps with the first half of the key
            final = env.step_env(jax.random.split(key)[0], state, action, params)[0]
        terminated = done & ~truncated
        ends = {"terminated": terminated, "truncated": truncated, "final_observation": final}
        return obs, new_state, reward, terminated, truncated, {**info, **ends}


def _any(flags: list[Any]) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags, jnp.bool_(False))


def has_parts(env: Any) -> bool:
    """Return whether the env has a `step_env` of its own."""
    return getattr(type(env), "step_env", Environment.step_env) is not Environment.step_env
