"""The keys of the two regimes of learning, and their checks against the other sections."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from jaxrl.config.agents import AgentConfig, Ceiling, Coefficient, Proportion
from jaxrl.config.fields import Flag
from jaxrl.config.keys import Needs
from jaxrl.config.section import Conflict
from jaxrl.config.values import NumberLimits, Schedule, Traced, count, reads

if TYPE_CHECKING:
    from jaxrl.config.schema import Config

MAX_STEPS_PER_ITERATION = 2**30
RANDOM_ACTIONS = "random_actions"  # the setting that is 1 during a random warm-up, and then 0


class EpochConfig(AgentConfig):
    """The keys of agents that train for some epochs on each rollout, and then drop it."""

    regime = "epochs"
    either_or = ("num_minibatches", "minibatch_size")

    epochs: Annotated[float | Schedule, Traced(NumberLimits(1, 100_000, whole=True))] = 4
    """Passes over each collected batch. A schedule's value is rounded to the nearest."""
    num_minibatches: Annotated[int | None, count(optional=True)] = 4
    """Split each epoch into this many minibatches of nearly equal size."""
    minibatch_size: Annotated[int | None, count(optional=True)] = None
    """Instead: env steps per minibatch. The last minibatch takes the remainder."""
    shuffle: Flag = True
    """Shuffle samples (with a core, whole windows). Off keeps collection order, env by env."""
    normalize_rewards: Flag = False
    """Divide rewards by the running deviation of the discounted return, then clip them to ±10."""

    def window_length(self, rollout: int | None) -> int:
        return min(self.sequence_length, rollout or self.sequence_length)

    def check_against(self, config: Config) -> None:
        steps, length = config.collect.steps_per_env, config.window_length
        if not (steps and self.num_minibatches):
            return
        units = config.collect.num_envs * -(-steps // length)
        # The default gives way in a tiny batch; a larger number that the user chose does not.
        if self.num_minibatches > max(units, 4):
            what = "samples" if length == 1 else f"windows of {length} steps"
            raise Conflict(
                "agent.num_minibatches", f"an iteration has only {units} {what}. Use at most that"
            )

    def sizes_to_shard(self, window: int) -> dict[str, int]:
        size = self.minibatch_size
        return {"agent.minibatch_size": max(1, size // window)} if size else {}


class ReplayConfig(AgentConfig):
    """The keys of agents that train on draws from a replay buffer, beside target networks."""

    regime = "replay"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        **AgentConfig.section_defaults,
        "collect": {"num_envs": 1, "steps_per_env": 1},
    }

    needs: ClassVar[dict[str, Needs]] = {
        "priority_alpha": ("agent.prioritized", lambda agent: agent.config.prioritized),
        "priority_beta": ("agent.prioritized", lambda agent: agent.config.prioritized),
        "target_tau": ("target networks", lambda agent: agent.target_networks),
        "target_every_env_steps": ("target networks", lambda agent: agent.target_networks),
        "random_warmup": (
            "agent.warmup_env_steps above 0",
            lambda agent: agent.config.warmup_env_steps,
        ),
    }

    max_grad_norm: Ceiling = None
    sequence_length: Annotated[int, count()] = 16
    replay_capacity: Annotated[int, count()] = 10_000
    """The newest env steps that each member keeps."""
    replay_episodes: Annotated[int | None, count(optional=True)] = None
    """How many episodes those steps may span. Replay needs room for one more observation for each.
    null: one for 16 steps, or more for small observations or a short time limit."""
    batch_size: Annotated[int, count()] = 128
    """Env steps per gradient step, drawn with replacement."""
    warmup_env_steps: Annotated[int, count(0)] = 10_000
    """Env steps before the gradient-step and target clocks start."""
    random_warmup: Flag = False
    """Take uniformly random actions in every iteration that starts during the warm-up."""
    env_steps_per_update: Annotated[float, reads(NumberLimits(0.01, 1_000_000))] = 10.0
    """One gradient step per this many env steps, with any number of envs. 0.25 is four per step."""
    target_every_env_steps: Annotated[int, count()] = 500
    """One target update per this many env steps."""
    target_tau: Annotated[float | Schedule, Traced(NumberLimits(0, 1, above=True))] = 1.0
    """The weight of the online network in a target update; 1 is a copy."""
    n_step: Annotated[int, count(1, 1000)] = 1
    """Rewards in a target before it bootstraps."""
    prioritized: Flag = False
    """Draw samples in proportion to their TD error."""
    priority_alpha: Coefficient = 0.6
    """With `prioritized`: the exponent of the TD error."""
    priority_beta: Proportion = 0.4
    """With `prioritized`: the exponent of the importance weights."""
    burn_in: Annotated[int, count(0, 10_000)] = 0
    """With a core: steps before each window that refresh its stored carry and are not trained."""
    normalize_rewards: Flag = False
    """Scale rewards so that the largest discounted return so far is 3, then clip them to ±10."""
    hold_noise_steps: Annotated[int, count(1, 10_000)] = 1
    """Keep each env's exploration noise the same for between 1 and this many steps."""

    @classmethod
    def traced(cls) -> dict[str, Traced]:
        """Checkpoints hold settings in this order, with the agent's own before those of replay."""
        last = ("target_tau", "priority_alpha", "priority_beta")
        return dict(sorted(super().traced().items(), key=lambda item: item[0] in last))

    @property
    def settings(self) -> dict[str, Any]:
        if not (self.random_warmup and self.warmup_env_steps):
            return super().settings
        course = Schedule("env_steps", "step", ((0, 1), (self.warmup_env_steps, 0)))
        return super().settings | {RANDOM_ACTIONS: course}

    @property
    def update_period(self) -> Fraction:
        """`env_steps_per_update` as an exact ratio."""
        return Fraction(self.env_steps_per_update).limit_denominator(100)

    def batch_windows(self, window: int) -> int:
        """How many windows of that length one gradient step draws."""
        return max(1, self.batch_size // window)

    def check_against(self, config: Config) -> None:
        steps = config.steps_per_iteration
        if steps is None:
            raise Conflict(
                "collect.episodes_per_env",
                f"{self.definition.__name__} collects steps, not whole episodes. Set "
                "collect.steps_per_env, and stop.episodes to train for a number of episodes; or "
                "use agent.name ppo or pqn",
            )
        if steps * self.update_period.denominator > MAX_STEPS_PER_ITERATION:
            raise Conflict(
                "collect", "too many steps per iteration. Lower num_envs or steps_per_env"
            )
        if self.burn_in and config.network.core == "none":
            raise Conflict("agent.burn_in", "this needs a core. Set network.core to gru or lstm")
        if config.pbt is not None:
            raise Conflict(
                "pbt",
                "population-based training needs an agent without replay, such as agent.name ppo "
                "or pqn",
            )

    def sizes_to_shard(self, window: int) -> dict[str, int]:
        return {
            "agent.batch_size": self.batch_windows(window),
            "agent.replay_capacity": self.replay_capacity,
        }
