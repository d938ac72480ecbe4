"""Which of an iteration's stages take a kernel, and why."""

from __future__ import annotations

from typing import Any

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.check import child, gate
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.accel.cuda.check.verdicts import PASSED, Verdict
from jaxrl.plan.acceleration import (
    COVERED,
    STAGES,
    Languages,
    Meanwhile,
    Paths,
    StagePath,
    absent,
    covered_by_update,
    on_xla,
)
from jaxrl.plan.groups import CompileGroup, unguided

LANGUAGE = "CUDA"


def target(group: CompileGroup, device: Any, members: int) -> kernels.TargetGPU:
    """The GPU to lay kernels out for. A CPU emulates an H100 that holds the whole group."""
    return kernels.TargetGPU.of(device, len(group.members) if device.platform == "cpu" else members)


def candidates(
    group: CompileGroup,
    platform: str,
    gpu: kernels.TargetGPU,
    kept: Languages | None = None,
) -> tuple[dict[str, str], dict[str, KernelTrial]]:
    """Why some stages are left to XLA, and the trials of those that have a kernel.

    A stage that the update kernel covers is in neither. `kept` are the paths of a resumed run.
    """
    declined: dict[str, str] = {}
    trials: dict[str, KernelTrial] = {}
    covered, forced = covered_by_update(group), group.config.runtime.kernels == "on"
    # A run that has used no kernel can be moved onto them by asking for them.
    if kept is not None and not any(kept.values()) and forced:
        kept = None
    plain = unguided(group)  # no kernel that a guided run can take depends on its guidance
    for stage in sorted(STAGES, key=covered.__contains__):
        if stage in covered and "update" in trials:
            continue
        trial, reason = KernelTrial(plain, stage, platform, {stage}, gpu), absent(group, stage)
        if not reason and kept is not None and kept[stage] is None:
            reason = "the run has taken this path so far"
        reason = reason or _unsupported(trial)
        if not (reason or forced or kept) and (slower := _loses(trial)):
            reason = f"XLA should be faster here: {slower}"
        if reason:
            declined[stage] = reason
        else:
            trials[stage] = trial
    return declined, trials


def paths(
    group: CompileGroup,
    device: Any,
    members: int,
    kept: Languages | None,
    check: bool,
    meanwhile: Meanwhile,
) -> Paths:
    """Give a kernel to each stage that has one which should win, and which passes any `check`."""
    try:
        gpu = target(group, device, members)
    except kernels.Unsupported as reason:
        return on_xla(group, str(reason))
    declined, trials = candidates(group, device.platform, gpu, kept)
    paths = {stage: StagePath(None, reason) for stage, reason in declined.items()}
    fused = tuple(stage for stage in STAGES if stage in trials)
    failures = [kernels.obstacle()] * len(trials) if trials else []
    if check and not any(failures):
        failures = gate.failures(list(trials.values()), lambda: meanwhile and meanwhile(fused))
    for (stage, trial), failure in zip(trials.items(), failures, strict=True):
        taken = StagePath(LANGUAGE, _described(trial, check))
        paths[stage] = StagePath(None, failure, failed=True) if failure else taken
    covering = paths["update"].language
    follows = StagePath(covering, COVERED if covering else "it takes the update's path")
    return {stage: paths.get(stage, follows) for stage in STAGES}


def _unsupported(trial: KernelTrial) -> str | None:
    """The reason, if the stage's kernel finds when it is traced that it cannot take it."""
    try:
        _ = trial.traced
    except kernels.Unsupported as reason:
        return str(reason)
    except Exception as error:  # a fault that is not the kernel's comes up again on the XLA path
        return f"the kernel could not be traced ({child.summary(error)})"
    return None


def _loses(trial: KernelTrial) -> str | None:
    return next((launch.loses for launch in trial.launches if launch.loses), None)


def _described(trial: KernelTrial, checked: bool) -> str:
    checked = checked or Verdict.on(trial.launches, trial.gpu.kind).read() == PASSED
    parts = [LANGUAGE, "it agreed with XLA on this machine" if checked else "it is unchecked"]
    if _loses(trial):
        parts.append("auto would leave it to XLA, which should be faster")
    if trial.platform == "cpu":
        parts.append("emulated on the CPU")
    epochs = getattr(trial.setup.regime, "epochs", None)
    if trial.stage == "update" and epochs is not None and not epochs.resident:
        parts.append("each gradient is a launch, and XLA steps along it")
    if trial.setup.stages.block is not None:
        parts.append(f"one launch plays and learns for {trial.setup.block_length} iterations")
    return "; ".join(parts)
