"""A folder of entries in the user's own cache, which is bounded and shared between processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import uuid
import zlib
from pathlib import Path

import jax
import platformdirs

_MOST_BYTES = 2**30
_CHECKSUM = 4  # bytes at the start of an entry


def cache_folder() -> Path:
    """Return jaxrl's folder in the user's cache, which may not exist yet."""
    return platformdirs.user_cache_path("jaxrl")


class Entries:
    """Bytes by key. An entry appears whole or not at all, and a damaged one counts as absent.

    Where the folder cannot be written, nothing is kept.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def open(cls) -> Entries | None:
        """Open the user's own folder, unless the compile cache is off.

        Loading an entry can run code, so a folder that anyone else may write to is not used.
        """
        if not jax.config.values["jax_enable_compilation_cache"]:
            return None
        with contextlib.suppress(OSError, RuntimeError):
            folder = cache_folder() / "programs"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.stat()
            if found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return cls(folder)
        return None

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:40]

    def read(self, key: str) -> memoryview | None:
        """Return an entry, and mark it as just used."""
        path = self._path(key)
        try:
            data = memoryview(path.read_bytes())
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data[_CHECKSUM:] if data[:_CHECKSUM] == _checksum(data[_CHECKSUM:]) else None

    def write(self, key: str, data: bytes) -> None:
        """Add or replace an entry, and drop those that were used longest ago beyond the limit."""
        partial = self._folder / f"partial-{uuid.uuid4().hex}"
        try:
            partial.write_bytes(_checksum(data) + data)
            partial.replace(self._path(key))
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
        with contextlib.suppress(OSError):  # another process may be dropping the same ones
            found = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            room = _MOST_BYTES
            for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
                if (room := room - status.st_size) < 0:
                    os.unlink(path)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM)
