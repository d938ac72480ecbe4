"""JAX's cache of compiled programs: its folder, its size, and mending entries that are damaged."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from jaxrl.kept.entries import cache_folder

_MOST_BYTES = 2**30
_suspended = False  # by a run with `compile_cache: false`, until the next run


def prefer(option: str, value: Any, *, to: Any) -> None:
    """Set one of JAX's options, unless the user has. `to` is JAX's own default."""
    if option.upper() not in os.environ and jax.config.values[option] == to:
        jax.config.update(option, value)


def use(wanted: bool) -> None:
    """Turn the cache on or off. Unless the user has chosen a folder, jaxrl's own is taken."""
    global _suspended
    allowed = _suspended or jax.config.values["jax_enable_compilation_cache"]
    _suspended = allowed and not wanted
    jax.config.update("jax_enable_compilation_cache", allowed and wanted)
    if allowed and wanted and jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError, RuntimeError):  # no home to write to: compile each time
            folder = cache_folder()
            folder.mkdir(parents=True, exist_ok=True)
            _date_entries(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            # With a limit, JAX also takes a lock for each read and write.
            prefer("jax_compilation_cache_max_size", _MOST_BYTES, to=-1)
    prefer("jax_persistent_cache_min_compile_time_secs", 0.1, to=1.0)
    _drop_unreadable_entries()


def _date_entries(folder: Path) -> None:
    """JAX adds nothing to a limited cache while any entry lacks the file with its last use."""
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and (dated := f"{name[:-6]}-atime") not in names:
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                time = (folder / name).stat().st_mtime_ns
                (folder / dated).write_bytes(time.to_bytes(8, "little"))


@functools.cache
def _drop_unreadable_entries() -> None:
    """JAX never replaces an entry that a kill or a full disk cut short, and has no option to."""
    read = getattr(compilation_cache, "get_executable_and_time", None)
    if read is None:
        return

    def read_or_drop(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(key, *args, **kwargs)
        except Exception as error:
            entry = Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache")
            strict = jax.config.values["jax_raise_persistent_cache_errors"]
            if strict or isinstance(error, OSError) or not entry.is_file():
                raise
            entry.unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = read_or_drop  # type: ignore[assignment]
