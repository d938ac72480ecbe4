"""What one member is made of. A population has the same trees with a leading `P` axis."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.counters import Counts
from jaxrl.core.schedules import ScheduleTable
from jaxrl.core.types import Learner, Observation, Weights
from jaxrl.learn.teams.versus import Past

RECENT_EPISODES = 100
_SPREAD = 0x9E3779B9  # odd and large, so that seeds with close high words share no iteration
KEYS = "threefry2x32"  # whatever JAX's default is


class StopConditions(NamedTuple):
    """The stop conditions that the device checks. One that is not set cannot be reached."""

    iterations: Any
    env_steps: Any  # two words
    episodes: Any  # two words
    mean_return: Any


class HParams(NamedTuple):
    """Every number in which members of one compiled program may differ."""

    seed: Any
    table: ScheduleTable
    limits: StopConditions
    teacher: Any = None  # the numbers of its teacher's policy


class EnvStates(NamedTuple):
    """Where each env stands, `[N, ...]`."""

    obs: Observation
    state: Any  # None for Python envs, which keep their own
    first: Array
    carry: Array
    episode_return: Array  # raw, so far
    episode_length: Array
    players: Any = None  # in a game, a `streams.PlayerStates`


class Evolution(NamedTuple):
    """A member's part in population-based training."""

    position: Array  # [keys] where each searched setting lies in its range, from 0 to 1
    fitness: Array  # [total, count] of returns since the last selection
    parent: Array  # whom the last selection copied, or -1


class Standing(NamedTuple):
    """Where a member stands in its curriculum."""

    level: Array
    score: Array  # [total, count] of the curriculum's metric since the last check


class Start(NamedTuple):
    """The weights that a member takes over from another run."""

    weights: Weights
    loaded: Array  # [W] bool; the others are drawn at random


class State(NamedTuple):
    """All that changes as one member trains. A population's has a first axis `P` on each leaf."""

    iteration: Array  # completed
    counts: Counts
    learner: Learner
    memory: Any
    envs: EnvStates
    recent: Array  # [RECENT_EPISODES, 2] returns as [total, count] per iteration, newest first
    window: Array  # [metrics, 2] as [total, count], since the last log point; or `status.written`
    settings: Array  # [S] as the last iteration used them
    fault: Array  # a Fault
    evolution: Evolution | None
    standing: Standing | None = None
    past: Past | None = None


class Fault(enum.IntEnum):
    """What was not finite, or not allowed."""

    NONE = 0
    OBSERVATION = 1
    REWARD = 2
    LOSS = 3
    TEACHER = 4


class KeyPurpose(enum.IntEnum):
    """What a random key is for. Each purpose gets a stream of its own."""

    ACTIONS = 0
    STEPS = 1
    RESETS = 2
    LEARNING = 3
    WEIGHTS = 4
    FIRST_RESET = 5
    EVALUATION = 6
    SELECTION = 7
    SEARCH = 8
    PRETRAINING = 9
    HELD_NOISE = 10


def keys_for(seed: Any, iteration: Any, *purposes: KeyPurpose, shard: Any = 0) -> Array:
    """A key for each purpose in one iteration.

    All randomness comes from here, so that none depends on logging, chunks or other members.
    `seed` is a number, or the high and the low word of one.
    """
    if jnp.ndim(seed):
        seed, iteration = seed[1], jnp.uint32(iteration) + seed[0] * jnp.uint32(_SPREAD)
    words = jnp.stack([jnp.uint32(seed), jnp.uint32(iteration)])
    key = jax.random.wrap_key_data(words, impl=KEYS)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.array(purposes) + 16 * shard)
