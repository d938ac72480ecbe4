"""A run as batches of members that are trained in turn, each with its program."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.accel.cuda.choice import KernelChoice, Recorded, choose
from jaxrl.config.sweeps import Member
from jaxrl.config.values import values_of
from jaxrl.engine.evaluation import EvaluationEnv
from jaxrl.engine.host import HostProgram
from jaxrl.engine.population import Population
from jaxrl.engine.program import Program
from jaxrl.engine.setup import ENV_PARAM, TrainingSetup
from jaxrl.envs.protocol import HostEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import NetworkActor
from jaxrl.learn.regimes import planner_for
from jaxrl.learn.updates import GradientStep
from jaxrl.plan.capacity import Capacity
from jaxrl.plan.groups import CompileGroup, EnvCache, Structure, configs_of, make_groups
from jaxrl.plan.memory import Footprint, MemoryEstimate, footprint
from jaxrl.plan.setups import make_setup

EVALUATION_LIMIT = 10_000  # steps of an evaluation episode, in an env with no time limit
_SCRATCH = 1.15  # the compiler does not count what its libraries allocate
_FILLED = 0.85  # the share of memory up to which members are put into one batch
# From this size of its temporaries a CPU's program is compiled to learn their true size; an
# accelerator's, once they take this share of it.
_WEIGHED_BYTES, _WEIGHED_SHARE = 50_000_000, 0.25


class XlaSetup(NamedTuple):
    """On the XLA path, which needs more memory than a kernel does."""

    setup: TrainingSetup
    footprint: Footprint


@dataclasses.dataclass(frozen=True, eq=False)
class MemberBatch:
    group: CompileGroup  # with this batch's members alone
    program: Program
    kernels: KernelChoice
    estimate: MemoryEstimate
    compile_seconds: float = 0.0  # spent already, to check kernels and to measure the memory
    test_env: EvaluationEnv | None = None

    @property
    def actor(self) -> NetworkActor:
        actor = self.program.setup.regime.actor
        assert isinstance(actor, NetworkActor)
        return actor

    @property
    def step(self) -> GradientStep:
        regime: Any = self.program.setup.regime
        return regime.step


class Builder:
    """Keeps what it has built, so that members of the same structure never compile twice."""

    def __init__(self, envs: EnvCache | None = None, paths: Mapping[int, Recorded] = {}) -> None:
        """`paths` are those that a resumed run has taken, by the first member of each batch."""
        self.envs, self._paths = envs or EnvCache(), paths
        self._parts: dict[Structure, XlaSetup] = {}
        self._programs: dict[tuple[Structure, Population], tuple[Program, KernelChoice]] = {}
        self._temporaries: dict[Program, int] = {}
        self._compile_seconds = 0.0

    @functools.cached_property
    def _capacity(self) -> Capacity:
        return Capacity.now()

    def batches(
        self, members: Sequence[Member], starts: Sequence[int] | None = None
    ) -> list[MemberBatch]:
        """`starts` are the first members of the batches of a run that is being resumed."""
        batches = []
        for group in make_groups(members, self.envs):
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
        """A program for up to `capacity` members."""
        if population is None:
            group = self._placed(group)
            estimate = self._weighed(group, self._estimate(group, _population(group, capacity)))
        else:  # `Trainer`, which runs another program than a chunk
            _check_selection(group)
            estimate = self._estimate(group, population)
        if estimate.share > 1:
            raise estimate.refusal(group.config)
        program, choice = self._program(group, estimate.population)
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        test = self.evaluation_env(group, "test_env") if group.config.evaluate.test_env else None
        return MemberBatch(group, program, choice, estimate, seconds, test)

    def evaluator(self, group: CompileGroup) -> tuple[Program, NetworkActor]:
        """A program that will not train, and so need not have room for that."""
        program, _ = self._program(group, _population(group, len(group.members)))
        actor = program.setup.regime.actor
        assert isinstance(actor, NetworkActor)
        return program, actor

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
        setup, member = self.parts(group)
        return MemoryEstimate.of(setup, group.config, member, population, self._capacity)

    def _weighed(self, group: CompileGroup, rough: MemoryEstimate) -> MemoryEstimate:
        """With the compiler's own figure for the temporaries, where they matter and might fit."""
        device, guess = self._capacity.device, rough.at_once * rough.member.working
        hopeless = rough._replace(member=rough.member._replace(working=rough.member.working // 8))
        if guess < (device * _WEIGHED_SHARE if device else _WEIGHED_BYTES) or hopeless.share > 1:
            return rough
        program, began = self._program(group, rough.population)[0], time.perf_counter()
        if program not in self._temporaries:
            first = dataclasses.replace(group, members=group.members[:1])
            self._temporaries[program] = program.temporary_bytes(
                rough.population.place(first.hparams())
            )
            self._compile_seconds += time.perf_counter() - began
        working = round(self._temporaries[program] * _SCRATCH / rough.at_once)
        return rough._replace(member=rough.member._replace(working=working))

    def _program(self, group: CompileGroup, population: Population) -> tuple[Program, KernelChoice]:
        key = (group.structure, population)
        if key not in self._programs:
            members, began = population.each if population.together else 1, time.perf_counter()
            before, xla = self._paths.get(group.members[0].number), self._parts.get(key[0])
            choice = choose(group, jax.local_devices()[0], members, before, xla=xla and xla.setup)
            self._compile_seconds += time.perf_counter() - began
            kind = HostProgram if isinstance(group.env, HostEnv) else Program
            evaluated, seeds = self.evaluation_env(group), group.config.num_seeds
            self._programs[key] = kind(choice.setup, population, evaluated, seeds), choice
        return self._programs[key]

    def parts(self, group: CompileGroup) -> XlaSetup:
        if group.structure not in self._parts:
            _check_counts(group)
            setup = make_setup(group, jax.devices()[0].platform)
            self._parts[group.structure] = XlaSetup(
                setup, footprint(setup, group.config, len(group.members))
            )
        return self._parts[group.structure]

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
        if env.time_limit(longest) is not None:
            return EvaluationEnv(env, fixed, capped=False)
        return EvaluationEnv(env.capped(EVALUATION_LIMIT), fixed, capped=True)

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
            raise ConfigError(
                f"pbt: selection needs all members in one batch. There are {count} with this "
                f"structure, and at most {most} in a batch. Change num_seeds or "
                "runtime.members_per_batch."
            )
        return most


def _check_selection(group: CompileGroup) -> None:
    if group.config.pbt is not None and group.config.num_seeds < 2:
        raise ConfigError(
            "pbt: selection needs 2 or more members that differ only in their seed, since it stays "
            "within a point of a sweep. Raise num_seeds."
        )


def devices_for(group: CompileGroup) -> list[Any]:
    runtime, devices = group.config.runtime, jax.devices()
    if isinstance(group.env, HostEnv):
        if runtime.env_shards > 1 or jax.process_count() > 1:
            key = "env_shards" if runtime.env_shards > 1 else "distributed"
            raise ConfigError(
                f"runtime.{key}: Python envs train on one device. Remove this key; env.workers "
                "steps them in parallel."
            )
        return devices[:1]
    if jax.process_count() > 1 and (runtime.devices or len(devices) % runtime.env_shards):
        raise ConfigError(
            "runtime.devices: a distributed run uses every device. Remove this key, and let "
            "runtime.env_shards divide their number."
        )
    devices = devices[: runtime.devices]
    if len(devices) < runtime.env_shards:
        raise ConfigError(
            f"runtime.env_shards: this needs {runtime.env_shards} devices, and there are "
            f"{len(devices)}. Lower it."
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
    """One iteration's counts are int32."""
    for config in configs_of(group.members):
        samples = planner_for(config).most_samples(group.structure.steps * config.collect.num_envs)
        if samples >= 2**31:
            raise ConfigError(
                f"collect.num_envs: one iteration could train on {samples:,.0f} samples, and the "
                "limit is 2^31. "
                "Lower collect.num_envs, the rollout's length or env.max_episode_steps."
            )
