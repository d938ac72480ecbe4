"""Values whose spelling suggests that the user meant something else, which the parsers refuse.

The key decides whether a spelling matters: `no` is false for a flag of jaxrl's, but an env would
be given the text.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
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


class DottedNumber(float):
    """A number such as 500.000, whose point may mark thousands. A key for a count refuses it."""

    spelling: str


def unmarked(value: Any) -> Any:
    """Return `value` with a plain float in place of each `DottedNumber`."""
    if isinstance(value, dict):
        return {unmarked(key): unmarked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unmarked(item) for item in value]
    return float(value) if isinstance(value, DottedNumber) else value


def read_float(spelling: str) -> float:
    """Read a float, and keep its spelling if the point may mark thousands."""
    if not DOTTED_THOUSANDS.fullmatch(spelling):
        return float(spelling)
    number = DottedNumber(spelling)
    number.spelling = spelling
    return number


def doubt_about_number(value: Any, path: Sequence[str]) -> str | None:
    """Say why a number under these keys may be meant as thousands, or return None."""
    if not isinstance(value, DottedNumber):
        return None
    # These keys do take fractions, so only a round number is suspect.
    round_end = "000" if is_free(path) else "00" if "seconds" in ".".join(path) else None
    if not (round_end and value.spelling.endswith(round_end)):
        return None
    return (
        f"the point in {value.spelling} can be a decimal point or mark thousands. Write "
        f"{value.spelling.replace('.', '_')} or {float(value)}."
    )


def doubt_about(word: str) -> str | None:
    """Say why a word without quotes may not be meant as text, or return None."""
    if word.lower() in _MEANT:
        meant = f"Write {_MEANT[word.lower()]} if you mean that"
    elif re.fullmatch(r"[-+]?\d+(([., ]|, )\d+)+", word) and re.search(r"[, ]|\.000$", word):
        meant = "Write a number like 1000 or 0.5, or a list like [1, 2]"
    elif re.fullmatch(_DRESSED_NUMBER, word):
        meant = "Write a number like 10000, -0.5 or 0.05"
    elif re.fullmatch(r"\([-+\d., ]*\)", word):
        meant = f"Write [{word[1:-1]}] for a list"
    else:
        return None
    truth = ", which Python takes for true" if word.isalpha() else ""
    return f'{word} would be passed on as text{truth}. {meant}, or "{word}" in quotes for the text.'


def is_free(path: Sequence[str]) -> bool:
    """Whether a value under these keys goes to the user's own code."""
    return any(name in path for name in ("kwargs", "core_kwargs", "params"))
