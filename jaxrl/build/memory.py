"""How much memory a member needs, found from shapes alone, and how much there is."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from jaxrl.agents.actor import NetworkActor
from jaxrl.config.agents import DQNConfig
from jaxrl.config.schema import Config, window
from jaxrl.envs.protocol import JaxEnv
from jaxrl.training.job import ENV_PARAM, Job

_USABLE = 0.8  # the rest is left for the compiler, the host and the error of the estimate


class Footprint(NamedTuple):
    """Bytes for one member on one shard."""

    learner: int
    replay: int
    envs: int
    working: int  # an estimate of the temporaries of an iteration

    @property
    def kept(self) -> int:
        return self.learner + self.replay + self.envs


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def footprint(job: Job, config: Config) -> Footprint:
    actor, agent, rollout = job.agent.actor, config.agent, job.rollout_shapes
    assert isinstance(actor, NetworkActor)
    weights = _bytes(actor.shapes)
    one_env = _bytes(actor.spec.zeros()) + 4 * actor.carry_size
    if isinstance(env := job.env, JaxEnv):
        params = {
            k.removeprefix(ENV_PARAM): 0.0 for k in job.setting_names if k.startswith(ENV_PARAM)
        }
        one_env += _bytes(jax.eval_shape(lambda p: env.reset(jax.random.key(0), p)[1], params))
    samples = job.steps * job.num_envs
    if isinstance(agent, DQNConfig):
        length = window(config)
        windows = max(1, agent.batch_size // length) // job.shards.count
        passes = job.num_envs + 2 * windows * (length + agent.n_step - 1 + agent.burn_in)
    else:
        passes = samples
    working = (
        3 * _bytes(rollout)
        + passes * _activations(actor)
        + 4 * weights
        + 2 * job.num_envs * one_env
    )
    replay = _bytes(jax.eval_shape(lambda: job.agent.init_memory(rollout)))
    return Footprint(
        (4 if isinstance(agent, DQNConfig) else 3) * weights,
        replay,
        job.num_envs * one_env,
        working,
    )


def _activations(actor: NetworkActor) -> int:
    """The bytes of every layer's output for one sample."""

    def outputs(weights: Any) -> Any:
        features = actor.features(weights, actor.spec.zeros(1, 1))
        inputs = (features, jnp.ones((1, 1), bool), jnp.zeros((1, actor.carry_size)))
        variables = {"params": actor.params(weights.flat)}
        return features, actor.network.apply(variables, *inputs, capture_intermediates=True)[1]

    return _bytes(jax.eval_shape(outputs, actor.weight_shapes))


def usable_bytes(device: Any) -> int:
    """Of one accelerator, or of the host's memory, which all CPU devices share."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return int(_USABLE * limit)
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(_USABLE * total)


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
