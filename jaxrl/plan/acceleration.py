"""Choosing a kernel or XLA for each stage of training. The kernels come from a plug-in.

The plug-in is the package `jaxrl.accel.cuda`. Nothing else imports it, so jaxrl works without it.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from jaxrl.config.agents import ACTOR_FROZEN
from jaxrl.config.schema import Config
from jaxrl.config.values import in_words
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.kept.shelf import Shelf
from jaxrl.learn.imitation import CLONING_WEIGHT, REPLAY_SHARE
from jaxrl.learn.stages import Stages
from jaxrl.plan.groups import CompileGroup

STAGES = ("rollout", "values", "update", "gradient", "core")
COVERED = "the update kernel covers it"
Recorded = Mapping[str, Mapping[str, Any]]  # a group's `kernels` in summary.json
Languages = dict[str, str | None]  # for each stage, that of its kernel; None for XLA
Fused = tuple[str, ...]  # the stages that have a kernel of their own
Meanwhile = Callable[[Fused], None] | None  # work to do while these kernels are being checked
_PACKAGE = "jaxrl.accel.cuda"


class StagePath(NamedTuple):
    """Whether a stage takes a kernel or XLA, and why."""

    language: str | None  # of the kernel; None for XLA
    reason: str
    failed: bool = False  # a kernel applies, and cannot be used


Paths = dict[str, StagePath]


class PlugIn(Protocol):
    """What a package of kernels offers, in its module `plug_in`."""

    def paths(
        self,
        group: CompileGroup,
        device: Any,
        members: int,
        kept: Languages | None,
        check: bool,
        meanwhile: Meanwhile,
    ) -> Paths:
        """Choose each stage's path for `members` on a device. `kept` are a resumed run's."""

    def stages(self, group: CompileGroup, device: Any, members: int, fused: Fused) -> Stages:
        """Return the kernels of the stages that are `fused`."""

    def fingerprint(self) -> str:
        """Describe what the kernels are made from and by, beside the Python modules."""

    def verdicts(self, failed: bool) -> list[str]:
        """List the checks on this machine that have failed, or else those that have passed."""

    def check_ahead(self, config: Config) -> None:
        """Make any check that cannot be made once this process has opened the device."""

    def check_anew(self, config: Config) -> list[tuple[str, bool]]:
        """Check a config's kernels. Return a line for each stage, and whether it has failed."""

    def serve(self, descriptor: int) -> None:
        """Be the child process of a check, which takes its orders from this file descriptor."""


def plug_in() -> PlugIn | None:
    """Import the kernels, if they are installed."""
    module: Any = importlib.util.find_spec(_PACKAGE) and importlib.import_module(
        f"{_PACKAGE}.plug_in"
    )
    return module


class KernelChoice(NamedTuple):
    """The path of each stage, and what to tell the user about them."""

    paths: Paths
    warnings: list[str]

    @property
    def fused(self) -> Fused:
        return tuple(name for name, x in self.paths.items() if x.language and x.reason != COVERED)

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {
            stage: {"path": "kernel" if language else "xla", "reason": reason, "language": language}
            for stage, (language, reason, _) in self.paths.items()
        }


def stages(group: CompileGroup, device: Any, members: int, fused: Fused) -> Stages:
    """Return the record that holds the kernels of the stages that are `fused`."""
    kernels = plug_in()
    return kernels.stages(group, device, members, fused) if kernels and fused else Stages()


def fingerprint() -> str | None:
    """Return what a compiled program with kernels depends on, beyond one without."""
    kernels = plug_in()
    return kernels.fingerprint() if kernels else None


def choose(
    group: CompileGroup,
    device: Any,
    members: int,
    before: Recorded | None = None,
    check: bool = True,
    shelf: Shelf | None = None,
    meanwhile: Meanwhile = None,
) -> KernelChoice:
    """Choose the path of each stage.

    Args:
        group: What is to be trained.
        device: One of the devices.
        members: How many members share a device at once.
        before: The paths that a resumed run has taken.
        check: Whether `runtime.kernels: auto` takes a kernel only after its check.
        shelf: Keeps the choice, until a check fails.
        meanwhile: Is given the kernels whose check has begun.
    """
    mode = group.config.runtime.kernels
    kept = {stage: before.get(stage, {}).get("language") for stage in STAGES} if before else None
    if mode == "off":
        paths = on_xla(group, "runtime.kernels is off")
    elif mode == "auto" and device.platform == "cpu":
        paths = on_xla(group, "kernels are for GPUs")
    elif kernels := plug_in():
        check = check and mode == "auto"
        # Without a check, a path's reason says whether an earlier one has passed.
        verdicts = kernels.verdicts(failed=True), check or kernels.verdicts(failed=False)
        paths = (shelf or Shelf()).value(
            repr(("paths", members, kept, check, kernels.fingerprint(), verdicts)),
            lambda: kernels.paths(group, device, members, kept, check, meanwhile),
            lasts=lambda paths: not any(path.failed for path in paths.values()),
        )
    else:
        paths = on_xla(group, "this copy of jaxrl has no kernels")
    if mode == "on" and not any(path.language or path.failed for path in paths.values()):
        by_reason = {
            p.reason: [s for s in paths if paths[s].reason == p.reason] for p in paths.values()
        }
        reasons = "; ".join(f"{in_words(names)}: {reason}" for reason, names in by_reason.items())
        raise ConfigError.at(
            "runtime.kernels", f"no kernel applies to this run ({reasons}). Set it to auto."
        )
    return KernelChoice(paths, [*_warnings(paths, kept, covered_by_update(group))])


def on_xla(group: CompileGroup, reason: str) -> Paths:
    """Leave every stage to XLA."""
    return {stage: StagePath(None, absent(group, stage) or reason) for stage in STAGES}


def covered_by_update(group: CompileGroup) -> tuple[str, ...]:
    """Return the other stages that a kernel for the whole update includes."""
    return ("rollout", "gradient") if group.config.agent.regime == "replay" else ("gradient",)


def absent(group: CompileGroup, stage: str) -> str | None:
    """Say why a run has nothing for this stage's kernels to take, if that is so."""
    if stage == "core" and group.config.network.core == "none":
        return "the network has no core"
    if group.env.spec.game:
        return "this kernel does not take an env with players"
    plays = stage == "rollout" or (stage == "update" and "rollout" in covered_by_update(group))
    if plays and not isinstance(group.env, JaxEnv):
        return "Python envs step on the host"
    if stage == "values" and group.config.agent.regime != "epochs":
        return "this kernel is for agents that train in epochs on a rollout"
    settings, learns = group.config.settings, stage in ("update", "gradient")
    if group.config.teacher and (learns or plays):
        return "this kernel does not take a teacher"
    if learns and {CLONING_WEIGHT, REPLAY_SHARE} & {*settings}:
        return "this kernel takes demonstrations only for pretraining"
    if stage == "update" and ACTOR_FROZEN in settings:
        return "this kernel does not freeze an actor"
    return None


def _warnings(paths: Paths, kept: Languages | None, covers: tuple[str, ...]) -> Iterator[str]:
    """Yield one warning for all kernels that have failed, and one for each changed path's cause."""
    failures: dict[str, list[str]] = {}
    changes: dict[str, list[str]] = {}
    for stage, (language, reason, failed) in paths.items():
        before = language if kept is None else kept[stage]
        covered = stage in covers and ((kept and kept["update"]) or reason == COVERED)
        if before and language and before != language:
            reason = f"it began on {before} kernels"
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
