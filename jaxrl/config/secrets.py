"""Credentials in a config: reading `${NAME}` from the environment, and masking the others."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl.errors import ConfigError

MASK = "***"
SHORTEST = 6  # a shorter secret is not looked for inside other text, where it may be by chance
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_MASKED = re.compile(r"\*\*\*\d*")

# These match a name as lower-case words with underscores between them.
_CREDENTIAL = (
    r"(token|secret|pass(word|wd|phrase|code)|credentials?|authorization|cookie|signature"
    r"|(api|access|secret|private|licen[cs]e|auth|app|client|account|subscription|session|master"
    r"|service|signing|encryption|ssh|admin|user)_?key"
    r"|(?<![a-z])(pass|pwd?|o?auth|bearer|jwt|pat|creds|sig|webhook))"
)
_IS_CREDENTIAL = re.compile(rf"{_CREDENTIAL}$")
_HAS_CREDENTIAL = re.compile(rf"{_CREDENTIAL}s?(_|$)(?!.*(file|path|dir|type|name|mode)$)")
_ENTRY_NAME = re.compile(r"[a-zA-Z_./ -]*\d?")  # as in `obs_key: camera_1`

# The first group of each is the secret.
_IN_TEXT = (
    re.compile(r"://[^\s:/@]*:(?!\d+/)(\S+)@"),  # postgresql://user:password@host
    re.compile(r"(?:http|ws)s?://([^\s:/@]+)@", re.IGNORECASE),  # https://token@host
    re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{6,})"),
)
# A name and its value in a query, a command, a header or JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]+)(?:=|: |":)(?= ?["']?(?:Bearer |Basic |[Tt]oken )?([^\s&;'"]+))"""
)


def variable_of(value: Any) -> str | None:
    """Return the variable's name if `value` is written as `${NAME}`."""
    found = _VARIABLE.fullmatch(value) if isinstance(value, str) else None
    return found[1] if found else None


def from_environment(value: Any, key: str) -> Any:
    """Return the text that `${NAME}` stands for, or any other value of the config's `key` as it is.

    Raises:
        ConfigError: The variable is not set.
    """
    name = variable_of(value)
    if name is not None and name not in os.environ:
        raise ConfigError.at(
            key,
            f"this reads the environment variable {name}, which is not set. Set it, as in: "
            f"export {name}=...",
        )
    return value if name is None else os.environ[name]


def variables_in(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each `${NAME}` in a config's plain data, after its dotted key."""
    if isinstance(data, Mapping | list):
        for name, item in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from variables_in(item, f"{key}.{name}".lstrip("."))
    elif variable_of(data):
        yield key, data


def masked(data: Any) -> Any:
    """Return a copy of plain data, with nested or dotted keys, that holds no credential.

    A value is hidden if its key is named like a credential, and a part of a text if it is a URL's
    password or token. Different secrets get different masks, `***`, `***2` and so on, so that the
    points of a sweep stay apart. `${NAME}` is kept.
    """
    return _Masker().data(data, ())


def masked_members(members: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a summary's entries with their swept settings masked."""
    settings = masked([member["settings"] for member in members])
    return [{**member, "settings": x} for member, x in zip(members, settings, strict=True)]


def masked_message(message: str, data: Any) -> str:
    """Return a message from someone else's code without the credentials of a config's `data`."""
    masker = _Masker()
    masker.data(data, ())
    values = [os.environ.get(written[2:-1], "") for _, written in variables_in(data)]
    masker.data(values, ())
    for secret in sorted({*masker.masks, *values} - {""}, key=len, reverse=True):
        pattern = re.escape(secret)
        message = re.sub(pattern if len(secret) >= SHORTEST else rf"\b{pattern}\b", MASK, message)
    return masker.text(message)


def _names_secret(name: str, value: Any) -> bool:
    """Whether a key of this name holds a credential. `max_tokens: 5` and `obs_key: x` do not."""
    for_any_value, for_text, is_key = _read_name(name)
    if not isinstance(value, str):
        return for_any_value
    return for_text or (is_key and not _ENTRY_NAME.fullmatch(value))


@functools.lru_cache(maxsize=4096)
def _read_name(name: str) -> tuple[bool, bool, bool]:
    """Whether a name ends in a credential's, holds one, and ends in "key"."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    is_key = words.rpartition("_")[2] in ("key", "keys")
    return bool(_IS_CREDENTIAL.search(words)), bool(_HAS_CREDENTIAL.search(words)), is_key


class _Masker:
    """Hides credentials, and remembers the mask that it gave to each."""

    def __init__(self) -> None:
        self.masks: dict[str, str] = {}

    def data(self, value: Any, names: tuple[str, ...]) -> Any:
        """Mask a value that lies below the keys `names`."""
        if isinstance(value, Mapping):
            return {key: self.data(x, (*names, *str(key).split("."))) for key, x in value.items()}
        if isinstance(value, list | tuple):
            options = [(x,) if isinstance(x, str) and x.startswith("--") else () for x in value]
            return [  # in a command's words, `--token` names the next one
                self.data(x, (*names, *option))
                for x, option in zip(value, [(), *options], strict=False)
            ]
        if value is None or isinstance(value, bool) or variable_of(value):
            return value
        if any(_names_secret(name, value) for name in names):
            return self._mask(str(value))
        return value if not isinstance(value, str) or (text := self.text(value)) == value else text

    def text(self, text: str) -> str:
        """Mask the credentials inside a text."""
        spans = [found.span(1) for pattern in _IN_TEXT for found in pattern.finditer(text)]
        spans += [x.span(2) for x in _ASSIGNMENT.finditer(text) if _names_secret(x[1], x[2])]
        result, done = "", 0
        for start, end in sorted(spans):
            if start >= done:
                result += text[done:start] + self._mask(text[start:end])
            done = max(done, end)
        return result + text[done:]

    def _mask(self, secret: str) -> str:
        if not secret or _MASKED.fullmatch(secret) or variable_of(secret):
            return secret
        return self.masks.setdefault(secret, f"{MASK}{len(self.masks) + 1}" if self.masks else MASK)
