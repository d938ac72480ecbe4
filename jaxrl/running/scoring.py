"""Evaluating a run's saved policies, also on other env settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import stats

from jaxrl.build import runtime
from jaxrl.build.groups import CompileGroup, make_groups
from jaxrl.build.programs import Builder
from jaxrl.config.layers import has
from jaxrl.config.loading import Overrides, override_layer
from jaxrl.config.sweeps import Member, layer_of, point_at
from jaxrl.config.validation import config_warnings, located
from jaxrl.errors import ConfigError
from jaxrl.running.display import Display
from jaxrl.running.saved import Policies, SavedPolicy
from jaxrl.training.setup import ENV_PARAM

# Only the env and the network matter here, and the run may have had more devices or memory.
_NEUTRAL = {
    "runtime": {"kernels": "off", "env_shards": 1, "devices": None, "distributed": None},
    "pbt": None,
}


def changed_members(policies: Policies, numbers: list[int], overrides: Overrides) -> list[Member]:
    """Return the members `numbers` with `overrides` applied, which may change only the env."""
    change = override_layer(overrides)
    if others := sorted(set(change.data) - {"env"}):
        raise ConfigError(
            f"{change.places[()]}: {others[0]}: only env keys can change here, like "
            "env.params.gravity=5."
        )
    configs: dict[int, Any] = {}
    for member in (policies.members[number] for number in numbers):
        if id(member.config) not in configs:
            layer = layer_of(member.config)
            layer = layer._replace(places={**layer.places, **change.places})
            configs[id(member.config)] = point_at(layer, {**change.data, **_NEUTRAL}).config
    for text in config_warnings(next(iter(configs.values()))):
        Display().warn(text)
    return [
        policies.members[n]._replace(config=configs[id(policies.members[n].config)])
        for n in numbers
    ]


def settings_for(
    group: CompileGroup, policy: SavedPolicy, row: int, overrides: Overrides
) -> dict[str, Any]:
    """Return the settings that a member ended with, but with any overridden env parameters."""
    change = override_layer(overrides).data
    first = dataclasses.replace(group, members=[group.members[row]]).hparams().table.value[0, :, 0]
    kept = {
        k: v for k, v in policy.settings.items() if not (k.startswith(ENV_PARAM) and has(change, k))
    }
    return {
        name: kept.get(name, value) for name, value in zip(group.setting_names, first, strict=True)
    }


def check_spaces(group: CompileGroup, policy: SavedPolicy) -> None:
    """Raise if the env's spaces differ from those that the policy was trained on."""
    now, then = group.env.spec, policy.spec
    if (now.observation, now.action, now.masked) != (then.observation, then.action, then.masked):
        spaces = [jax.tree.map(str, (spec.observation, spec.action)) for spec in (then, now)]
        raise ConfigError(
            f"env: the policy was trained on the spaces {spaces[0]}, and this env has "
            f"{spaces[1]}. Use an env with the same."
        )


def score(
    policies: Policies,
    overrides: Overrides,
    *,
    episodes: int,
    greedy: bool,
    best: bool,
    member: int | None,
    seed: int,
) -> list[dict[str, Any]]:
    """Evaluate saved policies on new episodes.

    Args:
        policies: The run's policies.
        overrides: Changes to the env's keys.
        episodes: The number of episodes for each member.
        greedy: Whether to take the best action, instead of drawing one as in training.
        best: Whether to use the best evaluated policy, instead of the final one.
        member: The one member to evaluate, or None for all.
        seed: Chooses the episodes.

    Returns:
        For each member, its mean return with the standard deviation and a 95% t interval.
    """
    runtime.start(policies.config.runtime)
    numbers = (
        [n for group in policies.layout for n in group["members"]] if member is None else [member]
    )
    saved = {number: policies.get(number, best) for number in numbers}
    members, results = changed_members(policies, numbers, overrides), []
    with located(members[0].config):
        for builder, group in _groups(members, saved):
            check_spaces(group, saved[group.members[0].number])
            program, actor = builder.evaluator(group)
            own = [saved[each.number] for each in group.members]
            weights = jax.tree.map(
                lambda *xs: np.stack(xs), *[policy.weights(actor) for policy in own]
            )
            values = np.array(
                [list(settings_for(group, p, i, overrides).values()) for i, p in enumerate(own)],
                np.float32,
            )
            # No training iteration has this number, so these episodes are new ones.
            stream = np.full(len(own), 2**32 - 1 - seed, np.uint32)
            weights, seeds, stream, values = program.population.place(
                (weights, group.hparams().seed, stream, values)
            )
            with contextlib.closing(program):
                result = program.evaluate(weights, seeds, stream, values, episodes, greedy)
            results += [
                _entry(each, *(x[i] for x in result[:3])) for i, each in enumerate(group.members)
            ]
    return sorted(results, key=lambda entry: entry["member"])


def _groups(
    members: list[Member], saved: dict[int, SavedPolicy]
) -> Iterator[tuple[Builder, CompileGroup]]:
    """Yield the groups of members that can be evaluated by one program, each with its builder.

    A sweep over a Box's bounds can rescale the actions of only some members. Those are kept apart.
    """
    for rescaled in (False, True):
        if some := [each for each in members if saved[each.number].rescaled == rescaled]:
            builder = Builder(saved[some[0].number].envs())
            yield from ((builder, group) for group in make_groups(some, builder.envs))


def _entry(member: Member, mean: float, deviation: float, episodes: int) -> dict[str, Any]:
    half = (
        stats.t.ppf(0.975, episodes - 1) * deviation / np.sqrt(episodes) if episodes > 1 else None
    )
    return {
        "member": member.number,
        "seed": member.seed,
        "settings": member.settings,
        "episodes": int(episodes),
        "mean_return": float(mean),
        "std": float(deviation),
        "interval": None if half is None else [float(mean - half), float(mean + half)],
    }
