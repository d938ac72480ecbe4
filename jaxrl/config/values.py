"""How single values are read: numbers as people type them, choices, schedules and ranges."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import BeforeValidator, PlainValidator

from jaxrl.config.ambiguity import DOTTED_THOUSANDS, DottedNumber

UNITS = ("iterations", "env_steps", "fraction", "level")
SCHEDULE_KINDS = ("step", "linear", "cosine")
MAX_COUNT = 2**53
MAX_KNOTS = 256
MAX_FLOAT = 3e38  # training computes in float32
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ]\d{3})+")
# Other words for a choice. YAML 1.1 writers turn on, off and none into true, false and null.
_SYNONYMS = {
    "on": ("true", "yes"),
    "off": ("false", "no"),
    "none": ("null", "false", "no", "off"),
    "silu": ("swish",),
}


def shown(value: Any) -> str:
    """A value as a message quotes it."""
    text = {None: "null", True: "true", False: "false"}[value] if _is_word(value) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _is_word(value: Any) -> bool:
    return value is None or isinstance(value, bool)


def label(settings: Mapping[str, Any]) -> str:
    """The name of a point of a sweep."""
    return " ".join(f"{key}={value}".replace("'", "") for key, value in settings.items())


def counted(count: float, noun: str) -> str:
    """A count with its noun: `1 epoch`, `4 minibatches`."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:,.4g}"
    return f"{number} {noun}{'' if count == 1 else 'es' if noun.endswith('batch') else 's'}"


def in_words(names: Sequence[str], joint: str = "and") -> str:
    """A list as a sentence has it: `a, b and c`."""
    return f" {joint} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def by_setting(members: Iterable[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    """The members of a summary, by the name of their point of the sweep."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for member in members:
        groups.setdefault(label(member["settings"]), []).append(member)
    return groups


