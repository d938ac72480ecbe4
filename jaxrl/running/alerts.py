"""Warnings that only a running job can give."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jaxrl.build.programs import Batch
from jaxrl.training.program import Reading
from jaxrl.training.state import Fault

_FAR = 100.0  # times unit scale
_FIXES = {
    Fault.OBSERVATION: "Check the env's observations",
    Fault.REWARD: "Check the env's rewards",
    Fault.LOSS: "Lower agent.learning_rate or agent.reward_scale, or set agent.max_grad_norm",
}


def scale_alerts(batch: Batch, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each as its text and its topic."""
    agent = batch.group.config.agent
    observations = np.fmax.reduce(reading.metrics["observation_size"])
    if observations > _FAR and not agent.normalize_observations:
        yield (
            f"Observations reach about {observations:.3g}, far from unit scale. Set "
            "agent.normalize_observations to true.",
            "observations",
        )
    rewards = np.fmax.reduce(reading.metrics["reward_size"]) * agent.reward_scale
    # Small rewards are often a step cost beside a rare large one, so their bound is wider.
    if (rewards > _FAR or rewards < 0.1 / _FAR) and not getattr(agent, "normalize_rewards", False):
        other = ", or agent.normalize_rewards to true" if agent.name == "ppo" else ""
        yield (
            f"Rewards are about {rewards:.3g} in size, far from unit scale. Set "
            f"agent.reward_scale to {agent.reward_scale / rewards:.0e}{other}.",
            "rewards",
        )


def divergence_alerts(numbers: np.ndarray, before: Reading, after: Reading) -> Iterator[str]:
    for i in np.flatnonzero(after.fault != before.fault):
        fault = Fault(after.fault[i])
        yield (
            f"Member {numbers[i]} diverged in iteration {after.iteration[i] + 1:,}: a non-finite "
            f"{fault.name.lower()}. It stops with its last good weights. {_FIXES[fault]}."
        )
