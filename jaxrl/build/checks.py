"""The quick check against XLA that a kernel must pass before `runtime.kernels: auto` takes it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.build.trials import KernelTrial, disagreement
from jaxrl.kernels.verdicts import PASSED, Verdict

# A check runs a few times only, so kernels made for its products would cost more than they save.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_NO_REFERENCE = "XLA could not run the check"  # as after another kernel has broken the device
_PASSING_TROUBLE = (_NO_REFERENCE, "RESOURCE_EXHAUSTED")  # which the next start may not have


def failures(trials: Sequence[KernelTrial]) -> list[str | None]:
    """For each trial, why its kernel is not to be used; or None."""
    verdicts = [Verdict(trial.traced.jaxpr, trial.gpu.kind) for trial in trials]
    with contextlib.ExitStack() as stack:
        for verdict in sorted(verdicts, key=lambda verdict: verdict.path):
            stack.enter_context(verdict.held())
        known = {trial: verdict.read() for trial, verdict in zip(trials, verdicts, strict=True)}
        known |= _check({t: v for t, v in zip(trials, verdicts, strict=True) if not known[t]})
    found = [
        None if known[trial] == PASSED else f"{known[trial]}; delete {verdict.path} to check again"
        for trial, verdict in zip(trials, verdicts, strict=True)
    ]
    if jax.process_count() == 1 or not trials:
        return found
    # All processes must compile the same program.
    anywhere = multihost_utils.process_allgather(np.array([bool(text) for text in found])).any(0)
    elsewhere = "it failed its check in another process of this run"
    return [text or (elsewhere if bad else None) for text, bad in zip(found, anywhere, strict=True)]


def _check(pending: dict[KernelTrial, Verdict]) -> dict[KernelTrial, str]:
    """Compile all at once, then run one at a time, so that a crash is blamed on its own kernel."""
    with contextlib.ExitStack() as stack:
        for verdict in pending.values():
            stack.enter_context(verdict.at_risk())
        pool = stack.enter_context(ThreadPoolExecutor())
        programs = {
            trial: [pool.submit(_compile, side.traced) for side in (trial, trial.on_xla())]
            for trial in pending
        }
    found = {}
    for trial, verdict in pending.items():
        with verdict.at_risk():
            found[trial] = _run(trial, *programs[trial])
        if not any(words in found[trial] for words in _PASSING_TROUBLE):
            verdict.write(found[trial])
    return found


def _compile(traced: jax.stages.Traced) -> jax.stages.Compiled:
    options: Any = None if jax.default_backend() == "cpu" else _GPU_OPTIONS
    return traced.lower().compile(options)


def _run(trial: KernelTrial, kernel: Future, reference: Future) -> str:
    failure = _NO_REFERENCE
    try:
        expected = [jax.device_get(reference.result()(*inputs)) for inputs in trial.inputs()]
        failure = "it failed to compile"
        program = kernel.result()
        failure = "it failed to run"
        found = [jax.device_get(program(*inputs)) for inputs in trial.inputs()]
    except Exception as error:  # whatever a compiler or a driver raises
        return f"{failure} ({summary(error)})"
    return disagreement(found, expected) or PASSED


def summary(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:300]
