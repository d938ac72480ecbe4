"""The config keys that an agent declares for itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from jaxrl.config.fields import Flag, to_text
from jaxrl.config.values import NumberLimits, Traced, listed, reads, shown, to_choice

_LARGEST_WHOLE = 2**30
Needs = tuple[str, Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Key:
    """One key of an agent's own in the `agent` section. Its default decides its kind.

    A float or a schedule makes a traced key, which takes schedules and is swept without another
    compile. So does None, which stands for "no limit" and reaches the agent as infinity. The agent
    reads a traced key as `settings[name]`.

    A bool, an int, a string or a list makes a static key, which may decide shapes and branches.
    The agent reads it as `self.config.name`.

    Args:
        default: The value when the config does not set the key.
        doc: What the key means.
        low: The smallest number allowed.
        high: The largest number allowed.
        above: Whether `low` itself is refused.
        choices: The words allowed, of which None can be one. With `float` among them, as in
            `("auto", float)`, the key also takes a number, which is traced. `self.config.name` is
            then the word, or `float` if the number is in `settings`.
        static: Makes a float static.
        without_budget: What replaces a default schedule in `fraction` when a run has no step or
            iteration budget. If it is None, the schedule's first value does.
        needs: For a key that is not always read: what it needs, in words, and a function of the
            agent that says whether that is so. A user who sets the key in vain is warned.
        required_with: The key that turns this one on, if no default suits every env. Where `needs`
            is met, the config must then set this key.
        carried: Whether trained weights mean something else under another value, so that
            `init_from` refuses one.
    """

    default: Any
    doc: str = ""
    _: dataclasses.KW_ONLY
    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    choices: Sequence[Any] = ()
    static: bool = False
    without_budget: Any = None
    needs: Needs | None = None
    required_with: str | None = None
    carried: bool = False


def annotation_of(key: Key) -> Any:
    """The pydantic type that reads and checks a key's values."""
    default, limits = key.default, NumberLimits(key.low, key.high, key.above)
    whole = NumberLimits(
        max(key.low, -_LARGEST_WHOLE), min(key.high, _LARGEST_WHOLE), key.above, whole=True
    )
    if isinstance(default, bool):
        return Flag
    if float in key.choices:
        return Annotated[Any, Traced(limits, words=tuple(x for x in key.choices if x is not float))]
    if key.choices:
        words = tuple(filter(None, key.choices))
        return Annotated[Any, reads(lambda x: to_choice(x, words), optional=None in key.choices)]
    if isinstance(default, str):
        return Annotated[Any, reads(to_text)]
    if isinstance(default, int):
        return Annotated[Any, reads(whole)]
    if isinstance(default, list | tuple):
        return Annotated[Any, listed(limits if float in map(type, default) else whole)]
    if default is None or isinstance(default, float | Mapping):
        optional = default is None
        return Annotated[
            Any, reads(limits, optional=optional) if key.static else Traced(limits, optional)
        ]
    raise ValueError(
        "expected a number, a schedule, a bool, a string, a list or None as the default; "
        f"got {shown(default)}"
    )
