"""The keys by which a run learns from something other than its rewards, or in stages."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import model_validator

from jaxrl.config.fields import Flag, to_name, to_text
from jaxrl.config.names import is_name
from jaxrl.config.section import Conflict, Section
from jaxrl.config.values import NumberLimits, Schedule, Traced, count, listed, reads, shown

RANDOM, SAME = "random", "same"
MINARI = "minari:"
LEVEL, TOP_LEVEL = "level", 2**24  # the setting that holds a member's level, and its last value
# A key that is 0 is left out of the compiled program, so that what is not used costs nothing.
Weight = Annotated[float | Schedule, Traced(NumberLimits(0))]
OptionalWeight = Annotated[float | Schedule, Traced(NumberLimits(0), words=(0,))]
OptionalShare = Annotated[float | Schedule, Traced(NumberLimits(0, 1), words=(0,))]
Threshold = Annotated[float | Schedule | None, Traced(NumberLimits(), words=(None,))]


def _to_member(value: Any) -> int | str:
    if str(value).strip().lower() == SAME:
        return SAME
    try:
        return NumberLimits(0, 2**30, whole=True)(value)
    except ValueError:
        raise ValueError(f"expected a member's number or same, got {shown(value)}") from None


class RunPolicy(Section):
    run: Annotated[str, reads(lambda value: to_text(str(value)))]
    """The run folder."""
    member: Annotated[int | Literal["same"], reads(_to_member)] = 0
    """The member that every new member takes, or `same`: each takes the one with its own number."""
    best: Flag = False
    """Take its best evaluated policy in place of its last."""

    def member_for(self, number: int) -> int:
        """Return the member of that run which serves the member `number` of this one."""
        return number if isinstance(self.member, str) else self.member


class InitFrom(RunPolicy):
    parts: Annotated[tuple[str, ...] | None, listed(to_text, optional=True)] = None
    """Load only these, each of which must fit: `actor`, `critic`, or the names of the agent's
    networks. null: whatever fits."""

    @model_validator(mode="after")
    def _some_part(self) -> InitFrom:
        if self.parts == ():
            raise Conflict("parts", "name at least one part, or write null for all")
        return self


def to_policy(value: Any) -> Any:
    """Read a `RunPolicy`, of which its folder is the short form; a function; or `random`."""
    if isinstance(value, dict | RunPolicy):
        return RunPolicy.model_validate(value)
    value = to_name(value)
    if not isinstance(value, str) or is_name(value) or value.startswith("<"):
        return value
    if value.endswith(".py"):
        raise ValueError(f"name a function in that file, like {value}:my_rule")
    return RANDOM if value.lower() == RANDOM else RunPolicy(run=value)


class TeacherConfig(Section):
    policy: Annotated[RunPolicy | Any, reads(to_policy)]
    """A run folder, or the keys below; or a function from one observation to an action, named like
    an env."""
    weight: Weight = 1.0
    """The weight of the imitation loss."""
    own_weight: Weight = 1.0
    """The weight of the agent's own loss; 0 is pure distillation."""
    acts: OptionalShare = 0.0
    """The share of env steps on which the teacher's action is taken."""

    @model_validator(mode="after")
    def _has_something_to_teach(self) -> TeacherConfig:
        if isinstance(self.policy, str) and self.policy == RANDOM:
            raise Conflict("policy", "a random policy teaches nothing. For a folder write ./random")
        return self


class DemonstrationsConfig(Section):
    source: Annotated[str, reads(to_text)]
    """An `.npz` file, or `minari:ID` for a Minari dataset that has been downloaded."""
    pretrain_gradient_steps: Annotated[
        int, Traced(NumberLimits(0, 10**7, whole=True), words=(0,))
    ] = 0
    """Steps of Adam on the cloning loss, before the first env step."""
    pretrain_learning_rate: Weight = 1e-3
    """Their step size."""
    pretrain_batch_size: Annotated[int, count()] = 256
    """The samples in each of them."""
    weight: OptionalWeight = 0.0
    """The weight of the cloning loss while the agent trains."""
    replay_share: OptionalShare = 0.0
    """The share of each replay batch that is drawn from the demonstrations."""

    @model_validator(mode="after")
    def _consistent(self) -> DemonstrationsConfig:
        for key in ("pretrain_gradient_steps", "pretrain_learning_rate"):
            if isinstance(getattr(self, key), Schedule):
                raise Conflict(key, "pretraining is over before any schedule begins. Give a number")
        return self


class CurriculumConfig(Section):
    metric: Annotated[str, reads(to_text)]
    """A logged mean, such as `train_return` or `info_success_final`."""
    above: Threshold = None
    """A check passes if the metric's mean since the last check is above this."""
    below: Threshold = None
    """Instead: if it is below this."""
    every_iterations: Annotated[int, count()] = 10
    """Iterations between checks. Each that passes raises the member's `level` by one."""

    @model_validator(mode="after")
    def _one_threshold(self) -> CurriculumConfig:
        if (self.above is None) == (self.below is None):
            raise Conflict("above", "set exactly one of above and below")
        return self
