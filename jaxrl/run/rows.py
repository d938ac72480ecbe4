"""Turning a batch's statistics into rows of `metrics.csv` and entries of `summary.json`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.config.guidance import LEVEL
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member
from jaxrl.config.values import Schedule
from jaxrl.core import counters
from jaxrl.core.counters import Counts
from jaxrl.engine.evaluation import figure_names
from jaxrl.engine.state import Fault
from jaxrl.engine.status import MemberStats
from jaxrl.learn.registry import planner_for
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.groups import configs_of, settings_of
from jaxrl.results.comparison import number
from jaxrl.run.history import Latest, MemberHistory
from jaxrl.storage.table import Rows

_FIRST = (
    "member",
    "iteration",
    "env_steps",
    "episodes",
    "gradient_steps",
    "seconds",
    "train_return",
)
_ALWAYS_LOGGED = ("learning_rate", "epsilon", "epochs")


def _count_names(config: Config) -> tuple[str, ...]:
    has_targets = planner_for(config).has_target_networks
    return tuple(name for name in Counts._fields if name != "target_updates" or has_targets)


def _evaluated(batch: MemberBatch) -> list[str]:
    """List the figures that an evaluation gives."""
    more = figure_names(batch.evaluation_env) if batch.group.config.evaluate.episodes else []
    return ["eval_return", *more]


def batch_columns(batch: MemberBatch) -> list[str]:
    """List the columns of `metrics.csv` that one batch fills."""
    config, group = batch.group.config, batch.group
    varied = {
        key.removeprefix("agent.")
        for key in (*config.sweep, *(config.pbt.space if config.pbt else ()))
    }
    for each in configs_of(group.members):
        varied |= {
            name
            for name, value in settings_of(each, group.env).items()
            if isinstance(value, Schedule)
        }
    settings = [name for name in group.setting_names if name in (*_ALWAYS_LOGGED, *varied)]
    lineage = ["parent"] if config.pbt else []
    names = (
        *_FIRST,
        "eval_return",
        *_count_names(config),
        *batch.outline.names.metrics,
        *_evaluated(batch)[1:],
        *settings,
        *lineage,
    )
    return list(dict.fromkeys(names))


def columns(batches: Sequence[MemberBatch]) -> list[str]:
    """List the columns of `metrics.csv` for a whole run."""
    return list(dict.fromkeys(name for batch in batches for name in batch_columns(batch)))


def log_rows(
    numbers: np.ndarray,
    names: Sequence[str],
    stats: MemberStats,
    seconds: np.ndarray,
    evaluations: Latest,
    which: np.ndarray,
) -> Rows:
    """Make the rows of one log point, as an array for each column.

    Args:
        numbers: The members' numbers, `[P]`.
        names: The columns.
        stats: The members' statistics at this point.
        seconds: Their training times, `[P]`.
        evaluations: Their last evaluations.
        which: A mask `[P]` of the members that get a row.
    """
    values = {
        **evaluations.at(stats.iteration, [name for name in names if name.startswith("eval_")]),
        **stats.metrics,
        **stats.settings,
        **{name: counters.to_int(words) for name, words in stats.counts.items()},
        "member": numbers,
        "iteration": stats.iteration,
        "seconds": seconds,
        "parent": np.where(stats.parent < 0, np.nan, numbers[stats.parent]),
    }
    return {name: values[name][which] for name in names}


def blank_entry(member: Member) -> dict[str, Any]:
    """Return a member's entry in `summary.json` before it has trained."""
    return {
        "member": member.number,
        "seed": member.seed,
        "settings": member.settings,
        "iterations": 0,
        **dict.fromkeys(_count_names(member.config), 0),
        "seconds": 0.0,
        **dict.fromkeys(
            ("stopped_by", "train_return", "eval_return", "best_eval_return", "best_iteration")
        ),
        **({"test_return": None} if member.config.evaluate.test_env else {}),
    }


def entries(
    batch: MemberBatch,
    stats: MemberStats,
    history: MemberHistory,
    reasons: Sequence[str | None],
    closing: Sequence[dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return each member's entry in `summary.json`. `reasons` holds its `stopped_by`, and
    `closing` its test return and its baselines.
    """
    counts = {
        name: counters.to_int(stats.counts[name]) for name in _count_names(batch.group.config)
    }
    result, evaluated = [], history.latest().at(stats.iteration, _evaluated(batch))
    best = np.where(np.isnan(history.best_return), history.eval_return, history.best_return)
    for i, member in enumerate(batch.group.members):
        iterations, config = int(stats.iteration[i]), member.config
        entry = blank_entry(member) | {name: int(values[i]) for name, values in counts.items()}
        entry |= {
            "iterations": iterations,
            "seconds": float(history.seconds[i]),
            "stopped_by": reasons[i],
            "train_return": number(stats.recent_return[i]),
            **{name: number(values[i]) for name, values in evaluated.items()},
            "best_eval_return": number(best[i]),
            "best_iteration": int(history.best_iteration[i])
            if history.best_iteration[i] >= 0
            else None,
        }
        entry |= closing[i]
        if config.curriculum:
            entry[LEVEL] = int(stats.settings[LEVEL][i])
        if config.collect.episodes_per_env and config.stop.env_steps:
            entry["overshoot_env_steps"] = max(0, entry["env_steps"] - config.stop.env_steps)
        if stats.fault[i]:
            entry["fault"] = {
                "iteration": iterations + 1,
                "cause": Fault(stats.fault[i]).name.lower(),
            }
        if config.pbt:
            entry["searched"] = {
                key: number(stats.settings[key.removeprefix("agent.")][i])
                for key in config.pbt.space
            }
        result.append(entry)
    return result
