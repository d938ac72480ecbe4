"""Settings that are valid but are known to stop an agent from learning."""

from __future__ import annotations

from collections.abc import Iterator

from jaxrl.build.totals import PlannedCounts, totals
from jaxrl.config.agents import DQNConfig
from jaxrl.config.schema import Config
from jaxrl.config.values import Schedule, values_of

_FEW_UPDATES = 100
_FEW_DQN_UPDATES = 5000
_SPARSE_UPDATES = 16  # env steps per gradient step
_LARGE_LAG = 0.02  # of the steps after warm-up; a value spreads back about one step per lag


def warnings_for(config: Config) -> Iterator[str]:
    counts, agent = totals(config), config.agent
    if isinstance(agent, DQNConfig):
        yield from _dqn(agent, counts)
    elif counts.gradient_steps is not None and counts.gradient_steps < _FEW_UPDATES:
        yield (
            f"The run makes only {counts.gradient_steps:,} gradient steps. Raise the budget or "
            "agent.epochs, or make the minibatches smaller."
        )
    epsilon = config.settings.get("epsilon")
    if isinstance(epsilon, Schedule) and epsilon.unit != "fraction":
        end, run = epsilon.knots[-1][0], getattr(counts, epsilon.unit)
        if run is not None and end > run:
            yield (
                f"Exploration lasts {end:,} {epsilon.unit}, but the run ends after {run:,}, so "
                f"epsilon never reaches {epsilon.knots[-1][1]:g}. End agent.epsilon's schedule "
                "sooner."
            )
    rate = agent.learning_rate
    if isinstance(rate, Schedule) and rate.knots[-1][1] == 0:
        unit, scale = config.fraction_budget() if rate.unit == "fraction" else (rate.unit, 1)
        end, run = round(rate.knots[-1][0] * scale), getattr(counts, unit)
        if run is not None and end < run:
            fix = (
                f"Set schedule_budget.{unit}={run}"
                if rate.unit == "fraction"
                else "Move agent.learning_rate's last knot"
            )
            yield (
                f"The learning rate is 0 from {end:,} of {run:,} {unit} on, and nothing is learnt "
                f"after that. {fix}."
            )


def _dqn(agent: DQNConfig, counts: PlannedCounts) -> Iterator[str]:
    if agent.replay_capacity < agent.batch_size:
        yield (
            f"Replay holds {agent.replay_capacity:,} steps, fewer than a batch of "
            f"{agent.batch_size:,}. Raise agent.replay_capacity."
        )
    tau = max(values_of(agent.target_tau))
    lag = agent.target_every_env_steps / tau
    lag_text = (
        f"The target network lags by about {lag:,.0f} env steps (target_every_env_steps "
        f"{agent.target_every_env_steps:,} / target_tau {tau:g})"
    )
    lag_fix = (
        f"{'Set agent.target_tau to 1, or lower' if tau < 1 else 'Lower'} "
        "agent.target_every_env_steps."
    )
    if counts.env_steps is None or counts.gradient_steps is None:
        # The run's length is not known, so only what is large for any run is reported.
        if tau < 1 and lag > 20_000:
            yield f"{lag_text}, so values spread back very slowly. {lag_fix}"
        if agent.env_steps_per_update > _SPARSE_UPDATES:
            yield (
                f"Only one gradient step is made per {agent.env_steps_per_update:g} env steps. "
                "Lower agent.env_steps_per_update."
            )
        return
    learning = counts.env_steps - agent.warmup_env_steps
    if learning <= 0:
        yield (
            f"Warm-up lasts {agent.warmup_env_steps:,} env steps and the run {counts.env_steps:,}, "
            "so no gradient step is made. Lower agent.warmup_env_steps."
        )
        return
    if lag > _LARGE_LAG * learning:
        yield (
            f"{lag_text}, which is {lag / learning:.0%} of the run after warm-up, so values "
            f"cannot spread back far. {lag_fix}"
        )
    if counts.gradient_steps < _FEW_DQN_UPDATES:
        yield (
            f"The run makes only {counts.gradient_steps:,} gradient steps, one per "
            f"{agent.env_steps_per_update:g} env steps. Lower agent.env_steps_per_update, or "
            "raise the budget."
        )
