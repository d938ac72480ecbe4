"""Which changes a run's saved state can take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.build.groups import settings_of
from jaxrl.build.paths import Recorded
from jaxrl.build.programs import MemberBatch
from jaxrl.config.layers import ConfigLayer, flatten, merge
from jaxrl.config.loading import Overrides, Source, load_layer, load_record
from jaxrl.config.schema import Config, has_budget
from jaxrl.config.sections import Budget, RuntimeConfig
from jaxrl.config.stored import changed_keys
from jaxrl.config.sweeps import resolved_data, validate_with_sweep
from jaxrl.config.values import Schedule, shown
from jaxrl.errors import ConfigError
from jaxrl.ops import tables
from jaxrl.running.history import MemberHistory
from jaxrl.running.saved import Policies, unpack_envs
from jaxrl.storage import documents, trees
from jaxrl.storage.arrays import read_into, to_devices
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.folder import RunFolder
from jaxrl.training.population import STATE_SPECS
from jaxrl.training.setup import ENV_PARAM
from jaxrl.training.state import HParams, State

_MAY_CHANGE = (
    "stop.",
    "schedule_budget.",
    "log.",
    "checkpoint.",
    "evaluate.episodes",
    "evaluate.every_iterations",
    "tune",
    "callbacks",
    "env.workers",
    *(f"runtime.{key}" for key in RuntimeConfig.model_fields if key != "env_shards"),
)
_BUDGETS = tuple(Budget.model_fields)


def continued(folder: RunFolder, source: Source, overrides: Overrides | None) -> Config:
    """The config with which a run goes on. `fraction` schedules keep the budget that they had."""
    old, layer = _stored_config(folder), load_layer(source, overrides)
    if _is_edited(folder):
        old = load_record(folder.config_lock)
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
            ConfigLayer(merge(layer.data, {"schedule_budget": budget}), layer.places)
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


def _is_edited(folder: RunFolder) -> bool:
    """A run of the first release has no lock file until it is resumed, and passes as unedited."""
    lock = folder.config_lock
    return lock.is_file() and lock.read_bytes() != folder.config.read_bytes()


def _stored_config(folder: RunFolder) -> Config:
    """`config.yaml`, unless an edit would make it misdescribe the saved policies."""
    config, free = load_record(folder.config), (*_MAY_CHANGE, "runtime.", "env.", "evaluate.")
    if _is_edited(folder) and (
        changes := _forbidden_changes(load_record(folder.config_lock), config, free)
    ):
        raise ConfigError(
            f"{folder.config} has been edited, and no longer describes this run:{changes}\nUndo "
            f"that, or copy {folder.config_lock.name} over it. For other settings, start a new run "
            "from its weights with init_from."
        )
    return config


def _forbidden_changes(old: Config, new: Config, free: tuple[str, ...]) -> str:
    """A line for each changed key, except for those that start with one of `free`."""
    data = resolved_data(old), resolved_data(new)
    before, after = map(flatten, data)
    return "".join(
        f"\n  {key}: {shown(before.get(key))} -> {shown(after.get(key))}"
        for key in changed_keys(*data)
        if not key.startswith(free)
    )


def _checked(folder: RunFolder, old: Config, new: Config) -> Config:
    changes = _forbidden_changes(old, new, _MAY_CHANGE)
    if not changes and list(old.sweep) != list(new.sweep):
        raise ConfigError(
            f"sweep: its order numbers the members, and in {folder.path} it is "
            f"{', '.join(old.sweep)}. Keep that."
        )
    if changes:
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


def paths_taken(folder: RunFolder, warn: Callable[[str], None]) -> dict[int, Recorded]:
    """Which stages have taken kernels so far, by the first member of each batch."""
    if not folder.has_checkpoint:
        return {}
    try:
        groups = documents.read(folder.summary, documents.KernelPaths)["groups"]
    except ConfigError:
        if jax.default_backend() != "cpu":
            warn(f"{folder.summary} does not give this run's kernels, so they are chosen anew.")
        return {}
    return {group["members"][0]: group["kernels"] for group in groups}


def check_budgets(batch: MemberBatch, entries: Sequence[dict[str, Any]]) -> None:
    for member, entry in zip(batch.group.members, entries, strict=True):
        for key in _BUDGETS:
            limit = getattr(member.config.stop, key)
            overshoot = key == "env_steps" and member.config.collect.episodes_per_env
            if limit and limit < entry[key] and not overshoot:
                raise ConfigError(
                    f"stop.{key}: member {member.number} has already done {entry[key]:,}. Set at "
                    "least that."
                )


def check_settings(batch: MemberBatch, checkpoint: Checkpoint) -> None:
    """For a run that has no record of its config: what its checkpoint knows must be unchanged."""
    group, saved = batch.group, checkpoint.arrays("policy.settings")["policy.settings"]
    searched, now = group.config.pbt.space if group.config.pbt else {}, group.hparams().table.value
    for i, (member, entry) in enumerate(
        zip(group.members, checkpoint.manifest["members"], strict=True)
    ):
        pairs = {"seed": (entry["seed"], member.seed)} | {
            name if name.startswith(ENV_PARAM) else f"agent.{name}": (saved[i, j], now[i, j, 0])
            for j, (name, value) in enumerate(settings_of(member.config, group.env).items())
            if not isinstance(value, Schedule)
        }
        for key, (before, after) in pairs.items():
            if before != after and key not in searched:
                raise ConfigError(
                    f"{key}: member {member.number} was trained with {before!s}, not {after!s}. "
                    "Undo that change, or start a new run from its weights with init_from."
                )


def restored(
    checkpoint: Checkpoint, batch: MemberBatch, hparams: HParams, warn: Callable[[str], None]
) -> tuple[State, MemberHistory]:
    """A batch's state on this run's devices, with its Python envs as they were."""
    program, count = batch.program, len(batch.group.members)
    like, rows = (
        program.shapes(hparams),
        np.minimum(np.arange(program.population.padded), count - 1),
    )

    def place(spec: Any, wanted: Any, x: Any) -> Any:
        if isinstance(wanted, tables.HostTable):
            table = program.with_host_tables(wanted)
            read_into(tables.contents(table)[:count], x)
            return table
        if isinstance(x, np.ndarray):  # an empty one, which is not stored
            return program.population.place(x, spec)
        return to_devices(x, rows, program.population.shardings(spec))

    with checkpoint.reading():
        stored = trees.from_named(
            "state", checkpoint.stored("state."), tables.contents(like), count
        )
        state = jax.tree.map(place, jax.tree.broadcast(STATE_SPECS, stored), like, stored)
    history = MemberHistory.from_named(
        checkpoint.arrays("ledger."), count, batch.actor.weight_shapes
    )
    envs = unpack_envs(checkpoint.arrays("host."))
    return program.restore_envs(trees.data_as_keys(state, like), hparams, envs, warn), history


def open_policies(folder: RunFolder, warn: Callable[[str], None]) -> Policies:
    layout = documents.read(folder.layout, documents.RunLayout)["groups"]
    config = _stored_config(folder)
    if _is_edited(folder) and (
        changes := _forbidden_changes(load_record(folder.config_lock), config, _MAY_CHANGE)
    ):
        warn(f"{folder.config} has been edited since training, and these edits apply:{changes}")
    return Policies.in_folder(folder, config, layout, warn)
