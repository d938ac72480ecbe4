"""The program on Python envs: a Python loop steps them, between the same compiled pieces."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core.types import Minibatch, Weights
from jaxrl.envs.protocol import Env, EnvPool, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.training import host_collect, iteration
from jaxrl.training.collect import Turn
from jaxrl.training.evaluation import Evaluation, Scores, quotas
from jaxrl.training.host_collect import Act, Parcel, Place, Walk, by_member
from jaxrl.training.job import Job
from jaxrl.training.population import BY_ENV, BY_MEMBER, Population, for_each
from jaxrl.training.program import Bound, Program, Status
from jaxrl.training.state import Hyper, Purpose, State, keys_for

_EVALUATION_ENVS = 8  # per member, unless training has more
Start = tuple[Turn, Array]  # an iteration's turn, and the noise of all its actions


class HostProgram(Program):
    """All members live on one device, and all their envs in one pool."""

    def __init__(self, job: Job, population: Population, evaluation_env: Env) -> None:
        super().__init__(job, population, evaluation_env)
        self._pools: dict[tuple[str, int], EnvPool] = {}
        self._members = population.padded
        everywhere = population.shardings(jax.P())
        self._time = functools.lru_cache(4096)(lambda t: jax.device_put(np.int32(t), everywhere))

    def _pool(self, use: str, env: Env, count: int) -> EnvPool:
        assert isinstance(env, HostEnv)
        if (use, count) not in self._pools:
            self._pools[use, count] = env.open(self._members * count)
        return self._pools[use, count]

    @property
    def pool(self) -> EnvPool:
        return self._pool("training", self.job.env, self.job.num_envs)

    def init(self, hyper: Hyper, weights: Weights | None = None) -> State:
        obs = self.pool.reset(_env_seeds(hyper.seed, 0, Purpose.FIRST_RESET, self.job.num_envs))
        return self._jitted_init()(hyper, weights, by_member(obs, self._members))

    def shapes(self, hyper: Hyper) -> State:
        obs = self.job.env.spec.zeros(self._members, self.job.num_envs)
        return jax.eval_shape(self.init_function, hyper, None, obs)

    def _act(self, weights: Weights, values: Array, noise: Array | None) -> Act:
        act = self._jit("act", functools.partial(host_collect.act, self.job))
        return lambda obs, time, memory: act(weights, values, noise, obs, self._time(time), memory)

    def _begin(self, state: State, hyper: Hyper, until: Array) -> Start:
        job = self.job

        def member(state: State, hyper: Hyper, until: Array) -> Start:
            turn = iteration.begin(job, state, hyper, iteration.is_active(job, state, hyper, until))
            return turn, job.agent.actor.noise(turn.keys[0], (job.steps, job.num_envs))

        return for_each(member, state._replace(memory=None), hyper, until)

    def _collect(self, walk: Walk, state: State, start: Start) -> Parcel:
        turn, noise = start
        act = self._act(state.learner.weights, turn.values, noise)
        return Parcel.of(walk.collect(act, np.asarray(turn.quota).ravel()))

    def _finish(self, record: int, state: State, turn: Turn, walked: Parcel) -> Any:
        finish = functools.partial(iteration.finish, self.job, record=record)
        return for_each(finish, state, turn, host_collect.as_collected(state.envs, *walked.open()))

    def _finish_and_begin(
        self, state: State, turn: Turn, walked: Parcel, hyper: Hyper, until: Array
    ) -> tuple[State, Start]:
        """One call where two would do, since DQN makes one for every few steps."""
        state, _ = self._finish(0, state, turn, walked)
        return state, self._begin(state, hyper, until)

    def advance(
        self, state: State, hyper: Hyper, bound: Bound, donate: bool = True
    ) -> tuple[State, Status]:
        until, compile_only = self.population.place(bound.until), not bound.until.any()
        begin = self._jit("begin", self._begin, out_shardings=self.population.shardings(BY_MEMBER))
        step = self._jit_update("step", self._finish_and_begin, donate)
        walk, start = Walk.at(self.job, self.pool, state.envs), begin(state, hyper, until)
        while np.asarray(start[0].quota).any() or compile_only:
            state, start = step(state, start[0], self._collect(walk, state, start), hyper, until)
            compile_only = False
        return self._jit_update("close", self.close_chunk, donate)(state, hyper, bound)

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
        pool, rows = (
            self._pool("evaluation", self.evaluation_env, len(quota)),
            self._members * len(quota),
        )
        obs = pool.reset(_env_seeds(seeds, iterations, Purpose.EVALUATION, len(quota)))
        carry = np.zeros((rows, self.job.agent.actor.carry_size), np.float32)
        walk = Walk(self.job, pool, Place(obs, np.ones(rows, bool), carry if carry.size else None))
        keys = jax.vmap(lambda *both: keys_for(*both, Purpose.EVALUATION)[0])
        act = self._act(weights, values, None if greedy else keys(seeds, iterations))
        scores = Scores.blank((rows,))
        for step in walk.steps(act, np.tile(quota, self._members), whole_episodes=True):
            scores = scores.step(step.outcome.reward, walk.place.first, step.valid, np)
        return Evaluation.of(by_member(scores, self._members))

    def inspect(self, state: State, hyper: Hyper, epochs: int) -> Minibatch:
        saved = self.pool.save()
        if saved is None:
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. "
                "Make the env picklable."
            )
        start = self._jit("look ahead", self._begin)(state, hyper, state.iteration + 1)
        walked = self._collect(Walk.at(self.job, self.pool, state.envs), state, start)
        self.pool.restore(saved)
        finish = self._jit(("inspect", epochs), functools.partial(self._finish, epochs))
        return finish(state, start[0], walked)[1]

    def save_envs(self) -> list[bytes] | None:
        return self.pool.save()

    def restore_envs(self, state: State, hyper: Hyper, saved: list[bytes] | None) -> State:
        """Without saved envs, every episode starts again."""
        if saved is not None:
            self.pool.restore(saved)
            return state
        obs = self.pool.reset(
            _env_seeds(hyper.seed, state.iteration, Purpose.RESETS, self.job.num_envs)
        )
        blank = jax.tree.map(np.zeros_like, jax.device_get(state.envs))
        envs = blank._replace(obs=by_member(obs, self._members), first=~blank.first)
        return state._replace(envs=self.population.place(envs, BY_ENV))

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


def _env_seeds(seeds: Any, iterations: Any, purpose: Purpose, count: int) -> list[int]:
    """`count` for each member."""
    entropy = np.stack(np.broadcast_arrays(seeds, iterations, int(purpose)), 1).tolist()
    states = [np.random.SeedSequence(each).generate_state(count) for each in entropy]
    return (np.concatenate(states) >> 1).tolist()
