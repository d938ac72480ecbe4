"""The `agent` section. Defaults are CleanRL's."""

from __future__ import annotations

from fractions import Fraction
from typing import Annotated, Any, ClassVar

from jaxrl.config.section import Flag, Section
from jaxrl.config.values import NumberLimits, Schedule, Traced, choice, count, reads

Share = Annotated[float | Schedule, Traced(NumberLimits(0, 1))]
Weight = Annotated[float | Schedule, Traced(NumberLimits(0))]
Ceiling = Annotated[float | Schedule | None, Traced(NumberLimits(0, above=True), optional=True)]
Positive = Annotated[float, reads(NumberLimits(0, above=True))]

DECAYING_RATE = Schedule("fraction", "linear", ((0, 2.5e-4), (1, 0.0)))
EXPLORATION = Schedule("fraction", "linear", ((0, 1.0), (0.5, 0.05)))
# What the two become in a run that has no step or iteration budget to take a fraction of.
WITHOUT_BUDGET = {
    "learning_rate": 2.5e-4,
    "epsilon": Schedule("env_steps", "linear", ((0, 1.0), (250_000, 0.05))),
}


class AgentConfig(Section):
    # Defaults of other sections that depend on the agent.
    collect_defaults: ClassVar[dict[str, Any]] = {"num_envs": 4, "steps_per_env": 128}
    network_defaults: ClassVar[dict[str, Any]] = {"hidden": (120, 84), "activation": "relu"}

    name: Annotated[str, choice("ppo", "dqn", "pqn")]
    """`ppo`, `dqn` or `pqn`."""
    learning_rate: Weight = DECAYING_RATE
    """The optimiser's step size. Without a step or iteration budget the default is 2.5e-4."""
    gamma: Share = 0.99
    """The discount."""
    max_grad_norm: Ceiling = 0.5
    """The gradient is scaled down to at most this global norm; null turns that off."""
    adam_epsilon: Positive = 1e-8
    """The constant in the optimiser's denominator."""
    normalize_observations: Flag = False
    """Standardise observations by their running mean and variance, then clip them to ±10."""
    reward_scale: Positive = 1.0
    """Rewards are multiplied by this for learning. Logged returns stay raw."""
    sequence_length: Annotated[int, count()] = 32
    """With a core: the consecutive steps in one training window."""


class OnPolicyConfig(AgentConfig):
    either_or = ("num_minibatches", "minibatch_size")

    epochs: Annotated[float | Schedule, Traced(NumberLimits(1, 100_000, whole=True))] = 4
    """Passes over each collected batch. A schedule's value is rounded to the nearest."""
    num_minibatches: Annotated[int | None, count(optional=True)] = 4
    """Split each epoch into this many minibatches of nearly equal size."""
    minibatch_size: Annotated[int | None, count(optional=True)] = None
    """Instead: env steps per minibatch. The last minibatch takes the remainder."""
    shuffle: Flag = True
    """Shuffle samples (with a core, whole windows). Off keeps collection order, env by env."""


class PPOConfig(OnPolicyConfig):
    network_defaults: ClassVar[dict[str, Any]] = {"hidden": (64, 64), "activation": "tanh"}

    adam_epsilon: Positive = 1e-5
    gae_lambda: Share = 0.95
    """The lambda of generalised advantage estimation."""
    clip_range: Weight = 0.2
    """How far the probability ratio may leave 1."""
    clip_value: Flag = True
    """Also clip the change of the value to `clip_range`."""
    entropy_coef: Weight = 0.01
    """The weight of the entropy bonus."""
    value_coef: Weight = 0.5
    """The weight of the value loss, which is half the squared error."""
    target_kl: Ceiling = None
    """End an iteration's epochs after the first whose mean approximate KL is above this."""
    normalize_advantages: Flag = True
    """Standardise advantages within each minibatch of more than one sample."""
    normalize_rewards: Flag = False
    """Divide rewards by the running deviation of the discounted return, then clip them to ±10."""
    initial_log_std: Annotated[float, reads(NumberLimits(-20, 5))] = 0.0
    """With Box actions: the log of the policy's first standard deviation. For a Box that is not
    centred on zero, the unit is half its width."""


class PQNConfig(OnPolicyConfig):
    network_defaults: ClassVar[dict[str, Any]] = {
        **AgentConfig.network_defaults,
        "layer_norm": True,
    }

    max_grad_norm: Ceiling = 10.0
    epsilon: Share = EXPLORATION
    """The chance of a random action. Without a budget the default falls over 250,000 steps."""
    q_lambda: Share = 0.65
    """The lambda of the Q(lambda) targets."""


class DQNConfig(AgentConfig):
    collect_defaults: ClassVar[dict[str, Any]] = {"num_envs": 1, "steps_per_env": 1}

    learning_rate: Weight = 2.5e-4
    max_grad_norm: Ceiling = None
    sequence_length: Annotated[int, count()] = 16
    epsilon: Share = EXPLORATION
    """The chance of a random action. Without a budget the default falls over 250,000 steps."""
    replay_capacity: Annotated[int, count()] = 10_000
    """The newest env steps that each member keeps."""
    batch_size: Annotated[int, count()] = 128
    """Env steps per gradient step, drawn with replacement."""
    warmup_env_steps: Annotated[int, count(0)] = 10_000
    """Env steps before the gradient-step and target clocks start."""
    env_steps_per_update: Annotated[float, reads(NumberLimits(0.01, 1_000_000))] = 10.0
    """One gradient step per this many env steps, with any number of envs. 0.25 is four per step."""
    target_every_env_steps: Annotated[int, count()] = 500
    """One target update per this many env steps."""
    target_tau: Annotated[float | Schedule, Traced(NumberLimits(0, 1, above=True))] = 1.0
    """The weight of the online network in a target update; 1 is a copy."""
    loss: Annotated[str, choice("mse", "huber")] = "mse"
    """`mse` (the squared error) or `huber` (half of it up to 1, linear beyond)."""
    double: Flag = False
    """The online network picks the next action, and the target network values it."""
    dueling: Flag = False
    """Separate heads for the state's value and the actions' advantages."""
    n_step: Annotated[int, count(1, 1000)] = 1
    """Rewards in a target before it bootstraps."""
    prioritized: Flag = False
    """Draw samples in proportion to their TD error."""
    priority_alpha: Weight = 0.6
    """With `prioritized`: the exponent of the TD error."""
    priority_beta: Share = 0.4
    """With `prioritized`: the exponent of the importance weights."""
    burn_in: Annotated[int, count(0, 10_000)] = 0
    """With a core: steps before each window that refresh its stored carry and are not trained."""

    @property
    def update_period(self) -> Fraction:
        """`env_steps_per_update` as an exact ratio."""
        return Fraction(self.env_steps_per_update).limit_denominator(100)


AGENTS: dict[str, type[AgentConfig]] = {"ppo": PPOConfig, "dqn": DQNConfig, "pqn": PQNConfig}
