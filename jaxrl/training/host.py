"""The program on Python envs: a Python loop steps them, between the same compiled pieces."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrl.core.types import Minibatch, Weights
from jaxrl.envs.protocol import Env, EnvPool, StepOutcome
from jaxrl.errors import ConfigError
from jaxrl.networks.products import plain_products
from jaxrl.ops import inlining
from jaxrl.ops.transcript import Transcript, transcribe
from jaxrl.training import host_collect, iteration
from jaxrl.training.collect import IterationInputs
from jaxrl.training.evaluation import Evaluation, Scores
from jaxrl.training.host_collect import Act, Decision, HostCollector, HostStep, Timestep, by_member
from jaxrl.training.host_pools import Pools
from jaxrl.training.packing import ByteFormat, PackedTree
from jaxrl.training.population import BY_ENV, BY_MEMBER, Population, for_each
from jaxrl.training.program import Program, Status, StatusPoint, beyond_arguments
from jaxrl.training.setup import TrainingSetup
from jaxrl.training.state import KEYS, HParams, KeyPurpose, State, keys_for

_MOST_INLINED = 3e6  # multiply-adds; above this the libraries' products and other cores gain more


class LoopState(NamedTuple):
    """What passes from one iteration's call to the next."""

    packed: Any  # the state without its memory, the next turn, and the noise of all its actions
    memory: Any


class FirstStep(NamedTuple):
    """What the host needs to start an iteration. One of a single step needs nothing more."""

    quota: Array
    decision: Decision


class ChunkInterrupted(Exception):
    """An env's `error` ended a chunk. The state and status are of the last whole iteration."""

    def __init__(self, error: BaseException, state: State, status: Status) -> None:
        self.error, self.state, self.status = error, state, status


