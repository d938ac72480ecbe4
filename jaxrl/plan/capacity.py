"""How much memory this process has, and may have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

_STILL_TO_COME = 480_000_000  # the compiler's work, and the libraries that save a run
_UNTOUCHED = 200_000_000  # address space that threads will reserve and not use
_ROOT = Path("/")


class Capacity(NamedTuple):
    """The memory that this process has and may have, in bytes."""

    process: int  # what Python, JAX and the compiler need, whatever the arrays
    host: int  # the most that the process may have
    device: int | None  # of one accelerator; None on a CPU, whose devices share the host's
    limited_by: str  # what sets `host`

    @classmethod
    def now(cls) -> Capacity:
        host, limited_by = min(_host_limits())
        process = psutil.Process().memory_info().rss + _STILL_TO_COME
        if jax.process_count() > 1:  # all must split the population alike
            sizes = multihost_utils.process_allgather(np.array([-process, host], np.float32)).min(0)
            process, host = int(-sizes[0]), int(sizes[1])
        device = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return cls(process, host, device, limited_by)


def _host_limits() -> Iterator[tuple[int, str]]:
    """Yield each limit on the process's resident memory, with its name."""
    yield psutil.virtual_memory().total, "this machine"
    for size in _container_limits():
        yield size, "this container or job"
    if psutil.LINUX:
        own = psutil.Process()
        used = own.memory_info()
        for kind, counted, name in (
            (psutil.RLIMIT_AS, used.vms, "ulimit -v"),
            (psutil.RLIMIT_DATA, used.data, "ulimit -d"),
        ):
            if (limit := own.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(0, limit - (counted - used.rss) - _UNTOUCHED), name


def _container_limits() -> Iterator[int]:
    """Yield the limits of this process's control groups, where Docker and SLURM set theirs."""
    try:
        lines = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        names = ("memory.limit_in_bytes",) if controllers else ("memory.max", "memory.high")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            for name in names:
                with contextlib.suppress(OSError, ValueError):  # none here, or "max"
                    yield int((_ROOT / "sys/fs/cgroup" / controllers / folder / name).read_text())
