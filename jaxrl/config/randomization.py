"""Reading `env.randomize`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxrl.config.fields import to_name
from jaxrl.config.section import Conflict
from jaxrl.config.values import is_null, shown, to_choice, to_flag, to_number

DISTRIBUTIONS = ("uniform", "log_uniform", "choice")
_EXAMPLE = "{uniform: [5, 12]}, {log_uniform: [0.1, 10]} or {choice: [1, 2, 4]}"


def to_randomization(value: Any) -> Any:
    """Return `{field: {distribution: values}}`, True, a function or its name, or None."""
    if isinstance(value, Mapping):
        fields = {str(k): _distribution(str(k), v) for k, v in value.items() if not is_null(v)}
        return fields or None
    with contextlib.suppress(ValueError):
        return None if is_null(value) else to_flag(value) or None
    is_name = isinstance(value, str) and (":" in value or value.startswith("<"))
    if not (is_name or callable(value)):
        raise ValueError(
            "expected fields like {gravity: {uniform: [5, 12]}}, true, or a function as "
            f"package.module:Name or path/file.py:Name; got {shown(value)}"
        )
    return to_name(value)


def _distribution(name: str, entry: Any) -> dict[str, tuple[Any, ...]]:
    try:
        if not isinstance(entry, Mapping) or len(entry) != 1:
            raise ValueError(f"expected one distribution, like {_EXAMPLE}; got {shown(entry)}")
        ((kind, values),) = entry.items()
        kind = to_choice(kind, DISTRIBUTIONS)
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"expected a list, as in {_EXAMPLE}; got {shown(values)}")
        if kind == "choice":
            return {kind: tuple(map(_option, values))}
        ends = tuple(map(to_number, values))
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise ValueError(f"expected [low, high], with low below high; got {shown(values)}")
        if kind == "log_uniform" and ends[0] <= 0:
            raise ValueError(f"log_uniform needs numbers above 0, got {shown(values)}")
        return {kind: ends}
    except ValueError as error:
        raise Conflict(name, str(error)) from None


def _option(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_option(item) for item in value]
    return value if isinstance(value, bool) else to_number(value)
