"""The contract between learning and the code that collects experience for it.

Axis letters: `P` members, `T` time, `N` envs, `L` sequence length, `B` sequences in a minibatch,
`A` action elements, `C` the carry's size (0 without a core), `W` weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxrl.core.spaces import EnvSpec

Settings = dict[str, Array]  # this iteration's traced numbers, as float32 scalars
Outputs = dict[str, Array]  # a network's heads, each [..., K]
# (obs, first, carry) to the outputs and the next carry. `first` has the leading axes of all.
Forward = Callable[[Any, Array, Array], tuple[Outputs, Array]]


class Moments(NamedTuple):
    samples: Array  # []
    mean: Array
    variance: Array


class Weights(NamedTuple):
    """All that a policy needs."""

    flat: Array  # [W] the parameters of all the agent's networks
    observations: dict[str, Moments]  # by observation leaf; empty unless normalised
    returns: Moments | None  # of the discounted return, if rewards are normalised


class Learner(NamedTuple):
    weights: Weights
    optimizer: Any
    extra: Any = None  # what else the agent keeps, such as a target network


class Rollout(NamedTuple):
    """One iteration's experience, `[T, N, ...]`. Each env's valid steps come first."""

    obs: Any  # raw
    first: Array  # bool: `obs` starts an episode
    carry: Array  # [T, N, C] before the step, and before the reset that `first` causes
    action: Array  # [T, N, A] as the agent chose it: from 0, or not yet clipped
    reward: Array  # raw
    terminated: Array
    truncated: Array
    next_obs: Any  # the true successor
    valid: Array

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class Minibatch(NamedTuple):
    """What reaches the network in one gradient step, `[L, B, ...]`."""

    obs: Any
    """The raw observations."""
    first: Array
    """True at the first step of an episode."""
    carry: Array
    """The recurrent state at the start of each window, `[B, C]`."""
    valid: Array
    """False for padding."""
    env_index: Array
    """Which of the member's envs took the step."""
    time_index: Array
    """The step within this iteration's rollout. It is negative in an earlier iteration."""


class Report(NamedTuple):
    """What one call of `learn` did."""

    gradient_steps: Array
    samples_trained: Array
    target_updates: Array
    metrics: dict[str, Array]  # [total, count] for each of the agent's `metrics`
    minibatches: Minibatch | None  # [epochs, minibatches, L, B, ...], if they were recorded


class Actor(Protocol):
    """A network and the rule that turns its outputs into actions."""

    @property
    def spec(self) -> EnvSpec: ...

    @property
    def carry_size(self) -> int: ...

    @property
    def weight_shapes(self) -> Weights:
        """The shapes and dtypes of the weights."""

    def init(self, key: Array) -> Weights:
        """Random weights."""

    def features(self, weights: Weights, obs: Any) -> Any:
        """Observations as the network sees them."""

    def bind(self, weights: Weights) -> Forward:
        """The network as a function of independent steps, each from its own carry."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """The randomness that `choose` needs, `[*shape, ...]`, so that it can be drawn ahead."""

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        """The action `[..., A]`; the greedy one without noise."""


class Regime(Protocol):
    """An agent together with when and on what it learns, as pure functions for one member."""

    @property
    def actor(self) -> Actor: ...

    @property
    def metrics(self) -> tuple[str, ...]: ...

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        """A new learner, with random weights unless some are given."""

    def init_memory(self, rollout: Rollout) -> Any:
        """State that belongs to the envs, such as replay, for rollouts of these shapes.

        It is updated in place and never selected over, so invalid steps must leave it as it is.
        Each leaf has at least one axis, the first of which is split over env shards.
        """

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: Any,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
        share: Array | float = 1.0,
    ) -> tuple[Learner, Any, Report]:
        """Learn from the valid steps. `record` is how many epochs' minibatches to report.

        `share` is below 1 if a budget cut the rollout short, to that share of its steps. The
        weights must then move in proportion.
        """


class BlockRegime(Regime, Protocol):
    """A regime that can tell in advance when it will learn, so that iterations can run in blocks.

    Its `learn` is the four methods below, for a block of one.
    """

    def plan(
        self, keys: Array, learner: Learner, memory: Any, rollout: Rollout, steps: Array
    ) -> Any:
        """What falls due in each of the next `K` iterations, `[K, ...]`.

        They have these `keys` `[K]`, and rollouts of this shape with `steps` `[K]` valid steps.
        """

    def train(
        self,
        due: Any,
        active: Array,
        learner: Learner,
        memory: Any,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
    ) -> tuple[Learner, Any, Any, Minibatch | None]:
        """Do what is `due` in one iteration, and leave the clocks as they are.

        Returns the learner, the memory, sums whose `terms` are all finite if the losses were, and
        the minibatches. If it is not `active`, the rollout has no valid step and nothing is due.
        """

    def report(self, due: Any, sums: Any) -> Report:
        """What one call of `train` did."""

    def moved_on(
        self, learner: Learner, memory: Any, rollout: Rollout, steps: Array
    ) -> tuple[Learner, Any]:
        """Set the clocks forward by the valid `steps` of the iterations that were trained."""
