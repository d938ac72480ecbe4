"""Recorded steps on the device, and drawing windows from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.control import scan, select
from jaxrl.core.types import AnyArray, Rollout, Weights
from jaxrl.learn.actor import Actor


class Demonstrations(NamedTuple):
    """`D` steps, episode after episode. They are an argument of the program, shared by all members.

    The last four fields are None unless the steps are to be replayed.
    """

    obs: Any  # [D, ...]
    action: AnyArray  # [D, A] in the agent's own terms
    age: AnyArray  # [D] the steps before this one in its episode
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    next_obs: Any = None

    def starts(self, key: Array, count: int) -> Array:
        """Draw the first steps of `count` windows, uniformly and with replacement."""
        return jax.random.randint(key, (count,), 0, len(self.age))

    def window(self, starts: Array, length: int) -> Rollout:
        """Return `length` steps from each start, `[L, B, ...]`, without their carries.

        As in replay, a window may run on into the next episode.
        """
        index = starts + jnp.arange(length)[:, None]
        own = jax.tree.map(lambda x: x.at[index].get(mode="clip"), self)
        no_carry: Any = None
        flags = own.terminated, own.truncated
        valid = index < len(self.age)
        return Rollout(
            own.obs, own.age == 0, no_carry, own.action, own.reward, *flags, own.next_obs, valid
        )

    def carry(self, actor: Actor, weights: Weights, starts: Array, length: int) -> Array:
        """Return the carry `[B, C]` that these weights have at `starts`.

        None was recorded, so the core runs from the start of each episode, `length` steps at a
        time.
        """
        carry = jnp.zeros((len(starts), actor.carry_size))
        if not actor.carry_size:
            return carry
        rounds = -(-self.age[starts] // length)

        def lead_up(carry: Array, inputs: tuple[Array, None]) -> tuple[Array, None]:
            left = rounds - inputs[0]
            index = (starts - left * length + jnp.arange(length)[:, None]).clip(0)
            obs, age = jax.tree.map(lambda x: x.at[index].get(mode="clip"), (self.obs, self.age))
            return select(left > 0, actor.unroll(weights, obs, age == 0, carry)[1][-1], carry), None

        most = -(-len(self.age) // length)
        return scan(lead_up, carry, None, most, lambda _, done: done < rounds.max())[0]
