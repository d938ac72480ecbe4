"""Evaluating a run's saved policies, also on other env settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.special import stdtrit

from jaxrl.config.layers import ConfigLayer, flatten, merge
from jaxrl.config.loading import Overrides, override_layer
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member, layer_of, point_at
from jaxrl.engine.evaluation import Contestants
from jaxrl.envs.protocol import ENV_PARAM
from jaxrl.errors import ConfigError
from jaxrl.plan import runtime
from jaxrl.plan.batches import Builder
from jaxrl.plan.env_cache import check_spaces
from jaxrl.plan.groups import CompileGroup, make_groups
from jaxrl.plan.start import prepare
from jaxrl.results.saved import Policies, SavedPolicy

# Only the env and the network matter here, and the run may have had more devices or memory.
_NEUTRAL = {
    "runtime": {"kernels": "off", "env_shards": 1, "devices": None, "distributed": None},
    "pbt": None,
}


def changed_members(policies: Policies, numbers: list[int], overrides: Overrides) -> list[Member]:
    """Return the members `numbers` on their evaluation env, with `overrides` laid over that."""
    change = override_layer(overrides)
    for key in flatten(change.data):
        if not f"{key}.".startswith(("env.", "evaluate.env.", "evaluate.greedy.")):
            raise ConfigError(
                f"{change.places[()]}: {key}: only env keys can change here, like "
                "env.params.gravity=5."
            )
    configs: dict[int, Config] = {}
    for member in (policies.members[number] for number in numbers):
        if id(member.config) not in configs:
            configs[id(member.config)] = _changed(member.config, change)
    return [
        policies.members[n]._replace(config=configs[id(policies.members[n].config)])
        for n in numbers
    ]


def _changed(config: Config, change: ConfigLayer) -> Config:
    """Return a config whose `env` is the one to evaluate on."""
    layer = layer_of(config)
    layer = layer._replace(places={**layer.places, **change.places})
    evaluate = point_at(layer, {"evaluate": change.data.get("evaluate")}).config.evaluate
    data = {**layer.data, "evaluate": {"greedy": evaluate.greedy}}
    layer = layer._replace(data=merge(data, {"env": evaluate.env}))
    return point_at(layer, {"env": change.data.get("env"), **_NEUTRAL}).config


def settings_for(
    policies: Policies, group: CompileGroup, row: int, policy: SavedPolicy
) -> dict[str, Any]:
    """Return the settings that the member in `row` ended with, but for changed env parameters."""
    member = group.members[row]
    trained = policies.members[member.number].config.env.params
    changed = {
        ENV_PARAM + name
        for name in group.env.traced_params
        if trained.get(name) != member.config.env.params[name]
    }
    kept = {name: value for name, value in policy.settings.items() if name not in changed}
    first = dataclasses.replace(group, members=[member]).hparams().table.value[0, :, 0]
    return {
        name: kept.get(name, value) for name, value in zip(group.setting_names, first, strict=True)
    }


def score(
    policies: Policies,
    overrides: Overrides,
    *,
    episodes: int,
    greedy: bool | None,
    best: bool,
    member: int | None,
    seed: int,
) -> list[dict[str, Any]]:
    """Evaluate saved policies on new episodes.

    Args:
        policies: The run's policies.
        overrides: Changes to the env's keys.
        episodes: The number of episodes for each member.
        greedy: Whether to take the best action, instead of drawing one as in training. None
            follows `evaluate.greedy`.
        best: Whether to use the best evaluated policy, instead of the final one.
        member: The one member to evaluate, or None for all.
        seed: Chooses the episodes.

    Returns:
        For each member, its mean return with the standard deviation and a 95% t interval.
    """
    numbers = (
        [n for group in policies.layout for n in group["members"]] if member is None else [member]
    )
    saved = {number: policies.get(number, best) for number in numbers}
    runtime.start(policies.config.runtime, join=False)  # before the user's agent is imported
    members, results = changed_members(policies, numbers, overrides), []
    with prepare(members[0].config) as builder:
        for group in _groups(builder, members, saved):
            check_spaces(group.env.spec, saved[group.members[0].number].spec)
            is_greedy = group.config.evaluate.greedy if greedy is None else greedy
            program, layout = builder.evaluator(group), builder.outline(group).layout
            own = [saved[each.number] for each in group.members]
            weights = jax.tree.map(
                lambda *xs: np.stack(xs), *[policy.weights(layout) for policy in own]
            )
            values = np.array(
                [list(settings_for(policies, group, i, p).values()) for i, p in enumerate(own)],
                np.float32,
            )
            # No training iteration has this number, so these episodes are new ones.
            stream = np.full(len(own), 2**32 - 1 - seed, np.uint32)
            who = program.population.place(
                Contestants(weights, group.hparams().seed, stream, values)
            )
            with contextlib.closing(program):
                result = program.evaluate(builder.evaluation_env(group), who, episodes, is_greedy)
            results += [
                {**_entry(each, *(x[i] for x in result[:3])), "greedy": is_greedy}
                for i, each in enumerate(group.members)
            ]
    return sorted(results, key=lambda entry: entry["member"])


def _groups(
    builder: Builder, members: list[Member], saved: dict[int, SavedPolicy]
) -> Iterator[CompileGroup]:
    """Yield the groups of members that can be evaluated by one program.

    A sweep over a Box's bounds can rescale the actions of only some members. Those are kept apart.
    """
    for rescaled in (False, True):
        if some := [each for each in members if saved[each.number].rescaled == rescaled]:
            builder.use_envs([saved[some[0].number].spec], rescaled)
            yield from make_groups(some, builder.envs)


def _entry(member: Member, mean: float, deviation: float, episodes: int) -> dict[str, Any]:
    half = stdtrit(episodes - 1, 0.975) * deviation / np.sqrt(episodes) if episodes > 1 else None
    return {
        "member": member.number,
        "seed": member.seed,
        "settings": member.settings,
        "episodes": int(episodes),
        "mean_return": float(mean),
        "std": float(deviation),
        "interval": None if half is None else [float(mean - half), float(mean + half)],
    }
