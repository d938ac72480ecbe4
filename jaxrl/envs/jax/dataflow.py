"""Which parts of a JAX env's state the results of a step are computed from. Nothing is run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.envs import spaces
from jaxrl.envs.jax.simulator import Simulator, SimulatorStep


def by_path(state: Any) -> dict[str, Any]:
    """Return the leaves of a state by their paths, such as `.env_state.time`."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def replaced(state: Any, new: dict[str, Any]) -> Any:
    """Return `state` with other leaves at some paths."""
    return jax.tree.map_with_path(lambda path, x: new.get(jax.tree_util.keystr(path), x), state)


class Dataflow:
    """One traced step of a simulator.

    Attributes:
        leaves: The shape and dtype of each leaf of the state, by its path.
    """

    def __init__(self, simulator: Simulator, params: Any) -> None:
        key = jax.eval_shape(jax.random.key, 0)
        action = spaces.blank_action(spaces.action_space(simulator.action_space(params)))

        def step(state: Any, key: jax.Array) -> SimulatorStep:
            return simulator.step(key, state, action, params)._replace(info={}, metrics={})

        state = jax.eval_shape(lambda key: simulator.reset(key, params)[1], key)
        traced, results = jax.make_jaxpr(step, return_shape=True)(state, key)
        self.leaves, self._jaxpr = by_path(state), traced.jaxpr
        self._numbers = jax.tree.unflatten(
            jax.tree.structure(results), range(len(traced.out_avals))
        )

    def sources(self, pick: Callable[[SimulatorStep], Any]) -> list[str]:
        """List the paths of the state that reach what `pick` takes from a step's results."""
        wanted = set(jax.tree.leaves(pick(self._numbers)))
        used = dce_jaxpr(self._jaxpr, [i in wanted for i in range(len(self._jaxpr.outvars))])[1]
        return [path for path, read in zip(self.leaves, used, strict=False) if read]
