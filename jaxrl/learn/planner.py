"""What planning a run needs to know of a regime: its counts, its memory and its warnings."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxrl.config.schema import Config
from jaxrl.core.games import Team
from jaxrl.core.types import Learner, Rollout, Settings
from jaxrl.learn.regime import Regime
from jaxrl.learn.stages import Stages
from jaxrl.learn.updates import GradientStep

Plan = Mapping[str, Any]  # a part of what `jaxrl explain --json` prints


class PlannedCounts(NamedTuple):
    """The counts that a member will end with. None where one depends on what happens in the run."""

    iterations: int | None = None
    env_steps: int | None = None
    episodes: int | None = None
    gradient_steps: int | None = None
    samples_trained: int | None = None
    target_updates: int | None = None
    exact: bool = False  # otherwise something may end the run or its epochs sooner


class Backend(NamedTuple):
    """What a regime is built for, beyond its config."""

    platform: str = "cpu"
    fixed_epochs: int | None = None  # the count, if it is the same for every member and iteration
    stages: Stages = Stages()
    time_limit: int | None = None  # of the env
    skips_steps: bool = False  # as the env's attribute of that name
    spills: bool = False  # the regime's memory does not fit the accelerator


class Planner(abc.ABC):
    """One regime's counts, memory, warnings and construction, for one config and any team."""

    # A CPU core is fastest on one member at a time, which stays in its cache, unless taking turns
    # would copy much out and back.
    members_take_turns: ClassVar[bool]

    def __init__(self, config: Config, team: Team | None = None) -> None:
        self.config, self.team = config, team

    @abc.abstractmethod
    def build(self, step: GradientStep, backend: Backend, diagnostics: Sequence[str]) -> Regime:
        """The regime that makes such gradient steps. `diagnostics` are from `example_targets`."""

    @abc.abstractmethod
    def example_targets(
        self, step: GradientStep, learner: Learner, rollout: Rollout, settings: Settings
    ) -> tuple[dict[str, Any], Sequence[str]]:
        """Call the agent's `targets` on a rollout of `example_steps` steps.

        Returns them, checked, and the names of what else the agent logs.
        """

    @abc.abstractmethod
    def check_terms(self, step: GradientStep) -> None:
        """Raise `ConfigError` unless the updates log all that the regime reads."""

    @abc.abstractmethod
    def training_counts(
        self, counts: PlannedCounts, done: PlannedCounts | None = None
    ) -> PlannedCounts:
        """`counts`, whose iterations and env steps are known, with those of training.

        `done` holds the counts of a checkpoint, from which at least one iteration is left.
        """

    @abc.abstractmethod
    def warnings(self, counts: PlannedCounts) -> Iterator[str]:
        """Warn of settings that are valid but are known to stop an agent from learning."""

    @abc.abstractmethod
    def iteration(self) -> dict[str, Any]:
        """What an iteration trains, for the plan."""

    @staticmethod
    @abc.abstractmethod
    def explain(iteration: Plan, points: Sequence[Plan]) -> Iterator[str]:
        """Put the result of `iteration` into words. `points` are the plan's settings."""

    @abc.abstractmethod
    def most_samples(self, steps: int) -> float:
        """How many samples an iteration that collects that many steps can train on."""

    @abc.abstractmethod
    def forward_passes(self, steps: int, num_envs: int) -> int:
        """The samples whose activations one shard holds at once, given its rollout's size."""

    @property
    def example_steps(self) -> int:
        """The length of the batch that the agent's `targets` is given."""
        return self.config.window_length

    @property
    def has_target_networks(self) -> bool:
        return getattr(self.config.agent.definition, "target_networks", False)

    @property
    def may_stop_early(self) -> bool:
        """Whether an iteration may train less than the config's counts."""
        return False

    @property
    def batch_key(self) -> str:
        """The key that sets the size of what is trained on at once."""
        episodes = self.config.collect.episodes_per_env
        return "env.max_episode_steps" if episodes else "collect.steps_per_env"

    def memory_notes(self, regime: Regime) -> Iterator[str]:
        """What `explain` says of the memory that the regime keeps between iterations."""
        yield from ()

    def memory_advice(self) -> str | None:
        """A way for this config to keep less memory and train the same, if there is one."""
        return None

    def memory_warnings(self, memory: Any, fetch: Callable[[Any], Any]) -> Iterator[str]:
        """What has gone wrong in a population's `memory`. `fetch` copies parts of it to NumPy."""
        yield from ()

    def fixed_epochs(self) -> int | None:
        """The epochs of an iteration, if they are the same in all of them."""
        return None

    def block_length(self, platform: str) -> int:
        """The iterations in a block of the training loop, on JAX envs."""
        return 1

    def samples_per_inlined_step(self) -> float:
        """Count a short iteration's samples, or give infinity if inlining it does not gain."""
        return math.inf
