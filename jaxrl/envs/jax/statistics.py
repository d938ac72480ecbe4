"""Finding wrappers of a JAX env that scale by running statistics, which a saved policy would lack.

`host/statistics.py` does the same for Python envs.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs import spaces
from jaxrl.envs.jax.dataflow import Dataflow, by_path, replaced
from jaxrl.envs.jax.simulator import Simulator
from jaxrl.errors import ConfigError

# By the name of what is scaled in the results of a step.
FAULTS = {
    "obs": (
        "{culprit} scales observations by running statistics. Each copy of the env would "
        "keep its own, and evaluation and a saved policy would lack them. Remove that, and set "
        "agent.normalize_observations to true."
    ),
    "reward": (
        "{culprit} scales rewards by running statistics, so returns would be logged and "
        "compared in a unit that keeps changing. Remove that, and set agent.normalize_rewards "
        "(PPO) or agent.reward_scale."
    ),
}
SPREAD = re.compile(r"var|std|sigma|m2|scale|norm", re.IGNORECASE)  # in the name of a statistic
LARGE = (1e8, 1e12)  # two values to give a statistic, to see whether it divides a result
_STEPS = 4


def shrinks(before: Any, after: Any) -> bool:
    """Return whether some number is far smaller in `after`, as a quotient is, and yet not 0."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    sizes = [[np.abs(np.asarray(x, float)) for x in pair] for pair in pairs]
    return any(((new > 0) & (new < old / 30)).any() for old, new in sizes)


def jax_faults(
    simulator: Simulator, params: Any, bare_state: Any, key: str
) -> Iterator[ConfigError]:
    """Yield a message for each result that a wrapper divides by a number that steps update.

    Args:
        simulator: The env with its wrappers.
        params: The env's own params.
        bare_state: The shapes of its state without the wrappers.
        key: The config key that names the wrappers.
    """
    flow, inner = Dataflow(simulator, params), tuple(by_path(bare_state))
    suspects = {
        result: [
            path
            for path in flow.sources(operator.attrgetter(result))
            if jnp.issubdtype(flow.leaves[path].dtype, jnp.floating) and not path.endswith(inner)
        ]
        for result in FAULTS
    }
    if not any(suspects.values()):
        return
    action = spaces.blank_action(spaces.action_space(simulator.action_space(params)))
    rng = jax.random.key(0)
    step = jax.jit(lambda state: simulator.step(rng, state, action, params))
    states = [jax.jit(lambda: simulator.reset(rng, params)[1])()]
    for _ in range(_STEPS):
        states.append(step(states[-1]).state)
    history = [by_path(state) for state in states]

    def divides(path: str, result: str) -> bool:
        changes = np.diff([np.asarray(each[path], float) for each in history], axis=0)
        named = bool(SPREAD.search(re.findall(r"\w+", path)[-1]))
        if not (changes.any() if named else np.abs(changes - changes.round()).max() > 1e-3):
            return False  # it is fixed, or only counts
        forged = (replaced(states[-1], {path: jnp.full_like(history[-1][path], x)}) for x in LARGE)
        before, after = (getattr(step(state), result) for state in forged)
        # A sparse reward shows nothing, so there the name has to do.
        return shrinks(before, after) or (named and result == "reward" and not before)

    for result, paths in suspects.items():
        if path := next((path for path in paths if divides(path, result)), None):
            yield ConfigError.at(
                key, FAULTS[result].format(culprit=f"the wrapper that keeps state{path}")
            )
