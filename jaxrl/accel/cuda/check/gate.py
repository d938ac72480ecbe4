"""The check against XLA that a kernel must pass before `runtime.kernels: auto` takes it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.accel.cuda import driver
from jaxrl.accel.cuda.check import child
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.accel.cuda.check.verdicts import PASSED, Verdict
from jaxrl.errors import JaxrlError

_TAKEN = "it has not been checked, and the GPU admits no second process to do that"
_OTHER_SOURCE = "the process of the check built another kernel from this config"


def failures(trials: Sequence[KernelTrial], meanwhile: Callable[[], object]) -> list[str | None]:
    """For each trial, say why its kernel is not to be used, or give None.

    Those that have no verdict yet are checked, and `meanwhile` is called while that goes on.
    """
    verdicts = [Verdict.on(trial.launches, trial.gpu.kind) for trial in trials]
    with contextlib.ExitStack() as stack:
        for verdict in sorted(verdicts):
            stack.enter_context(verdict.held())
        known = {verdict: verdict.read() for verdict in verdicts}
        pending = {v: t for v, t in zip(verdicts, trials, strict=True) if not known[v]}
        known |= _check(pending, meanwhile if jax.process_count() == 1 else None)
    found = [None if known[verdict] == PASSED else known[verdict] for verdict in verdicts]
    if jax.process_count() == 1 or not trials:
        return found
    # All processes must compile the same program.
    anywhere = multihost_utils.process_allgather(np.array([bool(text) for text in found])).any(0)
    elsewhere = "it failed its check in another process of this run"
    return [text or (elsewhere if bad else None) for text, bad in zip(found, anywhere, strict=True)]


def _check(
    pending: dict[Verdict, KernelTrial], meanwhile: Callable[[], object] | None
) -> dict[Verdict, str | None]:
    if not pending or driver.admits_one_process():
        return dict.fromkeys(pending, _TAKEN)
    untraced = [
        dataclasses.replace(t, group=dataclasses.replace(t.group, members=t.group.members[:1]))
        for t in pending.values()
    ]
    try:
        checks = child.run(lambda: list(map(child.planned, untraced)), meanwhile)
    except JaxrlError as error:
        return dict.fromkeys(pending, str(error))
    outcomes = {check.verdict: check.outcome for check in checks}
    return {verdict: outcomes.get(verdict, _OTHER_SOURCE) for verdict in pending}
