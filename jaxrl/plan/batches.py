"""A run as batches of members that are trained in turn, each with its program."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member
from jaxrl.config.values import suggestion, values_of
from jaxrl.core import games
from jaxrl.core.spaces import EnvSpec
from jaxrl.engine.evaluation import EvaluationEnv, Opponent
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.engine.population import Population
from jaxrl.engine.program import Program
from jaxrl.engine.python.program import PythonProgram
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams, Start
from jaxrl.envs.protocol import ENV_PARAM, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.kept.shelf import Shelf
from jaxrl.learn.actor import Actor
from jaxrl.learn.registry import planner_for
from jaxrl.learn.teams.lineup import Lineup
from jaxrl.plan import acceleration, controllers, players
from jaxrl.plan.acceleration import KernelChoice, Recorded
from jaxrl.plan.capacity import Capacity
from jaxrl.plan.controllers import Loaded
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import CompileGroup, Structure, configs_of, make_groups
from jaxrl.plan.guidance import Guidance
from jaxrl.plan.idle_keys import check_required, idle_key_warnings
from jaxrl.plan.memory import MemoryEstimate
from jaxrl.plan.outline import Outline
from jaxrl.plan.setups import make_setup

EVALUATION_LIMIT = 10_000  # steps of an evaluation episode, in an env with no time limit
_SCRATCH = 1.15  # the compiler does not count what its libraries allocate
_FILLED = 0.85  # the share of memory up to which members are put into one batch
# From this size of its temporaries a CPU's program is compiled to learn their true size; an
# accelerator's, once they take this share of it.
_WEIGHED_BYTES, _WEIGHED_SHARE = 50_000_000, 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class MemberBatch:
    """Members that train at the same time, with their program and the plain facts about them."""

    group: CompileGroup  # with this batch's members alone
    program: Program
    outline: Outline
    kernels: KernelChoice
    estimate: MemoryEstimate
    evaluation_env: EvaluationEnv
    test_env: EvaluationEnv | None
    compile_seconds: float  # spent already, to check kernels and to measure the memory
    guidance: Guidance
    baselines: dict[str, Loaded]

    @property
    def actor(self) -> Actor | Lineup:
        """The agent with its networks, which are built if nothing has needed them yet."""
        return self.program.setup.collector.actor

    @property
    def calls_python(self) -> bool:
        """Whether training calls back into the user's Python code, which can fail midway."""
        return self.group.env.calls_python or self.guidance.calls_python

    def hparams(self) -> HParams:
        """Return the numbers in which the members differ, on their devices."""
        return self.program.population.place(self.guidance.hparams(self.group))

    def compile(self, start: Start | None, fresh: bool) -> None:
        """Start to compile or load all that training and evaluating will call.

        A state that is to be `fresh` takes the weights of `start`, if that is given.
        """
        program, evaluate = self.program, self.group.config.evaluate
        hparams = self.hparams()
        program.compile(hparams, start, fresh)
        for env in filter(None, (self.evaluation_env, self.test_env)) if evaluate.episodes else ():
            program.compile_evaluation(env, hparams, evaluate.episodes, evaluate.greedy)


def idle_keys_of(batches: Sequence[MemberBatch]) -> list[str]:
    """Return the warning about keys that the user set and no member reads, if there are any."""
    return idle_key_warnings((batch.group, batch.outline.needs) for batch in batches)


