"""Keeping the values of `${NAME}` out of the pickled envs in a checkpoint.

An env may keep such a value, alone or inside a longer text. The checkpoint holds the variable's
name in its place, so a resumed env gets the value that the variable has then.
"""

from __future__ import annotations

import os
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable

from jaxrl.config.secrets import SHORTEST, from_environment

_MARK = re.compile(rb"\0jaxrl(\$\{\w+\})\0")
_LONGEST_FORM = {
    "UNICODE": pickle.BINUNICODE8,
    "BYTES": pickle.BINBYTES8,
    "BYTEARRAY": pickle.BYTEARRAY8,
}


def without_variables(pickles: list[bytes] | None, written: Iterable[str]) -> list[bytes] | None:
    """Replace the values of the variables that are `written` as `${NAME}` by marks."""
    values = {_encoded(os.environ.get(each[2:-1], "")): each.encode() for each in written}
    marks = {value: b"\0jaxrl%b\0" % each for value, each in values.items() if value}
    if not (pickles and marks):
        return pickles
    long = sorted((value for value in marks if len(value) >= SHORTEST), key=len, reverse=True)
    inside = re.compile(b"|".join(map(re.escape, long)) or b"(?!)")

    def hide(text: bytes) -> bytes:
        return marks.get(text) or inside.sub(lambda found: marks[found[0]], text)

    return [_changed(data, hide) if any(x in data for x in marks) else data for data in pickles]


def with_variables(pickles: list[bytes]) -> list[bytes]:
    """Undo `without_variables`."""

    def value(found: re.Match[bytes]) -> bytes:
        return _encoded(from_environment(found[1].decode(), "env"))

    return [
        _changed(data, lambda text: _MARK.sub(value, text)) if _MARK.search(data) else data
        for data in pickles
    ]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _changed(data: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """Return a pickle with `change` applied to each of its strings, without loading it."""
    operations = list(pickletools.genops(data))
    ends = [position for _, _, position in operations[1:]] + [len(data)]
    parts = []
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        code = next((code for kind, code in _LONGEST_FORM.items() if kind in operation.name), None)
        if code is not None and argument is not None:
            text = change(_encoded(argument) if isinstance(argument, str) else bytes(argument))
            parts += [code, len(text).to_bytes(8, "little"), text]
        elif operation.name != "FRAME":  # frames are optional, and their lengths no longer hold
            parts.append(data[start:end])
    return b"".join(parts)
