"""Playing a baseline on a policy's own episodes, and the difference between the two."""

from __future__ import annotations

import math
from typing import Any

from jaxrl.engine.evaluation import Contestants, Evaluation, EvaluationEnv
from jaxrl.engine.program import Program
from jaxrl.plan.controllers import Loaded
from jaxrl.plan.groups import CompileGroup
from jaxrl.results.report.statistics import t_interval


def played_by(
    baseline: Loaded,
    program: Program,
    env: EvaluationEnv,
    who: Contestants,
    group: CompileGroup,
    episodes: int,
) -> Evaluation:
    """Let a baseline play the episodes that the members `who` of a group do."""
    numbers = program.population.place(baseline.numbers(group.members))
    return program.evaluate(
        env, who._replace(weights=numbers), episodes, False, baseline.controller
    )


def beside(own: Evaluation, baseline: Evaluation, row: int) -> dict[str, Any]:
    """Describe a baseline for the member in `row`: its figures, and how much better that one is.

    The 95% interval of the difference is paired, episode by episode.
    """
    differences = own.returns[row] - baseline.returns[row]
    return {
        "eval_return": number(baseline.mean[row]),
        **{name: number(values[row]) for name, values in baseline.figures().items()},
        "difference": number(differences.mean()),
        "interval": t_interval(differences),
    }


def number(value: Any) -> float | None:
    """Return a number as JSON can hold it."""
    return float(value) if math.isfinite(value) else None
