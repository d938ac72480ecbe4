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
from jaxrl.envs.protocol import Env, EnvPool, Outcome
from jaxrl.errors import ConfigError
from jaxrl.networks.products import plain_products
from jaxrl.ops import inlining
from jaxrl.ops.transcript import Transcript, transcribe
from jaxrl.training import host_collect, iteration
from jaxrl.training.collect import Turn
from jaxrl.training.evaluation import Evaluation, Scores
from jaxrl.training.host_collect import Act, Choice, Place, Step, Walk, by_member
from jaxrl.training.host_pools import Pools
from jaxrl.training.job import Job
from jaxrl.training.parcels import Bundle, ByteFormat
from jaxrl.training.population import BY_ENV, BY_MEMBER, Population, for_each
from jaxrl.training.program import Bound, Program, Status, beyond_arguments
from jaxrl.training.state import KEYS, Hyper, Purpose, State, keys_for

_MOST_INLINED = 3e6  # multiply-adds; above this the libraries' products and other cores gain more


class Loop(NamedTuple):
    """What passes from one iteration's call to the next."""

    bundle: Any  # the state without its memory, the next turn, and the noise of all its actions
    memory: Any


class Opening(NamedTuple):
    """What the host needs to start an iteration. One of a single step needs nothing more."""

    quota: Array
    choice: Choice


class CutShort(Exception):
    """An env's `error` ended a chunk. The state and status are of the last whole iteration."""

    def __init__(self, error: BaseException, state: State, status: Status) -> None:
        self.error, self.state, self.status = error, state, status


