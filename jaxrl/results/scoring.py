"""Evaluating a run's saved policies, also on other env settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.layers import ConfigLayer, flatten, has, merge
from jaxrl.config.loading import Overrides, override_layer
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member, layer_of, point_at
from jaxrl.config.validation import located
from jaxrl.display import Display
from jaxrl.engine.evaluation import Contestants, Evaluation
from jaxrl.envs.protocol import ENV_PARAM, Env, env_params
from jaxrl.errors import ConfigError
from jaxrl.plan import controllers, runtime
from jaxrl.plan.batches import Builder
from jaxrl.plan.env_cache import EnvCache, check_spaces
from jaxrl.plan.groups import CompileGroup, make_groups
from jaxrl.plan.start import prepare
from jaxrl.results import comparison
from jaxrl.results.report.statistics import t_interval
from jaxrl.storage.saved import Policies, SavedPolicy

# Only the env and the network matter here, and the run may have had more devices or memory.
_NEUTRAL = {
    "runtime": {"kernels": "off", "env_shards": 1, "devices": None, "distributed": None},
    "pbt": None,
    "tune": None,
    "teacher": None,
    "demonstrations": None,
    "self_play.past_share": 0,
}
_OWN_KEYS = ("greedy", "baselines", "opponent")  # of `evaluate`, which hold for any later one


def changed_members(
    policies: Policies, numbers: list[int], overrides: Overrides, for_evaluation: bool = True
) -> list[Member]:
    """Return the members `numbers` on their evaluation or training env, under `overrides`."""
    change = override_layer(overrides)
    for key in flatten(change.data):
        if not f"{key}.".startswith(
            ("env.", *(f"evaluate.{name}." for name in ("env", *_OWN_KEYS)))
        ):
            raise ConfigError(
                f"{change.places[()]}: {key}: only env keys, baselines and the opponent can change "
                "here, like env.params.gravity=5."
            )
    configs: dict[int, Config] = {}
    for member in (policies.members[number] for number in numbers):
        if id(member.config) not in configs:
            configs[id(member.config)] = _changed(member.config, change, for_evaluation)
    return [
        policies.members[n]._replace(config=configs[id(policies.members[n].config)])
        for n in numbers
    ]


def _changed(config: Config, change: ConfigLayer, for_evaluation: bool) -> Config:
    """Return a config whose `env` is the one to evaluate on."""
    layer = layer_of(config)
    layer = layer._replace(places={**layer.places, **change.places})
    changes = {"evaluate": change.data.get("evaluate"), "evaluate.episodes": 1, **_NEUTRAL}
    evaluate = point_at(layer, changes).config.evaluate
    own = {name: getattr(evaluate, name) for name in _OWN_KEYS}
    changed = {"evaluate": own, "stop": {**layer.data["stop"], "mean_return": None, "seconds": 1}}
    layer = layer._replace(
        data=merge(layer.data | changed, {"env": evaluate.env if for_evaluation else {}})
    )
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


def played_on(
    policies: Policies, number: int, best: bool, overrides: Overrides, for_evaluation: bool = True
) -> tuple[Config, Env, dict[str, Any]]:
    """Return one member's config under `overrides`, with its env and that env's parameters."""
    saved, (changed,) = (
        policies.get(number, best),
        changed_members(policies, [number], overrides, for_evaluation),
    )
    with located(changed.config):
        (group,) = make_groups([changed], EnvCache([saved.spec], saved.rescaled))
        check_spaces(group.env.spec, saved.spec)
    return group.config, group.env, env_params(settings_for(policies, group, 0, saved))


class Score(NamedTuple):
    """One member's evaluation."""

    entry: dict[str, Any]  # as `jaxrl eval --json` prints it
    episodes: dict[
        str | None, dict[str, np.ndarray]
    ]  # columns, for the member (None) and each baseline


def score(
    policies: Policies,
    overrides: Overrides,
    *,
    episodes: int,
    greedy: bool | None,
    best: bool,
    member: int | None,
    seed: int,
    opponent_alike: bool = False,
) -> list[Score]:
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
        opponent_alike: Whether `greedy` holds for a run that is the opponent too.

    Returns:
        For each member, its mean return with the standard deviation and a 95% t interval, the
        figures of `env.log_info`, and the baselines on the same episodes.
    """
    numbers = (
        [n for group in policies.layout for n in group["members"]] if member is None else [member]
    )
    saved = {number: policies.get(number, best) for number in numbers}
    runtime.start(policies.config.runtime, join=False)  # before the user's agent is imported
    members, results = changed_members(policies, numbers, overrides), []
    with prepare(members[0].config) as builder:
        builder.opponents_greedy = greedy if opponent_alike else None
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
            env, baselines = builder.evaluation_env(group), _baselines(builder, group, overrides)
            with contextlib.closing(program):
                result = program.evaluate(env, who, episodes, is_greedy)
                others = {
                    name: comparison.played_by(baseline, program, env, who, group, episodes)
                    for name, baseline in baselines.items()
                }
            columns = {name: x.by_episode() for name, x in ((None, result), *others.items())}
            for i, each in enumerate(group.members):
                entry = _entry(each, result, i) | {"greedy": is_greedy}
                if others:
                    entry["baselines"] = {
                        k: comparison.beside(result, x, i) for k, x in others.items()
                    }
                results.append(
                    Score(
                        entry,
                        {
                            name: {k: x[i] for k, x in table.items()}
                            for name, table in columns.items()
                        },
                    )
                )
    return sorted(results, key=lambda each: each.entry["member"])


def _baselines(
    builder: Builder, group: CompileGroup, overrides: Overrides
) -> dict[str, controllers.Loaded]:
    """Load a group's baselines. One of the run's own that is gone is left out, with a warning."""
    env, found = builder.envs.for_evaluation(group.config), {}
    for name, policy in group.config.evaluate.baselines.items():
        try:
            found[name] = controllers.load(
                policy, key := f"evaluate.baselines.{name}", env, group.members[0]
            )
        except ConfigError as error:
            if has(override_layer(overrides).data, key):
                raise
            Display().warn(f"The baseline {name} is left out. {error}")
    return found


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


def _entry(member: Member, result: Evaluation, row: int) -> dict[str, Any]:
    own = Evaluation(*jax.tree.map(lambda x: x[row, None], tuple(result)))
    returns = own.returns[0]
    return {
        "member": member.number,
        "seed": member.seed,
        "settings": member.settings,
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std": float(returns.std(ddof=len(returns) > 1)),
        "interval": t_interval(returns),
        **{name: float(values[0]) for name, values in own.figures().items()},
    }
