"""A config's network and agent."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import numpy as np
import optax

from jaxrl.agents import dqn, ppo, pqn
from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Descent, Gradient, autodiff
from jaxrl.agents.epochs import Epochs
from jaxrl.agents.values import Valuation
from jaxrl.config.agents import DQNConfig, OnPolicyConfig, PPOConfig, PQNConfig
from jaxrl.config.names import resolve, user_traceback
from jaxrl.config.objects import usable
from jaxrl.config.schema import Config, window
from jaxrl.config.values import suggestion
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.core.types import Agent
from jaxrl.envs.construct import FAILURES, blame, own_copy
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


def _own_torso(config: Config) -> Callable[..., nn.Module] | None:
    if config.network.torso in ("mlp", "cnn"):
        return None
    target = resolve(config.network.torso, "network.torso")
    kwargs = usable(config.network.kwargs, "network.kwargs")
    frozen: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in own_copy(kwargs).items()
    }
    fields = [name for name in getattr(target, "__dataclass_fields__", kwargs) if name != "parent"]
    for key in kwargs.keys() - fields:
        hint = suggestion(key, fields) or f" It has {', '.join(fields)}."
        raise ConfigError(f"network.kwargs.{key}: the module has no such field.{hint}")
    with blame("network.torso", "building the module"):
        try:
            module = target.clone(**frozen) if isinstance(target, nn.Module) else target(**frozen)
        except TypeError as error:
            raise ConfigError(
                f"network.kwargs: network.torso cannot be called with these: {error}."
            ) from None
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"network.torso: expected a flax.linen.Module, got {type(module).__name__}."
        )
    return functools.partial(_adopt, module)


def _adopt(module: nn.Module, parent: nn.Module) -> nn.Module:
    return module.clone(parent=parent, name="torso", _deep_clone=True)


def make_actor(config: Config, spec: EnvSpec, loops: TimeLoops | None = None) -> NetworkActor:
    """This needs no env, only its spaces."""
    rule, torso = _rule(config, spec), _own_torso(config)
    log_std = (
        config.agent.initial_log_std
        if isinstance(config.agent, PPOConfig) and isinstance(rule, Gaussian)
        else None
    )
    orthogonal = isinstance(config.agent, OnPolicyConfig)
    network = Network(config.network, rule.heads, orthogonal, log_std, torso, loops or TimeLoops())
    actor = NetworkActor(spec, config.agent, network, rule)
    if torso is not None:
        _check_own_torso(actor)
    return actor


def _check_own_torso(actor: NetworkActor) -> None:
    def run() -> Any:
        variables = actor.init_variables(jax.random.key(0))
        features = actor.encoded(actor.spec.zeros(1, 7), {})
        inputs = (features, np.ones((1, 7), bool), np.zeros((7, actor.carry_size), np.float32))
        actor.network.apply(variables, *inputs, mutable=True)
        return variables

    try:
        others = sorted(set(jax.eval_shape(run)) - {"params"})
    except ConfigError:
        raise
    except flax.errors.InvalidRngError:
        raise ConfigError(
            "network.torso: the module draws random numbers. Remove its dropout."
        ) from None
    except FAILURES as error:
        message = "network.torso: the module failed on a batch of observations [B, ...]:"
        raise ConfigError(f"{message}\n{user_traceback(error)}") from error
    if others:
        raise ConfigError(
            f"network.torso: the module keeps {others[0]}, but only params are trained. "
            "Use LayerNorm in place of BatchNorm."
        )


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
