"""How much memory a batch of members needs at its peak, found before anything is allocated."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.config.schema import Config
from jaxrl.engine.evaluation import MOST_ENVS
from jaxrl.engine.population import Population
from jaxrl.engine.setup import TrainingSetup
from jaxrl.envs.protocol import HostEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.learn.registry import planner_for
from jaxrl.learn.replay import tables
from jaxrl.plan.capacity import Capacity
from jaxrl.plan.groups import CompileGroup
from jaxrl.storage.arrays import writing_bytes

_WORKER = 60_000_000  # a Python process that has imported Gymnasium
_FEWEST_WEIGHED_ENVS = 32  # weighing a Python env takes as long as building a few
_NEGLIGIBLE = 50_000_000  # arrays this small are never refused, since less would not help


class Footprint(NamedTuple):
    """The bytes that one member needs on one shard."""

    learner: int
    replay: int
    envs: int
    working: int  # the temporaries of an iteration
    evaluated: int  # those of one env in an evaluation
    host: int  # the best weights, and Python envs with their rollout
    host_replay: int  # what does not fit the accelerator
    weights: int
    arrays: tuple[int, ...]  # each of the large ones in a checkpoint

    @property
    def kept(self) -> int:
        return self.learner + self.replay + self.envs


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def footprint(setup: TrainingSetup, config: Config) -> Footprint:
    """Work a footprint out from shapes. `working` is rough; the compiled program knows better."""
    actor, collector, (learner, envs) = setup.collector.actor, setup.collector, setup.shapes
    weights, rollout = _bytes(actor.shapes), collector.rollout_shapes
    activations = sum(_activations(x.actor) * x.actor.agent.team_size for x in setup.regime.parts)
    all_envs = _bytes((envs.obs, envs.state, envs.carry, envs.players))
    passes = planner_for(config).forward_passes(collector.steps, collector.num_envs)
    working = 3 * _bytes(rollout) + passes * activations + 4 * weights + 2 * all_envs
    memory = jax.eval_shape(lambda: setup.regime.init_memory(rollout))
    spilled = [table.form for table in tables.on_host(memory)]
    host = 3 * weights  # the best, and two copies on the way there or to a file
    if isinstance(collector.env, HostEnv):
        host += 2 * _bytes(rollout)  # as its steps, and as the bytes that the device is sent
    # The learner is a few arrays of the weights' size.
    copies = [_bytes(actor.weight_shapes)] * round(_bytes(learner) / _bytes(actor.weight_shapes))
    return Footprint(
        learner=_bytes(learner) + weights * (setup.self_play.keep if setup.self_play else 0),
        replay=_bytes(memory),
        envs=all_envs,
        working=working,
        evaluated=activations + 3 * all_envs // collector.num_envs,
        host=host,
        host_replay=_bytes(spilled),
        weights=weights,
        arrays=(*map(_bytes, [*jax.tree.leaves(memory), *spilled]), *copies, all_envs),
    )


def _activations(actor: Actor) -> int:
    """The bytes of every layer's output for one sample."""

    def outputs(weights: Any) -> Any:
        features = actor.features(weights, actor.spec.zeros(1, 1))
        params, first = actor.by_network(actor.params(weights.flat)), jnp.ones((1, 1), bool)
        return features, [
            model.apply(
                model.kept.variables(params[name]),
                features,
                first,
                jnp.zeros((1, model.carry_size)),
                capture_intermediates=True,
            )[1]
            for name, model in actor.models.items()
        ]

    return _bytes(jax.eval_shape(outputs, actor.weight_shapes))


class MemoryEstimate(NamedTuple):
    """What a batch needs, against what there is."""

    member: Footprint
    population: Population
    workers: int  # processes that step Python envs
    writing: int  # the buffers with which a checkpoint is written
    evaluation: int  # the temporaries of one member's evaluation
    capacity: Capacity
    shared: int = 0  # the demonstrations, of which each device has a copy

    @classmethod
    def of(
        cls, group: CompileGroup, member: Footprint, population: Population, capacity: Capacity
    ) -> MemoryEstimate:
        config, env, workers = group.config, group.env, 0
        if isinstance(env, HostEnv):
            workers = min(config.env.workers, population.padded * config.collect.num_envs)
            if len(group.members) * config.collect.num_envs >= _FEWEST_WEIGHED_ENVS:
                # A checkpoint holds their pickles twice.
                envs = 3 * config.collect.num_envs * env.instance_bytes()
                member = member._replace(host=member.host + envs)
        sizes = [population.padded * size for size in member.arrays]
        writing = writing_bytes(sizes, bool(capacity.device))
        evaluation = min(config.evaluate.episodes, MOST_ENVS) * member.evaluated + member.weights
        return cls(member, population, workers, writing, evaluation, capacity)

    @property
    def member_bytes(self) -> dict[str, int]:
        """One member's share by its purpose, as the plan gives it."""
        own = self.member._asdict() | {"evaluation": self.evaluation}
        names = "learner", "replay", "envs", "working", "evaluation", "host", "host_replay"
        return {name: own[name] for name in names}

    @property
    def at_once(self) -> int:
        """The members whose temporaries one device holds at the same time."""
        return self.population.each if self.population.together else 1

    @property
    def device(self) -> int:
        """The bytes of the arrays on one device."""
        member = self.member
        return (
            self.shared
            + self.population.each * member.kept
            + self.at_once * max(member.working, self.evaluation)
        )

    @property
    def host(self) -> int:
        """The bytes that this process and its workers need."""
        population = self.population
        each = population.each * self.member.host_replay if self.capacity.device else self.device
        arrays = (
            each * population.mesh.size // jax.process_count()
            + population.padded * self.member.host
        )
        return self.capacity.process + self.workers * _WORKER + self.writing + arrays

    @property
    def stated(self) -> int:
        """The figure of `jaxrl explain`: one accelerator's, or else the host's."""
        return self.device if self.capacity.device else self.host

    @property
    def share(self) -> float:
        """The share that the batch needs of whichever memory is scarcest."""
        return max(self._host_share, self.device / (self.capacity.device or math.inf))

    @property
    def _host_share(self) -> float:
        negligible = self.host - self.capacity.process < _NEGLIGIBLE
        return 0 if negligible else self.host / max(self.capacity.host, 1)

    def refusal(self, config: Config) -> ConfigError:
        member, count, capacity = self.member, self.population.padded, self.capacity
        batch = planner_for(config).batch_key
        size, what, keys = max(
            (member.replay + member.host_replay, "replay", ["agent.replay_capacity"]),
            (member.learner * 3, "the network", ["network.hidden", "network.core_size"]),
            (
                member.working + member.envs + member.host - member.learner * 2,
                "an iteration",
                ["collect.num_envs", batch, "network.hidden"],
            ),
            (self.workers * _WORKER // count, "its workers", ["env.workers"]),
            (self.shared // count, "the demonstrations", ["demonstrations.source"]),
        )
        need, limit, owner = (
            (self.host, capacity.host, capacity.limited_by)
            if self._host_share == self.share
            else (self.device, capacity.device or 0, "the device")
        )
        who = "one member needs" if count == 1 else f"{count} members need"
        return ConfigError.at(
            keys[0],
            f"{who} about {size_text(need)} of memory ({size_text(size)} each for "
            f"{what}), and {owner} allows {size_text(limit)}. Lower {' or '.join(keys)}."
            + (f" {advice}" if (advice := planner_for(config).memory_advice()) else ""),
        )


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
