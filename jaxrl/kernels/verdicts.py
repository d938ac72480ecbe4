"""What checking a kernel on this machine has found, remembered on disk."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxrl.kernels import files, nvrtc
from jaxrl.kernels.launch import Launch, launch_p

PASSED = "passed"
_UNFINISHED = "an earlier check of it ended the process"


def launches(jaxpr: Any) -> Iterator[Launch]:
    """The kernels that a jaxpr launches, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive is launch_p:
            yield equation.params["launch"]
            continue
        for value in jax.tree.leaves(equation.params):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from launches(inner)


class Verdict:
    """One file for the kernels in a jaxpr, a kind of device and the libraries' versions.

    It holds `PASSED` or the cause of the failure. Where nothing can be written, nothing is kept.
    """

    def __init__(self, jaxpr: Any, device_kind: str) -> None:
        sources = [launch.source for launch in launches(jaxpr)]
        sources.append(files.read("device.cuh"))  # a launch's source has only a mark for it
        client = jax.local_devices()[0].client
        versions = [metadata.version(name) for name in ("jax", "jaxlib")]
        versions += [client.platform_version, nvrtc.obstacle() or nvrtc.version()]
        digest = hashlib.sha256(repr((sources, device_kind, versions)).encode()).hexdigest()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self.path = cache / "jaxrl" / "kernel-checks" / f"{digest[:24]}.txt"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Wait for any other process that is checking these kernels, which has not died of it."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock")))
            yield

    def read(self) -> str | None:
        with contextlib.suppress(OSError):
            return self.path.read_text("utf-8", "replace") or None
        return None

    def write(self, verdict: str | None) -> None:
        with contextlib.suppress(OSError):
            self.path.write_text(verdict or "", "utf-8")

    @contextlib.contextmanager
    def at_risk(self) -> Iterator[None]:
        """If the process dies in here, the next start finds that the check failed."""
        self.write(_UNFINISHED)
        try:
            yield
        finally:
            self.write(None)
