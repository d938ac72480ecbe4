"""The start-up that every command and every Python entry point shares."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from jaxrl.config import imports
from jaxrl.config.schema import Config
from jaxrl.config.validation import located
from jaxrl.kept import trust
from jaxrl.kept.entries import Entries
from jaxrl.kept.shelf import Shelf
from jaxrl.kept.store import Store
from jaxrl.plan import acceleration, runtime
from jaxrl.plan.batches import Builder

# Whether kept programs may be used, as the outermost start has found. A search ends with a run.
_trusted = contextvars.ContextVar[bool | None]("trusted", default=None)


@contextlib.contextmanager
def prepare(
    config: Config, *, join: bool = True, pure: bool = False, opens_device: bool = True
) -> Iterator[Builder]:
    """Set JAX up for a config, and yield the builder of its envs and programs.

    Within the block the user's code stays as it was imported, and an error that names a key of the
    config also gets the file and the line of that key.

    Args:
        config: The validated config.
        join: Whether to wait for the other processes of a run on several hosts.
        pure: Whether to leave JAX's devices and flags as they are, and keep nothing on disk.
        opens_device: Whether this process will compute. If not, it leaves the GPU to another.
    """
    trusted = trust.libraries_untouched() if _trusted.get() is None else _trusted.get()
    if not pure:
        runtime.start(config.runtime, join)
    if opens_device and config.runtime.kernels == "auto" and (kernels := acceleration.plug_in()):
        kernels.check_ahead(config)
    entries = (
        Entries.open()
        if trusted and opens_device and not pure and jax.process_count() == 1
        else None
    )
    # These files are imported before anything is traced, and could change a library.
    named = [
        x for x in (*config.callbacks, *config.evaluate.baselines.values()) if isinstance(x, str)
    ]
    shelf = Shelf(Store(entries) if entries else None, tuple(named))
    token = _trusted.set(trusted)
    try:
        with located(config), imports.held():
            yield Builder(shelf)
    finally:
        _trusted.reset(token)
