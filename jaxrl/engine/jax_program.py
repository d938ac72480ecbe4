"""The `Program` for JAX envs, in which a whole chunk of training is one compiled call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as Spec

from jaxrl.core.types import Minibatch
from jaxrl.engine import evaluation, loop
from jaxrl.engine.evaluation import Contestants, Evaluation, EvaluationEnv, Scores
from jaxrl.engine.population import BY_MEMBER, STATE_SPECS, fetch
from jaxrl.engine.program import Chunk, Program, beyond_arguments
from jaxrl.engine.setup import plain
from jaxrl.engine.state import HParams, KeyPurpose, Start, State, keys_for
from jaxrl.engine.status import Status, StatusPoint
from jaxrl.learn.controllers import Controller

_MOST_POINTS, _FEWEST_POINTS, _STATUS_ROWS = 128, 8, 2**16  # of one chunk


class JaxProgram(Program):
    """The device runs from one status point to the next by itself, and waits at none."""

    @property
    def max_points(self) -> int:
        return int(np.clip(_STATUS_ROWS // self.population.padded, _FEWEST_POINTS, _MOST_POINTS))

    def compile(self, hparams: HParams, start: Start | None, fresh: bool) -> None:
        super().compile(hparams, start, fresh)
        self._chunk(hparams)

    def run_chunk(self, state: State, hparams: HParams, points: Sequence[StatusPoint]) -> Chunk:
        return self._chunk(hparams).result()(state, hparams, self._data, *self._stacked(points))

    def _chunk(self, hparams: HParams) -> Future[Any]:
        return self.shelf.program("chunk", lambda: self.trace_chunk(hparams))

    def trace_chunk(self, hparams: HParams) -> jax.stages.Traced:
        """Trace the program that `run_chunk` runs."""

        def chunk(
            state: State, hparams: HParams, data: Any, points: StatusPoint, count: Array
        ) -> Chunk:
            def to_point(index: Array, so_far: tuple[State, Status]) -> tuple[State, Status]:
                point = jax.tree.map(lambda x: x[index], points)
                state, status = self._advance(so_far[0], hparams, data, point)
                write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=1)
                return state, jax.tree.map(write, so_far[1], status)

            blank = jax.tree.map(
                lambda x: jnp.zeros((len(x), self.max_points, x.shape[1]), x.dtype),
                jax.eval_shape(Status.of, state, state.fault),
            )
            state, status = lax.fori_loop(0, count, to_point, (self.setup.live(state), blank))
            return Chunk(plain(state), status, self.upcoming(state, hparams))

        shardings = Chunk(self._state_shardings, self._by_member, self._by_member)
        jitted = jax.jit(chunk, out_shardings=shardings, donate_argnums=0)
        return jitted.trace(
            self.shapes(hparams), hparams, self._data, *self._stacked(self.standstill())
        )

    def _advance(
        self, state: State, hparams: HParams, data: Any, point: StatusPoint
    ) -> tuple[State, Status]:
        def advance(state: State, hparams: HParams, until: Array, data: Any) -> State:
            return loop.advance(self.setup.given(hparams, data), state, hparams, until)

        state = self.population.update(advance, state, hparams, point.until, data=data)
        return self.at_point(state, hparams, point)

    def _stacked(self, points: Sequence[StatusPoint]) -> tuple[StatusPoint, np.int32]:
        """Pad the points to `max_points`, so that one compile serves every chunk."""
        rows = np.minimum(np.arange(self.max_points), len(points) - 1)
        stacked = StatusPoint._make(np.stack(field)[rows] for field in zip(*points, strict=True))
        return stacked, np.int32(len(points))

    def temporary_bytes(self, hparams: HParams) -> int:
        return beyond_arguments(self._chunk(hparams).result())

    def step(self, state: State, hparams: HParams, point: StatusPoint) -> tuple[State, Status]:
        return self._step(state, hparams, self._data, point)

    @functools.cached_property
    def _step(self) -> Any:
        """This is jitted and not compiled ahead, since a user may call it under their own `jit`."""

        def step(
            state: State, hparams: HParams, data: Any, point: StatusPoint
        ) -> tuple[State, Status]:
            state, status = self._advance(self.setup.live(state), hparams, data, point)
            return plain(state), status

        return jax.jit(step, out_shardings=(self._state_shardings, self._by_member))

    def compile_evaluation(
        self, env: EvaluationEnv, hparams: HParams, episodes: int, greedy: bool
    ) -> None:
        state = self.shapes(hparams)
        who = Contestants(state.learner.weights, hparams.seed, hparams.seed, state.settings)
        self._evaluation(env, self.with_opponent(env, who), episodes, greedy)

    def evaluate(
        self,
        env: EvaluationEnv,
        who: Contestants,
        episodes: int,
        greedy: bool,
        other: Controller | None = None,
    ) -> Evaluation:
        who = self.with_opponent(env, who)
        scores = self._evaluation(env, who, episodes, greedy, other).result()(who)
        scores = fetch(scores, self.population.padded)
        env.env.raise_failure()
        return Evaluation.of(scores, episodes, env)

    def _evaluation(
        self,
        env: EvaluationEnv,
        who: Contestants,
        episodes: int,
        greedy: bool,
        other: Controller | None = None,
    ) -> Future[Any]:
        def member(own: Contestants) -> Scores:
            key = keys_for(own.seeds, own.streams, KeyPurpose.EVALUATION)[0]
            player, settings = other or self.setup.regime.actor, self.setup.named(own.values)
            return evaluation.evaluate(
                env, player, episodes, greedy, env.weights(own), key, settings
            )

        jitted = jax.jit(self.population.map(member, BY_MEMBER, BY_MEMBER))
        name, lasting = ("evaluate", env.key, episodes, greedy, other), env.is_built_in
        return self.shelf.program(name, lambda: jitted.trace(who), lasting and other is None)

    def inspect(self, state: State, hparams: HParams, epochs: int) -> Minibatch:
        def member(state: State, hparams: HParams, data: Any) -> Minibatch:
            setup = dataclasses.replace(self.setup.given(hparams, data), block_length=1)
            state = self.setup.live(state)
            active = loop.upcoming(setup, state, hparams, state.iteration + 1)
            planned = loop.plan(setup, state, loop.begin(setup, state, hparams, active))
            batches = loop.run_block(setup, state, hparams.limits, planned, epochs)[2]
            return _with_carries(batches, lambda carry: carry[:, :, None])

        def everyone(state: State, hparams: HParams, data: Any) -> Minibatch:
            by_column = Spec(BY_MEMBER[0], None, None, None, STATE_SPECS.envs[1])
            return self.population.map(member, (STATE_SPECS, BY_MEMBER), by_column, data=data)(
                state, hparams
            )

        args = state, hparams, self._data
        compiled = self.shelf.program(("inspect", epochs), lambda: jax.jit(everyone).trace(*args))
        return _with_carries(compiled.result()(*args), lambda carry: carry[:, :, :, 0])


def _with_carries(batches: Any, change: Callable[[Array], Array]) -> Any:
    """Change the carry of some minibatches, or of each team's."""
    return jax.tree.map(
        lambda own: own._replace(carry=change(own.carry)),
        batches,
        is_leaf=lambda x: isinstance(x, Minibatch),
    )
