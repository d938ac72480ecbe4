"""Running the kernels' trials in a child process, where a crash or a hang harms no run.

The child is `jaxrl check --serve`. It is sent a function that lists the checks to make. It compiles
them side by side and runs one at a time, so that a crash is blamed on its own kernel. A new child
then takes the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

import cloudpickle
import jax

from jaxrl.accel.cuda.check.agreement import compare
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.accel.cuda.check.verdicts import PASSED, Verdict
from jaxrl.accel.cuda.kernels import KernelError
from jaxrl.config import imports
from jaxrl.errors import JaxrlError

# How long the child may be silent: while it starts or compiles, and in one call of a kernel.
START_SECONDS, CALL_SECONDS = 600, {"cpu": 1800, "gpu": 60}
# A check runs a few times only, so kernels made for its products would cost more than they save.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_TRACING = threading.Lock()
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclasses.dataclass(frozen=True)
class Check:
    """The check of one stage of one compile group."""

    group: int
    stage: str
    verdict: Verdict | None = None  # None if the stage takes no kernel
    outcome: str | None = None  # `PASSED`, the cause of a failure, or why there is no kernel
    error: float | None = None  # as in `Agreement`
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # by the kernel's symbol
    log: str = ""  # what the child printed, if the check failed

    @property
    def failed(self) -> bool:
        return self.verdict is not None and self.outcome != PASSED


Plan = Callable[[], Sequence[tuple[Check, KernelTrial | None]]]
"""Lists the checks. Those that are to be made come with their trial."""


def planned(trial: KernelTrial, group: int = 0) -> tuple[Check, KernelTrial]:
    """A trial as an entry of a `Plan`."""
    verdict = Verdict.on(trial.launches, trial.gpu.kind)
    sources = {launch.symbol: launch.code for launch in trial.launches}
    return Check(group, trial.stage, verdict, sources=sources), trial


def run(plan: Plan, meanwhile: Callable[[], object] | None = None) -> list[Check]:
    """Make the checks and remember their verdicts. Raises `JaxrlError` if they cannot be listed.

    `meanwhile` is called once the child has its orders.
    """
    pickled = io.BytesIO()
    try:
        _PlanPickler(pickled).dump(plan)
    except Exception as error:  # whatever the user's objects raise
        raise KernelError(f"the config cannot be sent to a process ({summary(error)})") from None
    checks: list[Check] = []
    while not checks or any(check.outcome is None for check in checks):
        with _child() as (process, connection, log):
            _supervise(process, connection, log, pickled.getvalue(), checks, meanwhile)
        meanwhile = None
    return checks


class _PlanPickler(cloudpickle.Pickler):
    """It leaves out an env's compiled start-up trial, which has been passed and cannot be sent."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.stages.Compiled):
            return type(None), ()
        return super().reducer_override(obj)


@contextlib.contextmanager
def _child() -> Iterator[tuple[subprocess.Popen, Connection, IO[bytes]]]:
    ours, theirs = Pipe()
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxrl", "check", "-", f"--serve={theirs.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables | {"PYTHONFAULTHANDLER": "1"},
            )
        try:
            yield process, ours, log
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can keep it from dying
                process.wait(30)


