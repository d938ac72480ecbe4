"""The paths that users give: a URL is refused, and any other works, whatever its characters."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

from jaxrl.errors import ConfigError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # as a Path, gs://bucket has only one slash
_PLAIN = re.compile(rf"[\w .,:=+@~(){re.escape(os.sep)}-]*")


def refuse_url(path: str | os.PathLike[str]) -> None:
    if scheme := _URL.match(os.fspath(path)):
        raise ConfigError(
            f"{scheme[0]}/{os.fspath(path)[scheme.end() :].lstrip('/')} is a URL, and jaxrl reads "
            "and writes only local files. Give a local path, such as one where the storage is "
            "mounted."
        )


def plain_name(folder: Path) -> Path:
    """A path to `folder` that is safe to give to a library which reads it as a pattern or a URL.

    Orbax would expand `[0.1]` and `*`, and Optuna `?`, `%25` and `{y}`. Such a folder is reached
    through a link, which lasts as long as this process.
    """
    folder = folder.resolve()
    if _PLAIN.fullmatch(str(folder)) and ".__lock" not in str(folder):  # TensorStore reserves that
        return folder
    link = Path(_links().name, hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])
    if not link.is_symlink():
        link.parent.mkdir(0o700, exist_ok=True)  # in a long run, the system may have cleared it
        link.symlink_to(folder, target_is_directory=True)
    return link


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxrl-")
