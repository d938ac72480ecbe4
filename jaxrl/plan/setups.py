"""Building a group's training setup from its config. Only a start that traces needs this."""

from __future__ import annotations

import math
from typing import Any

from jaxrl.config.players import PAST_SHARE
from jaxrl.config.schema import Config
from jaxrl.core.reductions import Shards
from jaxrl.engine.collector import Collector
from jaxrl.engine.jax_collector import JaxCollector
from jaxrl.engine.python.collector import PythonCollector
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.streams import Streams
from jaxrl.engine.teaching import Taught
from jaxrl.envs.protocol import JaxEnv
from jaxrl.learn.actor import Actor
from jaxrl.learn.imitation import ACTS, PRETRAIN_STEPS, Pretraining
from jaxrl.learn.planner import Backend
from jaxrl.learn.registry import planner_for
from jaxrl.learn.stages import Stages
from jaxrl.learn.teams.lineup import Lineup
from jaxrl.learn.teams.versus import Earlier, Versus
from jaxrl.learn.transfer import observed
from jaxrl.plan.groups import CompileGroup
from jaxrl.plan.guidance import Guidance


def make_setup(
    group: CompileGroup,
    platform: str,
    stages: Stages | None = None,
    guidance: Guidance | None = None,
) -> TrainingSetup:
    """Build the collector and the regime. `stages` holds any kernels that replace parts of them."""
    from jaxrl.learn.build import (  # these import Flax and optax
        make_actor,
        make_players,
        make_regime,
    )

    config, structure, env = group.config, group.structure, group.env
    guidance = guidance or Guidance()
    planner, on_accelerator = planner_for(config), platform != "cpu"
    samples = (
        math.inf
        if stages or guidance.teacher or guidance.demonstrations or env.spec.game
        else planner.samples_per_inlined_step()
    )
    stages = stages or Stages()
    actor, shards = make_players(config, env.spec, stages.core), Shards(config.runtime.env_shards)
    backend = Backend(
        platform,
        structure.fixed_epochs,
        stages,
        time_limit=structure.time_limit,
        skips_steps=env.skips_steps,
        spills=structure.spills,
    )
    shared: dict[str, Any] = {
        "env": env,
        "actor": actor,
        "num_envs": config.collect.num_envs // shards.count,
        "steps": structure.steps,
        "episodes_per_env": config.collect.episodes_per_env,
        "info_keys": tuple(dict.fromkeys((*config.env.log_info, *env.metrics))),
        "shards": shards,
        "hold_noise": getattr(config.agent, "hold_noise_steps", 1),
    }
    if guidance.teacher:
        shared["taught"] = Taught(env, actor, guidance.teacher.controller, ACTS in config.settings)
    self_play = config.self_play if PAST_SHARE in config.settings else None
    if isinstance(actor, Lineup):
        shared["streams"] = Streams(actor, config.agent.learns_from_teams)
        if self_play:
            earlier = Earlier(actor.spec, actor.teams, actor.actors, shared["num_envs"])
            shared["versus"] = Versus(env.spec, shared.get("taught", actor), earlier, None)
    pretraining = None
    if PRETRAIN_STEPS in config.settings:  # its minibatches have other shapes than a kernel's check
        plain = actor if isinstance(actor, Actor) and not stages.core else None
        pretraining = _pretraining(config, plain or make_actor(config, env.spec), guidance)
    length = planner.block_length(platform) if isinstance(env, JaxEnv) else 1
    while any(x.every_iterations % length for x in (config.curriculum, self_play) if x):
        length -= 1  # a block ends at each check, and at each new version
    collector: Collector = PythonCollector(**shared)
    if isinstance(env, JaxEnv):
        collector = JaxCollector(**shared, unroll=4 if on_accelerator else 1, kernel=stages.rollout)
    return TrainingSetup(
        collector,
        make_regime(config, actor, backend),
        stages,
        group.setting_names,
        block_length=length,
        on_accelerator=on_accelerator,
        watch_return=structure.watch_return,
        pbt=config.pbt,
        num_seeds=config.num_seeds,
        gradient_work=samples * actor.weight_shapes.flat.size,
        curriculum=config.curriculum,
        pretraining=pretraining,
        self_play=self_play,
    )


def _pretraining(config: Config, actor: Actor, guidance: Guidance) -> Pretraining:
    assert config.demonstrations is not None
    length = 1 if config.network.core == "none" else config.agent.sequence_length
    windows = max(1, config.demonstrations.pretrain_batch_size // length)
    lacking = [
        str(i)
        for i, name in enumerate(observed(actor.spec))
        if f"obs.{name}" in guidance.unrecorded
    ]
    return Pretraining(
        actor, (length, windows), tuple({*lacking} & {*actor.weight_shapes.observations})
    )
