"""Checks before training that a JAX env returns what its API promises."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.actions import env_action
from jaxrl.core.calling import blame
from jaxrl.core.spaces import ACTION_MASK, box_size, choice_sizes, flat_action
from jaxrl.envs.info import keys_of, lookup, not_a_number, unknown_key
from jaxrl.envs.jax.simulator import SimulatorStep
from jaxrl.envs.protocol import Params
from jaxrl.errors import ConfigError

if TYPE_CHECKING:
    from jaxrl.envs.jax.simulated import SimulatedEnv

_TRIAL_STEPS = 4


class StaleFinalObservation(ConfigError):
    """A wrapper changes the observation, but not the final observation in `info`."""

    def __init__(self) -> None:
        super().__init__(
            'env.wrappers: step changes the observation but not info["final_observation"], so '
            "the agent would learn from a successor that it never sees. Make the same change to "
            "both, as gymnax's FlattenObservationWrapper does."
        )


def check_state(before: Any, after: Any) -> None:
    """Check that a step keeps the fields and shapes of the state that `reset` returned."""
    structures = {jax.tree.structure(before), jax.tree.structure(after)}
    if len(structures) > 1 or _differ(before, after):
        raise ConfigError.at(
            "env.id",
            "step must return a state with the fields and shapes of the one from reset, "
            f"but {_differ(before, after) or 'their containers differ'}.",
        )


def check_shapes(first: Any, step: SimulatorStep, log_info: Sequence[str]) -> None:
    """Check the shapes of the first observation and of a step's results. Nothing is run."""
    observed = step.obs if step.restart_obs is None else step.restart_obs
    if difference := _differ(first, observed):
        raise ConfigError.at(
            "env.id", f"reset and step must return observations of one shape, but {difference}."
        )
    if _differ(first, step.obs):
        raise StaleFinalObservation
    for name in ("reward", "terminated", "truncated"):
        value = getattr(step, name)
        if getattr(value, "size", None) != 1:
            raise ConfigError.at(
                "env.id", f"step returned a {name} {_described(value)}. Return one scalar."
            )
    for key in log_info:
        value = lookup(step.info, key)
        if value is None:
            raise unknown_key(key, keys_of(step.info))
        if getattr(value, "size", None) != 1:
            raise not_a_number(key, _described(value))


def check_values(env: SimulatedEnv, params: Params | None = None) -> None:
    """Run a few steps, and check their observations, rewards and action masks.

    This costs a compilation, so it is done only for code that the user wrote. It also sets
    `env.peaks` and `env.calls_python`.
    """
    with blame("env.id", "running the env"):
        if env.trial is None:  # compiled once, for any values of the traced params
            lowered = jax.jit(functools.partial(_trial, env)).lower(env.bind.example())
            env.trial, env.calls_python = lowered.compile(), "callback" in lowered.as_text()
            env.has_trial = True
        first, (steps, stale) = jax.device_get(env.trial(params or env.bind.example()))
    env.raise_failure()
    results = {
        "reset returned an observation": first,
        "step returned an observation": jax.tree.map(lambda leaf: leaf[0], steps.next_obs),
        "step returned a reward": steps.reward[0],
    }
    for what, value in results.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
            raise ConfigError.at("env.id", f"{what} with NaN or infinity. Return finite numbers.")
    if env.spec.masked and not all(part.any() for part in _mask_parts(env, first)):
        raise ConfigError.at(
            "env.id",
            "reset returned an action mask that allows nothing. Allow at least one action.",
        )
    if stale.any():
        raise StaleFinalObservation
    env.peaks = tuple(
        max(float(np.abs(np.float32(x)).max(initial=0)) for x in pair)
        for pair in zip(jax.tree.leaves(first), jax.tree.leaves(steps.next_obs), strict=True)
    )


def _trial(env: SimulatedEnv, params: Params) -> Any:
    """Return the first observation, a few outcomes, and where the final observation was stale."""
    key = jax.random.key(0)
    fresh = env.reset(key, params)

    def advance(carry: Any, _: None) -> tuple[Any, Any]:
        obs, state = carry
        action = env_action(env.spec.action, _some_action(env, obs), env.action_bounds(params))
        obs, state, outcome = env.step(key, state, action, params, fresh)
        same = jax.tree.map(lambda a, b: jnp.allclose(a, b, equal_nan=True), obs, outcome.next_obs)
        excused = outcome.terminated | outcome.truncated | jnp.stack(jax.tree.leaves(same)).all()
        return (obs, state), (outcome, ~excused)

    return fresh[0], jax.lax.scan(advance, fresh, length=_TRIAL_STEPS)[1]


def _some_action(env: SimulatedEnv, obs: Any) -> jax.Array:
    space = env.spec.action
    choices = [0] * len(choice_sizes(space))
    if env.spec.masked:
        choices = [part.argmax() for part in _mask_parts(env, obs)]
    return jnp.array([*choices, *[0.5] * box_size(space)], flat_action(space).dtype)


def _mask_parts(env: SimulatedEnv, obs: Any) -> list[Any]:
    sizes = choice_sizes(env.spec.action)
    return [obs[ACTION_MASK][e - n : e] for n, e in zip(sizes, np.cumsum(sizes), strict=True)]


def _described(value: Any) -> str:
    return f"of shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def _differ(from_reset: Any, from_step: Any) -> str:
    """Describe the first difference in fields or shapes. Return "" if there is none."""
    before, after = (
        {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (from_reset, from_step)
    )
    for path in {**before, **after}:
        if before.get(path) != after.get(path):
            return (
                f"{path or 'the shape'} is {before.get(path, 'absent')} from reset and "
                f"{after.get(path, 'absent')} from step"
            )
    return ""
