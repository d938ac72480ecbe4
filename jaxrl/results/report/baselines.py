"""The baselines of some members taken together, and their table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.results.report.statistics import t_interval
from jaxrl.results.report.tables import Figure

Entry = Mapping[str, Any]  # one member's part of `summary.json`
METHOD = (
    "The difference is the policy's mean return less the baseline's, on the same episodes. Its 95% "
    "interval is paired: over seeds, or over the episodes of a single seed."
)


def overall(members: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """Return the mean of each baseline's figures over the members that it has played beside."""
    found: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys(name for member in members for name in member.get("baselines", ())):
        own = [m["baselines"][name] for m in members if name in m.get("baselines", ())]
        keys = dict.fromkeys(key for each in own for key in each if key != "interval")
        values = {key: [x for each in own if (x := each.get(key)) is not None] for key in keys}
        found[name] = {key: float(np.mean(xs)) if xs else None for key, xs in values.items()}
        found[name]["interval"] = (
            t_interval(values["difference"]) if len(own) > 1 else own[0]["interval"]
        )
    return found


def table(settings: Mapping[str, Sequence[Entry]]) -> list[list[str]]:
    """Return the header and a row for each setting and baseline, or nothing if there is none."""
    rows = [
        (setting, name, x)
        for setting, members in settings.items()
        for name, x in overall(members).items()
    ]
    returns = ["test_return"] * any("test_return" in x for *_, x in rows) + ["eval_return"]

    cells = [
        [
            setting or "all",
            name,
            *(Figure.of(x.get(key)) for key in returns),
            Figure.of(x["difference"], x["interval"] or ()),
        ]
        for setting, name, x in rows
    ]
    return [["setting", "baseline", *returns, "difference"], *cells] if cells else []
