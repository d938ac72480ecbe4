"""A config's network and agent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxrl.agents import dqn, ppo, pqn
from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Descent, Gradient, autodiff
from jaxrl.agents.epochs import Epochs
from jaxrl.agents.values import Valuation
from jaxrl.build.modules import with_custom_modules
from jaxrl.config.agents import DQNConfig, OnPolicyConfig, PPOConfig, PQNConfig
from jaxrl.config.schema import Config, window
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.core.types import Agent
from jaxrl.errors import ConfigError
from jaxrl.networks.cores import TimeLoops
from jaxrl.networks.network import Network
from jaxrl.ops.distributions import Categorical, EpsilonGreedy, Gaussian, Rule
from jaxrl.ops.minibatches import Split

MAX_JOINT_ACTIONS = 100_000


def _rule(config: Config, spec: EnvSpec) -> Rule:
    action, agent = spec.action, config.agent
    if isinstance(agent, PPOConfig):
        return Gaussian(action.size) if isinstance(action, Box) else Categorical(action.sizes)
    if isinstance(action, Box):
        raise ConfigError(
            f"agent.name: {agent.name} needs discrete actions, and the env's are {action}. Use ppo."
        )
    if math.prod(action.sizes) > MAX_JOINT_ACTIONS:
        raise ConfigError(
            f"agent.name: {agent.name} needs a Q-value for each of the {math.prod(action.sizes):,} "
            f"combinations of {action}, and the limit is {MAX_JOINT_ACTIONS:,}. Use ppo."
        )
    return EpsilonGreedy(action.sizes, isinstance(agent, DQNConfig) and agent.dueling)


def make_actor(config: Config, spec: EnvSpec, loops: TimeLoops | None = None) -> NetworkActor:
    """This needs no env, only its spaces."""
    rule = _rule(config, spec)
    log_std = (
        config.agent.initial_log_std
        if isinstance(config.agent, PPOConfig) and isinstance(rule, Gaussian)
        else None
    )
    orthogonal = isinstance(config.agent, OnPolicyConfig)
    network = Network(config.network, rule.heads, orthogonal, log_std, loops or TimeLoops())
    actor = NetworkActor(spec, config.agent, network, rule)
    features = jax.eval_shape(lambda: actor.encoded(spec.zeros(), {}))
    return dataclasses.replace(actor, network=with_custom_modules(network, features))


def make_split(config: Config) -> Split:
    agent, length = config.agent, window(config)
    assert isinstance(agent, OnPolicyConfig)
    size = (
        agent.minibatch_size and max(1, agent.minibatch_size // length) // config.runtime.env_shards
    )
    return Split(length, size, agent.num_minibatches, agent.shuffle)


def make_agent(
    config: Config,
    actor: NetworkActor,
    fixed_epochs: int | None,
    platform: str,
    gradient: Gradient = autodiff,
    make_epochs: Callable[..., Epochs] = Epochs,
    valuation: Valuation = Valuation(),  # noqa: B008 (immutable)
) -> Agent:
    """Kernels may replace the last three."""
    agent, rule = config.agent, actor.rule

    def descent(scale: Any, terms: tuple[str, ...]) -> Descent:
        return Descent(
            actor, scale(eps=agent.adam_epsilon), terms, Shards(config.runtime.env_shards), gradient
        )

    def epochs(descent: Descent) -> Epochs:
        return make_epochs(
            descent, make_split(config), fixed_epochs, config.steps_per_iteration is None
        )

    if not isinstance(rule, EpsilonGreedy):
        assert isinstance(agent, PPOConfig)
        return ppo.PPO(
            agent, actor, rule, epochs(descent(optax.scale_by_adam, ppo.TERMS)), valuation
        )
    if isinstance(agent, PQNConfig):
        return pqn.PQN(
            agent, actor, rule, epochs(descent(optax.scale_by_radam, pqn.TERMS)), valuation
        )
    assert isinstance(agent, DQNConfig)
    return dqn.DQN(
        agent,
        actor,
        rule,
        descent(optax.scale_by_adam, dqn.TERMS),
        window(config),
        platform == "cpu",
    )
