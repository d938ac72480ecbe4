"""Constants and schedules as one table of numbers, so that neither costs a compile.

Axes: `S` settings, `K` knots.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.values import Schedule
from jaxrl.core.counters import WORD

Setting = float | Schedule | None  # None is "no limit"


class ScheduleTable(NamedTuple):
    at: Any  # [S, K, 2] float32: each knot's position, as two words
    value: Any  # [S, K]
    slope: Any  # [S, K] from this knot to the next
    in_steps: Any  # [S] bool: positions count env steps, not iterations


def knots_needed(setting: Setting) -> int:
    return len(setting.knots) + (setting.knots[0][0] > 0) if isinstance(setting, Schedule) else 1


def make_table(settings: Sequence[Setting], knots: int, budget: tuple[str, int]) -> ScheduleTable:
    """`budget` is the unit and size of what `fraction` refers to."""
    rows = [_row(setting, budget) for setting in settings]
    padded = np.array([row + row[-1:] * (knots - len(row)) for row, _ in rows], np.float64)
    at = np.stack(np.divmod(padded[..., 0], WORD), -1)
    value, slope = padded[..., 1].astype(np.float32), padded[..., 2].astype(np.float32)
    return ScheduleTable(
        at.astype(np.float32), value, slope, np.array([steps for _, steps in rows])
    )


def _row(setting: Setting, budget: tuple[str, int]) -> tuple[list[tuple[float, ...]], bool]:
    if not isinstance(setting, Schedule):
        return [(0, math.inf if setting is None else setting, 0)], False
    unit, scale = budget if setting.unit == "fraction" else (setting.unit, 1)
    knots = [(at * scale, value) for at, value in setting.knots]
    if knots[0][0] > 0:
        knots.insert(0, (0, knots[0][1]))
    row: list[tuple[float, ...]] = [
        (at, value, (next_value - value) / (next_at - at) if setting.linear else 0)
        for (at, value), (next_at, next_value) in zip(knots, knots[1:], strict=False)  # noqa: RUF007
    ]
    return [*row, (*knots[-1], 0)], unit == "env_steps"


def read(table: ScheduleTable, iteration: Array, env_steps: Array) -> Array:
    """Every setting's value `[S]` after that much work."""
    if table.value.shape[1] == 1:
        return table.value[:, 0]
    now = jnp.where(table.in_steps[:, None], env_steps, jnp.stack(jnp.divmod(iteration, WORD)))
    words = now[:, None].astype(jnp.float32) - table.at
    since = words[..., 0] * WORD + words[..., 1]  # rounded, but its sign is exact
    passed = since >= 0
    current = passed & ~jnp.pad(passed[:, 1:], ((0, 0), (0, 1)))
    return jnp.where(current, table.value + table.slope * since, 0).sum(1)


def rounded(value: Any) -> Any:
    """To the nearest whole number. A half rounds up, also when float32 has left it just below."""
    return (value + 0.50001) // 1
