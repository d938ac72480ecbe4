"""Filling the record of stages with kernels, and declining a setup that they cannot take."""

from __future__ import annotations

import functools
from collections.abc import Collection

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.stages import block, epochs, mlp
from jaxrl.engine.setup import TrainingSetup
from jaxrl.learn.stages import Stages
from jaxrl.networks.cores import TimeLoops
from jaxrl.plan.groups import CompileGroup


def stages(group: CompileGroup, fused: Collection[str], gpu: kernels.TargetGPU) -> Stages:
    """Return the kernels of the stages that are `fused`, laid out for `gpu`."""
    config, found = group.config, Stages()
    if "core" in fused:
        loops = kernels.recurrent_forward, kernels.recurrent_backward
        found = found._replace(core=TimeLoops(*(functools.partial(f, gpu) for f in loops)))
    if "rollout" in fused:
        found = found._replace(rollout=functools.partial(mlp.rollout, gpu))
    if "values" in fused:
        found = found._replace(values=mlp.valuation(gpu))
    if "gradient" in fused:
        found = found._replace(gradient=functools.partial(mlp.gradient, gpu))
    if "update" in fused and config.agent.regime == "replay":
        found = found._replace(block=functools.partial(block.play_and_learn, gpu))
    elif "update" in fused:
        samples = group.structure.steps * config.collect.num_envs // config.runtime.env_shards
        in_kernel = functools.partial(epochs.KernelEpochs, gpu=gpu, samples=samples)
        found = found._replace(epochs=in_kernel)
    return found


def check_agent(setup: TrainingSetup, fused: Collection[str]) -> None:
    """Raise `Unsupported` if the agent's cell, updates or optimiser rule these kernels out."""
    step = setup.regime.step
    if "core" in fused and any(model.custom.cell for model in step.actor.models.values()):
        raise kernels.Unsupported("the kernel takes gru and lstm, not a cell of your own")
    if "gradient" not in fused and "update" not in fused:
        return
    update, *others = step.updates
    if others or update.every > 1 or step.actor.is_plural:
        raise kernels.Unsupported("this kernel takes an agent with one network and one update")
    if update.loss.function is not None:
        raise kernels.Unsupported(
            "this kernel takes the agent's loss on outputs, not one that calls networks"
        )
    if "update" in fused and not update.optimizer.elementwise:
        raise kernels.Unsupported(
            "this kernel takes an optimiser that moves each weight on its own, which jaxrl does "
            f"not know of {update.optimizer.name} with these arguments"
        )
