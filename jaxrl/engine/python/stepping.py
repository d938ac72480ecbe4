"""The host's half of collecting from Python envs. They step in one pool, with `P * N` rows."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrl.core.actions import action_mapping
from jaxrl.core.rows import merge_axes
from jaxrl.core.spaces import ActionSpace
from jaxrl.core.types import Rollout
from jaxrl.engine.python.packing import ByteFormat
from jaxrl.engine.state import EnvStates
from jaxrl.engine.status import Names
from jaxrl.envs.protocol import SHAPING, Env, EnvPool, StepOutcome


class Timestep(NamedTuple):
    """What the actor is given for each env. Without a core, `carry` is None and costs nothing."""

    obs: Any
    first: Any
    carry: Any

    @classmethod
    def of(cls, envs: EnvStates) -> Timestep:
        """From the members' `[P, N, ...]` arrays to the pool's `[P * N, ...]`."""
        return merge_axes(cls(envs.obs, envs.first, envs.carry if envs.carry.size else None))

    def memory(self, active: Any) -> Any:
        """The `memory` argument of `act`."""
        return None if self.carry is None else (self.first, active, self.carry)


class HostStep(NamedTuple):
    """One step of all envs, `[P * N, ...]`."""

    timestep: Timestep  # before the step
    action: Any
    valid: Any
    outcome: StepOutcome


Decision = tuple[Any, Any]  # every env's action, and with a core its next carry
Act = Callable[[Any, int, Any], Decision]  # `act` as a function of `(obs, time, memory)`


def by_member(tree: Any, members: int) -> Any:
    """Reshape the pool's `[P * N, ...]` arrays to the members' `[P, N, ...]`."""
    return jax.tree.map(lambda x: x.reshape(members, len(x) // members, *x.shape[1:]), tree)


class RolloutSizes(NamedTuple):
    """What the host needs to know of one member's rollouts."""

    shapes: Rollout  # [T, N, ...]
    whole_episodes: bool  # a quota counts episodes, and not steps
    info_keys: tuple[str, ...]
    names: Names
    own_carry: int  # the size of the actor's carry, without a teacher's


class Stepper:
    """Steps a pool of envs, and keeps their current `timestep`."""

    def __init__(
        self,
        env: Env,
        sizes: RolloutSizes,
        pool: EnvPool,
        timestep: Timestep,
        actions: ActionSpace | None = None,
    ) -> None:
        """`actions` is the space of the player's flat actions, if that is not the agent's."""
        self.env, self.sizes, self.pool, self.timestep = env, sizes, pool, timestep
        self._to_env = action_mapping(actions or env.spec.action, env.action_bounds({}))

    def step(self, decision: Decision | None, act: Any, time: int, active: np.ndarray) -> HostStep:
        """Step the `active` envs. `act` chooses the actions, unless `decision` holds them."""
        before, valid = self.timestep, active
        if (waiting := self.pool.waiting()) is not None:
            valid = active & ~waiting
        chosen, carry = decision or act(before.obs, time, before.memory(active))
        action = np.asarray(chosen)
        obs, outcome = self.pool.step(self._to_env(action), active)
        first = outcome.terminated | outcome.truncated
        if b"\0" in valid.tobytes():  # `not valid.all()`, without a NumPy reduction
            first = np.where(valid, first, before.first)
        self.timestep = Timestep(obs, first, None if carry is None else np.asarray(carry))
        return HostStep(before, action, valid, outcome)

    def episodes(
        self, first_decision: Decision | None, act: Act | None, quota: np.ndarray
    ) -> Iterator[HostStep]:
        """Step until every env has ended its `quota` of episodes."""
        time = 0
        while np.count_nonzero(active := quota > 0):
            yield (step := self.step(None if time else first_decision, act, time, active))
            quota = quota - (step.valid & self.timestep.first)
            time += 1

    def _shared_out(
        self, first_decision: Decision, act: Act | None, quota: np.ndarray
    ) -> Iterator[HostStep]:
        """Step envs that can be waiting. What one misses of its `quota`, another may make.

        So an env is left out only on the step that ends its member's budget.
        """
        steps, num_envs = self.sizes.shapes.valid.shape
        left = quota.reshape(-1, num_envs).sum(1, keepdims=True)
        for time in range(steps):
            if not left.any():
                return
            ready = ~np.asarray(self.pool.waiting()).reshape(len(left), -1)
            active = (left > 0) & (~ready | (ready.cumsum(1) <= left))
            yield self.step(None if time else first_decision, act, time, active.ravel())
            left = left - (active & ready).sum(1, keepdims=True)

    def collect(
        self, first_decision: Decision, act: Act | None, quota: np.ndarray
    ) -> list[HostStep]:
        """Make each env's `quota` of steps or episodes. `act` chooses from the second step on."""
        if self.env.skips_steps:
            steps = list(self._shared_out(first_decision, act, quota))
        elif not self.sizes.whole_episodes:
            schedule = _active_by_step(tuple(quota.tolist()))
            steps = [
                self.step(None if time else first_decision, act, time, who)
                for time, who in schedule
            ]
        else:
            steps = list(self.episodes(first_decision, act, quota))
        # With no quota, one step in which no env moves still gets everything compiled.
        return steps or [self.step(None if act else first_decision, act, 0, quota > 0)]


@functools.lru_cache(1)
def _active_by_step(quota: tuple[int, ...]) -> list[tuple[int, np.ndarray]]:
    """Each step's number and its active envs. These change only when a member stops."""
    return list(enumerate(np.arange(max(quota))[:, None] < quota))


class RolloutFormat:
    """A rollout of all members as one array of bytes, which reaches the device in one transfer."""

    def __init__(self, env: Env, sizes: RolloutSizes, members: int) -> None:
        self._count, num_envs = sizes.shapes.valid.shape
        self._members, rows = members, members * num_envs
        one = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[2:]), x.dtype), sizes.shapes
        )
        timestep = Timestep(one.obs, one.first, one.carry if one.carry.size else None)
        info = dict.fromkeys(sizes.info_keys + SHAPING * env.shaped, one.reward)
        outcome = StepOutcome(one.next_obs, one.reward, one.terminated, one.truncated, info)
        self._step = ByteFormat.of(HostStep(timestep, one.action, one.valid, outcome))
        self._end = ByteFormat.of(timestep)
        self.shape = jax.ShapeDtypeStruct(
            (self._count * self._step.size + self._end.size,), np.uint8
        )

    def write(self, steps: Sequence[HostStep], end: Timestep) -> np.ndarray:
        """The steps, padded to the rollout's full length, and then the timestep after them."""
        data = io.BytesIO()
        self._step.write(data, steps, self._count)
        self._end.write(data, [end], 1)
        return np.frombuffer(data.getvalue(), np.uint8)

    def read(self, data: Array) -> tuple[HostStep, Timestep]:
        """Return the steps `[P, T, N, ...]` and the timestep after them, on the device."""
        end = jax.tree.map(lambda x: x[0], self._end.read(data[-self._end.size :]))
        steps = self._step.read(data[: -self._end.size])
        steps = jax.vmap(lambda step: by_member(step, self._members), out_axes=1)(steps)
        return steps, by_member(end, self._members)
