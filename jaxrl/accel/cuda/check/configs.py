"""Checking the kernels of a whole config, from a process that has not opened the GPU."""

from __future__ import annotations

import dataclasses
import functools

import jax

from jaxrl.accel.cuda import choice, kernels
from jaxrl.accel.cuda.check import child
from jaxrl.accel.cuda.check.child import Check
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members
from jaxrl.errors import ConfigError
from jaxrl.plan.acceleration import COVERED, STAGES
from jaxrl.plan.batches import devices_for
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import CompileGroup, make_groups


def check(config: Config, anew: bool) -> list[Check]:
    """Check the kernels that the config would take: all `anew`, or else those with no verdict."""
    return child.run(functools.partial(_plan, config, anew))


def described(checks: list[Check]) -> list[tuple[str, bool]]:
    """Return a line for each check, and whether it has failed."""
    lines = []
    for each in checks:
        group = f"group {each.group + 1}, " * (checks[-1].group > 0)
        if each.verdict is None:
            text = f"no kernel ({each.outcome})"
        elif each.failed:
            text = f"FAILED: {each.outcome}"
        else:
            text = f"passed, with a relative error of {each.error:.1g}"
        lines.append((f"{group}{each.stage}: {text}", each.failed))
    return lines


def _plan(config: Config, anew: bool) -> list[tuple[Check, KernelTrial | None]]:
    entries: list[tuple[Check, KernelTrial | None]] = []
    device = jax.local_devices()[0]
    for number, group in enumerate(make_groups(members(config), EnvCache())):
        try:
            gpu = choice.target(group, device, _members_on_a_device(group))
        except kernels.Unsupported as reason:
            raise ConfigError(f"There is nothing to check: {reason}.") from None
        declined, trials = choice.candidates(group, device.platform, gpu)
        if trials and (obstacle := kernels.obstacle()):
            raise kernels.KernelError(f"No kernel can be checked: {obstacle}.")
        for stage in STAGES:
            if stage not in trials:
                why = declined.get(stage, COVERED)
                entries.append((Check(number, stage, outcome=why), None))
                continue
            check, trial = child.planned(trials[stage], number)
            known = None if anew or not check.verdict else check.verdict.read()
            entries.append((dataclasses.replace(check, outcome=known), None if known else trial))
    return entries


def _members_on_a_device(group: CompileGroup) -> int:
    """Count the members on one device, if all fit in memory and all processes are alike."""
    runtime, count = group.config.runtime, len(group.members)
    batches = -(-count // (runtime.members_per_batch or count))
    processes = (runtime.distributed and runtime.distributed.num_processes) or 1
    return -(-count // (batches * (processes * len(devices_for(group)) // runtime.env_shards)))
