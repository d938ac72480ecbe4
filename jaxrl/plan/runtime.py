"""Setting JAX up for a run: devices, the compile cache, and other hosts.

What the user has set, in the environment or in `jax.config`, is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path

import jax

from jaxrl.accel.cpu import CPU_FLAGS
from jaxrl.config.sections import DistributedConfig, RuntimeConfig
from jaxrl.errors import JaxrlError
from jaxrl.kept import compile_cache
from jaxrl.kept.store import cores
from jaxrl.plan import cluster

_NEVER = 10**6  # seconds


def start(runtime: RuntimeConfig, join: bool = True) -> None:
    """Set JAX up. Only with `join` are the other processes of a run waited for."""
    compile_cache.use(runtime.compile_cache)
    set_cpu_flags()
    # Every result is waited for at once, and handing a tiny step to a thread costs more than it.
    # JAX reads no variable for this option, and the only other value is its default.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in (_own_flags() or "")  # type: ignore[attr-defined]
    if not chosen:
        with contextlib.suppress(RuntimeError):  # JAX has started: it keeps the devices that it has
            jax.config.update(
                "jax_num_cpu_devices", runtime.devices or max(cores(), runtime.env_shards)
            )
    ours = _begin_joining.cache_info().currsize  # JAX counts as initialised while it still waits
    if join and runtime.distributed and (ours or not jax.distributed.is_initialized()):
        _join(runtime.distributed)


def set_cpu_flags() -> None:
    """Let XLA's CPU back end compile a whole step loop as one kernel, and use its widest vectors.

    XLA reads these once, so they have no effect in a process that has already used JAX.
    """
    flags = _own_flags()
    if flags is not None and "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{CPU_FLAGS} {flags}".strip()  # of two, the later holds


def _own_flags() -> str | None:
    """`XLA_FLAGS` holds flags or names a file of them. None for a file that XLA must report."""
    flags = os.environ.get("XLA_FLAGS", "")
    if not flags.strip() or flags.lstrip().startswith("-"):
        return flags
    try:
        return Path(flags).read_text("utf-8")
    except (OSError, ValueError):
        return None


def _join(config: DistributedConfig) -> None:
    """JAX aborts the process when its own wait for the others ends, so the wait is timed here."""
    joining, seconds = _begin_joining(config), config.timeout_seconds
    who = f"all {config.num_processes} processes" if config.num_processes else "all processes"
    where = f" at {config.coordinator}" if config.coordinator else ""
    fix = "Start each with the same coordinator and its own process_id, and read their errors."
    if not wait([joining], seconds).done:
        # Said early too, since JAX does abort this process if process 0 gives up first.
        print(f"Waiting {2 * seconds} s more for {who} to join{where}. {fix}", file=sys.stderr)
    if not wait([joining], 2 * seconds).done:
        raise JaxrlError(
            f"runtime.distributed: not {who} joined{where} within {3 * seconds} s. {fix} If "
            "they start slowly, raise runtime.distributed.timeout_seconds."
        )
    try:
        joining.result()
    except (RuntimeError, ValueError) as error:
        _begin_joining.cache_clear()
        raise JaxrlError(
            f"runtime.distributed: could not join the other processes: {error}. Check the "
            "coordinator, and train before anything else uses JAX."
        ) from None


@functools.cache  # a second try goes on waiting for the first, which cannot be cancelled
def _begin_joining(config: DistributedConfig) -> Future[None]:
    # JAX's own service would take SIGTERM from the trainer, which saves on it.
    compile_cache.prefer("jax_enable_preemption_service", False, to=True)
    loopback = (config.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    bind = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or (loopback and config.coordinator)
    joining: Future[None] = Future()

    def initialize() -> None:
        try:
            jax.distributed.initialize(
                coordinator_address=config.coordinator,
                num_processes=config.num_processes,
                process_id=config.process_id,
                local_device_ids=cluster.own_gpus().ids if config.detect else None,
                cluster_detection_method=None if config.detect else "deactivate",
                coordinator_bind_address=bind or None,
                initialization_timeout=_NEVER,
                heartbeat_timeout_seconds=config.timeout_seconds,
                shutdown_timeout_seconds=config.timeout_seconds,
            )
            joining.set_result(None)
        except Exception as error:
            joining.set_exception(error)

    threading.Thread(target=initialize, daemon=True).start()
    return joining
