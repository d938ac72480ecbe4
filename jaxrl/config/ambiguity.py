"""Values whose spelling suggests that the user meant something else.

A parser knows the spelling, and only the key that takes the value knows whether it matters: `no`
is false for a flag of jaxrl's, but an env is given the text. So a parser returns such a value as a
subclass of its type and of `AmbiguousValue`, which passes through layers and sweeps unchanged.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# How much of Europe writes thousands.
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
# With a typeset minus, apostrophes between thousands, or k, M or % at the end.
_DRESSED_NUMBER = r"[\u2013\u2212]\d[\d.e-]*|-?\d+(['\u2019]\d{3})+|-?\d+(\.\d+)? ?[kKM%]"
_MEANT = {
    **dict.fromkeys(("no", "off"), "false"),
    **dict.fromkeys(("yes", "on"), "true"),
    **dict.fromkeys(("none", "nil"), "null"),
    **{"inf": ".inf", "+inf": ".inf", "-inf": "-.inf", "nan": ".nan"},
}


class AmbiguousValue:
    """Unless `anywhere` is set, `warning` holds only for values that no schema reads."""

    plain: type
    warning: str
    anywhere: bool


class _Text(AmbiguousValue, str):
    plain = str


class _Whole(AmbiguousValue, int):
    plain = int


class _Real(AmbiguousValue, float):
    plain = float


class DottedNumber(_Real):
    """A number such as 500.000, which has a decimal point or a mark for thousands."""

    spelling: str


def mark_ambiguous(value: str | float, warning: str, *, anywhere: bool = False) -> Any:
    kind = _Text if isinstance(value, str) else _Whole if isinstance(value, int) else _Real
    marked = kind(value)
    marked.warning, marked.anywhere = warning, anywhere
    return marked


def unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {unmarked(key): unmarked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unmarked(item) for item in value]
    return value.plain(value) if isinstance(value, AmbiguousValue) else value


def read_float(spelling: str) -> float:
    if not DOTTED_THOUSANDS.fullmatch(spelling):
        return float(spelling)
    number = DottedNumber(spelling)
    number.spelling, number.anywhere = spelling, False
    number.warning = (
        f"{spelling} is read as {number:g}. Write {spelling.replace('.', '_')} if the point marks "
        f"thousands, or else {number:g}."
    )
    return number


def read_word(word: str) -> str:
    """Text that YAML gives without quotes."""
    if word.lower() in _MEANT:
        meant = f"Write {_MEANT[word.lower()]} if you mean that"
    elif re.fullmatch(r"[-+]?\d+(([., ]|, )\d+)+", word) and re.search(r"[, ]|\.000$", word):
        meant = "Write a number like 1000 or 0.5, or a list like [1, 2]"
    elif re.fullmatch(_DRESSED_NUMBER, word):
        meant = "Write a number like 10000, -0.5 or 0.05"
    elif re.fullmatch(r"\([-+\d., ]*\)", word):
        meant = f"Write [{word[1:-1]}] for a list"
    else:
        return word
    truth = ", which Python takes for true" if word.isalpha() else ""
    return mark_ambiguous(
        word, f'{word} is passed on as text{truth}. {meant}, or "{word}" in quotes for the text.'
    )


def is_free(path: Sequence[str]) -> bool:
    """Whether a value under these keys goes to the user's own code."""
    return any(name in path for name in ("kwargs", "core_kwargs", "params"))


def ambiguities_in(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, AmbiguousValue]]:
    """The values of a config's data that deserve their warning, each with its dotted key."""
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from ambiguities_in(value, (*path, *str(key).split(".")))
    elif isinstance(data, list):
        for value in data:
            yield from ambiguities_in(value, path)
    elif isinstance(data, DottedNumber):
        # Counts refuse these. Other keys do take fractions, so only a round number is suspect.
        round_end = "000" if is_free(path) else "00" if path[-1].endswith("seconds") else None
        if round_end and data.spelling.endswith(round_end):
            yield ".".join(path), data
    elif isinstance(data, AmbiguousValue) and (data.anywhere or is_free(path)):
        yield ".".join(path), data