def suggestion(word: str, options: Iterable[str]) -> str:
    """The sentence that offers the option closest to `word`, or nothing."""
    by_lower = {option.lower(): option for option in options}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def to_number(value: Any) -> float:
    if isinstance(value, list):
        raise ValueError(
            f"expected one number, got {shown(value)}. To try each, put the key under sweep"
        )
    try:
        if isinstance(value, bool | bytes):
            raise TypeError
        result = float(value.replace("\N{MINUS SIGN}", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"expected a number, got {shown(value)}. Write it like 0.99, 3e-4 or 500_000"
        ) from None
    if not abs(result) <= MAX_FLOAT:
        raise ValueError(f"expected a finite number, got {shown(value)}")
    return result


@dataclasses.dataclass(frozen=True)
class NumberLimits:
    """The numbers that a key accepts."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # `low` itself is excluded
    whole: bool = False

    def __call__(self, value: Any) -> Any:
        if self.whole and isinstance(value, str) and _GROUPED.fullmatch(value.strip()):
            value = re.sub("[, ]", "", value)
        typed = value.spelling if isinstance(value, DottedNumber) else value
        if self.whole and isinstance(typed, str) and DOTTED_THOUSANDS.fullmatch(typed.strip()):
            raise ValueError(
                f"the point in {typed} can be a decimal point or mark thousands. Write a whole "
                f"number without one, like {typed.replace('.', '_')}"
            )
        result = to_number(value)
        inside = self.low <= result <= self.high and not (self.above and result == self.low)
        if not inside or (self.whole and not result.is_integer()):
            raise ValueError(f"expected {self}, got {shown(value)}")
        return int(result) if self.whole else result

    def __str__(self) -> str:
        kind = "a whole number" if self.whole else "a number"
        if self.low == -math.inf:
            return kind
        if self.high == math.inf:
            return f"{kind} {'above' if self.above else 'of at least'} {self.low:g}"
        high = f"{int(self.high):_}" if self.whole else f"{self.high:g}"
        return (
            f"{kind} {f'above {self.low:g}, up' if self.above else f'from {self.low:g}'} to {high}"
        )


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A value that changes with the work done. It is flat before and after its knots."""

    unit: str
    kind: str  # from knot to knot it jumps (step), follows a line (linear) or half a cosine
    knots: tuple[tuple[float, float], ...]  # (position, value), by position

    @property
    def linear(self) -> bool:
        return self.kind == "linear"

    def to_data(self) -> dict[str, Any]:
        return {"unit": self.unit, self.kind: dict(self.knots)}

    def __str__(self) -> str:
        points = ", ".join(f"{value:g} at {at:,}" for at, value in self.knots)
        return f"{self.kind} in {self.unit} ({points})"


def values_of(setting: float | Schedule) -> list[float]:
    """The values at the knots; every other value of the setting lies between them."""
    return [value for _, value in setting.knots] if isinstance(setting, Schedule) else [setting]


def to_schedule(data: Mapping[Any, Any], limits: NumberLimits) -> Schedule:
    example = "{unit: iterations, step: {0: 5, 100: 20}}"
    data = {str(key).lower(): value for key, value in data.items()}
    kind = next((kind for kind in SCHEDULE_KINDS if set(data) == {"unit", kind}), None)
    if kind is None:
        raise ValueError(
            f"a schedule has the key unit and one of step, linear and cosine, like {example}; "
            f"got {', '.join(data) or 'no keys'}"
        )
    unit = to_choice(data["unit"], UNITS)
    points = data[kind]
    if not isinstance(points, Mapping) or not 0 < len(points) <= MAX_KNOTS:
        raise ValueError(f"a schedule maps 1 to {MAX_KNOTS} positions to values, like {example}")
    position = NumberLimits(0, 1) if unit == "fraction" else NumberLimits(0, MAX_COUNT, whole=True)
    try:
        positions = [int(at) if at % 1 == 0 else at for at in map(position, points)]
    except ValueError as error:
        raise ValueError(f"a position in {unit}: {error}") from None
    if len(set(positions)) < len(positions):
        raise ValueError("the schedule gives one position twice. Remove one")
    knots = sorted(zip(positions, map(limits, points.values()), strict=True))
    return Schedule(unit, kind, tuple(knots))


def to_choice(value: Any, options: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in options:
        word = next((option for option in options if word in _SYNONYMS.get(option, ())), word)
    if word not in options:
        raise ValueError(
            f"expected one of {', '.join(options)}; got {shown(value)}.{suggestion(word, options)}"
        )
    return word


def to_flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"expected true or false, got {shown(value)}")
    return word in ("true", "yes", "on", "1")


def is_null(value: Any) -> bool:
    """TOML has no null, so the words count too."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("null", "none"))


def reads(read: Callable[[Any], Any], *, optional: bool = False) -> PlainValidator:
    return PlainValidator(lambda value: None if optional and is_null(value) else read(value))


def one_or_several(text: str) -> str | None:
    """The complaint about an item of a list, such as `256 256`, that can be one number or several.

    A group that starts with 0 is no number of its own, and `1,536` is how English writes one.
    """
    if not _GROUPED.fullmatch(text) or re.search(r"[, ]0|^\d,\d{3}$", text):
        return None
    groups = re.split("[, ]", text)
    return (
        f"{text} can be one number or {len(groups)}. Write {'_'.join(groups)} for one, or "
        f"[{', '.join(groups)}]"
    )


def listed(read: Callable[[Any], Any], *, optional: bool = False) -> PlainValidator:
    """A list, of which a lone item is the short form."""

    def read_one(item: Any) -> Any:
        if isinstance(item, str) and isinstance(read, NumberLimits):
            if problem := one_or_several(item.strip()):
                raise ValueError(problem)
            if re.fullmatch(r"\d+( \d+)+", item) and not _GROUPED.fullmatch(item):
                raise ValueError(f"put commas between the numbers: [{', '.join(item.split())}]")
        return read(item)

    def read_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and "," in value:  # 64,64 without its brackets
            if re.search(r"\d,0\d\d|\b\d,\d{3}\b", value) and isinstance(read, NumberLimits):
                raise ValueError(
                    f"a comma in {value} can mark thousands or separate numbers. Write a list "
                    "like [1024, 512]"
                )
            value = value.strip("()").split(",")
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(map(read_one, items))

    return reads(read_all, optional=optional)


def count(low: int = 1, high: int = 2**30, *, optional: bool = False) -> PlainValidator:
    return reads(NumberLimits(low, high, whole=True), optional=optional)


def choice(*options: str) -> PlainValidator:
    return reads(lambda value: to_choice(value, options))


@dataclasses.dataclass(frozen=True)
class Traced:
    """Marks a field as a number that reaches the compiled program as an argument."""

    limits: NumberLimits
    optional: bool = False  # null means no limit, which the program sees as infinity
    words: tuple[str | int | None, ...] = ()  # values that are static, and do not reach it

    def read(self, value: Any) -> Any:
        if (self.optional or None in self.words) and is_null(value):
            return None
        if isinstance(value, str) and (words := [w for w in self.words if isinstance(w, str)]):
            if value.strip().lower() in words:
                return value.strip().lower()
            if value.strip().isalpha():
                raise ValueError(
                    f"expected {', '.join(words)} or {self.limits}; got {shown(value)}"
                )
        value = value.to_data() if isinstance(value, Schedule) else value
        return to_schedule(value, self.limits) if isinstance(value, Mapping) else self.limits(value)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(self.read).__get_pydantic_core_schema__(source, handler)


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a search may give a key."""

    low: float
    high: float
    log: bool = False

    def to_data(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def to_range(data: Any) -> Range:
    data = data.to_data() if isinstance(data, Range) else data
    if not isinstance(data, Mapping) or set(data) - {"log"} != {"low", "high"}:
        raise ValueError(
            f"expected a range like {{low: 1e-4, high: 1e-2, log: true}}, got {shown(data)}"
        )
    result = Range(to_number(data["low"]), to_number(data["high"]), to_flag(data.get("log", False)))
    if result.low >= result.high or (result.log and result.low <= 0):
        raise ValueError("low must be below high, and above 0 in a log range")
    return result


EMPTY_IF_NULL = BeforeValidator(lambda value: {} if is_null(value) else value)
NONE_IF_NULL = BeforeValidator(lambda value: None if is_null(value) else value)
