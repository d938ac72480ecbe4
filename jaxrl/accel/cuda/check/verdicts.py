"""What checking a kernel on this machine has found, remembered on disk."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import jax

from jaxrl.accel.cuda import driver
from jaxrl.kept.entries import cache_folder

if TYPE_CHECKING:
    from jaxrl.accel.cuda.kernels.launch import Launch

PASSED = "passed"
_FOLDER = "kernel-checks"
_PACKAGE = Path(__file__).parents[3]


@functools.cache
def _own_code() -> str:
    """A digest of jaxrl's source, which lays out a kernel's inputs and holds the check itself."""
    paths = (path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".cuh", ".h"))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, sorted(paths)))).hexdigest()


@dataclasses.dataclass(frozen=True, order=True)
class Verdict:
    """A file that holds `PASSED` or the cause of a failure.

    Where nothing can be written, nothing is kept.
    """

    path: Path

    @classmethod
    def on(cls, launches: Iterable["Launch"], device_kind: str) -> "Verdict":
        """The one for these kernels, this kind of device, its driver, the libraries and jaxrl."""
        from jaxrl.accel.cuda.kernels import nvrtc  # a start with kept programs needs no kernels

        parts = [launch.source for launch in launches]
        parts += [device_kind, driver.version(), jax.local_devices()[0].client.platform_version]
        parts += [*map(metadata.version, ("jax", "jaxlib")), nvrtc.obstacle() or nvrtc.version()]
        digest = hashlib.sha256(repr([*parts, _own_code()]).encode()).hexdigest()
        return cls(cache_folder() / _FOLDER / f"{digest[:24]}.txt")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Wait for any other process that is checking these kernels."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock")))
            yield

    def read(self) -> str | None:
        with contextlib.suppress(OSError):
            return self.path.read_text("utf-8", "replace") or None
        return None

    def write(self, verdict: str) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(verdict, "utf-8")


def listed(failed: bool) -> list[str]:
    """List the names of the verdicts that are failures, or else of those that have passed."""
    found = sorted((cache_folder() / _FOLDER).glob("*.txt"))
    return [path.stem for path in found if (Verdict(path).read() != PASSED) == failed]
