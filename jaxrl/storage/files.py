"""Writing files so that a kill or a full disk leaves the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxrl.errors import StorageError

FORMAT = 2


def cause_of(error: Exception) -> str:
    """Give an error's cause in one short line, without TensorStore's details in brackets."""
    text = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else re.split(r" \[\w+[ =]", text)[0][:300]


@contextlib.contextmanager
def writing(path: Path, *others: type[Exception]) -> Iterator[None]:
    """Report a failure to write `path`: an OSError, or one of `others`."""
    failures: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except failures as error:
        raise StorageError(
            f"Could not write {path}: {cause_of(error)}. Free some space or choose a writable "
            "folder. What was saved before is unharmed."
        ) from error


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace(path: Path, content: bytes | Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


def json_text(data: Any) -> str:
    """Strict JSON, with null for numbers that are not finite."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=1) + "\n"


def write_json(path: Path, data: dict[str, Any]) -> None:
    replace(path, json_text({"format": FORMAT, **data}).encode())
