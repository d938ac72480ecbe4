"""The start-up that every command and every Python entry point shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jaxrl.config import imports
from jaxrl.config.schema import Config
from jaxrl.config.validation import located
from jaxrl.plan import acceleration, runtime
from jaxrl.plan.batches import Builder


@contextlib.contextmanager
def prepare(
    config: Config, *, join: bool = True, set_up_jax: bool = True, trains: bool = True
) -> Iterator[Builder]:
    """Set JAX up for a config, and yield the builder of its envs and programs.

    Within the block the user's code stays as it was imported, and an error that names a key of the
    config also gets the file and the line of that key.

    Args:
        config: The validated config.
        join: Whether to wait for the other processes of a run on several hosts.
        set_up_jax: Whether to choose JAX's devices, flags and cache.
        trains: Whether kernels may be needed, so that their check has to come first.
    """
    if set_up_jax:
        runtime.start(config.runtime, join)
    if trains and config.runtime.kernels == "auto" and (kernels := acceleration.plug_in()):
        kernels.check_ahead(config)
    with located(config), imports.held():
        yield Builder()
