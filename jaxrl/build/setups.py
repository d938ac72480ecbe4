"""A group's training setup, with each stage on XLA or on a fused kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from jaxrl import kernels
from jaxrl.agents import fused, fused_loops
from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import autodiff
from jaxrl.agents.epochs import Epochs
from jaxrl.agents.values import Valuation
from jaxrl.build.agents import make_actor, make_agent
from jaxrl.build.groups import CompileGroup
from jaxrl.config.agents import DQNConfig
from jaxrl.config.schema import Config
from jaxrl.core.reductions import Shards
from jaxrl.networks.cores import TimeLoops
from jaxrl.training.setup import TrainingSetup

CUDA, TRITON = "CUDA", "Triton"
Fused = Mapping[str, str]  # the stages that take a kernel, each with the kernel's language
_ROLLOUTS: dict[str | None, Any] = {CUDA: fused_loops.rollout, TRITON: fused.rollout}


def make_setup(
    group: CompileGroup,
    platform: str,
    fuse: Fused | None = None,
    target: kernels.Target | None = None,
) -> TrainingSetup:
    """`target` is the device that the CUDA kernels among `fuse` are laid out for."""
    config, structure = group.config, group.structure
    fuse, target = fuse or {}, target or kernels.Target()
    if "core" in fuse and config.network.has_custom_core:
        raise kernels.Unsupported("the kernel takes gru and lstm, not a cell of your own")
    loops = (
        TimeLoops(kernels.recurrent_forward, kernels.recurrent_backward) if "core" in fuse else None
    )
    actor, rollout = make_actor(config, group.env.spec, loops), _ROLLOUTS.get(fuse.get("rollout"))
    num_envs = config.collect.num_envs // config.runtime.env_shards
    epochs = functools.partial(
        fused_loops.KernelEpochs, target=target, samples=structure.steps * num_envs
    )
    agent: Any = make_agent(
        config,
        actor,
        structure.fixed_epochs,
        platform,
        fused.gradient if fuse.get("gradient") == TRITON else autodiff,
        epochs if "update" in fuse else Epochs,
        fused_loops.valuation(target) if "values" in fuse else Valuation(),
    )
    return TrainingSetup(
        env=group.env,
        agent=agent,
        num_envs=num_envs,
        steps=structure.steps,
        episodes_per_env=config.collect.episodes_per_env,
        setting_names=group.setting_names,
        info_keys=config.env.log_info,
        shards=Shards(config.runtime.env_shards),
        watch_return=structure.watch_return,
        pbt=config.pbt,
        unroll=1 if platform == "cpu" else 4,
        gradient_work=_gradient_work(config, actor, fuse),
        fused_rollout=rollout and functools.partial(rollout, actor),
        undoes_faults="update" in fuse and agent.epochs.undoes_faults,
    )


def _gradient_work(config: Config, actor: NetworkActor, fuse: Fused) -> float:
    # Only DQN's iterations are short enough to gain, and a kernel cannot hold every user's layer.
    plain = config.network.torso == "mlp" and not config.network.has_custom_core
    if not isinstance(config.agent, DQNConfig) or not plain or fuse:
        return math.inf
    return (config.agent.batch_size + config.collect.num_envs) * actor.weight_shapes.flat.size