class Builder:
    """Builds batches, and holds what it has built, so that one structure never compiles twice.

    Attributes:
        envs: Builds the envs.
        paths: The paths that a resumed run has taken, by the first member of each batch.
        runs_chunks: Whether its programs will be trained in chunks, so that it pays to compile
            those while the kernels are being checked.
        opponents_greedy: Whether a run that is an opponent is greedy. None follows its own config.
        waiting: Gives a context for each slow step, in which the user is told of it.
    """

    def __init__(self, shelf: Shelf | None = None) -> None:
        self._shelf = shelf or Shelf()
        self.envs, self.paths = EnvCache(shelf=self._shelf), dict[int, Recorded]()
        self.waiting: Callable[[str], contextlib.AbstractContextManager[Any]] = (
            contextlib.nullcontext
        )
        self.runs_chunks = False
        self.opponents_greedy: bool | None = None
        self._opponents: dict[Structure, Loaded] = {}
        self._setups: dict[Structure, TrainingSetup] = {}
        self._guidance: dict[Structure, Guidance] = {}
        self._baselines: dict[Structure, dict[str, Loaded]] = {}
        self._outlines: dict[Structure, Outline] = {}
        self._programs: dict[tuple[Structure, Population], tuple[Program, KernelChoice]] = {}
        self._compile_seconds = 0.0

    def use_envs(self, trained: Sequence[EnvSpec], rescaled: bool | None = None) -> None:
        """Build envs from now on for weights that are trained already, as `EnvCache` says."""
        self.envs = EnvCache(trained, rescaled, self._shelf)

    @functools.cached_property
    def _capacity(self) -> Capacity:
        return Capacity.now()

    def batches(
        self, members: Sequence[Member], starts: Sequence[int] | None = None
    ) -> list[MemberBatch]:
        """Split members into batches. A resumed run gives the first member of each as `starts`."""
        batches = []
        with self.waiting("building the env"):
            groups = make_groups(members, self.envs)
        for group in groups:
            if starts is None:
                size = self.batch_size(group, len(group.members))
                cuts = list(range(0, len(group.members), size))
            else:
                cuts = [i for i, member in enumerate(group.members) if member.number in starts]
            parts = [group.members[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
            batches += [
                self.batch(dataclasses.replace(group, members=some), len(parts[0]))
                for some in parts
            ]
        return batches

    def batch(
        self, group: CompileGroup, capacity: int, population: Population | None = None
    ) -> MemberBatch:
        """Build a batch whose program has room for `capacity` members."""
        if population is None:
            group = self._placed(group)
            estimate = self._weighed(group, self._estimate(group, _population(group, capacity)))
        else:  # `Trainer`, which runs another program than a chunk
            _check_selection(group)
            for key in players.judged_by_opponent(group.config, group.env):
                raise ConfigError.at(
                    key,
                    "this goes by evaluations against an opponent, and only jaxrl.train makes "
                    "those. Use that, or remove this key.",
                )
            estimate = self._estimate(group, population)
        if estimate.share > 1:
            raise estimate.refusal(group.config)
        program, choice = self._program(group, estimate.population)
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        test = self.evaluation_env(group, "test_env") if group.config.evaluate.test_env else None
        outline, evaluated = self.outline(group), self.evaluation_env(group)
        others = self.guidance(group), self.baselines(group)
        for policy in filter(None, (others[0].teacher, *others[1].values())):
            policy.numbers(group.members)  # this refuses a member that the other run lacks
        return MemberBatch(
            group, program, outline, choice, estimate, evaluated, test, seconds, *others
        )

    def guidance(self, group: CompileGroup) -> Guidance:
        """Return a group's teacher and demonstrations."""
        structure = dataclasses.replace(group.structure, spills=False)
        if structure not in self._guidance:
            self._guidance[structure] = Guidance.of(group)
        return self._guidance[structure]

    def baselines(self, group: CompileGroup) -> dict[str, Loaded]:
        """Return the policies of `evaluate.baselines`, by name."""
        if group.structure not in self._baselines:
            env, first = self.envs.for_evaluation(group.config), group.members[0]
            self._baselines[group.structure] = {
                name: controllers.load(policy, f"evaluate.baselines.{name}", env, first)
                for name, policy in group.config.evaluate.baselines.items()
            }
        return self._baselines[group.structure]

    def evaluator(self, group: CompileGroup) -> Program:
        """Return a program that will not train, and so need not have room for that."""
        return self._program(group, _population(group, len(group.members)))[0]

    def _placed(self, group: CompileGroup) -> CompileGroup:
        """The group with its replay in host memory, if one member's does not fit the device."""
        # After an error in an env's callback, a run goes back to a state that it has kept.
        if not self._capacity.device or jax.process_count() > 1 or group.env.calls_python:
            return group
        alone, device = self._estimate(group, _population(group, 1)), self._capacity.device
        if alone.device <= _FILLED * device or alone.member.replay <= (1 - _FILLED) * device:
            return group
        structure = dataclasses.replace(group.structure, spills=True)
        return dataclasses.replace(group, structure=structure)

    def _estimate(self, group: CompileGroup, population: Population) -> MemoryEstimate:
        estimate = MemoryEstimate.of(
            group, self.outline(group).footprint, population, self._capacity
        )
        return estimate._replace(shared=self.guidance(group).shared_bytes)

    def _weighed(self, group: CompileGroup, rough: MemoryEstimate) -> MemoryEstimate:
        """Put in the compiler's own figure for the temporaries, if they matter and might fit."""
        device, guess = self._capacity.device, rough.at_once * rough.member.working
        lowest = rough._replace(member=rough.member._replace(working=rough.member.working // 8))
        if guess < (device * _WEIGHED_SHARE if device else _WEIGHED_BYTES) or lowest.share > 1:
            return rough
        program, began = self._program(group, rough.population)[0], time.perf_counter()
        hparams = rough.population.place(
            self.guidance(group).hparams(dataclasses.replace(group, members=group.members[:1]))
        )
        with self.waiting("compiling, to measure its memory"):
            temporaries = program.shelf.value("bytes", lambda: program.temporary_bytes(hparams))
        self._compile_seconds += time.perf_counter() - began
        working = round(temporaries * _SCRATCH / rough.at_once)
        return rough._replace(member=rough.member._replace(working=working))

    def _program(self, group: CompileGroup, population: Population) -> tuple[Program, KernelChoice]:
        if (group.structure, population) in self._programs:
            return self._programs[group.structure, population]
        members, device = population.each if population.together else 1, jax.local_devices()[0]
        before, began = self.paths.get(group.members[0].number), time.perf_counter()
        guidance = self.guidance(group)
        devices = list(population.mesh.devices.flat)
        placement = [x.id for x in devices], population.mesh.devices.shape, population.each, members

        @functools.cache
        def program_with(fused: tuple[str, ...]) -> Program:
            def build() -> TrainingSetup:
                if not fused:
                    return self.xla_setup(group)
                stages = acceleration.stages(group, device, members, fused)
                return make_setup(group, device.platform, stages, guidance)

            # Replay on the host, emulated kernels and a plain teacher are calls into this process.
            emulated = fused and device.platform == "cpu"
            lasting = not (group.structure.spills or emulated or guidance.calls_python)
            key = placement, fused, fused and acceleration.fingerprint()
            shelf = self._shelf_of(group).within(*key, lasting=lasting, devices=devices)
            if isinstance(group.env, HostEnv):
                return PythonProgram(build, population, shelf, guidance.demonstrations, group.env)
            return JaxProgram(build, population, shelf, guidance.demonstrations)

        def compile_ahead(fused: tuple[str, ...]) -> None:
            first = dataclasses.replace(group, members=group.members[:1])
            program_with(fused).compile(population.place(guidance.hparams(first)), None, fresh=True)

        with self.waiting("choosing and checking the kernels"):
            shelf, meanwhile = self._shelf_of(group), compile_ahead if self.runs_chunks else None
            choice = acceleration.choose(group, device, members, before, True, shelf, meanwhile)
        self._compile_seconds += time.perf_counter() - began
        self._programs[group.structure, population] = program_with(choice.fused), choice
        return self._programs[group.structure, population]

    def _shelf_of(self, group: CompileGroup) -> Shelf:
        return self._shelf.within(group.key, lasting=group.is_built_in)

    def xla_setup(self, group: CompileGroup) -> TrainingSetup:
        """Return a group's setup without kernels."""
        if group.structure not in self._setups:
            self._setups[group.structure] = make_setup(
                group, jax.devices()[0].platform, None, self.guidance(group)
            )
        return self._setups[group.structure]

    def outline(self, group: CompileGroup) -> Outline:
        """Return the plain facts about a group's agent, after refusing one that cannot train."""
        if group.structure not in self._outlines:
            _check_counts(group)
            with self.waiting("building the agent"):
                outline = self._shelf_of(group).value(
                    "outline", lambda: Outline.of(self.xla_setup(group), group.config)
                )
            if not group.env.spec.lenient:
                check_required(group.config, outline.needs)
            _check_metric(group.config, outline)
            self._outlines[group.structure] = outline
        return self._outlines[group.structure]

    def evaluation_env(self, group: CompileGroup, key: str = "env") -> EvaluationEnv:
        """The env of `evaluate.env` or `evaluate.test_env`, as `key` says."""
        config, env = group.config, self.envs.for_evaluation(group.config, key)
        params = config.env.params | config._env_for(key).params
        changed = getattr(config.evaluate, key).get("params") or ()
        fixed = {
            ENV_PARAM + name: np.float32(values_of(params[name])[0])
            for name in env.traced_params
            if name in changed or name not in group.env.traced_params
        }
        longest = {name: max(values_of(params[name])) for name in env.traced_params}
        capped, keys = (
            env.time_limit(longest) is None,
            tuple(dict.fromkeys(config._env_for(key).log_info)),
        )
        env = env.capped(EVALUATION_LIMIT) if capped else env
        other = self._opponent(group)
        opponent = other and Opponent(other.controller, other.numbers(group.members))
        return EvaluationEnv(env, fixed, capped, keys, opponent)

    def _opponent(self, group: CompileGroup) -> Loaded | None:
        policy = players.opponent_of(group.config, group.env)
        if policy is None or not group.config.evaluate.episodes:
            return None
        if group.structure not in self._opponents:
            env, first = self.envs.for_evaluation(group.config), group.members[0]
            self._opponents[group.structure] = controllers.load(
                policy, players.OPPONENT, env, first, greedy=self.opponents_greedy
            )
        return self._opponents[group.structure]

    def batch_size(self, group: CompileGroup, count: int) -> int:
        """How many of `count` such members to train at once."""

        def most_like(known: MemoryEstimate, limit: int) -> int:
            def too_many(size: int) -> bool:
                return known._replace(population=_population(group, size)).share > _FILLED

            most = max(1, bisect.bisect(range(1, limit + 1), False, key=too_many))
            return -(-count // -(-count // most))  # equal sizes, so that one compile serves all

        _check_selection(group)
        group = self._placed(group)
        limit = min(count, group.config.runtime.members_per_batch or count)
        most = most_like(self._estimate(group, _population(group, 1)), limit)
        while True:
            estimate = self._weighed(group, self._estimate(group, _population(group, most)))
            if most == 1 or estimate.share <= _FILLED:
                break
            most = most_like(estimate, most - 1)
        if group.config.pbt is not None and count > most:
            raise ConfigError.at(
                "pbt",
                f"selection needs all members in one batch. There are {count} with this "
                f"structure, and at most {most} in a batch. Change num_seeds or "
                "runtime.members_per_batch.",
            )
        return most


def _check_metric(config: Config, outline: Outline) -> None:
    if config.curriculum and (metric := config.curriculum.metric) not in (
        known := outline.names.metrics
    ):
        fix = suggestion(metric, known) or f" Choose one of {', '.join(known)}."
        if metric.startswith("info_"):
            fix = (
                " Name its key in "
                f"env.log_info.{suggestion(metric, [x for x in known if x.startswith('info_')])}"
            )
        raise ConfigError.at("curriculum.metric", f"training logs no mean {metric}.{fix}")


def _check_selection(group: CompileGroup) -> None:
    if group.config.pbt is not None and group.config.num_seeds < 2:
        raise ConfigError.at(
            "pbt",
            "selection needs 2 or more members that differ only in their seed, since it stays "
            "within a point of a sweep. Raise num_seeds.",
        )


def devices_for(group: CompileGroup) -> list[Any]:
    runtime, devices = group.config.runtime, jax.devices()
    if isinstance(group.env, HostEnv):
        if runtime.env_shards > 1 or jax.process_count() > 1:
            key = "env_shards" if runtime.env_shards > 1 else "distributed"
            raise ConfigError.at(
                f"runtime.{key}",
                "Python envs train on one device. Remove this key; env.workers "
                "steps them in parallel.",
            )
        return devices[:1]
    if jax.process_count() > 1 and (runtime.devices or len(devices) % runtime.env_shards):
        raise ConfigError.at(
            "runtime.devices",
            "a distributed run uses every device. Remove this key, and let "
            "runtime.env_shards divide their number.",
        )
    devices = devices[: runtime.devices]
    if len(devices) < runtime.env_shards:
        raise ConfigError.at(
            "runtime.env_shards",
            f"this needs {runtime.env_shards} devices, and there are {len(devices)}. Lower it.",
        )
    return devices


def _population(group: CompileGroup, members: int) -> Population:
    devices = devices_for(group)
    # Python envs step together, whatever the regime.
    together = (
        devices[0].platform != "cpu"
        or isinstance(group.env, HostEnv)
        or not planner_for(group.config).members_take_turns
    )
    return Population.plan(members, devices, group.config.runtime.env_shards, together)


def _check_counts(group: CompileGroup) -> None:
    """Refuse an iteration whose counts would not fit int32."""
    for config in configs_of(group.members):
        steps, spec = group.structure.steps * config.collect.num_envs, group.env.spec
        teams: Any = games.teams(spec) if spec.game else [None]
        samples = sum(planner_for(config, team).most_samples(steps) for team in teams)
        if samples >= 2**31:
            raise ConfigError.at(
                "collect.num_envs",
                f"one iteration could train on {samples:,.0f} samples, and the "
                "limit is 2^31. "
                "Lower collect.num_envs, the rollout's length or env.max_episode_steps.",
            )
