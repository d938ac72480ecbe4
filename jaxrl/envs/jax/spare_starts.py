"""Fresh start states for physics simulators, without paying for a reset at every step.

Under vmap, a reset that only some envs need is computed for all of them, and a reset can cost as
much as hundreds of steps. So each env keeps the start of its next episode in reserve. The reserves
are refilled together, and only when an episode ends in an env that has used its own. The starts of
an env come from a chain of its own keys, so they do not depend on when that happens.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.control import for_any_member, select
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import SimulatorStep
from jaxrl.envs.protocol import Params, StepOutcome


class Spare(NamedTuple):
    """The start of an env's next episode."""

    key: jax.Array  # from which it is made
    made: jax.Array  # bool: whether `start` holds it yet
    start: Any  # a result of `SimulatedEnv.reset`
    params: Params  # with which it is made: those at the start of the present episode


class SpareStartEnv(SimulatedEnv):
    """A `SimulatedEnv` whose state has a third part, its `Spare`. It makes no use of `fresh`."""

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        key, spare_key = jax.random.split(key)
        obs, state = start = super().reset(key, params)
        return obs, (*state, Spare(spare_key, jnp.zeros((), bool), start, self._own(params)))

    def restart(
        self, step: SimulatorStep, before: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        key, made, start, then = before[2]
        start_key, later_key = jax.random.split(key)
        done = self.ends(step, before)
        refill = for_any_member(done & ~made)
        # An env that has its start already gets the same one again.
        start = jax.lax.cond(
            refill, lambda: SimulatedEnv.reset(self, start_key, then), lambda: start
        )
        obs, state, outcome = super().restart(step, before, params, start)
        then = select(done, self._own(params), then)
        spare = Spare(jax.lax.select(done, later_key, key), (made | refill) & ~done, start, then)
        return obs, (*state, spare), outcome

    def _own(self, params: Params) -> Params:
        return {name: jnp.float32(params[name]) for name in self.traced_params}
