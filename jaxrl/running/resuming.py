"""Which changes a run's saved state can take, and weights from an earlier run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.build.programs import Batch
from jaxrl.config.layers import Layer, flatten, merge
from jaxrl.config.loading import Overrides, Source, load_config, load_layer
from jaxrl.config.schema import Config, has_budget
from jaxrl.config.sections import Budget
from jaxrl.config.sweeps import resolved_data, to_data, validate_with_sweep
from jaxrl.config.values import shown
from jaxrl.core.types import Weights
from jaxrl.errors import ConfigError
from jaxrl.running.saved import Policies
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

_MAY_CHANGE = (
    "stop.",
    "schedule_budget.",
    "log.",
    "checkpoint.",
    "evaluate.",
    "tune",
    "env.workers",
    "runtime.",
)
_BUDGETS = tuple(Budget.model_fields)


def continued(folder: RunFolder, source: Source, overrides: Overrides | None) -> Config:
    """The config with which a run goes on. `fraction` schedules keep the budget that they had."""
    old, layer = load_config(folder.config), load_layer(source, overrides)
    stop, pinned = (layer.data.get(name) for name in ("stop", "schedule_budget"))
    before = old.schedule_budget if has_budget(old.schedule_budget) else old.stop
    swept = [key for key in _BUDGETS if f"stop.{key}" in old.sweep]
    if (
        has_budget(before)
        and not swept
        and isinstance(stop, dict)
        and not (isinstance(pinned, dict) and any(pinned.values()))
    ):
        budget = {key: getattr(before, key) for key in _BUDGETS}
        new = validate_with_sweep(
            Layer(merge(layer.data, {"schedule_budget": budget}), layer.places)
        )
        if has_budget(old.schedule_budget) or any(
            getattr(new.stop, key) != budget[key] for key in _BUDGETS
        ):
            return _checked(folder, old, new)
    new = validate_with_sweep(layer)
    if swept and any(getattr(new.stop, key) != getattr(old.stop, key) for key in _BUDGETS):
        raise ConfigError(
            f"stop.{swept[0]}: this run sweeps its budget, so that cannot change. Start a new run "
            "with init_from."
        )
    return _checked(folder, old, new)


def _checked(folder: RunFolder, old: Config, new: Config) -> Config:
    before, after = flatten(resolved_data(old)), flatten(resolved_data(new))
    keys = [key for key in {**before, **after} if before.get(key, {}) != after.get(key, {})]
    fixed = [key for key in keys if not key.startswith(_MAY_CHANGE) or key == "runtime.env_shards"]
    if not fixed and list(old.sweep) != list(new.sweep):
        raise ConfigError(
            f"sweep: its order numbers the members, and in {folder.path} it is "
            f"{', '.join(old.sweep)}. Keep that."
        )
    if fixed:
        changes = "".join(
            f"\n  {key}: {shown(before.get(key))} -> {shown(after.get(key))}" for key in fixed
        )
        other = (
            "start a new run from its weights with init_from"
            if folder.has_checkpoint
            else "delete the folder, which has no checkpoint"
        )
        raise ConfigError(
            f"The run in {folder.path} cannot go on with these changes:{changes}\nUndo them, or "
            f"{other}."
        )
    return new


def check_budgets(batch: Batch, entries: Sequence[dict[str, Any]]) -> None:
    for member, entry in zip(batch.group.members, entries, strict=True):
        for key in _BUDGETS:
            limit = getattr(member.config.stop, key)
            overshoot = key == "env_steps" and member.config.collect.episodes_per_env
            if limit and limit < entry[key] and not overshoot:
                raise ConfigError(
                    f"stop.{key}: member {member.number} has already done {entry[key]:,}. Set at "
                    "least that."
                )


def open_policies(folder: RunFolder, warn: Callable[[str], None]) -> Policies:
    layout = files.read_json(folder.layout)["groups"]
    return Policies.in_folder(folder, load_config(folder.config), layout, warn)


def first_weights(batch: Batch, warn: Callable[[str], None]) -> Weights | None:
    """Those that `init_from` names."""
    config, origin = batch.group.config, batch.group.config.init_from
    if origin is None:
        return None
    try:
        policies = open_policies(RunFolder.existing(origin.run), warn)
        policy = policies.get(origin.member, origin.best)
        source = policies.members[origin.member].config
        pairs: list[tuple[str, Any, Any]] = [
            (f"network.{key}", getattr(source.network, key), getattr(config.network, key))
            for key in ("activation", "image_layout", "scale_images")
        ]
        for key in ("normalize_observations", "normalize_rewards"):
            pairs.append(
                (
                    f"agent.{key}",
                    getattr(source.agent, key, False),
                    getattr(config.agent, key, False),
                )
            )
        for key, theirs, ours in pairs:
            if theirs != ours:
                raise ConfigError(
                    f"that run has {key} {shown(to_data(theirs))}. Set the same here."
                )
        return policy.starting_weights(batch)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None
