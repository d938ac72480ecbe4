"""A config's agent: its networks, and the regime that trains them."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from pydantic import ValidationError

from jaxrl.build.contract import calling, checked_networks, refuse
from jaxrl.build.modules import with_custom_modules
from jaxrl.build.regimes import planner_for
from jaxrl.build.regimes.planner import Backend
from jaxrl.build.updates import make_gradient_step
from jaxrl.config.schema import Config
from jaxrl.config.sections import NetworkConfig
from jaxrl.config.values import suggestion
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.core.types import Regime
from jaxrl.envs.construct import blame
from jaxrl.errors import ConfigError
from jaxrl.learning.actor import NetworkActor
from jaxrl.learning.agent import Agent, Network, StaticKeys
from jaxrl.networks.cores import TimeLoops
from jaxrl.networks.network import Model


def make_actor(config: Config, spec: EnvSpec, loops: TimeLoops | None = None) -> NetworkActor:
    """The agent with its networks. This needs no env, only its spaces."""
    agent = _agent(config, spec)
    models = {
        name: _model(agent, config.network, network, loops or TimeLoops())
        for name, network in checked_networks(agent).items()
    }
    actor = NetworkActor(spec, config.agent, agent, models)
    features = jax.eval_shape(lambda: actor.encoded(spec.zeros(), {}))
    actor = dataclasses.replace(
        actor, models={name: with_custom_modules(model, features) for name, model in models.items()}
    )
    with calling(agent, "networks(), or building what it returned,"):
        _ = actor.shapes
    return actor


def make_regime(
    config: Config, actor: NetworkActor, backend: Backend, kernel: Any = None
) -> Regime:
    """What trains the actor. `kernel` is a `GradientKernel` in place of autodiff."""
    step, diagnostics = make_gradient_step(config, actor)
    return planner_for(config).build(dataclasses.replace(step, kernel=kernel), backend, diagnostics)


def _agent(config: Config, spec: EnvSpec) -> Agent:
    definition, is_box = config.agent.definition, isinstance(spec.action, Box)
    name = config.agent.label
    if definition.actions not in ("any", "discrete", "bounded"):
        raise ConfigError(
            f'agent.name: {name}.actions is {definition.actions!r}. Set it to "any", "discrete" '
            'or "bounded", which is a Box with finite bounds.'
        )
    if definition.actions == ("discrete" if is_box else "bounded"):
        kind = "discrete" if is_box else "continuous"
        raise ConfigError(
            f"agent.name: {name} needs {kind} actions, and the env's are {spec.action}. Use ppo."
        )
    with blame("agent.name", f"the call {name}(config, observation_space, action_space)"):
        return definition(StaticKeys(config.agent), spec.observation, spec.action)


def _model(agent: Agent, section: NetworkConfig, network: Network, loops: TimeLoops) -> Model:
    if network.config:
        # Arguments go with their module.
        dropped = {"kwargs": "torso", "core_kwargs": "core"}
        kept = {name: x for name, x in section if dropped.get(name) not in network.config}
        try:
            section = NetworkConfig.model_validate({**kept, **network.config})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem.get("ctx", {}).get("error", None) or (
                f"the network section has no such key.{suggestion(str(problem['loc'][0]), kept)}"
            )
            refuse(agent, f"networks: config {'.'.join(map(str, problem['loc']))}: {cause}")
    heads = {name: int(size) for name, size in network.heads.items()}
    vectors = {name: tuple(np.asarray(x, float).tolist()) for name, x in network.vectors.items()}
    return Model(section, heads, int(network.inputs), vectors, network.gains, network.towers, loops)
