"""Constants and schedules as one table of numbers, so that changing them needs no new compile.

A knot is a position and the value there. A constant is a schedule with one knot.
Axes: `S` settings, `K` knots.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.guidance import LEVEL
from jaxrl.config.values import Schedule
from jaxrl.core.counters import WORD

Setting = float | Schedule | None  # None is "no limit"


class ScheduleTable(NamedTuple):
    """A member's settings.

    At a distance `d` past a knot, a setting is `value + slope * d`. In a cosine schedule it is
    `value + slope * sin(frequency * d) ** 2`, so there `slope` is the change up to the next knot.
    """

    at: Any  # [S, K, 2] float32: each knot's position, as two words
    value: Any  # [S, K]
    slope: Any  # [S, K]
    in_steps: Any  # [S] bool: positions count env steps, not iterations
    frequency: Any = None  # [S, K] 0 outside a cosine; None in a program that has no cosine
    in_levels: Any = None  # [S] bool: positions count levels; None without a curriculum


def knots_needed(setting: Setting) -> int:
    """Count a setting's knots. A number gets 2, so that it shares a program with a plain decay."""
    own = len(setting.knots) + (setting.knots[0][0] > 0) if isinstance(setting, Schedule) else 1
    return max(own, 2)


def is_cosine(setting: Setting) -> bool:
    return isinstance(setting, Schedule) and setting.kind == "cosine"


def make_table(
    settings: Sequence[Setting], knots: int, budget: tuple[str, int], cosine: bool = False
) -> ScheduleTable:
    """Lay out one member's settings, in NumPy.

    Args:
        settings: The `S` numbers or schedules.
        knots: `K`, to which shorter schedules are padded with their last knot.
        budget: The unit and the size of what `fraction` refers to.
        cosine: Whether any member that shares the program has a cosine schedule.
    """
    rows = [_row(setting, budget) for setting in settings]
    padded = np.array([row + row[-1:] * (knots - len(row)) for row, _ in rows], np.float64)
    at = np.stack(np.divmod(padded[..., 0], WORD), -1).astype(np.float32)
    value, slope, frequency = np.moveaxis(padded[..., 1:], -1, 0).astype(np.float32)
    in_steps = np.array([steps for _, steps in rows])
    in_levels = np.array([isinstance(x, Schedule) and x.unit == LEVEL for x in settings])
    extras = frequency if cosine else None, in_levels if in_levels.any() else None
    return ScheduleTable(at, value, slope, in_steps, *extras)


def _row(setting: Setting, budget: tuple[str, int]) -> tuple[list[tuple[float, ...]], bool]:
    """Each knot's position, value, slope and frequency, and whether positions are env steps."""
    if not isinstance(setting, Schedule):
        return [(0, math.inf if setting is None else setting, 0, 0)], False
    unit, scale = budget if setting.unit == "fraction" else (setting.unit, 1)
    knots = [(at * scale, value) for at, value in setting.knots]
    if knots[0][0] > 0:
        knots.insert(0, (0, knots[0][1]))
    row: list[tuple[float, ...]] = []
    for (at, value), (next_at, next_value) in itertools.pairwise(knots):
        change, width = next_value - value, next_at - at
        slope = {"step": 0, "linear": change / width, "cosine": change}[setting.kind]
        row.append((at, value, slope, math.pi / 2 / width if is_cosine(setting) else 0))
    return [*row, (*knots[-1], 0, 0)], unit == "env_steps"


def with_values(
    table: ScheduleTable, row: int, setting: Setting, budget: tuple[str, int], values: Array
) -> ScheduleTable:
    """`table` with other values, which may be traced, for the `setting` in one of its rows.

    `values` is `[]` for a constant, or else has an entry for each knot of the schedule.
    """
    knots, slopes = np.arange(table.value.shape[1]), jnp.zeros(())
    if values.ndim:
        assert isinstance(setting, Schedule)
        values = values[(knots - (setting.knots[0][0] > 0)).clip(0, len(values) - 1)]
        # The slopes of a schedule that rises by 1 from each knot to the next.
        rising = tuple((at, i) for i, (at, _) in enumerate(setting.knots))
        unit = make_table([dataclasses.replace(setting, knots=rising)], len(knots), budget)
        slopes = jnp.diff(values, append=values[-1:]) * unit.slope[0]
    return table._replace(
        value=jnp.asarray(table.value).at[row].set(values),
        slope=jnp.asarray(table.slope).at[row].set(slopes),
    )


def read(table: ScheduleTable, iteration: Array, env_steps: Array, level: Any = 0) -> Array:
    """Every setting's value `[S]` after that many iterations and env steps (two words)."""
    now = jnp.where(table.in_steps[:, None], env_steps, jnp.stack(jnp.divmod(iteration, WORD)))
    if table.in_levels is not None:
        now = jnp.where(table.in_levels[:, None], jnp.stack(jnp.divmod(level, WORD), -1), now)
    words = now[:, None].astype(jnp.float32) - table.at
    since = words[..., 0] * WORD + words[..., 1]  # rounded, but its sign is exact
    passed = since >= 0
    current = passed & ~jnp.pad(passed[:, 1:], ((0, 0), (0, 1)))
    if table.frequency is not None:
        since = jnp.where(table.frequency > 0, jnp.square(jnp.sin(table.frequency * since)), since)
    return jnp.where(current, table.value + table.slope * since, 0).sum(1)


def course(schedule: Schedule, scale: int, positions: np.ndarray) -> np.ndarray:
    """A schedule's values at many positions, on the host. Its knots lie at `scale` times theirs."""
    at, values = np.array(schedule.knots, float).T
    at = np.round(at * scale, 6)
    last = (np.searchsorted(at, positions, "right") - 1).clip(0)
    share = np.interp(positions, at, np.arange(len(at))) - last
    moved = {"step": 0, "linear": share, "cosine": np.sin(share * np.pi / 2) ** 2}[schedule.kind]
    return values[last] + np.diff(values, append=values[-1])[last] * moved


def rounded(value: Any) -> Any:
    """To the nearest whole number. A half rounds up, also when float32 has left it just below."""
    return (value + 0.50001) // 1
