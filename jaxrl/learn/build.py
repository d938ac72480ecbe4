"""A config's agent: its networks, and the regime that trains them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from pydantic import ValidationError

from jaxrl.config.players import WORLD_STATE
from jaxrl.config.regimes import RANDOM_ACTIONS
from jaxrl.config.schema import Config
from jaxrl.config.sections import NetworkConfig
from jaxrl.config.values import suggestion
from jaxrl.core import games
from jaxrl.core.calling import blame
from jaxrl.core.spaces import ACTION_MASK, Composite, EnvSpec, box_size
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor, counts_apart
from jaxrl.learn.agent import Agent, Network, StaticKeys
from jaxrl.learn.contract import calling, checked_networks, refuse
from jaxrl.learn.imitation import with_imitation
from jaxrl.learn.parts import with_frozen_actor
from jaxrl.learn.planner import Backend
from jaxrl.learn.regime import Regime
from jaxrl.learn.registry import planner_for
from jaxrl.learn.rehearsal import make_gradient_step
from jaxrl.learn.teams.lineup import Lineup
from jaxrl.learn.teams.regime import TeamRegimes
from jaxrl.networks.cores import TimeLoops
from jaxrl.networks.lookup import with_custom_modules
from jaxrl.networks.network import Model


def make_players(config: Config, spec: EnvSpec, loops: TimeLoops | None = None) -> Actor | Lineup:
    """Build the actor, or for a game those of all its teams. This needs no env, only its spaces."""
    if spec.game is None:
        return make_actor(config, spec, loops)
    teams, actors = games.teams(spec), []
    for team in teams:
        try:
            actors.append(make_actor(for_team(config, team), team.spec, team_size=team.size))
        except ConfigError as error:
            if len(teams) == 1:
                raise
            raise ConfigError(f"{error} That is for the team {team.name}.") from error.__cause__
    return Lineup(spec, tuple(teams), tuple(actors))


def for_team(config: Config, team: games.Team) -> Config:
    """Return the config with a team's inputs: the global state only where it is named, and the
    player's number everywhere.
    """
    seen = team.spec.observation if isinstance(team.spec.observation, dict) else {}
    own = [name for name in seen if name not in (WORLD_STATE, ACTION_MASK, games.IDENTITY)]
    inputs: dict[str, Any] = {}
    for key in ("actor_inputs", "critic_inputs"):
        names = getattr(config.network, key)
        if names == (games.OBSERVATION,) and not seen:
            names = None
        elif key == "actor_inputs" and names is None and team.game.world_state:
            names = own
        inputs[key] = names and tuple(sorted({*names, *[games.IDENTITY] * team.is_identified}))
    return config.model_copy(update={"network": config.network.model_copy(update=inputs)})


def make_actor(
    config: Config, spec: EnvSpec, loops: TimeLoops | None = None, team_size: int = 1
) -> Actor:
    """Build the agent with its networks, for one player or for each of a team."""
    agent = _agent(config, spec)
    agent.team_size = team_size
    models = {
        name: _model(agent, config.network, network, loops or TimeLoops(), spec.frame_stack)
        for name, network in checked_networks(agent).items()
    }
    actor = Actor(spec, config.agent, agent, models, counts_apart(config, spec))
    features = jax.eval_shape(lambda: actor.encoded(spec.zeros(), {}))
    _check_roles(config, models.values(), features)
    actor = dataclasses.replace(
        actor, models={name: with_custom_modules(model, features) for name, model in models.items()}
    )
    with calling(agent, "networks(), or building what it returned,"):
        _ = actor.shapes
    return actor


def make_regime(
    config: Config, actor: Actor | Lineup, backend: Backend, team: games.Team | None = None
) -> Regime:
    """Build the regime that trains the actor."""
    if isinstance(actor, Lineup):
        pairs = zip(actor.actors, actor.teams, strict=True)
        return TeamRegimes(actor, tuple(make_regime(config, a, backend, t) for a, t in pairs))
    step, diagnostics = make_gradient_step(config, actor)
    step = dataclasses.replace(step, kernel=backend.stages.gradient)
    step = with_imitation(config, with_frozen_actor(config, step))
    return planner_for(config, team).build(step, backend, diagnostics)


def _agent(config: Config, spec: EnvSpec) -> Agent:
    definition, is_box = config.agent.definition, box_size(spec.action) > 0
    name, kind = config.agent.label, config.agent.actions
    if kind not in ("any", "discrete", "choice", "bounded", "squashed"):
        raise ConfigError(
            f'agent.name: {name}.actions is {kind!r}. Set it to "any", "discrete", "choice" (one '
            'discrete element), "bounded" or "squashed". The last two are for a finite Box.'
        )
    if isinstance(spec.action, Composite):
        if not definition.composite_actions:
            raise ConfigError.at(
                "agent.name",
                f"{name} takes no Dict or Tuple actions, and the env's are "
                f"{spec.action}. Use ppo, or make them one space with a wrapper in env.wrappers.",
            )
        if RANDOM_ACTIONS in config.settings:
            raise ConfigError.at(
                "agent.random_warmup", "this takes no Dict or Tuple actions. Turn it off."
            )
    if kind != "any" and is_box == (kind in ("discrete", "choice")):
        wanted, others = ("discrete", "sac or td3") if is_box else ("continuous", "dqn or pqn")
        fix = "Turn it off" if kind == "squashed" else f"Use ppo, {others}"
        raise ConfigError(
            f"{config.agent.action_rule} needs {wanted} actions, and the env's are {spec.action}. "
            f"{fix}."
        )
    if kind == "choice" and len(getattr(spec.action, "sizes", ())) != 1:
        raise ConfigError.at(
            "agent.name",
            f"{name} makes a single choice, and the env's actions are {spec.action}. "
            "Use ppo, or make them one Discrete with a wrapper in env.wrappers.",
        )
    if is_box and RANDOM_ACTIONS in config.settings and kind != "bounded":
        raise ConfigError.at(
            "agent.random_warmup",
            f"{name} does not act from -1 to 1, so its actions have no "
            'uniform distribution. Turn this off, or set its actions to "bounded".',
        )
    with blame("agent.name", f"the call {name}(config, observation_space, action_space)"):
        return definition(StaticKeys(config.agent), spec.observation, spec.action)


def _check_roles(config: Config, models: Collection[Model], features: Any) -> None:
    """Refuse inputs that the observation lacks, and a critic's keys where there is no critic."""
    for model, key in itertools.product(models, ("actor_inputs", "critic_inputs")):
        names = getattr(model.config, key) or ()
        if names and not isinstance(features, dict):
            raise ConfigError.at(
                f"network.{key}",
                "this chooses entries of a Dict observation, and the env's is not one. Remove it, "
                "or in a game name world_state, the global state.",
            )
        for name in names:
            if name not in features:
                hint = suggestion(name, features) or f" It has {', '.join(features)}."
                raise ConfigError.at(
                    f"network.{key}", f"the observation has no entry {name}.{hint}"
                )
    if not any(model.critic or "critic" in model.separable for model in models):
        for key in ("critic_hidden", "critic_inputs"):
            if getattr(config.network, key) is not None:
                raise ConfigError.at(
                    f"network.{key}", f"{config.agent.label} has no critic. Remove it."
                )


def _model(
    agent: Agent, section: NetworkConfig, network: Network, loops: TimeLoops, stack: int
) -> Model:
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
    inputs, gains, towers = int(network.inputs), network.gains, network.towers
    return Model(
        section,
        heads,
        inputs,
        vectors,
        gains,
        towers,
        loops,
        critic=network.critic,
        frame_stack=stack,
    )
