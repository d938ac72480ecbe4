"""Setting JAX up for a run: devices, the compile cache, and other hosts."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import jax
import psutil

from jaxrl.config.sections import DistributedConfig, RuntimeConfig
from jaxrl.errors import JaxrlError
from jaxrl.ops import inlining

_CPU_FLAGS = (
    f"--xla_backend_extra_options={inlining.BACKEND_OPTIONS} "
    "--xla_cpu_copy_insertion_use_region_analysis=true "
    "--xla_cpu_prefer_vector_width=512"
)


def start(runtime: RuntimeConfig) -> None:
    _use_cache(runtime.compile_cache)
    set_cpu_flags()
    # Every result is waited for at once, and handing a tiny step to a thread costs more than it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]
    if not chosen:
        cores = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
        )
        with contextlib.suppress(RuntimeError):  # JAX has started: it keeps the devices that it has
            jax.config.update(
                "jax_num_cpu_devices", runtime.devices or max(cores or 1, runtime.env_shards)
            )
    if runtime.distributed is not None and not jax.distributed.is_initialized():
        _join(runtime.distributed)


def set_cpu_flags() -> None:
    """Let XLA's CPU back end compile a whole step loop as one kernel, copy less, and use
    the widest vectors that the CPU has.

    XLA reads these once, so they have no effect in a process that has already used JAX.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{_CPU_FLAGS} {flags}".strip()


def _use_cache(wanted: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", wanted)
    if wanted and jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError, RuntimeError):  # no home to write to: compile each time
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join(config: DistributedConfig) -> None:
    # JAX's own service would take SIGTERM from the trainer, which saves on it.
    jax.config.update("jax_enable_preemption_service", False)
    loopback = (config.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            coordinator_address=config.coordinator,
            num_processes=config.num_processes,
            process_id=config.process_id,
            cluster_detection_method=None if config.detect else "deactivate",
            coordinator_bind_address=config.coordinator if loopback else None,
            initialization_timeout=3 * config.timeout_seconds,
            heartbeat_timeout_seconds=config.timeout_seconds,
            shutdown_timeout_seconds=config.timeout_seconds,
        )
    except (RuntimeError, ValueError) as error:
        raise JaxrlError(
            f"runtime.distributed: could not join the other processes: {error}. Check the "
            "coordinator, and train before anything else uses JAX."
        ) from None
