"""Settings that are valid but are known to stop an agent from learning."""

from __future__ import annotations

from collections.abc import Iterator

from jaxrl.config.guidance import LEVEL
from jaxrl.config.schema import Config
from jaxrl.config.values import Schedule
from jaxrl.learn.planner import PlannedCounts
from jaxrl.learn.registry import planner_for
from jaxrl.plan.totals import totals


def warnings_for(config: Config, counts: PlannedCounts | None = None) -> Iterator[str]:
    """Yield a config's warnings. `counts` are those that a resumed run will end with."""
    counts, agent = counts or totals(config), config.agent
    yield from planner_for(config).warnings(counts)
    values = [*config.settings.values(), *config.env.params.values()]
    if sum(getattr(value, "unit", None) == LEVEL for value in values) == 1:  # the level itself
        yield (
            "No setting follows the curriculum's level. Give one a schedule in it, like env.params."
            "wind: {unit: level, linear: {0: 0.1, 8: 0.9}}."
        )
    epsilon = config.settings.get("epsilon")
    if isinstance(epsilon, Schedule) and epsilon.unit in ("iterations", "env_steps"):
        end, run = epsilon.knots[-1][0], getattr(counts, epsilon.unit)
        if run is not None and end > run:
            yield (
                f"Exploration lasts {end:,} {epsilon.unit}, but the run ends after {run:,}, so "
                f"epsilon never reaches {epsilon.knots[-1][1]:g}. End agent.epsilon's schedule "
                "sooner."
            )
    rate = agent.learning_rate
    if isinstance(rate, Schedule) and rate.knots[-1][1] == 0 and rate.unit != LEVEL:
        unit, scale = config.fraction_budget() if rate.unit == "fraction" else (rate.unit, 1)
        end, run = round(rate.knots[-1][0] * scale), getattr(counts, unit)
        if run is not None and end < run:
            fix = (
                f"Remove schedule_budget, or set schedule_budget.{unit}={run}"
                if rate.unit == "fraction"
                else "Move agent.learning_rate's last knot"
            )
            yield (
                f"The learning rate is 0 from {end:,} of {run:,} {unit} on, and nothing is learnt "
                f"after that. {fix}."
            )
