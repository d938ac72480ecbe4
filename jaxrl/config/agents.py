"""The keys of the `agent` section that every agent has. Defaults are CleanRL's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, model_validator

from jaxrl.config.fields import Flag, Name, to_name
from jaxrl.config.keys import Needs
from jaxrl.config.section import Conflict, Section
from jaxrl.config.values import (
    EMPTY_IF_NULL,
    MAX_COUNT,
    NONE_IF_NULL,
    NumberLimits,
    Schedule,
    Traced,
    count,
    reads,
)

if TYPE_CHECKING:
    from jaxrl.config.schema import Config

ACTOR_FROZEN = "actor_frozen"  # the setting that is 1 while the critic warms up, and then 0
Proportion = Annotated[float | Schedule, Traced(NumberLimits(0, 1))]
Coefficient = Annotated[float | Schedule, Traced(NumberLimits(0))]
Ceiling = Annotated[float | Schedule | None, Traced(NumberLimits(0, above=True), optional=True)]
Positive = Annotated[float, reads(NumberLimits(0, above=True))]


class OptimizerConfig(Section):
    id: Name
    """An optax optimiser such as `adamw`, or any function that takes `learning_rate` and returns
    one, named like an env."""
    kwargs: Annotated[dict[str, Any], EMPTY_IF_NULL] = Field(default_factory=dict)
    """Its other arguments."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        name = data.get("id") if isinstance(data, dict) else data
        if isinstance(name, list | tuple) and any(map(callable, name)):  # optax's (init, update)
            raise ValueError(
                "this optimiser is built already. Give a function that takes learning_rate, such "
                "as optax.adamw itself, with its other arguments in kwargs"
            )
        return data if isinstance(data, dict | OptimizerConfig) else {"id": data}

    @model_validator(mode="after")
    def _no_rate(self) -> OptimizerConfig:
        if "learning_rate" in self.kwargs:
            raise Conflict("kwargs.learning_rate", "set this with agent.learning_rate")
        return self


class AgentConfig(Section):
    """A regime's subclass adds its keys, and `config.definitions` then adds an agent's own."""

    regime: ClassVar[str] = ""
    definition: ClassVar[Any] = None  # the agent's class
    own_keys: ClassVar[tuple[str, ...]] = ()  # those that the agent declares
    # What `Key` calls `needs`, `required_with` and `carried`, for the keys that have them.
    needs: ClassVar[dict[str, Needs]] = {}
    required_with: ClassVar[dict[str, str]] = {}
    carried: ClassVar[tuple[str, ...]] = ()
    # The defaults of other sections, and those of this one in a run that has no budget.
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "collect": {"num_envs": 4, "steps_per_env": 128},
        "network": {"hidden": (120, 84), "activation": "relu"},
    }
    unbudgeted_defaults: ClassVar[dict[str, Any]] = {}
    if TYPE_CHECKING:
        normalize_rewards: bool  # each regime has its own

    name: Name
    """`ppo`, `dqn`, `pqn`, `sac` or `td3`; or [an agent of your own](extending.md), named like an
    env."""
    learning_rate: Coefficient = 2.5e-4
    """The optimiser's step size. Without a step or iteration budget the default is 2.5e-4."""
    gamma: Proportion = 0.99
    """The discount."""
    max_grad_norm: Ceiling = 0.5
    """The gradient is scaled down to at most this global norm; null turns that off."""
    adam_epsilon: Positive = 1e-8
    """The constant in the denominator of the agent's default optimiser."""
    optimizer: Annotated[OptimizerConfig | None, NONE_IF_NULL] = None
    """An optimiser in place of the agent's own, like `{id: adamw, kwargs: {weight_decay: 1e-4}}`.
    It is given `learning_rate`."""
    extra_loss: Annotated[Any, reads(to_name, optional=True)] = None
    """A function `(outputs, sample, settings) -> (loss, {name: value})`, named like an env. Its
    loss is added to the agent's, and its values are logged."""
    normalize_observations: Flag = False
    """Standardise observations by their running mean and variance, then clip them to ±10. An input
    that has never varied is 0."""
    reward_scale: Positive = 1.0
    """Rewards are multiplied by this for learning. Logged returns stay raw."""
    sequence_length: Annotated[int, count()] = 32
    """With a core: the consecutive steps in one training window."""
    critic_warmup_env_steps: Annotated[int, count(0, MAX_COUNT)] = 0
    """The actor is frozen in every iteration that starts before this many env steps."""

    @model_validator(mode="after")
    def _one_epsilon(self) -> AgentConfig:
        default = type(self).model_fields["adam_epsilon"].default
        if self.definition and self.optimizer and self.adam_epsilon != default:
            raise Conflict(
                "adam_epsilon",
                "this does not reach agent.optimizer. Set agent.optimizer.kwargs.eps instead, and "
                f"leave this at {default:g}",
            )
        return self

    @property
    def label(self) -> str:
        """How a message names the agent."""
        is_word = isinstance(self.name, str) and ":" not in self.name
        return self.name if is_word else self.definition.__name__

    @property
    def actions(self) -> str:
        """The kind of action that the agent takes with these keys. See `Agent.actions`."""
        kind = self.definition.actions
        return str(kind(self) if callable(kind) else kind)

    @property
    def learns_from_teams(self) -> bool:
        """See `EpochAgent.learns_from_teams`."""
        return self.regime == "epochs" and bool(self.definition.learns_from_teams(self))

    @property
    def action_rule(self) -> str:
        """How a message starts that says what actions the agent needs: the key, and who needs."""
        squashes = getattr(self, "squash", False) is True
        return "agent.squash: tanh" if squashes else f"agent.name: {self.label}"

    @property
    def settings(self) -> dict[str, Any]:
        if not self.critic_warmup_env_steps:
            return super().settings
        course = Schedule("env_steps", "step", ((0, 1), (self.critic_warmup_env_steps, 0)))
        return super().settings | {ACTOR_FROZEN: course}

    def window_length(self, rollout: int | None) -> int:
        """The steps in a training window with a core, given those of a rollout if it has a size."""
        return self.sequence_length

    def check_against(self, config: Config) -> None:
        """Raise `Conflict` if these keys do not fit the rest of the config."""

    def sizes_to_shard(self, window: int) -> dict[str, int]:
        """The numbers of samples or windows that env shards must divide, by key."""
        return {}
