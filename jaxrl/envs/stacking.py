"""`env.frame_stack`: any env, observing its latest frames along a new first axis, oldest first.

An episode starts with copies of its first frame, as in Gymnasium's `FrameStackObservation`, so no
stack mixes two episodes. An action mask is not stacked.
"""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.spaces import Discrete, EnvSpec, Space
from jaxrl.envs.layered import Layered
from jaxrl.envs.protocol import Env, EnvPool, HostEnv, JaxEnv, Params, StepOutcome


def with_frame_stack(env: JaxEnv | HostEnv, count: int) -> JaxEnv | HostEnv:
    """Return an env that observes the latest `count` frames of this one."""
    if count == 1:
        return env
    return _StackedJax(env, count) if isinstance(env, JaxEnv) else _StackedHost(env, count)


def _stacked_space(count: int, space: Space) -> Space:
    if isinstance(space, Discrete):
        space = dataclasses.replace(space, sizes=space.sizes * count, starts=space.starts * count)
    return dataclasses.replace(space, shape=(count, *space.shape))


class _Stacks:
    """Makes stacks with NumPy or `jax.numpy`, along the `axis` that follows any axis of envs."""

    def __init__(self, spec: EnvSpec, xp: Any, axis: int) -> None:
        self._stacked, self._count, self._xp = spec.stacked, spec.frame_stack, xp
        self._axis, self._envs = axis, (slice(None),) * axis

    def _each(self, function: Callable[..., Any], *trees: Any) -> Any:
        def entry(stacked: bool, *leaves: Any) -> Any:
            return function(*leaves) if stacked else leaves[-1]

        return jax.tree.map(entry, self._stacked, *trees)

    def start(self, frame: Any) -> Any:
        """The stack at the start of an episode."""
        return self._each(lambda x: self._xp.stack([x] * self._count, self._axis), frame)

    def push(self, stack: Any, frame: Any) -> Any:
        """The stack one step later."""

        def pushed(old: Any, new: Any) -> Any:
            return self._xp.concatenate([old[*self._envs, 1:], new[*self._envs, None]], self._axis)

        return self._each(pushed, stack, frame)

    def newest(self, stack: Any) -> Any:
        """A stack's last frame."""
        return self._each(lambda x: x[*self._envs, -1], stack)


class Stacked(Layered):
    """What the two kinds of env share."""

    def __init__(self, inner: Env, count: int) -> None:
        super().__init__(inner)
        spec = dataclasses.replace(inner.spec, frame_stack=count)
        observation = jax.tree.map(
            lambda stacked, space: _stacked_space(count, space) if stacked else space,
            spec.stacked,
            spec.observation,
        )
        self.spec = dataclasses.replace(spec, observation=observation)

    def on_frames(self, act: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Make a function of stacks take the inner env's frames, in turn, for one episode."""
        stacks, stack = _Stacks(self.spec, np, 0), None

        def call(frame: Any) -> Any:
            nonlocal stack
            frame = jax.tree.map(np.asarray, frame)
            stack = stacks.start(frame) if stack is None else stacks.push(stack, frame)
            return act(stack)

        return call


class _StackedJax(Stacked, JaxEnv):
    """A JAX env with stacked frames. Its state is the inner env's state and the stack."""

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        frame, state = self.inner.reset(key, params)
        stack = _Stacks(self.spec, jnp, 0).start(frame)
        return stack, (state, stack)

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        stacks = _Stacks(self.spec, jnp, 0)
        start = stacks.newest(fresh[0]), fresh[1][0]
        frame, inner, outcome = self.inner.step(key, state[0], action, params, start)
        after, done = (
            stacks.push(state[1], outcome.next_obs),
            outcome.terminated | outcome.truncated,
        )
        stack = jax.tree.map(lambda a, b: jnp.where(done, a, b), stacks.start(frame), after)
        return stack, (inner, stack), outcome._replace(next_obs=after)


class _StackedHost(Stacked, HostEnv):
    """A Python env whose frames are stacked in the trainer, so that workers send single ones."""

    def instance_bytes(self) -> int:
        return self.inner.instance_bytes() + sum(
            x.nbytes for x in jax.tree.leaves(self.spec.zeros())
        )

    def open(self, count: int, members: int = 1) -> EnvPool:
        return _StackedPool(self.inner.open(count, members), self.spec, count)


class _StackedPool(EnvPool):
    """It never writes to an array that it has returned."""

    def __init__(self, pool: EnvPool, spec: EnvSpec, count: int) -> None:
        self._pool, self._stacks, self._stack = pool, _Stacks(spec, np, 1), spec.zeros(count)

    def configure(self, params: Mapping[str, np.ndarray], apart: bool = False) -> None:
        self._pool.configure(params, apart)

    def reset(self, seeds: Sequence[int]) -> Any:
        self._stack = self._stacks.start(self._pool.reset(seeds))
        return self._stack

    def step(self, actions: Any, active: np.ndarray) -> tuple[Any, StepOutcome]:
        waiting = self.waiting()
        frame, outcome = self._pool.step(actions, active)
        after = self._stacks.push(self._stack, outcome.next_obs)
        after = _with_rows(after, ~active, self._stack, lambda rows: rows)
        done = outcome.terminated | outcome.truncated
        if waiting is not None:
            done |= waiting & active
        self._stack = _with_rows(after, done, frame, self._stacks.start)
        return self._stack, outcome._replace(next_obs=after)

    def waiting(self) -> np.ndarray | None:
        return self._pool.waiting()

    def save(self) -> list[bytes] | None:
        """Each env's stack, followed by its own state."""
        saved, leaves = self._pool.save(), jax.tree.leaves(self._stack)
        return saved and [
            b"".join([*(x[i].tobytes() for x in leaves), own]) for i, own in enumerate(saved)
        ]

    def restore(self, saved: Sequence[bytes]) -> bool:
        files = list(map(io.BytesIO, saved))

        def read(like: np.ndarray) -> np.ndarray:
            data = b"".join(file.read(like[0].nbytes) for file in files)
            return np.frombuffer(data, like.dtype).reshape(like.shape)

        self._stack = jax.tree.map(read, self._stack)
        return self._pool.restore([file.read() for file in files])

    def close(self) -> None:
        self._pool.close()


def _with_rows(stack: Any, which: np.ndarray, source: Any, make: Callable[[Any], Any]) -> Any:
    """`stack`, with `make(source's rows)` for the envs in `which`. Mostly there are none."""
    if not which.any():
        return stack

    def replaced(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = old.copy()
        result[which] = new
        return result

    return jax.tree.map(replaced, stack, make(jax.tree.map(lambda x: x[which], source)))
