"""Replay reads each stream's own steps in a row, however unevenly the streams write."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.core.types import rollout_shapes
from jaxrl.learn.replay.buffer import Replay

STEPS, STREAMS, CAPACITY = 3, 3, 7
SHAPES = rollout_shapes(EnvSpec(Box(()), Discrete((2,), (0,))), STEPS, STREAMS, 0)
REPLAY = Replay(CAPACITY, STREAMS, Replay.of(SHAPES, CAPACITY).format, None, True, True)


@jax.jit
def written(ring, numbers, valid):
    rollout = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), SHAPES)
    ring, _ = REPLAY.write(ring, rollout._replace(obs=numbers, valid=valid))
    return ring, REPLAY.window(ring, jnp.arange(CAPACITY), -2, 5).steps


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, STEPS)] * STREAMS), min_size=1, max_size=8))
def test_a_window_is_the_held_part_of_one_streams_steps(lengths):
    ring, taken, history = REPLAY.init(), np.zeros(STREAMS), []
    for each in lengths:
        time = np.arange(STEPS)[:, None]
        numbers, valid = np.float32(100 * np.arange(1, STREAMS + 1) + taken + time), time < each
        ring, windows = written(ring, numbers, valid)
        history, taken = history + numbers[valid].tolist(), taken + each
        held = history[-CAPACITY:]
        for slot in range(len(held)):
            around = windows.obs[2, slot] + np.arange(-2, 3)
            found = np.where(windows.valid[:, slot], windows.obs[:, slot], 0)
            assert found.tolist() == np.where(np.isin(around, held), around, 0).tolist()
