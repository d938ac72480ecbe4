"""An env of any sizes whose step draws random numbers and indexes by its action."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    cells: jax.Array
    forbidden: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 7
    size: float = 1.0  # of the observations


class Cells(environment.Environment):
    """An action replaces one cell with noise, and earns what was there. `choices` are the sizes of
    a discrete action's elements, or the number of a continuous one's."""

    def __init__(self, cells=3, choices=(2,), masked=False):
        self.cells, self.choices, self.masked = cells, choices, masked

    @property
    def default_params(self):
        return Params()

    def look(self, state, params):
        if not self.masked:
            return state.cells * params.size
        mask = jnp.arange(sum(self.choices)) != state.forbidden
        return {"cells": state.cells * params.size, "action_mask": mask}

    def reset_env(self, key, params):
        state = State(time=0, cells=jax.random.normal(key, (self.cells,)), forbidden=jnp.int32(0))
        return self.look(state, params), state

    def step_env(self, key, state, action, params):
        keys, total = jax.random.split(key, 3), jnp.sum(action)
        cell = (state.time if isinstance(self.choices, int) else total) % self.cells
        cells = state.cells.at[cell].set(jax.random.normal(keys[0]))
        after = State(state.time + 1, cells, jax.random.randint(keys[1], (), 0, 2))
        reward, ends = state.cells[cell] + 0.1 * total, jax.random.uniform(keys[2]) < 0.1
        return self.look(after, params), after, reward, ends, {"cell": cell}

    def action_space(self, params=None):
        if isinstance(self.choices, int):
            return spaces.Box(-1.0, 1.0, (self.choices,))
        return gymnasium.spaces.MultiDiscrete(self.choices)

    def observation_space(self, params):
        cells = spaces.Box(-np.inf, np.inf, (self.cells,))
        if not self.masked:
            return cells
        mask = gymnasium.spaces.MultiBinary(sum(self.choices))
        return spaces.Dict({"cells": cells, "action_mask": mask})


class Chaos(Cells):
    """The logistic map, in which one rounding grows to the size of the state within 40 steps."""

    @property
    def default_params(self):
        return Params(max_steps_in_episode=1000)

    def reset_env(self, key, params):
        cells = jax.random.uniform(key, (self.cells,), minval=0.1, maxval=0.9)
        return cells, State(time=0, cells=cells, forbidden=jnp.int32(0))

    def step_env(self, key, state, action, params):
        cells = (3.9 + 0.05 * jnp.sum(action)) * (state.cells - state.cells * state.cells)
        after = state.replace(time=state.time + 1, cells=cells)
        return cells * params.size, after, cells[0], cells[0] > 0.985, {}
