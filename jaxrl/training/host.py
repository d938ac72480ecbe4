"""The same program on Python envs: a Python loop steps them, between the same compiled pieces."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.control import select
from jaxrl.core.spaces import env_action
from jaxrl.core.types import Minibatch, Rollout, Weights
from jaxrl.envs.protocol import EnvPool, HostEnv, Outcome
from jaxrl.errors import ConfigError
from jaxrl.training import iteration
from jaxrl.training.collect import Turn
from jaxrl.training.evaluation import Evaluation, Scores, quotas
from jaxrl.training.population import BY_ENV, BY_MEMBER, for_each
from jaxrl.training.program import Bound, Program, Status
from jaxrl.training.state import Hyper, Purpose, State, keys_for

_EVALUATION_ENVS = 8  # per member, unless training has more


class _Step(NamedTuple):
    """One step of every env, `[P * N, ...]` in NumPy."""

    obs: Any
    first: Any
    action: Any
    valid: Any
    outcome: Outcome


class _Start(NamedTuple):
    """What an iteration's Python loop needs."""

    turn: Turn
    noise: Array  # [P, T, N, ...]


class _Walk:
    """Steps a pool until every env has met its quota."""

    def __init__(
        self, program: HostProgram, pool: EnvPool, obs: Any, first: np.ndarray, carry: Array
    ) -> None:
        self.program, self.pool = program, pool
        self.obs, self.first, self.carry = obs, first, carry
        self.carries: list[Array] = []

    def steps(self, act: Any, quota: np.ndarray, whole_episodes: bool) -> Iterator[_Step]:
        env, time = self.program.job.env, 0
        bounds, recurrent = env.action_bounds({}), self.carry.shape[-1] > 0
        while (active := quota > 0).any():
            if recurrent:
                self.carries.append(self.carry)
                chosen, self.carry = act(self.obs, np.int32(time), (self.first, active, self.carry))
            else:
                chosen = act(self.obs, np.int32(time), None)[0]
            action = np.asarray(chosen)
            obs, outcome = self.pool.step(env_action(env.spec.action, action, bounds), active)
            yield _Step(self.obs, self.first, action, active, outcome)
            done = outcome.terminated | outcome.truncated
            self.obs, self.first = obs, np.where(active, done, self.first)
            quota, time = quota - (done if whole_episodes else active), time + 1


