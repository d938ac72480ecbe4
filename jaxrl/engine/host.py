"""Training on Python envs: a Python loop steps them, and calls compiled code to learn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.accel import cpu
from jaxrl.core.types import Minibatch, Weights
from jaxrl.engine import host_collect, host_iteration
from jaxrl.engine.evaluation import Evaluation, EvaluationEnv, Scores
from jaxrl.engine.host_collect import (
    Act,
    Decision,
    HostCollector,
    RolloutFormat,
    Timestep,
    by_member,
)
from jaxrl.engine.host_iteration import FirstStep, LoopState
from jaxrl.engine.host_pools import Pools
from jaxrl.engine.packing import PackedTree
from jaxrl.engine.population import BY_ENV, BY_MEMBER, Population
from jaxrl.engine.program import Program, Status, StatusPoint, beyond_arguments
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams, KeyPurpose, State, keys_for
from jaxrl.envs.protocol import EnvPool
from jaxrl.envs.python.variables import with_variables
from jaxrl.errors import ConfigError

_MANY_WEIGHTS = 500_000  # from about here, an iteration's working memory is tens of megabytes


class ChunkInterrupted(Exception):
    """An env's `error` ended a chunk. The state and status are of the last whole iteration."""

    def __init__(self, error: BaseException, state: State, status: Status) -> None:
        self.error, self.state, self.status = error, state, status