class HostProgram(Program):
    """All members live on one device, and all their envs in one pool."""

    def __init__(self, setup: TrainingSetup, population: Population, evaluation_env: Env) -> None:
        super().__init__(setup, population, evaluation_env)
        self._pools = Pools(setup.env, evaluation_env, population.padded, setup.num_envs)
        self._formats: Any = None  # the ByteFormat of a step, and that of a place
        self._transcripts: dict[Any, Transcript | None] = {}
        self._members = population.padded
        self._loop_shardings = population.shardings((LoopState(BY_MEMBER, BY_ENV), BY_MEMBER))
        everywhere = population.shardings(jax.P())
        self._time = functools.lru_cache(4096)(lambda t: jax.device_put(np.int32(t), everywhere))

    @property
    def max_points(self) -> int:
        return 1  # the host takes part in every step anyway

    @property
    def pool(self) -> EnvPool:
        return self._pools.training()

    def init(self, hparams: HParams, weights: Weights | None = None) -> State:
        obs = self.pool.reset(
            _env_seeds(hparams.seed, 0, KeyPurpose.FIRST_RESET, self.setup.num_envs)
        )
        return self._jitted_init()(hparams, weights, by_member(obs, self._members))

    def shapes(self, hparams: HParams) -> State:
        obs = self.setup.env.spec.zeros(self._members, self.setup.num_envs)
        return jax.eval_shape(self.init_function, hparams, None, obs)

    def _acting(
        self, name: Any, function: Callable[..., Decision], given: Any, collector: HostCollector
    ) -> Act:
        """`function(given, obs, time, memory)`: in NumPy if that is faster, else compiled."""
        if name not in self._transcripts:
            obs, memory = (
                collector.timestep.obs,
                collector.timestep.memory(collector.timestep.first),
            )
            with plain_products():
                self._transcripts[name] = transcribe(function, given, obs, np.int32(0), memory)
        if transcript := self._transcripts[name]:
            return transcript.bind(given)
        compiled = self._jit(name, function)
        return lambda obs, time, memory: compiled(given, obs, self._time(time), memory)

    def _choose(self, held: tuple[State, IterationInputs, Array], *seen: Any) -> Decision:
        state, inputs, noise = held
        return host_collect.act(self.setup, state.learner.weights, inputs.values, noise, *seen)

    def _training(self, packed: PackedTree, *seen: Any) -> Decision:
        return self._choose(packed.unpack(), *seen)

    def _evaluating(self, given: tuple[Weights, Array, Any], *seen: Any) -> Decision:
        return host_collect.act(self.setup, *given, *seen)

    def _next(
        self, state: State, hparams: HParams, until: Array
    ) -> tuple[State, IterationInputs, Array]:
        """What a loop's bundle holds."""
        setup, state = self.setup, state._replace(memory=None)

        def member(state: State, hparams: HParams, until: Array) -> tuple[IterationInputs, Array]:
            inputs = iteration.begin(
                setup, state, hparams, iteration.is_active(setup, state, hparams, until)
            )
            noise = setup.agent.actor.noise(inputs.keys[0], (setup.steps, setup.num_envs))
            return inputs._replace(keys=jax.random.key_data(inputs.keys)), noise

        inputs, noise = for_each(member, state, hparams, until)
        return state, inputs, noise

    def _first_step(self, held: tuple[State, IterationInputs, Array]) -> FirstStep:
        def choose(held: tuple[State, IterationInputs, Array], active: Array) -> Decision:
            timestep = Timestep.of(held[0].envs)
            return self._choose(held, timestep.obs, 0, timestep.memory(active))

        quota = held[1].quota.ravel()
        # Apart, so that it rounds alike at a chunk's start and after learning.
        return FirstStep(quota, inlining.apart(choose, held, quota > 0))

    def _jit_step(self, name: Any, function: Callable[..., Any], **options: Any) -> Any:
        if self.setup.gradient_work * self._members <= _MOST_INLINED and inlining.available():
            function = inlining.inlined(plain_products()(function))
            options["compiler_options"] = inlining.OPTIONS
        return self._jit(name, function, **options)

    def _begin(
        self, state: State, hparams: HParams, until: Any
    ) -> tuple[LoopState, PackedTree, FirstStep]:
        """The loop, what its iterations only read, and the first one's opening."""

        def begin(state: State, *given: Any) -> tuple[PackedTree, PackedTree, FirstStep]:
            held = self._next(state, *given)
            return PackedTree.of(held), PackedTree.of(given), self._first_step(held)

        jitted = self._jit_step("begin", begin, out_shardings=self.population.shardings(BY_MEMBER))
        packed, given, first_step = jitted(state._replace(memory=None), hparams, until)
        return LoopState(packed, state.memory), given, first_step

    def _collect(
        self, collector: HostCollector, loop: LoopState, first_step: FirstStep, quota: np.ndarray
    ) -> np.ndarray:
        """The rollout's steps and where they end, as bytes."""
        several = self.setup.steps > 1
        act = self._acting("choose", self._training, loop.packed, collector) if several else None
        steps = collector.collect(first_step.decision, act, quota)
        self._formats = self._formats or (
            ByteFormat.of(steps[0]),
            ByteFormat.of(collector.timestep),
        )
        (step, timestep), data = self._formats, io.BytesIO()
        step.write(data, steps, self.setup.steps)
        timestep.write(data, [collector.timestep], 1)
        return np.frombuffer(data.getvalue(), np.uint8)

    def _finish(
        self, record: int, loop: LoopState, rollout_bytes: Array, formats: Any = None
    ) -> tuple[State, Any]:
        (step, timestep), (state, inputs, _) = formats or self._formats, loop.packed.unpack()
        end = jax.tree.map(lambda x: x[0], timestep.read(rollout_bytes[-timestep.size :]))
        collected = host_collect.as_collected(
            state.envs, step.read(rollout_bytes[: -timestep.size]), end
        )
        inputs = inputs._replace(keys=jax.random.wrap_key_data(inputs.keys, impl=KEYS))
        finish = functools.partial(iteration.finish, self.setup, record=record)
        return for_each(finish, state._replace(memory=loop.memory), inputs, collected)

    def _iterate(
        self, loop: LoopState, given: PackedTree, rollout_bytes: Array, formats: Any = None
    ) -> tuple[LoopState, FirstStep]:
        """Learn and begin again in one call, since DQN makes one for every few steps."""
        state, _ = self._finish(0, loop, rollout_bytes, formats)
        held = self._next(state, *given.unpack())
        return LoopState(loop.packed.repack(held), state.memory), self._first_step(held)

    def _close(
        self, packed: PackedTree, hparams: HParams, point: StatusPoint
    ) -> tuple[State, Status]:
        return self.close_chunk(packed.unpack()[0], hparams, point)

    def advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool = True
    ) -> tuple[State, Status]:
        state, status, error = self._advance(state, hparams, point, donate)
        if error is not None:
            raise error
        return state, status

    def _advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool
    ) -> tuple[State, Status, BaseException | None]:
        """To the bound, or to the start of the iteration in which an env fails, with its error."""
        iterate = self._jit_step(
            ("iterate", donate),
            self._iterate,
            out_shardings=self._loop_shardings,
            donate_argnums=(0,) * donate,
        )
        collector, compile_only = (
            HostCollector.at(self.setup, self.pool, state.envs),
            not point.until.any(),
        )
        loop, given, first_step = self._begin(state, hparams, point.until)
        error = None
        while np.count_nonzero(quota := np.asarray(first_step.quota)) or compile_only:
            try:
                rollout_bytes = self._collect(collector, loop, first_step, quota)
            except BaseException as failure:
                error, point = failure, StatusPoint(point.until, np.zeros_like(point.flush))
                self._pools.close()  # the envs are ahead of the state
                break
            loop, first_step = iterate(loop, given, rollout_bytes)
            compile_only = False
            del rollout_bytes  # before the next rollout is made
        state, status = self._jit_update("close", self._close, False)(loop.packed, hparams, point)
        return state._replace(memory=loop.memory), status, error

    def run_chunk(
        self, state: State, hparams: HParams, points: Sequence[StatusPoint]
    ) -> tuple[State, Status]:
        (point,) = points
        state, status, error = self._advance(state, hparams, point, True)
        status = jax.tree.map(lambda x: np.asarray(x)[:, None], status)
        if error is not None:
            raise ChunkInterrupted(error, state, status)
        return state, status

    def temporary_bytes(self, hparams: HParams) -> int:
        """Those of an iteration's call, with the device's copy of the rollout."""
        state, rows = self.shapes(hparams), self._members * self.setup.num_envs
        one = jax.tree.map(
            lambda x: np.broadcast_to(np.zeros((), x.dtype), (rows, *x.shape[2:])),
            self.setup.rollout_shapes,
        )
        timestep = Timestep(one.obs, one.first, one.carry if one.carry.size else None)
        info = dict.fromkeys(self.setup.info_keys, one.reward)
        outcome = StepOutcome(one.next_obs, one.reward, one.terminated, one.truncated, info)
        formats = (
            ByteFormat.of(HostStep(timestep, one.action, one.valid, outcome)),
            ByteFormat.of(timestep),
        )
        size = self.setup.steps * formats[0].size + formats[1].size
        loop, given, _ = jax.eval_shape(self._begin, state, hparams, state.iteration)
        iterate = self._jit_step(
            "weigh", functools.partial(self._iterate, formats=formats), donate_argnums=0
        )
        return size + beyond_arguments(
            iterate.trace(loop, given, jax.ShapeDtypeStruct((size,), np.uint8))
        )

    def evaluate(
        self,
        weights: Weights,
        seeds: Array,
        iterations: Array,
        values: Array,
        episodes: int,
        greedy: bool = True,
    ) -> Evaluation:
        pool, quota = self._pools.evaluation(episodes)
        rows = self._members * len(quota)
        obs = pool.reset(_env_seeds(seeds, iterations, KeyPurpose.EVALUATION, len(quota)))
        carry = np.zeros((rows, self.setup.agent.actor.carry_size), np.float32)
        collector = HostCollector(
            self.setup, pool, Timestep(obs, np.ones(rows, bool), carry if carry.size else None)
        )
        keys = jax.vmap(lambda *both: keys_for(*both, KeyPurpose.EVALUATION)[0])
        given = (weights, values, None if greedy else keys(seeds, iterations))
        act = self._acting(("act", rows, greedy), self._evaluating, given, collector)
        scores = Scores.blank((rows,))
        for step in collector.episodes(None, act, np.tile(quota, self._members)):
            scores = scores.step(step.outcome.reward, collector.timestep.first, step.valid, np)
        return Evaluation.of(by_member(scores, self._members))

    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        saved = self.pool.save()
        if saved is None or not self.pool.restore(saved):
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. "
                "Make the env picklable."
            )
        loop, _, first_step = self._begin(state, hparams, np.asarray(state.iteration) + 1)
        collector = HostCollector.at(self.setup, self.pool, state.envs)
        rollout_bytes = self._collect(collector, loop, first_step, np.asarray(first_step.quota))
        self.pool.restore(saved)
        finish = self._jit(("inspect", epochs), functools.partial(self._finish, epochs))
        return finish(loop, rollout_bytes)[1]

    def save_envs(self) -> list[bytes] | None:
        return self._pools.save()

    def restore_envs(
        self, state: State, hparams: HParams, saved: list[bytes] | None, warn: Callable[[str], None]
    ) -> State:
        """Without saved envs that can be read back, every episode starts again."""
        if saved is not None and self.pool.restore(saved):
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
        self._pools.close()


def _env_seeds(seeds: Any, iterations: Any, purpose: KeyPurpose, count: int) -> list[int]:
    """`count` for each member."""
    entropy = np.stack(np.broadcast_arrays(seeds, iterations, int(purpose)), 1).tolist()
    states = [np.random.SeedSequence(each).generate_state(count) for each in entropy]
    return (np.concatenate(states) >> 1).tolist()
