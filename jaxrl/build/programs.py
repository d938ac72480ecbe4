"""A run as batches of members that are trained in turn, each with its program."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxrl.agents.actor import NetworkActor
from jaxrl.build.groups import Envs, Group, Structure, configs_of, make_groups, time_limit
from jaxrl.build.jobs import Path, choose_paths, make_job
from jaxrl.build.memory import Footprint, footprint, size_text, usable_bytes
from jaxrl.config.agents import DQNConfig
from jaxrl.config.sweeps import Member
from jaxrl.config.values import values_of
from jaxrl.envs.protocol import Env, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.training.host import HostProgram
from jaxrl.training.job import Job
from jaxrl.training.population import Population
from jaxrl.training.program import Program

EVALUATION_LIMIT = 10_000  # steps of an evaluation episode, in an env with no time limit


class Parts(NamedTuple):
    job: Job
    paths: dict[str, Path]
    footprint: Footprint


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    group: Group  # with this batch's members alone
    program: Program
    paths: dict[str, Path]
    footprint: Footprint

    @property
    def actor(self) -> NetworkActor:
        actor = self.program.job.agent.actor
        assert isinstance(actor, NetworkActor)
        return actor

    @property
    def bytes(self) -> int:
        return _bytes(self.footprint, self.program.population)


class Builder:
    """Keeps what it has built, so that members of the same structure never compile twice."""

    def __init__(self, envs: Envs | None = None) -> None:
        self.envs = envs or Envs()
        self._parts: dict[Structure, Parts] = {}
        self._programs: dict[tuple[Structure, Population], Program] = {}

    def batches(
        self, members: Sequence[Member], starts: Sequence[int] | None = None
    ) -> list[Batch]:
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

    def batch(self, group: Group, capacity: int, population: Population | None = None) -> Batch:
        """A program for up to `capacity` members."""
        _, paths, needs = self.parts(group)
        population = population or _population(group, capacity)
        if not _fits(needs, population):
            raise _too_large(group, needs, population)
        return Batch(group, self._program(group, population), paths, needs)

    def evaluator(self, group: Group) -> tuple[Program, NetworkActor]:
        """A program that will not train, and so need not have room for that."""
        batch = Batch(
            group,
            self._program(group, _population(group, len(group.members))),
            *self.parts(group)[1:],
        )
        return batch.program, batch.actor

    def _program(self, group: Group, population: Population) -> Program:
        key = (group.structure, population)
        if key not in self._programs:
            kind = HostProgram if isinstance(group.env, HostEnv) else Program
            self._programs[key] = kind(
                self.parts(group).job, population, self.evaluation_env(group)
            )
        return self._programs[key]

    def parts(self, group: Group) -> Parts:
        if group.structure not in self._parts:
            _check_counts(group)
            device = jax.devices()[0]
            paths = choose_paths(group, device)
            fuse = tuple(stage for stage, path in paths.items() if path.path == "kernel")
            job = make_job(group, device.platform, fuse)
            self._parts[group.structure] = Parts(job, paths, footprint(job, group.config))
        return self._parts[group.structure]

    def evaluation_env(self, group: Group) -> Env:
        if time_limit(group.config, group.env) is not None:
            return group.env
        return group.env.capped(EVALUATION_LIMIT)

    def batch_size(self, group: Group, count: int) -> int:
        """How many of `count` such members to train at once."""
        needs = self.parts(group).footprint
        sizes = range(1, min(count, group.config.runtime.members_per_batch or count) + 1)
        most = max(
            1,
            bisect.bisect(
                sizes, False, key=lambda size: not _fits(needs, _population(group, size))
            ),
        )
        if group.config.pbt is not None and not 2 <= count <= most:
            raise ConfigError(
                f"pbt: selection needs 2 or more members in one batch. There are {count} with this "
                f"structure, and at most {most} in a batch. Change num_seeds or "
                "runtime.members_per_batch."
            )
        return -(-count // -(-count // most))  # equal sizes, so that one compile serves all


def devices_for(group: Group) -> list[Any]:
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


def _population(group: Group, members: int) -> Population:
    devices = devices_for(group)
    # A CPU core is fastest on one member at a time, which stays in its cache. But Python envs
    # step together, and taking turns would copy each member's replay out and back.
    together = (
        devices[0].platform != "cpu"
        or isinstance(group.env, HostEnv)
        or isinstance(group.config.agent, DQNConfig)
    )
    return Population.plan(members, devices, group.config.runtime.env_shards, together)


def _bytes(needs: Footprint, population: Population) -> int:
    """On one accelerator, or on one host for all its CPU devices."""
    each = (
        population.each * needs.kept
        + (population.each if population.together else 1) * needs.working
    )
    if population.mesh.devices.flat[0].platform != "cpu":
        return each
    copy_to_save = population.each * needs.kept
    return (each + copy_to_save) * population.mesh.size // jax.process_count()


def _fits(needs: Footprint, population: Population) -> bool:
    return _bytes(needs, population) <= usable_bytes(jax.local_devices()[0])


def _too_large(group: Group, needs: Footprint, population: Population) -> ConfigError:
    steps = (
        "env.max_episode_steps"
        if group.config.collect.episodes_per_env
        else "collect.steps_per_env"
    )
    batch = "agent.batch_size" if isinstance(group.config.agent, DQNConfig) else steps
    size, what, keys = max(
        (needs.replay, "replay", ["agent.replay_capacity"]),
        (needs.learner * 7 // 3, "the network", ["network.hidden", "network.core_size"]),
        (
            needs.working + needs.envs - needs.learner * 4 // 3,
            "an iteration",
            ["collect.num_envs", batch, "network.hidden"],
        ),
    )
    who = "one member needs" if population.padded == 1 else f"{population.padded} members need"
    return ConfigError(
        f"{keys[0]}: {who} about {size_text(_bytes(needs, population))} of memory "
        f"({size_text(size)} each for {what}), "
        f"and {size_text(usable_bytes(jax.local_devices()[0]))} can be used. Lower "
        f"{' or '.join(keys)}."
    )


def _check_counts(group: Group) -> None:
    """One iteration's counts are int32."""
    for config in configs_of(group.members):
        agent, steps = config.agent, group.structure.steps * config.collect.num_envs
        if isinstance(agent, DQNConfig):
            samples = (steps / agent.env_steps_per_update + 1) * max(
                agent.batch_size, agent.sequence_length
            )
        else:
            samples = steps * max(values_of(config.settings["epochs"] or 1))
        if samples >= 2**31:
            raise ConfigError(
                f"collect.num_envs: one iteration could train on {samples:,.0f} samples, and the "
                "limit is 2^31. "
                "Lower collect.num_envs, the rollout's length or env.max_episode_steps."
            )
