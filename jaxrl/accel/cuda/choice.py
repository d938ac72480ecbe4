"""Which of an iteration's stages take a kernel, and why."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.check import child, gate
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.accel.cuda.check.verdicts import PASSED, Verdict
from jaxrl.config.values import in_words
from jaxrl.engine.setup import TrainingSetup
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.regimes import planner_for
from jaxrl.plan.groups import CompileGroup
from jaxrl.plan.setups import make_setup

STAGES = ("rollout", "values", "update", "gradient", "core")
LANGUAGE = "CUDA"
COVERED = "the update kernel covers it"
Recorded = Mapping[str, Mapping[str, Any]]  # a group's `kernels` in summary.json


class StagePath(NamedTuple):
    """Whether a stage takes a kernel or XLA, and why."""

    language: str | None  # of the kernel; None for XLA
    reason: str
    failed: bool = False  # a kernel applies, and cannot be used


class KernelChoice(NamedTuple):
    """The training setup with the chosen kernels in it, and what to tell the user about them."""

    setup: TrainingSetup
    paths: dict[str, StagePath]
    warnings: list[str]

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {
            stage: {"path": "kernel" if language else "xla", "reason": reason, "language": language}
            for stage, (language, reason, _) in self.paths.items()
        }


def choose(
    group: CompileGroup,
    device: Any,
    members: int,
    before: Recorded | None = None,
    *,
    check: bool = True,
    xla: TrainingSetup | None = None,
) -> KernelChoice:
    """The setup for `members` on each device. `before` are the paths of a run that is resumed.

    `xla` is the group's setup without kernels, if that has been made already.
    """
    mode, gpu, covered = group.config.runtime.kernels, None, planner_for(group.config).update_covers
    kept = None if before is None else {stage: _language(before.get(stage)) for stage in STAGES}
    try:
        if mode == "off":
            raise kernels.Unsupported("runtime.kernels is off")
        if mode == "auto" and device.platform == "cpu":
            raise kernels.Unsupported("kernels are for GPUs")
        gpu = target(group, device, members)
    except kernels.Unsupported as reason:
        paths = {stage: StagePath(None, _absent(group, stage) or str(reason)) for stage in STAGES}
    else:
        paths = _paths(group, device.platform, gpu, kept, check and mode == "auto")
    if mode == "on" and not any(path.language or path.failed for path in paths.values()):
        stages = {
            p.reason: [s for s in paths if paths[s].reason == p.reason] for p in paths.values()
        }
        reasons = "; ".join(f"{in_words(names)}: {reason}" for reason, names in stages.items())
        raise ConfigError(
            f"runtime.kernels: no kernel applies to this run ({reasons}). Set it to auto."
        )
    fuse = {stage for stage, path in paths.items() if path.language}
    if "update" in fuse:
        fuse -= set(covered)
    setup = xla if xla and not fuse else make_setup(group, device.platform, fuse, gpu)
    return KernelChoice(setup, paths, [*_warnings(paths, kept, covered)])


def target(group: CompileGroup, device: Any, members: int) -> kernels.TargetGPU:
    """The GPU to lay kernels out for. A CPU emulates an H100 that holds the whole group."""
    return kernels.TargetGPU.of(device, len(group.members) if device.platform == "cpu" else members)


def _language(recorded: Mapping[str, Any] | None) -> str | None:
    """The first release had only Triton kernels, and did not name the language."""
    return recorded.get("language", "Triton") if recorded and recorded["path"] == "kernel" else None


def _absent(group: CompileGroup, stage: str) -> str | None:
    """Why a run has nothing for this stage's kernels to take."""
    if stage == "core" and group.config.network.core == "none":
        return "the network has no core"
    planner = planner_for(group.config)
    plays = stage == "rollout" or (stage == "update" and "rollout" in planner.update_covers)
    if plays and not isinstance(group.env, JaxEnv):
        return "Python envs step on the host"
    if stage == "values" and not planner.trains_on_rollouts:
        return "this kernel is for agents that train in epochs on a rollout"
    return None


def candidates(
    group: CompileGroup,
    platform: str,
    gpu: kernels.TargetGPU,
    kept: dict[str, str | None] | None = None,
) -> tuple[dict[str, str], dict[str, KernelTrial]]:
    """Why some stages are left to XLA, and the trials of those that have a kernel.

    A stage that the update kernel covers is in neither. `kept` are the paths of a resumed run.
    """
    declined: dict[str, str] = {}
    trials: dict[str, KernelTrial] = {}
    covered, forced = planner_for(group.config).update_covers, group.config.runtime.kernels == "on"
    # A run that has used no kernel can be moved onto them by asking for them.
    if kept is not None and not any(kept.values()) and forced:
        kept = None
    for stage in sorted(STAGES, key=covered.__contains__):
        if stage in covered and "update" in trials:
            continue
        trial, reason = KernelTrial(group, stage, platform, {stage}, gpu), _absent(group, stage)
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


def _paths(
    group: CompileGroup,
    platform: str,
    gpu: kernels.TargetGPU,
    kept: dict[str, str | None] | None,
    check: bool,
) -> dict[str, StagePath]:
    declined, trials = candidates(group, platform, gpu, kept)
    paths = {stage: StagePath(None, reason) for stage, reason in declined.items()}
    failures = [kernels.obstacle()] * len(trials) if trials else []
    if check and not any(failures):
        failures = gate.failures(list(trials.values()))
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
    if trial.setup.fused_block is not None:
        parts.append(f"one launch plays and learns for {trial.setup.block_length} iterations")
    return "; ".join(parts)


def _warnings(
    paths: dict[str, StagePath], kept: dict[str, str | None] | None, covers: Collection[str]
) -> Iterator[str]:
    """One for all kernels that have failed, and one for each cause of a changed path."""
    failures: dict[str, list[str]] = {}
    changes: dict[str, list[str]] = {}
    for stage, (language, reason, failed) in paths.items():
        before = language if kept is None else kept[stage]
        covered = stage in covers and ((kept and kept["update"]) or reason == COVERED)
        if before not in (None, LANGUAGE):
            reason = f"it began on {before} kernels, which jaxrl no longer has"
        if (failed or before != language) and not covered:
            (changes if before != language else failures).setdefault(reason, []).append(stage)
    for reason, stages in changes.items():
        yield (
            f"This run cannot keep the path of its {in_words(stages)}: {reason}. From here on its "
            "results differ by rounding from those of an unbroken run."
        )
    sentences = [
        f"XLA takes the place of the {in_words(stages)} kernel{'s' * (len(stages) > 1)}: {reason}."
        for reason, stages in failures.items()
    ]
    if sentences:
        yield " ".join([*sentences, "To check again, give this config to `jaxrl check`."])
