"""The values of a rollout's steps and of their true successors, for the epochs regime."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import returns
from jaxrl.core.control import scan
from jaxrl.core.types import Outputs, Rollout, Weights
from jaxrl.learn.actor import Actor

_FULL_BATCH = 64  # envs that keep a CPU busy; more rows at once only fall out of its cache
_FULL_STEP = 2**17  # elements of observations that do the same, as a few images have


class Values(NamedTuple):
    outputs: Outputs
    value: Array
    next_value: Array  # meaningless after a termination


def has_own_successor(rollout: Rollout) -> Array:
    """Mark the steps `[T, N]` whose successor has a value, and is not the next observation."""
    last = ~jnp.pad(rollout.valid[1:], ((0, 1), (0, 0)))
    return rollout.valid & ~rollout.terminated & (rollout.truncated | last)


def rollout_values(actor: Actor, weights: Weights, rollout: Rollout) -> Values:
    """Compute a rollout's values in one batched pass, and not in one per step while acting.

    A successor is the next step's observation, except at a time limit and at the rollout's end.
    Those few are valued apart, one per env at a time, with their own episode's carry.
    """
    forward, (steps, envs) = actor.bind(weights), rollout.valid.shape
    inputs = (rollout.obs, rollout.first, rollout.carry)
    elements = sum(x.size for x in jax.tree.leaves(rollout.obs)) // steps
    if jax.default_backend() == "cpu" and (envs >= _FULL_BATCH or elements >= _FULL_STEP):
        outputs, carries = jax.lax.map(lambda step: forward(*step), inputs)
    else:
        outputs, carries = forward(*inputs)
    value = actor.value(outputs, rollout.obs)

    def value_one_each(loop: tuple[Array, Array], _: object) -> tuple[tuple[Array, Array], None]:
        next_value, pending = loop
        time = pending.argmax(0)
        obs, carry = jax.tree.map(lambda x: x[time, jnp.arange(envs)], (rollout.next_obs, carries))
        found = actor.value(forward(obs, jnp.zeros(envs, bool), carry)[0], obs)
        here = pending & (jnp.arange(steps)[:, None] == time)
        return (jnp.where(here, found, next_value), pending & ~here), None

    start = (jnp.roll(value, -1, 0), has_own_successor(rollout))
    (next_value, _), _ = scan(value_one_each, start, None, steps, lambda loop, _: loop[1].any())
    return Values(outputs, value, next_value)


class Valuation(NamedTuple):
    """The two parts of making targets, which kernels may replace."""

    values: Callable[[Actor, Weights, Rollout], Values] = rollout_values
    recurrence: returns.Recurrence = returns.recurrence