def _supervise(
    process: subprocess.Popen,
    connection: Connection,
    log: IO[bytes],
    plan: bytes,
    checks: list[Check],
    meanwhile: Callable[[], object] | None,
) -> None:
    """Record one child's messages in `checks`. This always gives one of them an outcome."""
    running, seconds = None, START_SECONDS

    def printed() -> str:
        return os.pread(log.fileno(), 2**20, 0).decode(errors="replace")[-8000:]

    def settle(index: int, outcome: str, error: float | None, lasting: bool) -> None:
        text = "" if outcome == PASSED else printed()
        check = checks[index] = dataclasses.replace(
            checks[index], outcome=outcome, error=error, log=text
        )
        if check.verdict and lasting:
            check.verdict.write(outcome)

    done = {index for index, check in enumerate(checks) if check.outcome}
    try:
        connection.send((dict(jax.config.values), imports.known, plan, done))
        if meanwhile:
            with contextlib.suppress(Exception):  # if it is needed, it is done again and reported
                meanwhile()
        while connection.poll(seconds):
            match connection.recv():
                case "refused", error:
                    raise error
                case "listed", listed:
                    checks[:] = checks or listed
                case "running", index, platform:
                    running, seconds = index, CALL_SECONDS[platform]
                case "outcome", index, *outcome:
                    running, seconds = None, START_SECONDS
                    settle(index, *outcome)
                case "finished":
                    return
        cause, lasting = f"did not end within {seconds} s", True
    except (EOFError, OSError):
        status = process.wait()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        cause, lasting = f"crashed with {how}", -status not in _FROM_OUTSIDE
    if not checks:
        last = printed().strip().splitlines()[-1:]
        raise KernelError(": ".join([f"the process of the check {cause}", *last]))
    for index, check in enumerate(checks):
        if check.outcome is None and running in (None, index):
            settle(index, f"its check {cause}", None, lasting and (running is not None or not done))


def serve(descriptor: int) -> None:
    """The child's side of `run`."""
    connection = Connection(descriptor)
    options, users_files, plan, done = connection.recv()
    imports.adopt(users_files)

    def end_with_parent() -> None:
        connection.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for name, value in options.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    try:
        entries = cloudpickle.loads(plan)()
    except JaxrlError as error:
        connection.send(("refused", error))
        return
    connection.send(("listed", [check for check, _ in entries]))
    trials = {i: trial for i, (_, trial) in enumerate(entries) if trial and i not in done}
    with ThreadPoolExecutor() as pool:
        programs = {i: compiled(trial, pool) for i, trial in trials.items()}
    for index, trial in trials.items():
        on_call = functools.partial(connection.send, ("running", index, jax.default_backend()))
        kernel, reference = programs[index]
        *outcome, broken = judge(trial, kernel, reference, on_call)
        connection.send(("outcome", index, *outcome))
        if broken:
            break
    connection.send("finished")


def compiled(trial: KernelTrial, pool: ThreadPoolExecutor) -> list[Future]:
    """Begin to compile both sides of a trial."""
    options: Any = None if jax.default_backend() == "cpu" else _GPU_OPTIONS

    def build(side: str) -> jax.stages.Compiled:
        with _TRACING:  # which runs the user's code
            traced = getattr(trial, side)
        return traced.lower().compile(options)

    return [pool.submit(build, side) for side in ("traced", "reference")]


def judge(
    trial: KernelTrial, kernel: Future, reference: Future, on_call: Callable[[], None]
) -> tuple[str, float | None, bool, bool]:
    """Run a trial.

    Returns:
        The outcome, the error as in `Agreement`, whether the next start would find the same, and
        whether the device may have been left unusable.
    """
    failure, lasting = "XLA could not run its check", False

    def side(program: Future, blamed: str, its_own_fault: bool) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal failure, lasting
            failure, lasting = blamed, its_own_fault
            on_call()
            return jax.block_until_ready(program.result()(*arguments))

        return call

    blamed = f"it failed to {'compile' if kernel.exception() else 'run'}"
    try:
        found = compare(trial.calls(side(kernel, blamed, True), side(reference, failure, False)))
    except Exception as error:  # whatever a compiler or a driver raises
        print(error, file=sys.stderr, flush=True)
        lasting &= "RESOURCE_EXHAUSTED" not in str(error)
        return f"{failure} ({summary(error)})", None, lasting, not kernel.exception()
    return found.failure or PASSED, found.error, True, False


def summary(error: Exception) -> str:
    """The first line of an error's message."""
    return (str(error).strip() or repr(error)).splitlines()[0][:300]
