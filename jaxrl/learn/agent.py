"""What an agent defines. This file imports no JAX, so that reading a config stays quick.

Axis letters: `T` time, `N` envs, `L` the length of a window (1 without a core), `B` windows in a
minibatch, `A` the elements of an action, `K` the size of a head.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from jaxrl.config.agents import AgentConfig
from jaxrl.config.regimes import EpochConfig, ReplayConfig
from jaxrl.config.values import suggestion
from jaxrl.errors import ConfigError

if TYPE_CHECKING:
    from jax import Array

    from jaxrl.core.types import Outputs, Settings
    from jaxrl.learn.batch import Batch, Networks

Terms = dict[str, "Array"]  # the values that a loss logs


@dataclasses.dataclass(frozen=True)
class Network:
    """One of an agent's networks. The config's `network` section builds all but its heads.

    Args:
        heads: The size of each output, by name. A call returns each as `[..., size]`.
        inputs: How many numbers it takes beside the observation, such as a critic's action. They
            join the torso's output before the hidden layers, or with a core after the core. Without
            a core, a torso whose call has an argument `action` gets them instead.
        vectors: Learned numbers that do not depend on the observation, such as a log standard
            deviation, each with its first values. A call returns them beside the heads.
        gains: If given, the layers start orthogonal, and each head has its gain here, or 1.
            Otherwise they start uniform, as in PyTorch.
        towers: The heads of each part that `network.shared: false` gives layers of its own.
        critic: Whether it takes `network.critic_hidden` and `network.critic_inputs`, as a tower
            named "critic" does. All others take `network.hidden` and `network.actor_inputs`.
        config: Keys of the `network` section that are different for this network, such as
            `{"hidden": [512]}` or `{"torso": MyModule}`.
    """

    heads: Mapping[str, int]
    _: dataclasses.KW_ONLY
    inputs: int = 0
    vectors: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    gains: Mapping[str, float] | None = None
    towers: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    critic: bool = False
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Update:
    """One optimiser's share of a gradient step.

    Args:
        params: The name of the network that it trains, or several names. None is all of them.
        loss: A function `(networks, obs, sample, key, settings) -> (loss, {name: value})`. It may
            call any network on `obs`. The loss and each logged value are `[L, B]`, one for each
            sample, and jaxrl averages them over the valid ones. None is the agent's `loss`.
        optimizer: A function that takes `learning_rate` and returns an optax optimiser, such as
            `optax.adamw`. None is Adam. The config's `agent.optimizer` replaces either.
        learning_rate: The traced key that holds its learning rate.
        every: It runs on one gradient step in this many, starting with the first.
        name: What the column of its gradient's norm starts with, if there are several updates. By
            default it is the names of its networks.
    """

    params: str | Sequence[str] | None = None
    loss: Callable[..., tuple[Array, Terms]] | None = None
    optimizer: Callable[..., Any] | None = None
    _: dataclasses.KW_ONLY
    learning_rate: str = "learning_rate"
    every: int = 1
    name: str | None = None


class StaticKeys:
    """The static keys of the `agent` section, as attributes.

    Members of a population share one agent and differ in their traced keys, so those are refused.
    """

    def __init__(self, config: AgentConfig) -> None:
        traced = self._traced = config.settings
        vars(self).update({name: value for name, value in config if name not in traced})
        marks = config.traced().items()
        vars(self).update({name: float for name, mark in marks if mark.words and name in traced})

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_traced", ()):
            raise TypeError(
                f"agent.{name} is traced, so it can differ between members and change in a run. "
                f'Read it as settings["{name}"], or declare its Key with static=True.'
            )
        raise AttributeError(f"The agent has no key {name}.{suggestion(name, vars(self))}")


class Agent:
    """What agents of both regimes define. Derive from `EpochAgent` or `ReplayAgent`.

    An agent is written for one member, as pure JAX functions, and never sees an env.

    Attributes:
        keys: The agent's own config keys, by name: each a `Key`, or just its default.
        defaults: Defaults for other keys of `agent`, `network` and `collect`, by dotted key.
        actions: The actions that it can take: "any", "discrete" (a MultiDiscrete too), "choice"
            (only a single Discrete), "bounded" or "squashed"; or a static method that returns one
            of these for the `agent` section. The last two need a Box with finite bounds, onto which
            jaxrl maps -1 to 1. With "squashed", the agent's action is any number, and passes
            through tanh first.
        composite_actions: Whether it also takes a Dict or Tuple of action spaces, as `Hybrid`
            describes.
        warn_above: For a logged value, by its name: a limit, and the warning that the user gets
            when the value is above it.
        config: The static keys of the `agent` section, as attributes.
        observation_space: A `Box`, a `Discrete`, or dicts and tuples of them.
        action_space: A `Box`, whose `size` is `A`, or a `Discrete`, whose `sizes` gives the
            number of choices of each of the `A` elements. For a Dict or Tuple it has both `sizes`,
            of all its discrete elements, and `size`, the number of its continuous ones.
        team_size: The number of players who share the policy, which is 1 in most envs.
    """

    keys: ClassVar[Mapping[str, Any]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}
    actions: ClassVar[Any] = "any"
    composite_actions: ClassVar[bool] = False
    warn_above: ClassVar[Mapping[str, tuple[float, str]]] = {}
    team_size: int = 1

    def __init__(self, config: Any, observation_space: Any, action_space: Any) -> None:
        self.config = config
        self.observation_space = observation_space
        self.action_space = action_space

    def networks(self) -> Network | Mapping[str, Network]:
        """The agent's one network, or several by name. The first is the one that acts."""
        raise self._lacks("networks()")

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw the randomness that `act` needs, as one array `[*shape, K]`.

        jaxrl draws it ahead for a whole rollout. By default it is standard normal `[*shape, A]`
        for a Box, and for a Discrete one Gumbel draw for each choice. A Dict or Tuple has both,
        with the Gumbel draws first.

        Args:
            key: A random key.
            shape: The leading axes.
        """
        import jax

        sizes, size = getattr(self.action_space, "sizes", ()), getattr(self.action_space, "size", 0)
        if not sizes:
            return jax.random.normal(key, (*shape, size))
        if not size:
            return jax.random.gumbel(key, (*shape, sum(sizes)))
        one, other = jax.random.split(key)
        gumbel = jax.random.gumbel(one, (*shape, sum(sizes)))
        return jax.numpy.concatenate([gumbel, jax.random.normal(other, (*shape, size))], -1)

    def act(
        self, outputs: Outputs, mask: Array | None, noise: Array | None, settings: Settings
    ) -> Array:
        """Choose an action `[..., A]`: floats for a Box, and choices from 0 for a Discrete.

        The arguments may have any leading axes, or none, so index from the end.

        Args:
            outputs: The acting network's heads, each `[..., K]`.
            mask: Which choices are allowed, `[..., sum(sizes)]`, or None if the env has no mask.
            noise: From `noise`, or None when the greedy action is wanted.
            settings: The traced keys, as float32 scalars.
        """
        raise self._lacks("act(outputs, mask, noise, settings)")

    def value(self, outputs: Outputs, mask: Array | None) -> Array:
        """The value of a state, `[...]`, for `policy.value` and `Networks.values`.

        By default it is the acting network's head "value".

        Args:
            outputs: The acting network's heads, each `[..., K]`.
            mask: As for `act`.
        """
        if "value" not in outputs:
            raise ConfigError(
                f"{type(self).__name__} has no value of a state, since the network that acts does "
                'not estimate one. To give an agent of your own one, add a head "value" or a '
                "method value(outputs, mask)."
            )
        return outputs["value"][..., 0]

    def preferences(self, outputs: Outputs) -> Outputs:
        """How much the policy favours each choice, for imitating a teacher or demonstrations.

        Return either logits `[..., sum(sizes)]` as "policy", or a value for each combination of
        choices `[..., prod(sizes)]` as "q". By default the heads of those names are taken. For a
        Box, jaxrl trains the greedy action of `act`, and does not call this.

        Args:
            outputs: The acting network's heads, each `[..., K]`.
        """
        return outputs

    def loss(self, outputs: Outputs, sample: Any, settings: Settings) -> tuple[Array, Terms]:
        """The loss of each sample, `[...]`, and a dict of values to log, each `[...]`.

        This is the simple kind of loss, which sees only the acting network's outputs, and is the
        kind that GPU kernels can take. The arguments may have any leading axes, or none.

        Args:
            outputs: The acting network's heads, each `[..., K]`.
            sample: What `targets` returned, for these samples.
            settings: The traced keys, as float32 scalars.
        """
        raise self._lacks("loss(outputs, sample, settings), or updates()")

    def first_state(self) -> Mapping[str, Any]:
        """Name running state of the agent's own, with its first values. By default there is none.

        `targets` reads and changes it as `networks.state`. Its arrays are float32, and are
        checkpointed like the weights.
        """
        return {}

    def updates(self) -> Sequence[Update]:
        """What one gradient step does, in order. By default, one Adam step on `loss`.

        Each update sees the weights as the one before it left them.
        """
        return [Update()]

    def _lacks(self, method: str) -> ConfigError:
        return ConfigError.at("agent.name", f"{type(self).__name__} needs a method {method}.")


class EpochAgent(Agent):
    """An on-policy agent: it trains for some epochs of minibatches on each rollout, like PPO.

    It gets the keys `epochs`, `num_minibatches`, `minibatch_size`, `shuffle` and
    `normalize_rewards`.

    Attributes:
        early_stop: A traced key and a logged value, like `("target_kl", "approx_kl")`. An
            iteration's epochs end after the first in which the value's mean is above the key.
        steer_rate: A traced key and a logged value, like `("adaptive_kl", "approx_kl")`. If the
            key is a number, the learning rate falls after a minibatch whose value is over twice
            that, and rises after one whose value is under half of it.
        observe_first: Whether a rollout joins the observation statistics before it is learnt from.
            By default it joins after, so that the epochs see the inputs that the policy acted on.
    """

    _section: ClassVar = EpochConfig
    early_stop: ClassVar[tuple[str, str] | None] = None
    steer_rate: ClassVar[tuple[str, str] | None] = None
    observe_first: ClassVar[bool] = False

    @staticmethod
    def learns_from_teams(config: Any) -> bool:
        """Whether the losses need all of a team's players at each step, as a summed value does.

        They then stand side by side along the last leading axis, `team_size` at a time. One who
        does not act is not valid, and those who do share the team's mean reward equally.

        Args:
            config: The `agent` section.
        """
        return False

    def targets(
        self, networks: Networks, batch: Batch, key: Array, settings: Settings
    ) -> dict[str, Any]:
        """Make what the losses need from a whole rollout: a dict of arrays `[T, N, ...]`.

        It is called once an iteration. jaxrl cuts the result into minibatches.

        Args:
            networks: The networks, with the weights that collected the rollout.
            batch: The rollout, `[T, N]`.
            key: A random key.
            settings: The traced keys, as float32 scalars.
        """
        raise self._lacks("targets(networks, batch, key, settings)")

    def standardized(self) -> Sequence[str]:
        """The entries of `targets` that get mean 0 and deviation 1 within each minibatch."""
        return ()

    def diagnostics(self, batch: Batch, sample: Any) -> Terms:
        """Scalars to log once an iteration, by name. One that is NaN is left out of the mean.

        Args:
            batch: The rollout, `[T, N]`.
            sample: What `targets` returned for it.
        """
        return {}


class ReplayAgent(Agent):
    """An off-policy agent: it trains on draws from a replay buffer, like DQN.

    It gets the keys `replay_capacity`, `batch_size`, `warmup_env_steps`, `random_warmup`,
    `env_steps_per_update`, `target_every_env_steps`, `target_tau`, `n_step`, `burn_in`,
    `prioritized`, `priority_alpha`, `priority_beta`, `normalize_rewards` and `hold_noise_steps`.
    With `prioritized`, jaxrl applies the importance weights, and takes the priorities from a logged
    value `td_error`.

    Attributes:
        target_networks: Whether jaxrl keeps a target copy of every network.
    """

    _section: ClassVar = ReplayConfig
    target_networks: ClassVar[bool] = True

    def targets(
        self,
        networks: Networks,
        target_networks: Networks,
        batch: Batch,
        key: Array,
        settings: Settings,
    ) -> dict[str, Any]:
        """Make what the losses need from one draw: a dict of arrays `[L, B, ...]`.

        It is called before each gradient step, and no gradient flows through it.

        Args:
            networks: The networks as they are now.
            target_networks: Their target copies, or None if the agent does without.
            batch: The draw, `[L, B]`. Its rewards, discounts and successors are those of `n_step`.
            key: A random key.
            settings: The traced keys, as float32 scalars.
        """
        raise self._lacks("targets(networks, target_networks, batch, key, settings)")
