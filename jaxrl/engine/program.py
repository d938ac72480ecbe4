"""A population's training as compiled calls on plain data. This is all that the driver sees."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.accel import cpu
from jaxrl.config.guidance import TOP_LEVEL
from jaxrl.core.types import Minibatch, Weights
from jaxrl.engine import evolution, loop, stopping
from jaxrl.engine.evaluation import Contestants, Evaluation, EvaluationEnv
from jaxrl.engine.population import BY_ENV, BY_MEMBER, STATE_SPECS, Population, fetch
from jaxrl.engine.setup import TrainingSetup, plain
from jaxrl.engine.state import HParams, Start, State
from jaxrl.engine.status import Status, StatusPoint, written
from jaxrl.kept.shelf import Shelf
from jaxrl.learn.controllers import Controller
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.replay import tables


class Chunk(NamedTuple):
    """What training up to some status points gives."""

    state: State
    status: Status  # [P, points, ...]
    upcoming: Array  # [P, S] the settings that the next iteration would use


class ChunkInterrupted(Exception):
    """An env's `error` ended a chunk. `chunk` holds all up to the last whole iteration."""

    def __init__(self, error: BaseException, chunk: Chunk) -> None:
        self.error, self.chunk = error, chunk


class Program(abc.ABC):
    """The calls that train and evaluate one group of members.

    Every state that it takes or gives is `plain`, and every array has a row for each member and
    for any padding.

    Args:
        build: Makes the setup. It is called only when something has to be traced.
        population: Where the members live.
        shelf: Holds the compiled calls.
        demonstrations: The recorded steps that training reads, in NumPy.
    """

    def __init__(
        self,
        build: Callable[[], TrainingSetup],
        population: Population,
        shelf: Shelf | None = None,
        demonstrations: Demonstrations | None = None,
    ) -> None:
        self._build, self.population, self.shelf = build, population, shelf or Shelf()
        self._state_shardings, self._by_member = population.shardings((STATE_SPECS, BY_MEMBER))
        self._demonstrations = demonstrations
        self._host_memories: set[tables.HostMemory] = set()

    @functools.cached_property
    def setup(self) -> TrainingSetup:
        with jax.core.eval_context():  # its arrays must be real, even if a trace asks first
            return self._build()

    @functools.cached_property
    def _data(self) -> Demonstrations | None:
        """The demonstrations, with a copy on each device."""
        everywhere = self.population.shardings(jax.P())
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, everywhere, x.__getitem__),
            self._demonstrations,
        )

    @property
    @abc.abstractmethod
    def max_points(self) -> int:
        """How many status points one chunk can have."""

    @abc.abstractmethod
    def run_chunk(self, state: State, hparams: HParams, points: Sequence[StatusPoint]) -> Chunk:
        """Train up to each point in turn. The old state's buffers are taken for the result."""

    @abc.abstractmethod
    def step(self, state: State, hparams: HParams, point: StatusPoint) -> tuple[State, Status]:
        """Train up to one point, and leave the old state usable."""

    @abc.abstractmethod
    def evaluate(
        self,
        env: EvaluationEnv,
        who: Contestants,
        episodes: int,
        greedy: bool,
        other: Controller | None = None,
    ) -> Evaluation:
        """Play some episodes with each policy, on envs apart from those that train.

        If an `other` policy is to play the same episodes, `who.weights` are its numbers.
        """

    @abc.abstractmethod
    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        """Return the next iteration's minibatches, `[P, epochs, M, L, B, ...]`."""

    @abc.abstractmethod
    def temporary_bytes(self, hparams: HParams) -> int:
        """Return what training needs on one device beside the state. This compiles it."""

    def with_opponent(self, env: EvaluationEnv, who: Contestants) -> Contestants:
        """Add the numbers of any opponent."""
        return who._replace(opponent=env.opponent and self.population.place(env.opponent.numbers))

    def compile(self, hparams: HParams, start: Start | None, fresh: bool) -> None:
        """Start to compile training, and `init` if the state is to be `fresh`."""
        if fresh:
            self._init(hparams, start)

    def compile_evaluation(  # noqa: B027 (on Python envs there is little to compile)
        self, env: EvaluationEnv, hparams: HParams, episodes: int, greedy: bool
    ) -> None:
        """Start to compile `evaluate`."""

    def init(self, hparams: HParams, start: Start | None = None) -> State:
        """Make the state before training. `start` has a row for each member, in NumPy."""
        compiled = self._init(hparams, start).result()
        return self.with_host_tables(compiled(hparams, self.population.place(start), self._data))

    def _init(self, hparams: HParams, start: Start | None) -> Future[Any]:
        def trace() -> jax.stages.Traced:
            return self.jitted_init.trace(hparams, self.population.place(start), self._data)

        return self.shelf.program(("init", start is None), trace)

    @functools.cached_property
    def jitted_init(self) -> Any:
        """`init` as a function that JAX can transform."""
        setup, each = self.setup, functools.partial(self.population.map, in_specs=BY_MEMBER)

        def first(hparams: HParams, start: Start | None, data: Demonstrations | None) -> State:
            def member(hparams: HParams, weights: Weights | None) -> State:
                return plain(loop.init(setup, hparams, weights))

            # Not vmapped: batched orthogonal initialisers deadlock the CPU back end of JAX 0.10.
            weights = None
            if start or setup.pretraining:
                draw = functools.partial(loop.random_weights, setup)
                weights = each(draw, out_specs=BY_MEMBER, vmapped=False)(hparams)
                prepare = functools.partial(loop.first_weights, setup)
                weights = each(prepare, out_specs=BY_MEMBER, data=data)(hparams, weights, start)
            return each(member, out_specs=STATE_SPECS, vmapped=False)(hparams, weights)

        return jax.jit(first, out_shardings=self._state_shardings)

    def shapes(self, hparams: HParams) -> State:
        """Return the shapes, dtypes and shardings of the state, without making it."""

        def trace() -> State:
            shapes = self.jitted_init.trace(hparams, None, self._data).out_info
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)

        shapes = self.shelf.value("shapes", trace)
        shardings = jax.tree.broadcast(self._state_shardings, shapes)
        return jax.tree.map(lambda x, where: x.update(sharding=where), shapes, shardings)

    def with_host_tables(self, tree: Any) -> Any:
        """Allocate the tables in host memory that a state, or a part of one, stands for."""
        tree = tables.attach(tree, lambda numbers: self.population.place(numbers, BY_ENV))
        self._host_memories |= {table.memory for table in tables.on_host(tree)}
        return tree

    def standstill(self) -> list[StatusPoint]:
        """Return the points of a chunk that reads the status and trains nothing."""
        until = np.zeros(self.population.padded, np.int32)
        return [StatusPoint(until, until > 0)]

    def at_point(self, state: State, hparams: HParams, point: StatusPoint) -> tuple[State, Status]:
        """At a status point: select if that is due, read the status, and start new log windows."""
        setup = self.setup
        stop_code = functools.partial(stopping.stop_code, watch_return=setup.watch_return)
        code = jax.vmap(stop_code)(state, hparams.limits)
        if setup.pbt is not None:
            running = (code == 0) & (point.until > 0)
            light = state._replace(envs=None, memory=None)  # type: ignore[arg-type]
            chosen = lax.cond(
                point.select,
                lambda: evolution.selection(setup, light, hparams.seed, running),
                lambda: light,
            )
            state = chosen._replace(envs=state.envs, memory=state.memory)
        status = Status.of(state, code)
        # A member that has stopped keeps its window until its row is written.
        flush = point.flush & ((code == 0) | (point.until == 0))
        window = jnp.where(flush[:, None, None], written(state.window), state.window)
        return state._replace(window=window), status

    @functools.cached_property
    def upcoming(self) -> Callable[[State, HParams], Array]:
        """Gives the settings `[P, S]` that the next iteration would use, and evaluation does.

        But the env's parameters are those of a curriculum's last level, since returns at different
        levels could not be compared.
        """
        setup = self.setup

        def member(state: State, hparams: HParams) -> Array:
            values = loop.current_settings(setup, state, hparams)
            if state.standing is None:
                return values
            top = state._replace(standing=state.standing._replace(level=jnp.int32(TOP_LEVEL)))
            of_env = np.array([name.startswith("env.") for name in setup.setting_names])
            return jnp.where(of_env, loop.current_settings(setup, top, hparams), values)

        return jax.jit(jax.vmap(member))

    def clear_windows(self, state: State, which: np.ndarray) -> State:
        """Start a new log window for the members in the mask `which`."""
        window = fetch(state.window, len(which))
        window = np.where(which[:, None, None], written(window), window)
        return state._replace(window=self.population.place(window))

    def save_envs(self) -> list[bytes] | None:
        """Return the state of envs that is not part of `State`, or None if it cannot be saved."""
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


def beyond_arguments(compiled: jax.stages.Compiled) -> int:
    """Return the bytes that a call allocates on one device, by the compiler's account."""
    sizes: Any = compiled.memory_analysis()
    cpu.release_freed_memory()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
