"""The compiled program of one group of members on JAX envs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as Spec

from jaxrl.accel import cpu
from jaxrl.core import counters
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Minibatch, Weights
from jaxrl.engine import blocks, evaluation, evolution, iteration, stopping
from jaxrl.engine.evaluation import Evaluation, EvaluationEnv
from jaxrl.engine.metrics import metric_names, written
from jaxrl.engine.population import BY_ENV, BY_MEMBER, STATE_SPECS, Population, fetch
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import Counts, HParams, KeyPurpose, State, keys_for
from jaxrl.envs.protocol import JaxEnv
from jaxrl.learn.replay import tables

_MOST_POINTS, _FEWEST_POINTS, _STATUS_ROWS = 128, 8, 2**16  # of one chunk


class Status(NamedTuple):
    """What the host learns at a bound, in two arrays, since each transfer has a price.

    A chunk's has a second axis, `[P, bounds, ...]`.
    """

    whole: Any  # [P, 4 + 2 * counts] iteration, stop code, fault, parent, then the counts' words
    real: Any  # [P, 1 + S + 2 * metrics] the recent return, the settings, then the window

    def at(self, point: int) -> Status:
        return Status(self.whole[:, point], self.real[:, point])

    @property
    def iteration(self) -> Any:
        return self.whole[..., 0]

    @property
    def stop_code(self) -> Any:
        return self.whole[..., 1]


class MemberStats(NamedTuple):
    """A status by name, `[P]` each."""

    iteration: Any
    stop_code: Any
    fault: Any
    parent: Any
    counts: dict[str, Any]  # [P, 2] words
    recent_return: Any
    settings: dict[str, Any]
    metrics: dict[str, Any]  # NaN where nothing was counted

    @classmethod
    def of(cls, setup: TrainingSetup, status: Status, xp: Any = np) -> MemberStats:
        """Unpack a status. `xp` is NumPy, or `jax.numpy` for one that is traced."""
        whole, real = status
        counts = {name: whole[:, 4 + 2 * i : 6 + 2 * i] for i, name in enumerate(Counts._fields)}
        settings = setup.named(real[:, 1:].T)
        if "epochs" in settings:
            settings["epochs"] = rounded(settings["epochs"])
        window = real[:, 1 + len(settings) :]
        counted = window[:, 1::2] > 0  # nothing is divided by NaN, which would spoil a derivative
        means = xp.where(counted, window[:, ::2] / xp.where(counted, window[:, 1::2], 1), xp.nan)
        named = dict(zip(metric_names(setup), means.T, strict=True))
        iteration, code, fault, parent = whole[:, :4].T
        return cls(iteration, code, fault, parent, counts, real[:, 0], settings, named)

    def by_name(self, xp: Any = np) -> dict[str, Any]:
        """The metrics of a step, as users get them. JAX has no int64, so its counts are float32."""
        counts = {
            name: counters.to_int(x) if xp is np else x[:, 0] * float(counters.WORD) + x[:, 1]
            for name, x in self.counts.items()
        }
        stopped = self.stop_code > 0
        return (
            {"iteration": self.iteration, "stopped": stopped}
            | counts
            | self.metrics
            | self.settings
        )


def status_of(state: State, code: Array) -> Status:
    """The status of a population whose members have these stop codes `[P]`."""
    parent = jnp.full_like(code, -1) if state.evolution is None else state.evolution.parent
    whole = [jnp.stack([state.iteration, code, state.fault, parent], 1), *state.counts]
    recent, _ = jax.vmap(stopping.recent_return)(state.recent)
    real = [recent[:, None], state.settings, state.window.reshape(len(code), -1)]
    return Status(jnp.concatenate(whole, 1), jnp.concatenate(real, 1))


class StatusPoint(NamedTuple):
    """An iteration at which the device records its status, and what else happens there."""

    until: np.ndarray  # [padded] iterations; 0 holds a member still
    flush: np.ndarray  # [padded] bool: start a new log window
    select: np.bool_ = np.False_  # a round of population-based training


def beyond_arguments(traced: jax.stages.Traced) -> int:
    """The bytes that a call allocates on one device, by the compiler's account."""
    sizes: Any = traced.lower().compile().memory_analysis()
    cpu.release_freed_memory()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class Program:
    """`advance` is the one function that trains. It takes the state's buffers for its result.

    Members are in sweep order, and each `num_seeds` in a row are one point of the sweep.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        population: Population,
        evaluation_env: EvaluationEnv,
        num_seeds: int = 1,
    ) -> None:
        self.setup, self.population, self.evaluation_env = setup, population, evaluation_env
        self.num_seeds = num_seeds
        self.shardings = population.shardings(STATE_SPECS)
        self._compiled: dict[Any, Any] = {}
        self._host_memories: set[tables.HostMemory] = set()

    @property
    def max_points(self) -> int:
        """How many bounds one chunk can have."""
        return int(np.clip(_STATUS_ROWS // self.population.padded, _FEWEST_POINTS, _MOST_POINTS))

    def _jit(self, name: Any, function: Callable[..., Any], **options: Any) -> Any:
        if name not in self._compiled:
            self._compiled[name] = jax.jit(function, **options)
        return self._compiled[name]

    def _jit_update(self, name: str, function: Callable[..., Any], donate: bool) -> Any:
        """For a function from a state to a state and something per member."""
        shardings = (self.shardings, self.population.shardings(BY_MEMBER))
        return self._jit(
            (name, donate), function, out_shardings=shardings, donate_argnums=(0,) * donate
        )

    def init_function(self, hparams: HParams, weights: Weights | None, obs: Any = None) -> State:
        # Not vmapped: batched orthogonal initialisers deadlock the CPU back end of JAX 0.10.
        def member(hparams: HParams, obs: Any) -> State:
            return iteration.init(self.setup, hparams, weights, obs)

        return self.population.map(member, BY_MEMBER, STATE_SPECS, vmapped=False)(hparams, obs)

    def _jitted_init(self) -> Any:
        return self._jit("init", self.init_function, out_shardings=self.shardings)

    def init(self, hparams: HParams, weights: Weights | None = None) -> State:
        """The population's state before training, with random weights unless some are given."""
        return self.with_host_tables(self._jitted_init()(hparams, weights))

    def with_host_tables(self, tree: Any) -> Any:
        """Allocate the tables in host memory that a state, or a part of one, stands for."""
        tree = tables.attach(tree, lambda numbers: self.population.place(numbers, BY_ENV))
        self._host_memories |= {table.memory for table in tables.on_host(tree)}
        return tree

    def shapes(self, hparams: HParams) -> State:
        """The shapes and dtypes of the state, without making it."""
        return self._jitted_init().eval_shape(hparams, None)

    def close_chunk(
        self, state: State, hparams: HParams, point: StatusPoint
    ) -> tuple[State, Status]:
        """At a status point: select if that is due, read the status, and start new log windows."""
        setup = self.setup
        code = jax.vmap(lambda s, h: stopping.stop_code(s, h.limits, setup.watch_return))(
            state, hparams
        )
        if setup.pbt is not None:
            running = (code == 0) & (point.until > 0)
            light = state._replace(envs=None)  # type: ignore[arg-type]
            chosen = lax.cond(
                point.select,
                lambda: evolution.selection(setup, light, hparams.seed, running, self.num_seeds),
                lambda: light,
            )
            state = state._replace(learner=chosen.learner, evolution=chosen.evolution)
        status = status_of(state, code)
        # A member that has stopped keeps its window until its row is written.
        flush = point.flush & ((code == 0) | (point.until == 0))
        window = jnp.where(flush[:, None, None], written(state.window), state.window)
        return state._replace(window=window), status

    def advance_function(
        self, state: State, hparams: HParams, point: StatusPoint
    ) -> tuple[State, Status]:
        loop = blocks.advance if self.setup.block_length else iteration.advance
        advance = functools.partial(loop, self.setup)
        return self.close_chunk(
            self.population.update(advance, state, hparams, point.until), hparams, point
        )

    def advance(
        self, state: State, hparams: HParams, point: StatusPoint, donate: bool = True
    ) -> tuple[State, Status]:
        """Train up to a status point. With `donate`, the old state can no longer be used."""
        return self._jit_update("advance", self.advance_function, donate)(state, hparams, point)

    def _chunk_function(
        self, state: State, hparams: HParams, points: StatusPoint, count: Array
    ) -> tuple[State, Status]:
        def to_point(index: Array, loop: tuple[State, Status]) -> tuple[State, Status]:
            point = jax.tree.map(lambda x: x[index], points)
            state, status = self.advance_function(loop[0], hparams, point)
            write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=1)
            return state, jax.tree.map(write, loop[1], status)

        first = jax.tree.map(lambda x: x[0], points)
        blank = jax.tree.map(
            lambda x: jnp.zeros((len(x), self.max_points, x.shape[1]), x.dtype),
            jax.eval_shape(self.close_chunk, state, hparams, first)[1],
        )
        return lax.fori_loop(0, count, to_point, (state, blank))

    def _stacked(self, points: Sequence[StatusPoint]) -> tuple[StatusPoint, np.int32]:
        """Padded to `max_points`, so that one compile serves every chunk."""
        rows = np.minimum(np.arange(self.max_points), len(points) - 1)
        stacked = StatusPoint._make(np.stack(field)[rows] for field in zip(*points, strict=True))
        return stacked, np.int32(len(points))

    def run_chunk(
        self, state: State, hparams: HParams, points: Sequence[StatusPoint]
    ) -> tuple[State, Status]:
        """`advance` to each bound in turn, in one call, so that the device waits at none."""
        jitted = self._jit_update("chunk", self._chunk_function, True)
        return jitted(state, hparams, *self._stacked(points))

    def _standstill(self) -> list[StatusPoint]:
        until = np.zeros(self.population.padded, np.int32)
        return [StatusPoint(until, until > 0)]

    def trace_chunk(self, hparams: HParams) -> jax.stages.Traced:
        """The program that `run_chunk` runs, for those who would inspect it."""
        jitted = self._jit_update("chunk", self._chunk_function, True)
        return jitted.trace(self.shapes(hparams), hparams, *self._stacked(self._standstill()))

    def temporary_bytes(self, hparams: HParams) -> int:
        """What a chunk needs on one device beside the state. This compiles it."""
        return beyond_arguments(self.trace_chunk(hparams))

    def warm_up(self, state: State, hparams: HParams) -> tuple[State, Status]:
        """Compile, and read the status, without training."""
        result = self.run_chunk(state, hparams, self._standstill())
        cpu.release_freed_memory()
        return result

    def clear_windows(self, state: State, which: np.ndarray) -> State:
        """Start a new log window for the members `which`."""
        window = fetch(state.window, len(which))
        window = np.where(which[:, None, None], written(window), window)
        return state._replace(window=self.population.place(window))

    def settings(self, state: State, hparams: HParams) -> Array:
        """What the next iteration would use, `[P, S]`."""
        current = jax.vmap(functools.partial(iteration.current_settings, self.setup))
        return self._jit("settings", current)(state._replace(memory=None), hparams)

    def evaluate(
        self,
        weights: Weights,
        seeds: Array,
        iterations: Array,
        values: Array,
        episodes: int,
        greedy: bool = True,
    ) -> Evaluation:
        """All arguments are placed, and the result has their padding."""
        (env, fixed, _), actor = self.evaluation_env, self.setup.regime.actor
        assert isinstance(env, JaxEnv)

        def member(
            weights: Weights, seed: Array, iteration: Array, values: Array
        ) -> evaluation.Scores:
            key = keys_for(seed, iteration, KeyPurpose.EVALUATION)[0]
            settings = {**self.setup.named(values), **fixed}
            return evaluation.evaluate(env, actor, episodes, greedy, weights, key, settings)

        run = self._jit(
            ("evaluate", episodes, greedy), self.population.map(member, BY_MEMBER, BY_MEMBER)
        )
        return Evaluation.of(fetch(run(weights, seeds, iterations, values), self.population.padded))

    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        """The next iteration's minibatches for every member, `[P, epochs, M, L, B, ...]`."""

        def member(state: State, hparams: HParams) -> Any:
            active = iteration.is_active(self.setup, state, hparams, state.iteration + 1)
            batches = iteration.iterate(self.setup, state, hparams, active, epochs)[1]
            assert batches is not None
            return batches._replace(carry=batches.carry[:, :, None])

        by_column = Spec(BY_MEMBER[0], None, None, None, STATE_SPECS.envs[1])
        mapped = self.population.map(member, (STATE_SPECS, BY_MEMBER), by_column)
        batches = self._jit(("inspect", epochs), mapped)(state, hparams)
        return batches._replace(carry=batches.carry[:, :, :, 0])

    def save_envs(self) -> list[bytes] | None:
        """The state of envs that is not part of `State`, or None if it cannot be saved."""
        return []

    def restore_envs(
        self, state: State, hparams: HParams, saved: list[bytes] | None, warn: Callable[[str], None]
    ) -> State:
        """Put back what `save_envs` returned, and return the state to go on from."""
        return state

    def close(self) -> None:
        """Release what is not freed with the object."""
        for memory in self._host_memories:
            memory.arrays.clear()