class HostProgram(Program):
    """All members live on one device, and all their envs in one pool."""

    _pools: dict[str, EnvPool]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pools = {}

    def _pool(self, name: str, count: int) -> EnvPool:
        env = self.job.env if name == "training" else self.evaluation_env
        assert isinstance(env, HostEnv)
        if name not in self._pools:
            self._pools[name] = env.open(self.population.padded * count)
        return self._pools[name]

    @property
    def pool(self) -> EnvPool:
        return self._pool("training", self.job.num_envs)

    def _by_member(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.population.padded, -1, *x.shape[1:]), tree)

    def _reset(
        self, pool: EnvPool, count: int, seeds: Any, iterations: Any, purpose: Purpose
    ) -> Any:
        pairs = zip(
            np.asarray(seeds).tolist(),
            np.broadcast_to(iterations, len(seeds)).tolist(),
            strict=True,
        )
        states = [np.random.SeedSequence([*pair, purpose]).generate_state(count) for pair in pairs]
        return pool.reset((np.concatenate(states) >> 1).tolist())

    def init(self, hyper: Hyper, weights: Weights | None = None) -> State:
        obs = self._reset(self.pool, self.job.num_envs, hyper.seed, 0, Purpose.FIRST_RESET)
        init = self._jit("init", self.init_function, out_shardings=self.shardings)
        return init(hyper, weights, self._by_member(obs))

    def shapes(self, hyper: Hyper) -> State:
        obs = self.job.env.spec.zeros(self.population.padded, self.job.num_envs)
        return jax.eval_shape(self.init_function, hyper, None, obs)

    def _act(
        self, weights: Weights, values: Array, noise: Any, obs: Any, time: Array, memory: Any
    ) -> Any:
        """`noise` is drawn ahead, or a key per member, or None for greedy actions."""
        actor = self.job.agent.actor

        def member(
            weights: Weights,
            values: Array,
            noise: Any,
            obs: Any,
            first: Any,
            active: Any,
            carry: Any,
        ) -> Any:
            if noise is not None:
                ahead = noise.ndim > 0
                noise = (
                    noise[time]
                    if ahead
                    else actor.noise(jax.random.fold_in(noise, time), first.shape)
                )
            outputs, after = actor.bind(weights)(obs, first, carry)
            return actor.choose(outputs, obs, noise, self.job.named(values)), select(
                active, after, carry
            )

        obs = self._by_member(obs)
        if memory is None:
            flags = jnp.ones(jax.tree.leaves(obs)[0].shape[:2], bool)
            state = (flags, flags, jnp.zeros((*flags.shape, 0)))
        else:
            state = (*self._by_member(memory[:2]), memory[2])
        action, carry = for_each(member, weights, values, noise, obs, *state)
        return action.reshape(-1, action.shape[-1]), None if memory is None else carry

    def _begin(self, state: State, hyper: Hyper, until: Array) -> _Start:
        def member(state: State, hyper: Hyper, until: Array) -> _Start:
            turn = iteration.begin(
                self.job, state, hyper, iteration.is_active(self.job, state, hyper, until)
            )
            return _Start(
                turn, self.job.agent.actor.noise(turn.keys[0], (self.job.steps, self.job.num_envs))
            )

        return for_each(member, state._replace(memory=None), hyper, until)

    def _finish(
        self, record: int, state: State, turn: Turn, steps: _Step, carries: Any, end: Any
    ) -> Any:
        """`steps` are `[T, P * N, ...]`."""
        shape = (self.job.steps, self.population.padded, self.job.num_envs)
        steps = jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]).swapaxes(0, 1), steps)
        next_obs, reward, terminated, truncated, info = steps.outcome
        carries = jnp.zeros((*reward.shape, 0)) if carries is None else carries.swapaxes(0, 1)
        rollout = Rollout(
            steps.obs,
            steps.first,
            carries,
            steps.action,
            reward,
            terminated,
            truncated,
            next_obs,
            steps.valid,
        )
        obs, first = self._by_member(end[:2])
        envs = state.envs._replace(
            obs=obs, first=first, carry=state.envs.carry if end[2] is None else end[2]
        )
        return for_each(
            functools.partial(iteration.finish, self.job, record=record),
            state,
            turn,
            (envs, rollout, info),
        )

    def _finish_and_begin(
        self, state: State, turn: Turn, collected: Any, hyper: Hyper, until: Array
    ) -> tuple[State, _Start]:
        state, _ = self._finish(0, state, turn, *collected)
        return state, self._begin(state, hyper, until)

    def _walk_from(self, state: State) -> _Walk:
        obs, first = jax.tree.map(
            lambda x: np.array(x).reshape(-1, *x.shape[2:]), (state.envs.obs, state.envs.first)
        )
        return _Walk(self, self.pool, obs, first, state.envs.carry)

    def _collect(self, walk: _Walk, weights: Weights, start: _Start, quota: np.ndarray) -> Any:
        act = functools.partial(
            self._jit("act", self._act), weights, start.turn.values, start.noise
        )
        steps = list(walk.steps(act, quota, self.job.episodes_per_env is not None))
        if not steps:
            steps = [self._idle_step(walk, act)]
        carries = (
            self._stacked([*map(np.asarray, walk.carries or [walk.carry])])
            if walk.carry.shape[-1]
            else None
        )
        walk.carries = []
        end = (walk.obs, walk.first, None if carries is None else np.asarray(walk.carry))
        return self._stacked(steps), carries, end

    def _idle_step(self, walk: _Walk, act: Any) -> _Step:
        """A step that no env takes, which compiles what a real one needs."""
        idle = np.zeros_like(walk.first)
        memory = (walk.first, idle, walk.carry) if walk.carry.shape[-1] else None
        action = np.asarray(act(walk.obs, np.int32(0), memory)[0])
        _, outcome = walk.pool.step(env_action(self.job.env.spec.action, action, None), idle)
        return _Step(walk.obs, walk.first, action, idle, outcome)

    def _stacked(self, steps: list[Any]) -> Any:
        """`[T, ...]`, with zeros after the last step."""
        tree = jax.tree.structure(steps[0])
        columns = []
        for column in zip(*map(jax.tree.leaves, steps), strict=True):
            columns.append(np.zeros((self.job.steps, *column[0].shape), column[0].dtype))
            columns[-1][: len(column)] = column
        return jax.tree.unflatten(tree, columns)

    def advance(
        self, state: State, hyper: Hyper, bound: Bound, donate: bool = True
    ) -> tuple[State, Status]:
        until = self.population.place(bound.until)
        donated = (0,) if donate else ()
        placed = (self.shardings, self.population.shardings(BY_MEMBER))
        step = self._jit(
            ("step", donate), self._finish_and_begin, donate_argnums=donated, out_shardings=placed
        )
        start = self._jit("begin", self._begin, out_shardings=placed[1])(state, hyper, until)
        walk, compile_only = self._walk_from(state), not bound.until.any()
        while (quota := np.asarray(start.turn.quota).ravel()).any() or compile_only:
            collected = self._collect(walk, state.learner.weights, start, quota)
            state, start = step(state, start.turn, collected, hyper, until)
            walk.carry, compile_only = state.envs.carry, False
        return self._jit(
            ("close", donate), self.close_chunk, donate_argnums=donated, out_shardings=placed
        )(state, hyper, bound)

    def evaluate(
        self,
        weights: Weights,
        seeds: Array,
        iterations: Array,
        values: Array,
        episodes: int,
        greedy: bool = True,
    ) -> Evaluation:
        quota = quotas(episodes, max(self.job.num_envs, _EVALUATION_ENVS))
        shape = (self.population.padded, len(quota))
        pool = self._pool(f"evaluation of {len(quota)}", len(quota))
        obs = self._reset(pool, len(quota), seeds, np.asarray(iterations), Purpose.EVALUATION)
        keys = (
            None
            if greedy
            else jax.vmap(lambda *a: keys_for(*a, Purpose.EVALUATION)[0])(seeds, iterations)
        )
        act = functools.partial(self._jit("act", self._act), weights, values, keys)
        carry = self.population.place(
            np.zeros((*shape, self.job.agent.actor.carry_size), np.float32)
        )
        walk, scores = (
            _Walk(self, pool, obs, np.ones(shape, bool).ravel(), carry),
            Scores.blank((shape[0] * shape[1],)),
        )
        for step in walk.steps(act, np.tile(quota, shape[0]), True):
            done = step.outcome.terminated | step.outcome.truncated
            scores = scores.step(step.outcome.reward, done, step.valid, np)
            walk.carries.clear()
        return Evaluation.of(self._by_member(scores))

    def inspect(self, state: State, hyper: Hyper, epochs: int) -> Minibatch:
        saved = self.pool.save()
        if saved is None:
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. Make the "
                "env picklable."
            )
        start = self._jit("look ahead", self._begin)(state, hyper, state.iteration + 1)
        try:
            collected = self._collect(
                self._walk_from(state),
                state.learner.weights,
                start,
                np.asarray(start.turn.quota).ravel(),
            )
        finally:
            self.pool.restore(saved)
        return self._jit(("inspect", epochs), functools.partial(self._finish, epochs))(
            state, start.turn, *collected
        )[1]

    def save_envs(self) -> list[bytes] | None:
        return self.pool.save()

    def restore_envs(self, state: State, hyper: Hyper, saved: list[bytes] | None) -> State:
        """Without saved envs, every episode starts again."""
        if saved is not None:
            self.pool.restore(saved)
            return state
        obs = self._reset(
            self.pool, self.job.num_envs, hyper.seed, np.asarray(state.iteration), Purpose.RESETS
        )
        blank = jax.tree.map(np.zeros_like, jax.device_get(state.envs))
        envs = blank._replace(obs=self._by_member(obs), first=~blank.first)
        return state._replace(envs=self.population.place(envs, BY_ENV))

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