class HostProgram(Program):
    """All members live on one device, and all their envs in one pool."""

    def __init__(self, job: Job, population: Population, evaluation_env: Env) -> None:
        super().__init__(job, population, evaluation_env)
        self._pools = Pools(job.env, evaluation_env, population.padded, job.num_envs)
        self._formats: Any = None  # the ByteFormat of a step, and that of a place
        self._transcripts: dict[Any, Transcript | None] = {}
        self._members = population.padded
        self._loop_shardings = population.shardings((Loop(BY_MEMBER, BY_ENV), BY_MEMBER))
        everywhere = population.shardings(jax.P())
        self._time = functools.lru_cache(4096)(lambda t: jax.device_put(np.int32(t), everywhere))

    @property
    def most_bounds(self) -> int:
        return 1  # the host takes part in every step anyway

    @property
    def pool(self) -> EnvPool:
        return self._pools.training()

    def init(self, hyper: Hyper, weights: Weights | None = None) -> State:
        obs = self.pool.reset(_env_seeds(hyper.seed, 0, Purpose.FIRST_RESET, self.job.num_envs))
        return self._jitted_init()(hyper, weights, by_member(obs, self._members))

    def shapes(self, hyper: Hyper) -> State:
        obs = self.job.env.spec.zeros(self._members, self.job.num_envs)
        return jax.eval_shape(self.init_function, hyper, None, obs)

    def _acting(self, name: Any, function: Callable[..., Choice], given: Any, walk: Walk) -> Act:
        """`function(given, obs, time, memory)`: in NumPy if that is faster, else compiled."""
        if name not in self._transcripts:
            obs, memory = walk.place.obs, walk.place.memory(walk.place.first)
            with plain_products():
                self._transcripts[name] = transcribe(function, given, obs, np.int32(0), memory)
        if transcript := self._transcripts[name]:
            return transcript.bind(given)
        compiled = self._jit(name, function)
        return lambda obs, time, memory: compiled(given, obs, self._time(time), memory)

    def _choose(self, held: tuple[State, Turn, Array], *seen: Any) -> Choice:
        state, turn, noise = held
        return host_collect.act(self.job, state.learner.weights, turn.values, noise, *seen)

    def _training(self, bundle: Bundle, *seen: Any) -> Choice:
        return self._choose(bundle.open(), *seen)

    def _evaluating(self, given: tuple[Weights, Array, Any], *seen: Any) -> Choice:
        return host_collect.act(self.job, *given, *seen)

    def _next(self, state: State, hyper: Hyper, until: Array) -> tuple[State, Turn, Array]:
        """What a loop's bundle holds."""
        job, state = self.job, state._replace(memory=None)

        def member(state: State, hyper: Hyper, until: Array) -> tuple[Turn, Array]:
            turn = iteration.begin(job, state, hyper, iteration.is_active(job, state, hyper, until))
            noise = job.agent.actor.noise(turn.keys[0], (job.steps, job.num_envs))
            return turn._replace(keys=jax.random.key_data(turn.keys)), noise

        turn, noise = for_each(member, state, hyper, until)
        return state, turn, noise

    def _opening(self, held: tuple[State, Turn, Array]) -> Opening:
        def choose(held: tuple[State, Turn, Array], active: Array) -> Choice:
            place = Place.of(held[0].envs)
            return self._choose(held, place.obs, 0, place.memory(active))

        quota = held[1].quota.ravel()
        # Apart, so that it rounds alike at a chunk's start and after learning.
        return Opening(quota, inlining.apart(choose, held, quota > 0))

    def _jit_step(self, name: Any, function: Callable[..., Any], **options: Any) -> Any:
        if self.job.gradient_work * self._members <= _MOST_INLINED and inlining.available():
            function = inlining.inlined(plain_products()(function))
            options["compiler_options"] = inlining.OPTIONS
        return self._jit(name, function, **options)

    def _begin(self, state: State, hyper: Hyper, until: Any) -> tuple[Loop, Bundle, Opening]:
        """The loop, what its iterations only read, and the first one's opening."""

        def begin(state: State, *given: Any) -> tuple[Bundle, Bundle, Opening]:
            held = self._next(state, *given)
            return Bundle.of(held), Bundle.of(given), self._opening(held)

        jitted = self._jit_step("begin", begin, out_shardings=self.population.shardings(BY_MEMBER))
        bundle, given, opening = jitted(state._replace(memory=None), hyper, until)
        return Loop(bundle, state.memory), given, opening

    def _collect(self, walk: Walk, loop: Loop, opening: Opening, quota: np.ndarray) -> np.ndarray:
        """The rollout's steps and where they end, as bytes."""
        several = self.job.steps > 1
        act = self._acting("choose", self._training, loop.bundle, walk) if several else None
        steps = walk.collect(opening.choice, act, quota)
        self._formats = self._formats or (ByteFormat.of(steps[0]), ByteFormat.of(walk.place))
        (step, place), data = self._formats, io.BytesIO()
        step.write(data, steps, self.job.steps)
        place.write(data, [walk.place], 1)
        return np.frombuffer(data.getvalue(), np.uint8)

    def _finish(
        self, record: int, loop: Loop, walked: Array, formats: Any = None
    ) -> tuple[State, Any]:
        (step, place), (state, turn, _) = formats or self._formats, loop.bundle.open()
        end = jax.tree.map(lambda x: x[0], place.read(walked[-place.size :]))
        collected = host_collect.as_collected(state.envs, step.read(walked[: -place.size]), end)
        turn = turn._replace(keys=jax.random.wrap_key_data(turn.keys, impl=KEYS))
        finish = functools.partial(iteration.finish, self.job, record=record)
        return for_each(finish, state._replace(memory=loop.memory), turn, collected)

    def _iterate(
        self, loop: Loop, given: Bundle, walked: Array, formats: Any = None
    ) -> tuple[Loop, Opening]:
        """Learn and begin again in one call, since DQN makes one for every few steps."""
        state, _ = self._finish(0, loop, walked, formats)
        held = self._next(state, *given.open())
        return Loop(loop.bundle.holding(held), state.memory), self._opening(held)

    def _close(self, bundle: Bundle, hyper: Hyper, bound: Bound) -> tuple[State, Status]:
        return self.close_chunk(bundle.open()[0], hyper, bound)

    def advance(
        self, state: State, hyper: Hyper, bound: Bound, donate: bool = True
    ) -> tuple[State, Status]:
        state, status, error = self._advance(state, hyper, bound, donate)
        if error is not None:
            raise error
        return state, status

    def _advance(
        self, state: State, hyper: Hyper, bound: Bound, donate: bool
    ) -> tuple[State, Status, BaseException | None]:
        """To the bound, or to the start of the iteration in which an env fails, with its error."""
        iterate = self._jit_step(
            ("iterate", donate),
            self._iterate,
            out_shardings=self._loop_shardings,
            donate_argnums=(0,) * donate,
        )
        walk, compile_only = Walk.at(self.job, self.pool, state.envs), not bound.until.any()
        loop, given, opening = self._begin(state, hyper, bound.until)
        error = None
        while np.count_nonzero(quota := np.asarray(opening.quota)) or compile_only:
            try:
                walked = self._collect(walk, loop, opening, quota)
            except BaseException as failure:
                error, bound = failure, Bound(bound.until, np.zeros_like(bound.flush))
                self._pools.close()  # the envs are ahead of the state
                break
            loop, opening = iterate(loop, given, walked)
            compile_only = False
            del walked  # before the next rollout is made
        state, status = self._jit_update("close", self._close, False)(loop.bundle, hyper, bound)
        return state._replace(memory=loop.memory), status, error

    def run_chunk(
        self, state: State, hyper: Hyper, bounds: Sequence[Bound]
    ) -> tuple[State, Status]:
        (bound,) = bounds
        state, status, error = self._advance(state, hyper, bound, True)
        status = jax.tree.map(lambda x: np.asarray(x)[:, None], status)
        if error is not None:
            raise CutShort(error, state, status)
        return state, status

    def temporary_bytes(self, hyper: Hyper) -> int:
        """Those of an iteration's call, with the device's copy of the rollout."""
        state, rows = self.shapes(hyper), self._members * self.job.num_envs
        one = jax.tree.map(
            lambda x: np.broadcast_to(np.zeros((), x.dtype), (rows, *x.shape[2:])),
            self.job.rollout_shapes,
        )
        place = Place(one.obs, one.first, one.carry if one.carry.size else None)
        info = dict.fromkeys(self.job.info_keys, one.reward)
        outcome = Outcome(one.next_obs, one.reward, one.terminated, one.truncated, info)
        formats = ByteFormat.of(Step(place, one.action, one.valid, outcome)), ByteFormat.of(place)
        size = self.job.steps * formats[0].size + formats[1].size
        loop, given, _ = jax.eval_shape(self._begin, state, hyper, state.iteration)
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
        obs = pool.reset(_env_seeds(seeds, iterations, Purpose.EVALUATION, len(quota)))
        carry = np.zeros((rows, self.job.agent.actor.carry_size), np.float32)
        walk = Walk(self.job, pool, Place(obs, np.ones(rows, bool), carry if carry.size else None))
        keys = jax.vmap(lambda *both: keys_for(*both, Purpose.EVALUATION)[0])
        given = (weights, values, None if greedy else keys(seeds, iterations))
        act = self._acting(("act", rows, greedy), self._evaluating, given, walk)
        scores = Scores.blank((rows,))
        for step in walk.episodes(None, act, np.tile(quota, self._members)):
            scores = scores.step(step.outcome.reward, walk.place.first, step.valid, np)
        return Evaluation.of(by_member(scores, self._members))

    def inspect(self, state: State, hyper: Hyper, epochs: int) -> Minibatch:
        saved = self.pool.save()
        if saved is None or not self.pool.restore(saved):
            raise ConfigError(
                "inspect steps the envs and puts them back, but these cannot be saved. "
                "Make the env picklable."
            )
        loop, _, opening = self._begin(state, hyper, np.asarray(state.iteration) + 1)
        walk = Walk.at(self.job, self.pool, state.envs)
        walked = self._collect(walk, loop, opening, np.asarray(opening.quota))
        self.pool.restore(saved)
        finish = self._jit(("inspect", epochs), functools.partial(self._finish, epochs))
        return finish(loop, walked)[1]

    def save_envs(self) -> list[bytes] | None:
        return self._pools.save()

    def restore_envs(
        self, state: State, hyper: Hyper, saved: list[bytes] | None, warn: Callable[[str], None]
    ) -> State:
        """Without saved envs that can be read back, every episode starts again."""
        if saved is not None and self.pool.restore(saved):
            return state
        warn(
            "These Python envs had failed, or could not be saved and read back, so their episodes "
            "start again. Only a picklable env resumes exactly."
        )
        obs = self.pool.reset(
            _env_seeds(hyper.seed, state.iteration, Purpose.RESETS, self.job.num_envs)
        )
        blank = jax.tree.map(np.zeros_like, jax.device_get(state.envs))
        envs = blank._replace(obs=by_member(obs, self._members), first=~blank.first)
        return state._replace(envs=self.population.place(envs, BY_ENV))

    def close(self) -> None:
        self._pools.close()


def _env_seeds(seeds: Any, iterations: Any, purpose: Purpose, count: int) -> list[int]:
    """`count` for each member."""
    entropy = np.stack(np.broadcast_arrays(seeds, iterations, int(purpose)), 1).tolist()
    states = [np.random.SeedSequence(each).generate_state(count) for each in entropy]
    return (np.concatenate(states) >> 1).tolist()
