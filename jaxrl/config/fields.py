"""The types of config keys, and the functions that read a key's value as the user wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from jaxrl.config.ambiguity import unmarked
from jaxrl.config.section import Section
from jaxrl.config.values import (
    EMPTY_IF_NULL,
    NumberLimits,
    Range,
    count,
    is_null,
    listed,
    reads,
    shown,
    suggestion,
    to_choice,
    to_flag,
    to_number,
    to_range,
    to_schedule,
)


def to_text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"expected text, got {shown(value)}")
    return value.strip()


def to_name(value: Any) -> Any:
    """A name of something to import or, in a dict config, the object itself."""
    plain = value is None or isinstance(value, str | int | float | list | tuple | dict)
    return to_text(value) if plain else value


Flag = Annotated[bool, reads(to_flag)]
OptionalFlag = Annotated[bool | None, reads(to_flag, optional=True)]
OptionalText = Annotated[str | None, reads(to_text, optional=True)]
Name = Annotated[Any, reads(to_name)]
# A list of which a lone item is the short form. Commas do not split it, since paths can hold them.
ONE_OR_MORE = BeforeValidator(
    lambda v: v if isinstance(v, list | tuple) else [] if is_null(v) else [v]
)
Kwargs = Annotated[dict[str, Any], EMPTY_IF_NULL, AfterValidator(unmarked)]
OptionalCount = Annotated[int | None, count(optional=True)]
Widths = Annotated[tuple[int, ...], listed(NumberLimits(1, 2**20, whole=True))]
OptionalWidths = Annotated[
    tuple[int, ...] | None, listed(NumberLimits(1, 4096, whole=True), optional=True)
]
Seconds = Annotated[float | None, reads(NumberLimits(0, above=True), optional=True)]


def to_param(value: Any) -> Any:
    """An env's parameter: a schedule, a number even if it is written as text, or anything else."""
    if isinstance(value, Mapping) and "unit" in value:
        return to_schedule(value, NumberLimits())
    value = unmarked(value)
    if isinstance(value, str):
        try:
            number = to_number(value)
        except ValueError:
            return value
        return int(number) if number.is_integer() else number
    return to_number(value) if isinstance(value, float) else value


def built_in_or_name(*options: str) -> PlainValidator:
    """One of `options`, or else the user's own module, named like an env."""

    def read(value: Any) -> Any:
        word = value.strip() if isinstance(value, str) else value
        is_name = isinstance(word, str) and (":" in word or word.startswith("<"))
        if is_name or not isinstance(word, str | int | float | list | dict | None):
            return to_name(value)
        try:
            return to_choice(word, options)
        except ValueError:
            raise ValueError(
                f"expected {', '.join(options)}, package.module:Name or path/file.py:Name; got "
                f"{shown(word)}.{suggestion(str(word), options)}"
            ) from None

    return reads(read)


def to_flag_or_auto(value: Any) -> bool | str:
    try:
        return "auto" if str(value).strip().lower() == "auto" else to_flag(value)
    except ValueError:
        raise ValueError(f"expected auto, true or false, got {shown(value)}") from None


def to_wandb(value: Any) -> Any:
    """The `log.wandb` section, of which true and false are short forms."""
    if isinstance(value, dict | Section):
        return value
    try:
        return {} if not is_null(value) and to_flag(value) else None
    except ValueError:
        raise ValueError(
            f"expected true, false or keys like {{project: mine}}, got {shown(value)}"
        ) from None


def short_form(key: str) -> BeforeValidator:
    """A section of which one key's value is the short form."""
    return BeforeValidator(lambda v: v if v is None or isinstance(v, dict | Section) else {key: v})


def to_domain(value: Any) -> Range | tuple[Any, ...]:
    """What a search may try for one key: a range, or a tuple of choices."""
    if isinstance(value, Mapping) and set(value) == {"choices"}:
        value = value["choices"]
    return tuple(value) if isinstance(value, list | tuple) and value else to_range(value)
