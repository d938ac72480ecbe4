"""A compiled program as plain data, and back.

XLA's CPU back end cannot write out a program that it has read in: the copy lacks its machine code,
and fails when it runs. So a program that came from JAX's own cache is kept as the bytes that were
read there. JAX has no public way to get at those, and this module alone reaches for them.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax._src import compilation_cache
from jax.experimental import serialize_executable

# While a program is compiled for keeping, this list takes what JAX's cache gives for it.
_read = contextvars.ContextVar[list[bytes] | None]("read", default=None)


class Serialized(NamedTuple):
    """A compiled program, with the numbers of its devices."""

    parts: tuple[bytes, Any, Any]  # from `serialize_executable.serialize`
    device_ids: list[int]

    def load(self) -> jax.stages.Compiled:
        if b"lapack_" in self.parts[0]:  # JAX finds LAPACK's functions when it lowers a call to one
            from jaxlib import lapack

            lapack.prepare_lapack_call("geqrf_ffi", jax.numpy.float32)
        by_id = {device.id: device for device in jax.devices()}
        devices = [by_id[number] for number in self.device_ids]
        return serialize_executable.deserialize_and_load(*self.parts, execution_devices=devices)


def compile_to_keep(
    lowered: jax.stages.Lowered, devices: Sequence[Any]
) -> tuple[jax.stages.Compiled, Serialized | None]:
    """Compile a program for these devices, and also return it as data if that can be done."""
    token = _read.set([])
    try:
        compiled = lowered.compile()
        try:
            parts = serialize_executable.serialize(compiled) if _WATCHING else None
        except (ValueError, NotImplementedError):  # JAX cannot write every kind of program
            parts = None
        return compiled, Serialized(parts, [device.id for device in devices]) if parts else None
    finally:
        _read.reset(token)


class _WatchedBackend:
    def __init__(self, backend: Any, read: list[bytes]) -> None:
        self._backend, self._read = backend, read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def deserialize_executable(self, data: bytes, *args: Any, **kwargs: Any) -> Any:
        executable = self._backend.deserialize_executable(data, *args, **kwargs)
        self._read.append(bytes(data))
        return executable


def _watch() -> bool:
    """Hook into JAX's cache and its pickler. Return False for a JAX that lacks either."""
    get = getattr(compilation_cache, "get_executable_and_time", None)
    pickler: Any = getattr(serialize_executable, "_JaxPjrtPickler", None)
    if get is None or pickler is None:
        return False
    name_of = pickler.persistent_id

    @functools.wraps(get)
    def get_and_note(key: str, options: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if (read := _read.get()) is not None:
            backend = _WatchedBackend(backend, read)
        return get(key, options, backend, *args, **kwargs)

    def persistent_id(self: Any, obj: Any) -> Any:
        found, read = name_of(self, obj), _read.get()
        return ("exec", read[-1]) if read and found and found[0] == "exec" else found

    compilation_cache.get_executable_and_time = get_and_note  # type: ignore[assignment]
    pickler.persistent_id = persistent_id
    return True


_WATCHING = _watch()
