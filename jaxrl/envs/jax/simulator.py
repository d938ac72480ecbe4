"""The interface that an adapter for a library of JAX envs implements."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.spaces import SpaceTree
from jaxrl.envs import spaces
from jaxrl.envs.jax.params import replace
from jaxrl.errors import ConfigError

Drawn = dict[str, Any]  # the values that one env has drawn for its episode, by field name

CLOCKS = (".time", ".timestep", ".t")  # the step count in a state of gymnax, Craftax and Navix


@contextlib.contextmanager
def precise() -> Iterator[None]:
    """Trace matrix products in full float32, which physics needs. This also decorates functions.

    By default a GPU multiplies in TF32, and a TPU in bfloat16.
    """
    with jax.default_matmul_precision("highest"):
        yield


class SimulatorStep(NamedTuple):
    """The results of one step, in whatever dtypes the env returns."""

    obs: Any  # the true successor
    state: Any
    reward: Any
    terminated: Any
    truncated: Any  # may be set together with `terminated`, which then wins
    info: Mapping[str, Any]
    # An env that resets itself also gives the observation that belongs to `state`.
    restart_obs: Any = None
    metrics: Mapping[str, Any] = {}  # the part of `info` that is logged without being asked for


class Pose(NamedTuple):
    """Where the bodies of a MuJoCo model are."""

    model: Any  # a mujoco.MjModel
    qpos: Any
    mocap: tuple[Any, Any] | None  # the positions and quaternions of bodies that are placed freely


class Simulator(abc.ABC):
    """A JAX env as its library defines it. `params` is always the env's own parameter object."""

    params: Any = None
    draws_params: bool = True  # whether `env.randomize` can name fields of them
    limit_field: str | None = None  # the field of `params` that holds the time limit
    obeys_limit_field: bool = True  # False if the env's own rule may read that field otherwise
    limit: int | None = None  # the time limit of an env without such a field
    default_limit: int | None = None  # stands in for `env.max_episode_steps`
    may_repeat: bool = False  # a wrapper may take several of the env's own steps in one
    binary: bool = False  # every observed number is 0 or 1
    detaches: bool = False  # its library stops gradients at each step, which the user did not ask
    step_seconds: float | None = None  # the simulated time of one step
    notes: tuple[str, ...] = ()
    failures: Any = ()  # what has gone wrong inside a compiled program, as a list of errors

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        """Return the first observation and state."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        """Take one step. The caller resets an ended episode, unless `restart_obs` is given."""

    @abc.abstractmethod
    def action_space(self, params: Any) -> Any:
        """Return the action space, as a gymnax or Gymnasium space."""

    def observation_space(self, params: Any) -> SpaceTree:
        """Return the declared space in jaxrl's terms, or None to infer it from an observation."""
        return None

    def carried_over(self, last: Any, start: Any) -> Any:
        """Return the state `start` of a new episode, with what it keeps of the `last` one."""
        return start

    def draw(self, state: Any, params: Any) -> Any:
        """Return an image or a Matplotlib figure of `state`, or None if there is no way to draw."""
        return None

    def pose(self, state: Any) -> Pose | None:
        """Return `state` in MuJoCo's terms, or None if the env has no MuJoCo model."""
        return None

    def with_drawn(self, params: Any, drawn: Drawn) -> Any:
        """Return the `params` of an env that has drawn some values of its own."""
        return replace(params, **drawn)

    def randomizer(self, name: Any) -> Callable[[jax.Array], Drawn]:
        """Return what draws one env's values from a key, if `env.randomize` names a function."""
        raise ConfigError.at(
            "env.randomize",
            "true and functions are for Brax and Playground. Name fields of this "
            "env's params, like {gravity: {uniform: [5, 12]}}.",
        )


def inner_steps(simulator: Simulator, params: Any) -> int:
    """Count the steps that the env takes inside one step of its wrappers.

    This reads the step counter in the env's state, and costs a compilation.
    """
    action = spaces.action_space(simulator.action_space(params))

    def clocks(state: Any) -> list[jax.Array]:
        return [
            leaf
            for path, leaf in jax.tree.leaves_with_path(state)
            if jax.tree_util.keystr(path[-1:]) in CLOCKS and jnp.ndim(leaf) == 0
        ]

    @jax.jit
    def ticks(key: jax.Array) -> list[jax.Array]:
        _, state = simulator.reset(key, params)
        after = simulator.step(key, state, spaces.blank_action(action), params).state
        return [b - a for a, b in zip(clocks(state), clocks(after), strict=True)]

    return max([1, *(int(tick) for tick in ticks(jax.random.key(0)))])
