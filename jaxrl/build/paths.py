"""Which of an iteration's stages take a kernel, and why."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jaxrl import kernels
from jaxrl.build import checks
from jaxrl.build.groups import CompileGroup
from jaxrl.build.regimes import planner_for
from jaxrl.build.setups import make_setup
from jaxrl.build.trials import KernelTrial
from jaxrl.config.values import in_words
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.training.setup import TrainingSetup

STAGES = ("rollout", "values", "update", "gradient", "core")
LANGUAGE = "CUDA"
_COVERED = "the update kernel covers it"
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
        gpu = kernels.TargetGPU.of(device, members)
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


def _paths(
    group: CompileGroup,
    platform: str,
    gpu: kernels.TargetGPU,
    kept: dict[str, str | None] | None,
    check: bool,
) -> dict[str, StagePath]:
    paths: dict[str, StagePath] = {}
    trials: dict[str, KernelTrial] = {}
    # A run that has used no kernel can be moved onto them by asking for them.
    if kept is not None and not any(kept.values()) and group.config.runtime.kernels == "on":
        kept = None
    covered = planner_for(group.config).update_covers
    for stage in sorted(STAGES, key=covered.__contains__):
        if stage in covered and "update" in trials:
            continue
        trial, reason = KernelTrial(group, stage, platform, {stage}, gpu), _absent(group, stage)
        if not reason and kept is not None and kept[stage] is None:
            reason = "the run has taken this path so far"
        if declined := StagePath(None, reason) if reason else _declined(trial):
            paths[stage] = declined
        else:
            trials[stage] = trial
    failures = [kernels.obstacle()] * len(trials) if trials else []
    if check and not any(failures):
        failures = checks.failures(list(trials.values()))
    for (stage, trial), failure in zip(trials.items(), failures, strict=True):
        taken = StagePath(LANGUAGE, _described(trial, check))
        paths[stage] = StagePath(None, failure, failed=True) if failure else taken
    covering = paths["update"].language
    follows = StagePath(covering, _COVERED if covering else "it takes the update's path")
    return {stage: paths.get(stage, follows) for stage in STAGES}


def _declined(trial: KernelTrial) -> StagePath | None:
    """XLA and the reason, if the stage's kernel finds when it is traced that it cannot take it."""
    try:
        _ = trial.traced
    except kernels.TooManyInputs as reason:  # `on` has always trained these, so it only warns
        return StagePath(None, str(reason), failed=trial.group.config.runtime.kernels == "on")
    except kernels.Unsupported as reason:
        return StagePath(None, str(reason))
    except Exception as error:  # a fault that is not the kernel's comes up again on the XLA path
        return StagePath(None, f"the kernel could not be traced ({checks.summary(error)})")
    return None


def _described(trial: KernelTrial, checked: bool) -> str:
    parts = [LANGUAGE, "it agreed with XLA on this machine" if checked else "runtime.kernels is on"]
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
    """One for each cause."""
    causes: dict[tuple[bool, str], list[str]] = {}
    for stage, (language, reason, failed) in paths.items():
        before = language if kept is None else kept[stage]
        covered = stage in covers and ((kept and kept["update"]) or reason == _COVERED)
        if before not in (None, LANGUAGE):
            reason = f"it began on {before} kernels, which jaxrl no longer has"
        if (failed or before != language) and not covered:
            causes.setdefault((before != language, reason), []).append(stage)
    for (changed, reason), stages in causes.items():
        names = f"{in_words(stages)} kernel{'s' * (len(stages) > 1)}"
        if changed:
            yield (
                f"This run cannot keep the path of its {in_words(stages)}: {reason}. From here "
                "on its results differ by rounding from those of an unbroken run."
            )
        else:
            yield f"XLA takes the place of the {names}: {reason}."