class HostProgram(Program):
    """The `Program` for Python envs. All members are on one device, and their envs in one pool."""

    def __init__(
        self,
        setup: TrainingSetup,
        population: Population,
        evaluation_env: EvaluationEnv,
        num_seeds: int = 1,
    ) -> None:
        super().__init__(setup, population, evaluation_env, num_seeds)
        self._pools = Pools(setup.env, evaluation_env.env, population.padded, setup.num_envs)
        self._format = RolloutFormat(setup, population.padded)
        self._act = functools.partial(host_iteration.act, setup)
        self._transcripts: dict[Any, cpu.Transcript | None] = {}
        self._members = population.padded
        self._loop_shardings = population.shardings((LoopState(BY_MEMBER, BY_ENV), BY_MEMBER))
        everywhere = population.shardings(jax.P())
        self._time = functools.lru_cache(4096)(lambda t: jax.device_put(np.int32(t), everywhere))
        if self._members * setup.regime.actor.weight_shapes.flat.size >= _MANY_WEIGHTS:
            cpu.keep_freed_memory()

    @property
    def max_points(self) -> int:
        """A chunk has one status point, since the host takes part in every step anyway."""
        return 1

    @property
    def pool(self) -> EnvPool:
        """The envs to train on, which are opened on first use."""
        return self._pools.training()

    def init(self, hparams: HParams, weights: Weights | None = None) -> State:
        """Reset the envs, and make the members' first state."""
        seeds = _env_seeds(hparams.seed, 0, KeyPurpose.FIRST_RESET, self.setup.num_envs)
        obs = self.pool.reset(seeds)
        state = self._jitted_init()(hparams, weights, by_member(obs, self._members))
        return self.with_host_tables(state)

    def shapes(self, hparams: HParams) -> State:
        """The state's shapes and dtypes, found without opening any env."""
        obs = self.setup.env.spec.zeros(self._members, self.setup.num_envs)
        return jax.eval_shape(self.init_function, hparams, None, obs)

    def _acting(
        self, name: Any, function: Callable[..., Decision], fixed: Any, example: Timestep
    ) -> Act:
        """`function(fixed, obs, time, memory)`, run by NumPy if that is faster, else by XLA."""
        if name not in self._transcripts:
            varying = example.obs, np.int32(0), example.memory(example.first)
            self._transcripts[name] = cpu.transcribe(function, fixed, *varying)
        if transcript := self._transcripts[name]:
            return transcript.bind(fixed)
        compiled = self._jit(name, function)
        return lambda obs, time, memory: compiled(fixed, obs, self._time(time), memory)

    def _jit_small(self, name: Any, function: Callable[..., Any], args: Any, **options: Any) -> Any:
        if name not in self._compiled:
            work = self.setup.gradient_work * self._members
            self._compiled[name] = cpu.jit_small(function, args, work, **options)
        return self._compiled[name]

    def _begin(
        self, state: State, hparams: HParams, until: Any
    ) -> tuple[LoopState, PackedTree, FirstStep]:
        begin = functools.partial(host_iteration.begin, self.setup)
        args, shardings = (state._replace(memory=None), hparams, until), self.population.shardings
        jitted = self._jit_small("begin", begin, args, out_shardings=shardings(BY_MEMBER))
        packed, constants, first_step = jitted(*args)
        return LoopState(packed, state.memory), constants, first_step

    def _jitted_iterate(self, loop: LoopState, constants: PackedTree, donate: bool) -> Any:
        return self._jit_small(
            ("iterate", donate),
            functools.partial(host_iteration.iterate, self.setup, self._format),
            (loop, constants, self._format.shape),
            out_shardings=self._loop_shardings,
            donate_argnums=(0,) * donate,
        )

    def _collect(
        self, collector: HostCollector, loop: LoopState, first_step: FirstStep, quota: np.ndarray
    ) -> np.ndarray:
        """Step the envs for one iteration, and return the rollout as bytes."""
        act = None
        if self.setup.steps > 1:
            act = self._acting("choose", self._act, loop.packed, collector.timestep)
        steps = collector.collect(first_step.decision, act, quota)
        return self._format.write(steps, collector.timestep)

    def _close(
        self, packed: PackedTree, hparams: HParams, point: StatusPoint
    ) -> tuple[State, Status]:
        return self.close_chunk(packed.unpack()[0], hparams, point)

    def advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool = True
    ) -> tuple[State, Status]:
        """Train up to `point`, and raise whatever an env raises."""
        state, status, error = self._advance(state, hparams, point, donate)
        if error is not None:
            raise error
        return state, status

    def _advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool
    ) -> tuple[State, Status, BaseException | None]:
        """Train up to `point`, or up to the iteration in which an env fails and gives an error."""
        collector = HostCollector.at(self.setup, self.pool, state.envs)
        loop, constants, first_step = self._begin(state, hparams, point.until)
        iterate = self._jitted_iterate(loop, constants, donate)
        error, compile_only = None, not point.until.any()
        while np.count_nonzero(quota := np.asarray(first_step.quota)) or compile_only:
            try:
                rollout = self._collect(collector, loop, first_step, quota)
            except BaseException as failure:
                error, point = failure, StatusPoint(point.until, np.zeros_like(point.flush))
                self._pools.close()  # the envs are ahead of the state
                break
            loop, first_step = iterate(loop, constants, rollout)
            compile_only = False
            del rollout  # before the next one is made
        state, status = self._jit_update("close", self._close, False)(loop.packed, hparams, point)
        return state._replace(memory=loop.memory), status, error

    def run_chunk(
        self, state: State, hparams: HParams, points: Sequence[StatusPoint]
    ) -> tuple[State, Status]:
        """Train up to the one point. If an env fails, `ChunkInterrupted` holds what was done."""
        (point,) = points
        state, status, error = self._advance(state, hparams, point, True)
        status = jax.tree.map(lambda x: np.asarray(x)[:, None], status)
        if error is not None:
            raise ChunkInterrupted(error, state, status)
        return state, status

    def temporary_bytes(self, hparams: HParams) -> int:
        """What an iteration's call allocates, and the device's copy of the rollout."""
        state, rollout = self.shapes(hparams), self._format.shape
        loop, constants, _ = jax.eval_shape(self._begin, state, hparams, state.iteration)
        traced = self._jitted_iterate(loop, constants, True).trace(loop, constants, rollout)
        return rollout.size + beyond_arguments(traced)

    def evaluate(
        self,
        weights: Weights,
        seeds: Array,
        iterations: Array,
        values: Array,
        episodes: int,
        greedy: bool = True,
    ) -> Evaluation:
        """As `Program.evaluate`, on envs apart from those that train."""
        pool, quota = self._pools.evaluation(episodes)
        rows = self._members * len(quota)
        obs = pool.reset(_env_seeds(seeds, iterations, KeyPurpose.EVALUATION, len(quota)))
        carry = np.zeros((rows, self.setup.regime.actor.carry_size), np.float32)
        start = Timestep(obs, np.ones(rows, bool), carry if carry.size else None)
        collector = HostCollector(self.setup, pool, start)
        keys = jax.vmap(lambda *both: keys_for(*both, KeyPurpose.EVALUATION)[0])
        fixed = (weights, values, None if greedy else keys(seeds, iterations))

        def choose(fixed: tuple[Weights, Array, Any], *varying: Any) -> Decision:
            return host_collect.act(self.setup, *fixed, *varying)

        act = self._acting(("act", rows, greedy), choose, fixed, start)
        scores = Scores.blank((rows,))
        for step in collector.episodes(None, act, np.tile(quota, self._members)):
            scores = scores.step(step.outcome.reward, collector.timestep.first, step.valid, np)
        return Evaluation.of(by_member(scores, self._members))

    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        """As `Program.inspect`. The envs are saved first, and put back afterwards."""
        saved = self.pool.save()
        if saved is None or not self.pool.restore(saved):
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. "
                "Make the env picklable."
            )
        loop, _, first_step = self._begin(state, hparams, np.asarray(state.iteration) + 1)
        collector = HostCollector.at(self.setup, self.pool, state.envs)
        rollout = self._collect(collector, loop, first_step, np.asarray(first_step.quota))
        self.pool.restore(saved)
        finish = functools.partial(host_iteration.finish, self.setup, self._format, epochs)
        return self._jit(("inspect", epochs), finish)(loop, rollout)[1]

    def save_envs(self) -> list[bytes] | None:
        """Each env as a pickle, or None if they cannot be saved or have failed."""
        return self._pools.save()

    def restore_envs(
        self, state: State, hparams: HParams, saved: list[bytes] | None, warn: Callable[[str], None]
    ) -> State:
        """Put the saved envs back. If they cannot be read, every episode starts again."""
        if saved is not None and self.pool.restore(with_variables(saved)):
            return state
        warn(
            "These Python envs had failed, or could not be saved and read back, so their episodes "
            "start again. Only a picklable env resumes exactly."
        )
        obs = self.pool.reset(
            _env_seeds(hparams.seed, state.iteration, KeyPurpose.RESETS, self.setup.num_envs)
        )
        blank = jax.tree.map(np.zeros_like, jax.device_get(state.envs))
        envs = blank._replace(obs=by_member(obs, self._members), first=~blank.first)
        return state._replace(envs=self.population.place(envs, BY_ENV))

    def close(self) -> None:
        """Close the envs and end their workers."""
        super().close()
        self._pools.close()


def _env_seeds(seeds: Any, iterations: Any, purpose: KeyPurpose, count: int) -> list[int]:
    """Seeds for the resets of `count` envs of each member, member after member."""
    entropy = np.stack(np.broadcast_arrays(seeds, iterations, int(purpose)), 1).tolist()
    states = [np.random.SeedSequence(each).generate_state(count) for each in entropy]
    return (np.concatenate(states) >> 1).tolist()
