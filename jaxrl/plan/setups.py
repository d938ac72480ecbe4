"""A group's training setup, with each stage on XLA or on a fused kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.stages import epochs, mlp
from jaxrl.accel.cuda.stages.block import KernelLoop
from jaxrl.accel.cuda.stages.replay import KernelReplay
from jaxrl.core.reductions import Shards
from jaxrl.engine.setup import TrainingSetup
from jaxrl.learn.build import make_actor, make_regime
from jaxrl.learn.epochs.descent import Epochs
from jaxrl.learn.epochs.values import Valuation
from jaxrl.learn.planner import Backend
from jaxrl.learn.regimes import planner_for
from jaxrl.learn.updates import GradientStep
from jaxrl.networks.cores import TimeLoops
from jaxrl.plan.groups import CompileGroup

Fused = Collection[str]  # the stages that take a kernel


def make_setup(
    group: CompileGroup,
    platform: str,
    fuse: Fused | None = None,
    gpu: kernels.TargetGPU | None = None,
) -> TrainingSetup:
    """`gpu` is the device that the kernels of the stages in `fuse` are laid out for."""
    config, structure = group.config, group.structure
    fuse, gpu = fuse or (), gpu or kernels.TargetGPU()
    time_loops = (kernels.recurrent_forward, kernels.recurrent_backward)
    loops = TimeLoops(*(functools.partial(f, gpu) for f in time_loops)) if "core" in fuse else None
    actor = make_actor(config, group.env.spec, loops)
    if "core" in fuse and any(model.custom.cell for model in actor.models.values()):
        raise kernels.Unsupported("the kernel takes gru and lstm, not a cell of your own")
    num_envs = config.collect.num_envs // config.runtime.env_shards
    in_kernel = functools.partial(epochs.KernelEpochs, gpu=gpu, samples=structure.steps * num_envs)
    backend = Backend(
        platform,
        structure.fixed_epochs,
        in_kernel if "update" in fuse else Epochs,
        mlp.valuation(gpu) if "values" in fuse else Valuation(),
        time_limit=structure.time_limit,
        skips_steps=group.env.skips_steps,
        spills=structure.spills,
    )
    gradient = functools.partial(mlp.gradient, gpu) if "gradient" in fuse else None
    rollout = functools.partial(mlp.rollout, gpu, actor) if "rollout" in fuse else None
    regime: Any = make_regime(config, actor, backend, gradient)
    if gradient or "update" in fuse:
        _check_step(regime.step, whole="update" in fuse)
    block_length, block = planner_for(config).block_length(platform), None
    if block_length and "update" in fuse:
        block = KernelLoop(KernelReplay(regime, gpu))
    samples = math.inf if fuse else planner_for(config).samples_per_inlined_step()
    return TrainingSetup(
        env=group.env,
        regime=regime,
        num_envs=num_envs,
        steps=structure.steps,
        episodes_per_env=config.collect.episodes_per_env,
        setting_names=group.setting_names,
        info_keys=tuple(dict.fromkeys((*config.env.log_info, *group.env.metrics))),
        shards=Shards(config.runtime.env_shards),
        watch_return=structure.watch_return,
        pbt=config.pbt,
        unroll=1 if platform == "cpu" else 4,
        gradient_work=samples * actor.weight_shapes.flat.size,
        fused_rollout=rollout,
        block_length=block_length,
        fused_block=block,
        undoes_faults="update" in fuse and not block and regime.epochs.undoes_faults,
    )


def _check_step(step: GradientStep, whole: bool) -> None:
    """Decline updates whose gradient, or if `whole` whose optimiser too, a kernel cannot take."""
    if obstacle := step.kernel_obstacle():
        raise kernels.Unsupported(obstacle)
    if whole and not (optimizer := step.updates[0].optimizer).elementwise:
        raise kernels.Unsupported(
            f"this kernel takes an optimiser that moves each weight on its own, which jaxrl does "
            f"not know of {optimizer.name} with these arguments"
        )
