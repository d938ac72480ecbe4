"""The `Program` for Python envs: a Python loop steps them, and calls compiled code to learn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.accel import cpu
from jaxrl.core.types import Minibatch
from jaxrl.engine.evaluation import Contestants, Evaluation, EvaluationEnv, Scores
from jaxrl.engine.population import BY_ENV, BY_MEMBER, Population
from jaxrl.engine.program import Chunk, ChunkInterrupted, Program, beyond_arguments
from jaxrl.engine.python import collector, iteration
from jaxrl.engine.python.iteration import FirstStep, LoopState
from jaxrl.engine.python.packing import PackedTree
from jaxrl.engine.python.pools import Pools
from jaxrl.engine.python.stepping import (
    Act,
    Decision,
    RolloutFormat,
    RolloutSizes,
    Stepper,
    Timestep,
    by_member,
)
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams, KeyPurpose, Start, State, keys_for
from jaxrl.engine.status import Status, StatusPoint
from jaxrl.envs.protocol import EnvPool, HostEnv, env_params
from jaxrl.envs.python.variables import with_variables
from jaxrl.errors import ConfigError
from jaxrl.kept.shelf import Shelf
from jaxrl.learn.controllers import Controller
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.teams.versus import SEATING

_MANY_WEIGHTS = 500_000  # from about here, an iteration's working memory is tens of megabytes


class PythonProgram(Program):
    """Trains all members on one device, with their copies of `env` in one pool."""

    def __init__(
        self,
        build: Callable[[], TrainingSetup],
        population: Population,
        shelf: Shelf,
        demonstrations: Demonstrations | None,
        env: HostEnv,
    ) -> None:
        super().__init__(build, population, shelf, demonstrations)
        self._env, self._members = env, population.padded
        self._sizes = shelf.value("sizes", self._rollout_sizes)
        self._steps, self._num_envs = self._sizes.shapes.valid.shape
        self._pools = Pools(env, self._members, self._num_envs)
        self._format = RolloutFormat(env, self._sizes, self._members)
        self._own_shelf = Shelf()  # for what has the user's code in it, and so is not kept
        everywhere = population.shardings(jax.P())
        self._time = functools.lru_cache(4096)(lambda t: jax.device_put(np.int32(t), everywhere))

    def _rollout_sizes(self) -> RolloutSizes:
        own = self.setup.collector
        return RolloutSizes(
            own.record_shapes,
            bool(own.episodes_per_env),
            own.info_keys,
            self.setup.names,
            own.actor.carry_size,
        )

    @property
    def max_points(self) -> int:
        """A chunk has one status point, since the host takes part in every step anyway."""
        return 1

    @property
    def pool(self) -> EnvPool:
        """The envs to train on, which are opened on first use."""
        return self._pools.training()

    def init(self, hparams: HParams, start: Start | None = None) -> State:
        state = super().init(hparams, start)
        obs = self._reset(state, hparams, KeyPurpose.FIRST_RESET)
        return state._replace(envs=state.envs._replace(obs=self.population.place(obs, BY_ENV)))

    def _params(self, values: Any) -> dict[str, np.ndarray]:
        """Pick the env's parameters, each `[P]`, from the members' settings `[P, S]`."""
        return env_params(self._sizes.names.named(np.asarray(values).T))

    def _reset(self, state: State, hparams: HParams, purpose: KeyPurpose) -> Any:
        seeds = _env_seeds(hparams.seed, state.iteration, purpose, self._num_envs)
        self.pool.configure(_for_each_env(self._params(state.settings), self._num_envs))
        return by_member(self.pool.reset(seeds), self._members)

    def run_chunk(self, state: State, hparams: HParams, points: Sequence[StatusPoint]) -> Chunk:
        """Train up to the one point. If an env fails, `ChunkInterrupted` holds what was done."""
        (point,) = points
        chunk, error = self._advance(state, hparams, point, donate=True)
        chunk = chunk._replace(status=jax.tree.map(lambda x: np.asarray(x)[:, None], chunk.status))
        if error is not None:
            raise ChunkInterrupted(error, chunk)
        return chunk

    def step(self, state: State, hparams: HParams, point: StatusPoint) -> tuple[State, Status]:
        chunk, error = self._advance(state, hparams, point, donate=False)
        if error is not None:
            raise error
        return chunk.state, chunk.status

    def _advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool
    ) -> tuple[Chunk, BaseException | None]:
        """Train up to `point`, or up to the iteration in which an env fails and gives an error."""
        if state.learner.weights.flat.size >= _MANY_WEIGHTS:
            cpu.keep_freed_memory()
        point = jax.tree.map(np.asarray, point)
        stepper, light = self._stepper(state), state._replace(memory=None)
        packed, constants, first_step = self._begin(light, hparams)(light, hparams, point.until)
        loop = LoopState(packed, state.memory)
        iterate = self._iterate(loop, constants, donate)
        error, compile_only = None, not point.until.any()
        while np.count_nonzero(quota := np.asarray(first_step.quota)) or compile_only:
            try:
                rollout = self._collect(stepper, loop, first_step, quota)
            except BaseException as failure:
                error, point = failure, point._replace(flush=np.zeros_like(point.flush))
                point = point._replace(select=np.False_)
                self._pools.close()  # the envs are ahead of the state
                break
            loop, first_step = iterate(loop, constants, rollout, self._data)
            compile_only = False
            del rollout  # before the next one is made
        chunk = self._close(loop.packed, hparams, point)
        return chunk._replace(state=chunk.state._replace(memory=loop.memory)), error

    def _stepper(self, state: State) -> Stepper:
        timestep = Timestep.of(jax.tree.map(np.array, state.envs))
        return Stepper(self._env, self._sizes, self.pool, timestep)

    def _small(self, name: Any, function: Callable[..., Any], args: Any, **options: Any) -> Any:
        """Compile `function(setup, *args)`, as a few kernels if it is cheap."""

        def trace() -> jax.stages.Traced:
            own, work = functools.partial(function, self.setup), self.setup.gradient_work
            return cpu.jit_small(own, args, work * self._members, **options).trace(*args)

        return self.shelf.program(name, trace).result()

    def _begin(self, light: State, hparams: HParams) -> Any:
        args = light, hparams, self.standstill()[0].until
        return self._small("begin", iteration.begin, args, out_shardings=self._by_member)

    def _iterate(self, loop: LoopState, constants: PackedTree, donate: bool) -> Any:
        return self._small(
            ("iterate", donate),
            lambda setup, *args: iteration.iterate(setup, self._format, *args),
            (loop, constants, self._format.shape, self._data),
            out_shardings=self.population.shardings((LoopState(BY_MEMBER, BY_ENV), BY_MEMBER)),
            donate_argnums=(0,) * donate,
        )

    def _close(self, *args: Any) -> Chunk:
        def close(packed: PackedTree, hparams: HParams, point: StatusPoint) -> Chunk:
            state, status = self.at_point(packed.unpack()[0], hparams, point)
            return Chunk(state, status, self.upcoming(state, hparams))

        shardings = Chunk(self._state_shardings, self._by_member, self._by_member)
        jitted = jax.jit(close, out_shardings=shardings)
        return self.shelf.program("close", lambda: jitted.trace(*args)).result()(*args)

    def _acting(
        self,
        name: Any,
        function: Callable[..., Decision],
        fixed: Any,
        example: Timestep,
        shelf: Shelf,
    ) -> Act:
        """Bind `function(setup, fixed, obs, time, memory)`. NumPy runs it if that is faster."""

        def own(*args: Any) -> Decision:
            return function(self.setup, *args)

        def args() -> tuple[Any, ...]:
            return fixed, example.obs, np.int32(0), example.memory(example.first)

        if transcript := shelf.value(("numpy", name), lambda: cpu.transcribe(own, *args())):
            return transcript.bind(fixed)
        compiled = shelf.program(name, lambda: jax.jit(own).trace(*args())).result()
        return lambda obs, time, memory: compiled(fixed, obs, self._time(time), memory)

    def _collect(
        self, stepper: Stepper, loop: LoopState, first_step: FirstStep, quota: np.ndarray
    ) -> np.ndarray:
        """Step the envs for one iteration, and return the rollout as bytes."""
        act = None
        if first_step.params:
            self.pool.configure(_for_each_env(first_step.params, self._num_envs))
        if self._steps > 1:
            act = self._acting("act", iteration.act, loop.packed, stepper.timestep, self.shelf)
        steps = stepper.collect(first_step.decision, act, quota)
        return self._format.write(steps, stepper.timestep)

    def temporary_bytes(self, hparams: HParams) -> int:
        """Return what an iteration's call allocates, and the device's copy of the rollout."""
        state = self.shapes(hparams)
        packed, constants, _ = self._begin(state._replace(memory=None), hparams).out_info
        iterate = self._iterate(LoopState(packed, state.memory), constants, donate=True)
        return self._format.shape.size + beyond_arguments(iterate)

    def evaluate(
        self,
        env: EvaluationEnv,
        who: Contestants,
        episodes: int,
        greedy: bool,
        other: Controller | None = None,
    ) -> Evaluation:
        pool, quota = self._pools.evaluation(env.env, episodes)
        count, rows = len(quota), self._members * len(quota)
        fixed = {name: np.full(self._members, x) for name, x in env_params(env.settings).items()}
        params = self._params(who.values) | fixed
        pool.configure(
            _for_each_env({k: params[k] for k in env.env.traced_params}, count), apart=True
        )
        obs = pool.reset(_env_seeds(who.seeds, who.streams, KeyPurpose.EVALUATION, count))
        size = other.carry_size if other else self._sizes.own_carry
        size += env.opponent.controller.carry_size + SEATING if env.opponent else 0
        carry, who = np.zeros((rows, size), np.float32), self.with_opponent(env, who)
        start = Timestep(obs, np.ones(rows, bool), carry if carry.size else None)
        stepper = Stepper(env.env, self._sizes, pool, start, other.action_space if other else None)

        def choose(setup: TrainingSetup, who: Contestants, *varying: Any) -> Decision:
            def key(seed: Array, stream: Array) -> Array:
                return keys_for(seed, stream, KeyPurpose.EVALUATION)[0]

            player, noiseless = env.facing(other or setup.regime.actor, greedy)
            keys = None if noiseless else jax.vmap(key)(who.seeds, who.streams)
            return collector.act(player, setup.names, env.weights(who), who.values, keys, *varying)

        shelf = self.shelf if env.is_built_in and not other else self._own_shelf
        name = "evaluate", rows, greedy, other, env.key if env.opponent else None
        act = self._acting(name, choose, who, start, shelf)
        table = Scores.blank((quota[0], rows), env.columns)
        scores, played = Scores.blank((rows,), env.columns), np.zeros(rows, int)
        for step in stepper.episodes(None, act, np.tile(quota, self._members)):
            scored = env.scored(step.outcome, step.outcome.info, stepper.timestep.carry, np)
            scores = scores.step(*scored, step.valid, np)
            for row in np.flatnonzero(step.valid & stepper.timestep.first):
                for ended, running in zip(table, scores, strict=True):
                    ended[played[row], row], running[row] = running[row], 0
                played[row] += 1
        by_round = (x.reshape(len(x), self._members, count, *x.shape[2:]) for x in table)
        return Evaluation.of(Scores(*(x.swapaxes(0, 1) for x in by_round)), episodes, env)

    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        """The envs are saved first, and put back afterwards."""
        saved = self.pool.save()
        if saved is None or not self.pool.restore(saved):
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. "
                "Make the env picklable."
            )
        light, until = state._replace(memory=None), np.asarray(state.iteration) + 1
        packed, constants, first_step = self._begin(light, hparams)(light, hparams, until)
        loop, quota = LoopState(packed, state.memory), np.asarray(first_step.quota)
        args = (
            loop,
            constants,
            self._collect(self._stepper(state), loop, first_step, quota),
            self._data,
        )
        self.pool.restore(saved)
        finish = jax.jit(functools.partial(iteration.finish, self.setup, self._format, epochs))
        return self.shelf.program(("inspect", epochs), lambda: finish.trace(*args)).result()(*args)[
            1
        ]

    def save_envs(self) -> list[bytes] | None:
        """Return each env as a pickle, or None if they cannot be saved or have failed."""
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
        obs = self._reset(state, hparams, KeyPurpose.RESETS)
        blank = jax.tree.map(np.zeros_like, jax.device_get(state.envs))
        envs = blank._replace(obs=obs, first=~blank.first)
        return state._replace(envs=self.population.place(envs, BY_ENV))

    def close(self) -> None:
        """Close the envs and end their workers."""
        super().close()
        self._pools.close()


def _for_each_env(params: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    return {name: np.repeat(np.asarray(values), count) for name, values in params.items()}


def _env_seeds(seeds: Any, iterations: Any, purpose: KeyPurpose, count: int) -> list[int]:
    """Return seeds for the resets of `count` envs of each member, member after member."""
    entropy = np.stack(np.broadcast_arrays(seeds, iterations, int(purpose)), 1).tolist()
    states = [np.random.SeedSequence(each).generate_state(count) for each in entropy]
    return (np.concatenate(states) >> 1).tolist()
