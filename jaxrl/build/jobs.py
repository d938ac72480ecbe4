"""A group's job, with each stage on XLA or on a fused kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl import kernels
from jaxrl.agents import fused
from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import autodiff
from jaxrl.build.agents import make_actor, make_agent
from jaxrl.build.groups import Group
from jaxrl.config.agents import DQNConfig
from jaxrl.config.schema import Config
from jaxrl.core.reductions import ENV_AXIS, Shards
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.networks.cores import Loops
from jaxrl.training import iteration
from jaxrl.training.job import Job

STAGES = ("rollout", "gradient", "core")
# `auto` takes a stage's kernel only on the kinds of device that are listed here. One is added when
# the kernel has run on it, agreed with XLA and been faster (docs/performance.md has the commands).
PROVEN: dict[str, tuple[str, ...]] = dict.fromkeys(STAGES, ())


class Path(NamedTuple):
    path: str  # xla or kernel
    reason: str


def make_job(group: Group, platform: str, fuse: tuple[str, ...] = ()) -> Job:
    """`fuse` names the stages that take a kernel."""
    config, structure = group.config, group.structure
    loops = Loops(kernels.recurrent_forward, kernels.recurrent_backward) if "core" in fuse else None
    actor = make_actor(config, group.env.spec, loops)
    gradient: Any = fused.gradient if "gradient" in fuse else autodiff
    return Job(
        env=group.env,
        agent=make_agent(config, actor, structure.fixed_epochs, platform, gradient),
        num_envs=config.collect.num_envs // config.runtime.env_shards,
        steps=structure.steps,
        episodes_per_env=config.collect.episodes_per_env,
        setting_names=group.setting_names,
        info_keys=config.env.log_info,
        shards=Shards(config.runtime.env_shards),
        watch_return=structure.watch_return,
        pbt=config.pbt,
        unroll=1 if platform == "cpu" else 4,
        gradient_work=_gradient_work(config, actor, fuse),
        fused_rollout=functools.partial(fused.rollout, actor) if "rollout" in fuse else None,
    )


def _gradient_work(config: Config, actor: NetworkActor, fuse: tuple[str, ...]) -> float:
    # Only DQN's iterations are short enough to gain, and a kernel cannot hold every user's layer.
    if not isinstance(config.agent, DQNConfig) or config.network.torso != "mlp" or fuse:
        return math.inf
    return (config.agent.batch_size + config.collect.num_envs) * actor.weight_shapes.flat.size


def choose_paths(group: Group, device: Any) -> dict[str, Path]:
    mode = group.config.runtime.kernels
    paths = {stage: _choose(group, stage, mode, device) for stage in STAGES}
    if mode == "on" and all(path.path == "xla" for path in paths.values()):
        reasons = "; ".join(f"{stage}: {path.reason}" for stage, path in paths.items())
        raise ConfigError(
            f"runtime.kernels: no kernel applies to this run ({reasons}). Set it to auto."
        )
    return paths


def _choose(group: Group, stage: str, mode: str, device: Any) -> Path:
    if stage == "core" and group.config.network.core == "none":
        return Path("xla", "the network has no core")
    if mode == "off":
        return Path("xla", "runtime.kernels is off")
    if mode == "auto" and device.device_kind not in PROVEN[stage]:
        cpu = device.platform == "cpu"
        return Path(
            "xla",
            "kernels are for GPUs"
            if cpu
            else f"the kernel has not been measured on {device.device_kind}",
        )
    if obstacle := _obstacle(group, stage, device.platform):
        return Path("xla", obstacle)
    interpreted = ", interpreted on the CPU" if kernels.interpreted() else ""
    return Path("kernel", f"runtime.kernels is {mode}{interpreted}")


def _obstacle(group: Group, stage: str, platform: str) -> str | None:
    """Why a stage's kernel cannot run. A kernel finds that out when it is traced."""
    if stage == "rollout" and not isinstance(group.env, JaxEnv):
        return "Python envs step on the host"
    if stage == "rollout" and group.config.collect.episodes_per_env:
        return "the kernel takes a fixed number of steps, not whole episodes"
    job = make_job(group, platform, (stage,))
    hyper = jax.tree.map(
        lambda x: x[0], dataclasses.replace(group, members=group.members[:1]).hyper()
    )

    def one_iteration(hyper: Any, rollout: Any) -> Any:
        state = iteration.init(job, hyper, None, jax.tree.map(lambda x: x[0], rollout.obs))
        if stage == "rollout":
            return iteration.iterate(job, state, hyper, jnp.array(True))
        turn = iteration.begin(job, state, hyper, jnp.array(True))
        return job.agent.learn(
            turn.keys[3], state.learner, state.memory, rollout, job.named(turn.values)
        )

    try:
        jax.make_jaxpr(one_iteration, axis_env=[(ENV_AXIS, job.shards.count)])(
            hyper, job.rollout_shapes
        )
    except kernels.Unsupported as reason:
        return str(reason)
    return None
