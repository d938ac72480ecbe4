"""Checking the kernels of a whole config, from a process that has not opened the GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import jax

from jaxrl.accel.cuda import choice, driver, kernels
from jaxrl.accel.cuda.check import child
from jaxrl.accel.cuda.check.child import Check
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.plan.batches import devices_for
from jaxrl.plan.groups import CompileGroup, EnvCache, make_groups

_gpu_is_open = False  # by an earlier run of this process


def check_anew(config: Config) -> list[Check]:
    """Check every kernel that the config would take, whatever its verdict is so far."""
    return child.run(functools.partial(_plan, config, anew=True))


def check_ahead(config: Config) -> None:
    """Where a GPU admits one process at a time, make the missing checks before this one opens it.

    Call this before JAX starts. Whatever goes wrong here, the run meets again and reports.
    """
    global _gpu_is_open
    if config.runtime.kernels == "auto" and not _gpu_is_open and driver.admits_one_process():
        with contextlib.suppress(JaxrlError):
            child.run(functools.partial(_plan, config, anew=False))
    _gpu_is_open = True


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
        for stage in choice.STAGES:
            if stage not in trials:
                why = declined.get(stage, choice.COVERED)
                entries.append((Check(number, stage, outcome=why), None))
                continue
            check, trial = child.planned(trials[stage], number)
            known = None if anew or not check.verdict else check.verdict.read()
            entries.append((dataclasses.replace(check, outcome=known), None if known else trial))
    return entries


def _members_on_a_device(group: CompileGroup) -> int:
    """As in a run whose members all fit in memory, and whose processes are all like this one."""
    runtime, count = group.config.runtime, len(group.members)
    batches = -(-count // (runtime.members_per_batch or count))
    processes = (runtime.distributed and runtime.distributed.num_processes) or 1
    return -(-count // (batches * (processes * len(devices_for(group)) // runtime.env_shards)))
