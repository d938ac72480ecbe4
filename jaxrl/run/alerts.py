"""Warnings about what shows only during training: badly scaled inputs, and divergence."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np

from jaxrl.core.actions import action_frame
from jaxrl.engine.population import fetch
from jaxrl.engine.state import Fault, State
from jaxrl.engine.status import MemberStats
from jaxrl.learn.registry import planner_for
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.env_cache import first_bounds
from jaxrl.plan.interface import entries, size_advice

_FAR = 100.0  # times unit scale
_WIDE = 10.0  # an action this large makes a squared cost `_FAR`
_DIM = 0.05  # of white; cell codes that are divided by 255 stay below it
_FIXES = {
    Fault.OBSERVATION: "Check the env's observations",
    Fault.REWARD: "Check the env's rewards",
    Fault.LOSS: "Lower agent.learning_rate or agent.reward_scale, or set agent.max_grad_norm",
    Fault.TEACHER: "Let teacher.policy give only finite actions that the space and its mask allow",
}
_OVERFLOW = (
    " This run's kernels multiply in float16, which overflows at 65,504. To rule that out, set "
    "runtime.kernels=off."
)


def scale_alerts(
    batch: MemberBatch, stats: MemberStats, largest: dict[str, float]
) -> Iterator[tuple[str, str]]:
    """Yield a warning and its topic if observations, rewards or an agent's values are off.

    `largest` holds the largest sizes at earlier log points, and is updated. Those are what is
    judged, because a good policy can hold a cost or an error near zero for a whole interval.
    """
    agent = batch.group.config.agent
    for name in ("observation_size", "reward_size"):
        largest[name] = np.fmax.reduce(stats.metrics[name], initial=largest.get(name, np.nan))
    observations = largest["observation_size"]
    if observations > _FAR and not agent.normalize_observations:
        yield (
            size_advice(observations, normalized=True)
            or f"Observations reach about {observations:.3g}, far from unit scale. Set "
            "agent.normalize_observations to true.",
            "observations",
        )
    if 0 < observations < _DIM and not agent.normalize_observations:
        yield from _small_observations(batch, observations)
    rewards = largest["reward_size"] * agent.reward_scale
    # Small rewards are often a step cost beside a rare large one, so their bound is wider.
    if (rewards > _FAR or rewards < 0.1 / _FAR) and not getattr(agent, "normalize_rewards", False):
        other = (
            ", or agent.normalize_rewards to true" if hasattr(agent, "normalize_rewards") else ""
        )
        fix = f"Set agent.reward_scale to {agent.reward_scale / rewards:.0e}{other}."
        if rewards > _FAR and (reach := _action_reach(batch)) >= _WIDE:
            fix = (
                f"The likely cause is the env's action bounds: the agent explores all of them, up "
                f"to {reach:.3g} from their middle. Narrow the bounds to the actions that are of "
                "use. Scale the rewards down only if good actions earn this much too."
            )
        yield f"Rewards are about {rewards:.3g} in size, far from unit scale. {fix}", "rewards"
    for name, (limit, text) in agent.definition.warn_above.items():
        if name in stats.metrics and np.fmax.reduce(stats.metrics[name]) > limit:
            yield text, name


def _action_reach(batch: MemberBatch) -> float:
    """The largest half width of the bounds onto which the agent's actions are mapped, or else 0."""
    group, space = batch.group, batch.group.env.spec.action
    if not getattr(space, "rescaled", False):
        return 0.0
    return float(action_frame(space, first_bounds(group.config.env, group.env))[1].max())


def _small_observations(batch: MemberBatch, size: float) -> Iterator[tuple[str, str]]:
    config = batch.group.config
    parts = entries(config, batch.group.env)
    start = f"Observations reach only about {size:.2g}, far below unit scale"
    if not any(entry.scaled for entry in parts):
        if size < 1 / _FAR:
            yield f"{start}. Set agent.normalize_observations to true.", "observations"
    elif config.network.scale_images is True or not any(entry.holds_codes for entry in parts):
        # In the remaining case, the plan has already given this warning.
        fix = "If they are codes or counts, set network.scale_images to false."
        yield f"{start}, once divided by 255. {fix}", "observations"


def memory_alerts(batch: MemberBatch, state: State) -> Iterator[str]:
    """Yield the regime's warnings about its memory. Every process must call this."""
    members = len(batch.group.members)
    return planner_for(batch.group.config).memory_warnings(
        state.memory, lambda x: fetch(x, members)
    )


def divergence_alerts(
    batch: MemberBatch, before: MemberStats, after: MemberStats, state: State
) -> Iterator[str]:
    """Yield a warning for each member that diverged between `before` and `after`.

    In a run on several hosts every process must call this, since it may read the sharded state.
    """
    members, normalized = batch.group.members, batch.group.config.agent.normalize_observations
    diverged = np.flatnonzero(after.fault != before.fault).tolist()
    seen = jax.tree.leaves(fetch(state.envs.obs, len(members))) if diverged else []
    for i in diverged:
        fault = Fault(after.fault[i])
        size = max(float(np.abs(np.float32(leaf[i])).max(initial=0)) for leaf in seen)
        advice = size_advice(size, normalized) if fault == Fault.LOSS else None
        in_float16 = any(path.language for path in batch.kernels.paths.values())
        cause = (
            "teacher's wrong action"
            if fault == Fault.TEACHER
            else f"non-finite {fault.name.lower()}"
        )
        yield (
            f"Member {members[i].number} diverged in iteration {after.iteration[i] + 1:,}: a "
            f"{cause}. It stops with its last good weights. "
            f"{advice or f'{_FIXES[fault]}.'}{_OVERFLOW if in_float16 else ''}"
        )
