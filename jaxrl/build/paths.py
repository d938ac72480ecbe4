"""Which of an iteration's stages take a kernel, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxrl import kernels
from jaxrl.build import checks
from jaxrl.build.groups import CompileGroup
from jaxrl.build.regimes import planner_for
from jaxrl.build.setups import CUDA, TRITON, make_setup
from jaxrl.build.trials import KernelTrial
from jaxrl.config.values import in_words
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.kernels import cuda
from jaxrl.training.setup import TrainingSetup

# Each stage's kernels, the fastest first. `update` covers `gradient`.
STAGES = {
    "rollout": (CUDA, TRITON),
    "values": (CUDA,),
    "update": (CUDA,),
    "gradient": (TRITON,),
    "core": (TRITON,),
}
Recorded = Mapping[str, Mapping[str, Any]]  # a group's `kernels` in summary.json


class StagePath(NamedTuple):
    language: str | None  # of the kernel; None for XLA
    reason: str
    failed: bool = False  # a kernel applies, and cannot be used


class KernelChoice(NamedTuple):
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
    mode, target = group.config.runtime.kernels, None
    kept = None if before is None else {stage: _language(before.get(stage)) for stage in STAGES}
    try:
        if mode == "off":
            raise kernels.Unsupported("runtime.kernels is off")
        if mode == "auto" and device.platform == "cpu":
            raise kernels.Unsupported("kernels are for GPUs")
        target = kernels.Target.of(device, members)
    except kernels.Unsupported as reason:
        paths = {stage: StagePath(None, _absent(group, stage) or str(reason)) for stage in STAGES}
    else:
        paths = _paths(group, device.platform, target, kept, check and mode == "auto")
    if mode == "on" and not any(path.language or path.failed for path in paths.values()):
        stages = {
            p.reason: [s for s in paths if paths[s].reason == p.reason] for p in paths.values()
        }
        reasons = "; ".join(f"{in_words(names)}: {reason}" for reason, names in stages.items())
        raise ConfigError(
            f"runtime.kernels: no kernel applies to this run ({reasons}). Set it to auto."
        )
    fuse = {stage: path.language for stage, path in paths.items() if path.language}
    setup = xla if xla and not fuse else make_setup(group, device.platform, fuse, target)
    return KernelChoice(setup, paths, [*_warnings(paths, kept)])


def _language(recorded: Mapping[str, Any] | None) -> str | None:
    """The first release had only Triton kernels, and did not name the language."""
    return recorded.get("language", TRITON) if recorded and recorded["path"] == "kernel" else None


def _absent(group: CompileGroup, stage: str) -> str | None:
    """Why a run has nothing for this stage's kernels to take."""
    if stage == "core" and group.config.network.core == "none":
        return "the network has no core"
    if stage == "rollout" and not isinstance(group.env, JaxEnv):
        return "Python envs step on the host"
    if stage in ("values", "update") and not planner_for(group.config).trains_on_rollouts:
        return "this kernel is for agents that train in epochs on a rollout"
    return None


def _paths(
    group: CompileGroup,
    platform: str,
    target: kernels.Target,
    kept: dict[str, str | None] | None,
    check: bool,
) -> dict[str, StagePath]:
    paths: dict[str, StagePath] = {}
    trials: dict[str, KernelTrial] = {}
    # A run that has used no kernel can be moved onto them by asking for them.
    if kept is not None and not any(kept.values()) and group.config.runtime.kernels == "on":
        kept = None
    for stage, languages in STAGES.items():
        if stage == "gradient" and "update" in trials:
            continue
        reasons = [reason] if (reason := _absent(group, stage)) else []
        if kept is not None and not reasons and kept[stage] is None:
            reasons = ["the run has taken this path so far"]
        for language in () if reasons else languages:
            if kept is not None and kept[stage] == TRITON and language == CUDA:
                continue
            trial = KernelTrial(group, stage, platform, {stage: language}, target)
            if not (objection := _objection(trial)):
                trials[stage] = trial
                break
            reasons.append(objection)
        paths[stage] = StagePath(None, "; ".join(dict.fromkeys(reasons)))
    missing = any(CUDA in trial.fuse.values() for trial in trials.values()) and cuda.obstacle()
    failures: dict[str, Any] = {
        stage: missing for stage, t in trials.items() if missing and t.fuse[stage] == CUDA
    }
    if check:
        others = {stage: trial for stage, trial in trials.items() if stage not in failures}
        failures |= zip(others, checks.failures(list(others.values())), strict=True)
    for stage, trial in trials.items():
        if failure := failures.get(stage):
            paths[stage] = StagePath(None, failure, failed=True)
        else:
            paths[stage] = StagePath(
                trial.fuse[stage], _described(trial, check, paths[stage].reason)
            )
    if "gradient" not in paths:
        covering = paths["update"].language
        reason = "the update kernel covers it" if covering else "it takes the update's path"
        paths["gradient"] = StagePath(covering, reason)
    return {stage: paths[stage] for stage in STAGES}


def _objection(trial: KernelTrial) -> str | None:
    """Why a kernel cannot take a stage, which it finds out when it is traced."""
    if trial.fuse.get("rollout") == TRITON and trial.group.config.collect.episodes_per_env:
        return "the Triton kernel takes a fixed number of steps, not whole episodes"
    try:
        _ = trial.traced
    except kernels.Unsupported as reason:
        return str(reason)
    except Exception as error:  # a fault that is not the kernel's comes up again on the XLA path
        return f"the kernel could not be traced ({checks.summary(error)})"
    return None


def _described(trial: KernelTrial, checked: bool, declined: str) -> str:
    language = trial.fuse[trial.stage]
    why = "it agreed with XLA on this machine" if checked else "runtime.kernels is on"
    parts = [f"{language}; {why}"]
    if trial.platform == "cpu":
        parts.append(f"{'emulated' if language == CUDA else 'interpreted'} on the CPU")
    epochs = getattr(trial.setup.regime, "epochs", None)
    if trial.stage == "update" and epochs is not None and not epochs.resident:
        blocks = f"{epochs.blocks} block{'s' * (epochs.blocks > 1)}"
        parts.append(f"each gradient is a launch of {blocks}, and XLA steps along it")
    return "; ".join([*parts, declined] if declined else parts)


def _warnings(paths: dict[str, StagePath], kept: dict[str, str | None] | None) -> Iterator[str]:
    """One for each cause."""
    causes: dict[tuple[bool, str], list[str]] = {}
    for stage, path in paths.items():
        changed = kept is not None and kept[stage] != path.language
        covered = stage == "gradient" and ((kept and kept["update"]) or path.language == CUDA)
        if (path.failed or changed) and not covered:
            causes.setdefault((changed, path.reason), []).append(stage)
    for (changed, reason), stages in causes.items():
        names = f"{in_words(stages)} kernel{'s' * (len(stages) > 1)}"
        if changed:
            yield (
                f"This run cannot keep the path of its {in_words(stages)}: {reason}. From here "
                "on its results differ by rounding from those of an unbroken run."
            )
        else:
            yield f"XLA takes the place of the {names}: {reason}."
