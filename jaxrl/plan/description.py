"""What a run will do, as numbers, before it does it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxrl.config.agents import ACTOR_FROZEN
from jaxrl.config.guidance import LEVEL
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import to_data
from jaxrl.config.values import Schedule
from jaxrl.core import games
from jaxrl.core.spaces import EnvSpec
from jaxrl.envs.protocol import Env
from jaxrl.learn.planner import PlannedCounts
from jaxrl.learn.registry import planner_for
from jaxrl.plan import cluster, players
from jaxrl.plan.batches import MemberBatch, idle_keys_of
from jaxrl.plan.groups import configs_of, settings_of, time_limit
from jaxrl.plan.interface import images, interface_warnings
from jaxrl.plan.totals import totals
from jaxrl.plan.warm_start import WarmStart
from jaxrl.plan.warnings import warnings_for

Entry = Mapping[str, Any]  # one member's part of `summary.json`
Counting = Callable[[Config, Env | None], PlannedCounts]


def make_plan(
    batches: Sequence[MemberBatch],
    saved: Iterable[Entry] = (),
    starts: Sequence[WarmStart | None] = (),
) -> dict[str, Any]:
    """Describe a run.

    Args:
        batches: All of its members.
        saved: The summary of each member that resumes from a checkpoint.
        starts: What each batch takes from `init_from`.
    """
    counts = _counts(batches, {entry["member"]: entry for entry in saved})
    groups = [
        _describe(batch, counts) | {"init_from": start and start.layers}
        for batch, start in itertools.zip_longest(batches, starts)
    ]
    warnings = [
        text
        for batch in batches
        for c in configs_of(batch.group.members)
        for text in (*interface_warnings(c, batch.group.env), *warnings_for(c, counts(c, None)))
    ]
    warnings = [text for batch in batches for text in batch.kernels.warnings] + warnings
    warnings += [text for batch in batches for text in batch.outline.warnings]
    warnings += [text for start in starts if start for text in start.warnings]
    distributed = batches[0].group.config.runtime.distributed
    unused = cluster.own_gpus().note if distributed and distributed.detect else None
    warnings = [*filter(None, [unused]), *idle_keys_of(batches), *warnings]
    return {
        "members": sum(len(batch.group.members) for batch in batches),
        "compiles": len({id(batch.program) for batch in batches}),
        "devices": max(batch.program.population.mesh.size for batch in batches),
        "device_kind": jax.devices()[0].device_kind,
        "memory_bytes": max(batch.estimate.stated for batch in batches),
        "groups": groups,
        "warnings": list(dict.fromkeys(warnings)),
    }


def _counts(batches: Sequence[MemberBatch], saved: Mapping[int, Entry]) -> Counting:
    """Return `totals`, counted for each config from the one of its members that has most left."""
    entries = collections.defaultdict(list)
    for member in (member for batch in batches for member in batch.group.members):
        entry = saved.get(member.number, {})
        if entry.get("stopped_by") != "diverged":
            entries[id(member.config)].append(entry)

    def counts(config: Config, env: Env | None) -> PlannedCounts:
        entry = min(entries[id(config)] or [{}], key=lambda each: each.get("iterations", 0))
        done = PlannedCounts(**{name: entry[name] for name in entry.keys() & PlannedCounts._fields})
        return totals(config, env, done if done.iterations else None)

    return counts


def _describe(batch: MemberBatch, counts: Counting) -> dict[str, Any]:
    group, config, spec = batch.group, batch.group.config, batch.group.env.spec
    outline = batch.outline
    swept = {id(member.config): member.settings for member in group.members}
    return {
        "members": [member.number for member in group.members],
        "agent": to_data(config.agent.name),
        "agent_class": config.agent.definition.__name__,
        "regime": config.agent.regime,
        "env": to_data(config.env.id),
        "observation": str(jax.tree.map(str, spec.observation)).replace("'", ""),
        "action": str(spec.action),
        "action_rescaled": getattr(spec.action, "rescaled", False),
        "images": images(config, group.env),
        "time_limit": time_limit(config, group.env),
        "notes": [*group.env.notes, *outline.notes],
        "players": players.describe(config, group.env),
        "iteration": _iteration(config, spec),
        "settings": [
            _point(each, swept[id(each)], batch, counts) for each in configs_of(group.members)
        ],
        "pbt": to_data(config.pbt),
        "teacher": to_data(config.teacher),
        "demonstrations": _demonstrations(batch),
        "curriculum": to_data(config.curriculum),
        "critic_warmup_env_steps": config.agent.critic_warmup_env_steps,
        "baselines": list(batch.baselines),
        "updates": outline.updates,
        "untrained": outline.untrained,
        "layers": outline.layout.layers,
        "activation": config.network.activation,
        "parameters": outline.layout.weights.flat.size,
        "memory_bytes": batch.estimate.stated,
        "member_bytes": batch.estimate.member_bytes,
        "kernels": batch.kernels.to_json(),
    }


def _demonstrations(batch: MemberBatch) -> dict[str, Any] | None:
    data = batch.guidance.demonstrations
    return data and to_data(batch.group.config.demonstrations) | {"steps": len(data.age)}


def _point(
    config: Config, swept: dict[str, Any], batch: MemberBatch, counts: Counting
) -> dict[str, Any]:
    settings = settings_of(config, batch.group.env).items()
    searched = config.pbt.space if config.pbt else {}
    return {
        "swept": swept,
        "stop": {key: value for key, value in config.stop if value is not None},
        "epochs": to_data(config.settings.get("epochs")),
        "schedules": {
            k: str(v)
            for k, v in settings
            if isinstance(v, Schedule)
            and f"agent.{k}" not in searched
            and k not in (LEVEL, ACTOR_FROZEN)
        },
        "totals": counts(config, batch.group.env)._asdict(),
    }


def _iteration(config: Config, spec: EnvSpec) -> dict[str, Any]:
    sizes = {"env_steps": config.steps_per_iteration, "sequence_length": config.window_length}
    teams = games.teams(spec) if spec.game else []
    each = {team.name: planner_for(config, team).iteration() for team in teams}
    first = next(iter(each.values()), None) or planner_for(config).iteration()
    return {
        **to_data(config.collect),
        **sizes,
        **first,
        **({"teams": each} if len(each) > 1 else {}),
    }
