"""The contract between learning and the code that collects experience for it.

Axis letters: `P` members, `T` time, `N` streams of experience (one for each env), `L` sequence
length, `B` sequences in a minibatch, `A` action elements, `C` the carry's size (0 without a core),
`W` weights, `S` settings, `K` iterations in a block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrl.core.spaces import EnvSpec, flat_action

LOSSES = "losses"  # the Flax collection in which a module sows what is to be added to the loss

AnyArray = Any  # of NumPy or of JAX, for code that runs on the host and under a trace alike
Observation = Any  # an array, or dicts and tuples of arrays, as in `EnvSpec.observation`
Settings = dict[str, Array]  # this iteration's traced numbers, as float32 scalars
Outputs = dict[str, Array]  # a network's heads, each [..., K]
# (obs, first, carry) to the outputs and the next carry. `first` has the leading axes of all.
Forward = Callable[[Observation, Array, Array], tuple[Outputs, Array]]


class Moments(NamedTuple):
    samples: Array  # [], or one count for each element in a run that may have padded them
    mean: Array
    variance: Array


class Weights(NamedTuple):
    """A policy's parameters, with the statistics by which it normalises."""

    flat: Array  # [W] the parameters of all the agent's networks
    observations: dict[str, Moments]  # by observation leaf; empty unless normalised
    returns: Moments | None  # of the discounted return, if rewards are normalised


class Learner(NamedTuple):
    weights: Weights
    optimizer: Any
    extra: Any = None  # what else the agent keeps, such as a target network
    state: dict[str, Array] | None = None  # the agent's own running state


class Advice(NamedTuple):
    """What a teacher would do at each step, `[T, N, ...]`."""

    action: Array  # [T, N, A] in the agent's own terms
    taken: Array  # bool: the env was given this action


class Rollout(NamedTuple):
    """One iteration's experience, `[T, N, ...]`. Each env's valid steps come first."""

    obs: Observation  # raw
    first: Array  # bool: `obs` starts an episode
    carry: Array  # [T, N, C] before the step, and before the reset that `first` causes
    action: Array  # [T, N, A] as the agent chose it: from 0, or not yet clipped
    reward: Array  # raw
    terminated: Array
    truncated: Array
    next_obs: Observation  # the true successor
    valid: Array
    advice: Advice | None = None

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class Minibatch(NamedTuple):
    """What reaches the network in one gradient step, `[L, B, ...]`."""

    obs: Any
    """The raw observations."""
    first: Array
    """True at the first step of an episode."""
    carry: Array
    """The recurrent state at the start of each window, `[B, C]`."""
    valid: Array
    """False for padding."""
    env_index: Array
    """Which of the member's envs took the step. It is -1 for a demonstration."""
    time_index: Array
    """The step within this iteration's rollout. It is negative in an earlier iteration."""


class Report(NamedTuple):
    """What one iteration has learnt from."""

    gradient_steps: Array
    samples_trained: Array
    target_updates: Array
    metrics: dict[str, Array]  # [total, count] for each of the agent's `metrics`
    minibatches: Minibatch | None = None  # [epochs, minibatches, L, B, ...], if recorded


def rollout_shapes(spec: EnvSpec, steps: int, streams: int, carry_size: int) -> Rollout:
    """Return the shapes and dtypes of a rollout."""

    def array(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((steps, streams, *shape), np.dtype(dtype))

    obs = jax.tree.map(lambda space: array(space.dtype, *space.shape), spec.observation)
    flat = flat_action(spec.action)
    action = array(flat.dtype, flat.size)
    flag, carry = array(bool), array("float32", carry_size)
    return Rollout(obs, flag, carry, action, array("float32"), flag, flag, obs, flag)
