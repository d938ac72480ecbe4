"""How much memory a batch of members needs at its peak, found before anything is allocated."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.config.schema import Config
from jaxrl.engine.evaluation import MOST_ENVS
from jaxrl.engine.population import Population
from jaxrl.engine.setup import ENV_PARAM, TrainingSetup
from jaxrl.envs.protocol import HostEnv, JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import NetworkActor
from jaxrl.learn.regimes import planner_for
from jaxrl.learn.replay import tables
from jaxrl.plan.capacity import Capacity
from jaxrl.storage.arrays import writing_bytes

_WORKER = 60_000_000  # a Python process that has imported Gymnasium
_FEWEST_WEIGHED_ENVS = 32  # weighing a Python env takes as long as building a few
_TRIFLE = 50_000_000  # arrays this small are never refused, since less would not help


class Footprint(NamedTuple):
    """Bytes for one member on one shard."""

    learner: int
    replay: int
    envs: int
    working: int  # the temporaries of an iteration
    evaluation: int  # those of an evaluation
    host: int  # the best weights, and Python envs with their rollout
    host_replay: int  # what does not fit the accelerator

    @property
    def kept(self) -> int:
        return self.learner + self.replay + self.envs


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def footprint(setup: TrainingSetup, config: Config, members: int) -> Footprint:
    """From shapes alone. `working` is rough, and the compiled program knows it better."""
    actor, planner, rollout = setup.regime.actor, planner_for(config), setup.rollout_shapes
    assert isinstance(actor, NetworkActor)
    weights, activations = _bytes(actor.shapes), _activations(actor)
    one_env = _bytes(actor.spec.zeros()) + 4 * actor.carry_size
    if isinstance(env := setup.env, JaxEnv):
        params = {
            k.removeprefix(ENV_PARAM): 0.0 for k in setup.setting_names if k.startswith(ENV_PARAM)
        }
        one_env += _bytes(jax.eval_shape(lambda p: env.reset(jax.random.key(0), p)[1], params))
    passes = planner.forward_passes(setup.steps, setup.num_envs)
    working = (
        3 * _bytes(rollout) + passes * activations + 4 * weights + 2 * setup.num_envs * one_env
    )
    memory = jax.eval_shape(lambda: setup.regime.init_memory(rollout))
    spilled = _bytes([table.form for table in tables.on_host(memory)])
    host = 3 * weights  # the best, and two copies on the way there or to a file
    evaluated = min(config.evaluate.episodes, MOST_ENVS)
    if isinstance(env, HostEnv):
        host += 2 * _bytes(rollout)  # as its steps, and as the bytes that the device is sent
        if members * setup.num_envs >= _FEWEST_WEIGHED_ENVS:
            host += (
                3 * setup.num_envs * env.instance_bytes()
            )  # a checkpoint holds their pickles twice
    rates: Any = dict.fromkeys(setup.setting_names, 1.0)
    learner = _bytes(
        jax.eval_shape(
            lambda w: setup.regime.init(jax.random.key(0), w, rates), actor.weight_shapes
        )
    )
    evaluation = evaluated * (activations + 3 * one_env) + weights
    envs = setup.num_envs * one_env
    return Footprint(learner, _bytes(memory), envs, working, evaluation, host, spilled)


def _activations(actor: NetworkActor) -> int:
    """The bytes of every layer's output for one sample."""

    def outputs(weights: Any) -> Any:
        features = actor.features(weights, actor.spec.zeros(1, 1))
        params, first = actor.by_network(actor.params(weights.flat)), jnp.ones((1, 1), bool)
        return features, [
            model.apply(
                {"params": params[name]},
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
    capacity: Capacity

    @classmethod
    def of(
        cls,
        setup: TrainingSetup,
        config: Config,
        member: Footprint,
        population: Population,
        capacity: Capacity,
    ) -> MemoryEstimate:
        assert isinstance(setup.regime.actor, NetworkActor)
        on_host = isinstance(setup.env, HostEnv)
        workers = min(config.env.workers, population.padded * setup.num_envs) * on_host
        memory = jax.eval_shape(lambda: setup.regime.init_memory(setup.rollout_shapes))
        arrays = [*jax.tree.leaves(memory), *(table.form for table in tables.on_host(memory))]
        # The learner is a few arrays of the weights' size.
        weights = _bytes(setup.regime.actor.weight_shapes)
        sizes = [*map(_bytes, arrays), *[weights] * round(member.learner / weights), member.envs]
        writing = writing_bytes([population.padded * size for size in sizes], bool(capacity.device))
        return cls(member, population, workers, writing, capacity)

    @property
    def at_once(self) -> int:
        """The members whose temporaries one device holds at the same time."""
        return self.population.each if self.population.together else 1

    @property
    def device(self) -> int:
        """The arrays on one device."""
        member = self.member
        return self.population.each * member.kept + self.at_once * max(
            member.working, member.evaluation
        )

    @property
    def host(self) -> int:
        """This process and its workers."""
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
        """Of the memory that is scarcest."""
        return max(self._host_share, self.device / (self.capacity.device or math.inf))

    @property
    def _host_share(self) -> float:
        trifling = self.host - self.capacity.process < _TRIFLE
        return 0 if trifling else self.host / max(self.capacity.host, 1)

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
        )
        need, limit, owner = (
            (self.host, capacity.host, capacity.limited_by)
            if self._host_share == self.share
            else (self.device, capacity.device or 0, "the device")
        )
        who = "one member needs" if count == 1 else f"{count} members need"
        return ConfigError(
            f"{keys[0]}: {who} about {size_text(need)} of memory ({size_text(size)} each for "
            f"{what}), and {owner} allows {size_text(limit)}. Lower {' or '.join(keys)}."
            + (f" {advice}" if (advice := planner_for(config).memory_advice()) else "")
        )


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
