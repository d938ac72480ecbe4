"""Which changes a run's saved state can take."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxrl import migrate
from jaxrl.config import imports
from jaxrl.config.kept import kept_code
from jaxrl.config.layers import ConfigLayer, stack
from jaxrl.config.loading import Overrides, Source, load_layer, override_layer
from jaxrl.config.schema import Config, has_budget, setting_key
from jaxrl.config.sections import Budget
from jaxrl.config.stored import changed_keys
from jaxrl.config.sweeps import resolved_data, validate_with_sweep
from jaxrl.config.values import Schedule, is_null
from jaxrl.core import trees
from jaxrl.core.spaces import EnvSpec
from jaxrl.engine.evaluation import Contestants
from jaxrl.engine.population import STATE_SPECS
from jaxrl.engine.state import HParams, State
from jaxrl.envs.protocol import JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.replay import tables
from jaxrl.plan.acceleration import Recorded
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.groups import settings_of
from jaxrl.plan.loading import before_own_agent
from jaxrl.run.history import MemberHistory
from jaxrl.storage import code, documents
from jaxrl.storage.arrays import read_into, to_devices
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.saved import unpack_envs
from jaxrl.storage.stored import MAY_CHANGE, forbidden_changes, last_used, stored_config

_BUDGETS = tuple(Budget.model_fields)
_LAYOUT = {
    "members": "The groups of members",
    "spec": "The env's spaces",
    "parameters": "The shapes of the network",
    "settings": "The agent's or the env's numeric settings",
}
ENVS, SCORES = "envs", "scores"  # the envs' states, and the returns of evaluations


def continued(folder: RunFolder, source: Source, overrides: Overrides | None) -> Config:
    """The config with which a run goes on."""
    imports.renew()
    stored, old = stored_config(folder), last_used(folder)
    base, changes = load_layer(source), override_layer(overrides or {})
    own = isinstance(source, str | os.PathLike) and Path(source).resolve() in (
        folder.path.resolve(),
        folder.config.resolve(),
    )
    layer = stack(code.with_edited_project(base, folder.path) if own else base, changes)
    before_own_agent(layer)
    inherited = own and stored.schedule_budget == old.schedule_budget
    stated = "schedule_budget" in (changes if inherited else layer).data
    new = validate_with_sweep(layer) if stated else _with_schedule_budget(folder, old, layer)
    swept = [key for key in _BUDGETS if f"stop.{key}" in old.sweep]
    if swept and any(getattr(new.stop, key) != getattr(old.stop, key) for key in _BUDGETS):
        raise ConfigError.at(
            f"stop.{swept[0]}",
            "this run sweeps its budget, so that cannot change. Start a new run with init_from.",
        )
    return _checked(folder, old, new)


def _with_schedule_budget(folder: RunFolder, old: Config, layer: ConfigLayer) -> Config:
    """The config of a layer that gives no `schedule_budget`. The run keeps one that it had."""

    def referring_to(budget: Budget) -> Config:
        given = {key: getattr(budget, key) for key in _BUDGETS}
        return validate_with_sweep(layer._replace(data=layer.data | {"schedule_budget": given}))

    if has_budget(old.schedule_budget):
        new = referring_to(old.schedule_budget)
        return (
            referring_to(Budget()) if migrate.has_stale_schedule_budget(folder.path, new) else new
        )
    stop = layer.data.get("stop")
    open_ended = isinstance(stop, dict) and all(is_null(stop.get(key)) for key in _BUDGETS)
    swept = any(f"stop.{key}" in old.sweep for key in _BUDGETS)
    return referring_to(old.stop if open_ended and not swept else Budget())


def outdated(folder: RunFolder, config: Config, code_edited: bool) -> list[str]:
    """What the run's checkpoints hold that is void under a new config or code.

    Returns:
        Any of `ENVS` and `SCORES`.
    """
    keys = changed_keys(resolved_data(last_used(folder)), resolved_data(config), True)
    keys = [key.removeprefix("sweep.") for key in keys]
    if code_edited:
        return [ENVS, SCORES]
    others = ("evaluate.every_iterations", "evaluate.test_env", "evaluate.baselines")
    return [SCORES] * any(k.startswith("evaluate.") and not k.startswith(others) for k in keys)


def check_layout(folder: RunFolder, saved: Sequence[Any], now: Sequence[Any]) -> None:
    """Raise unless the batches are those of `run.json`. Both are as `layout_of` returns them."""
    none: Any = {}
    for old, new in itertools.zip_longest(saved, json.loads(json.dumps(now)), fillvalue=none):
        for key, what in _LAYOUT.items():
            before, after = old.get(key), new.get(key)
            if key == "spec":
                before, after = EnvSpec.from_json(before), EnvSpec.from_json(after)
            if before != after:
                raise ConfigError(
                    f"{what} differ from those in {folder.layout}. Restore the code that the run "
                    "was started with, or start a new run."
                )


def check_sources(folder: RunFolder, saved: Sequence[Any], batches: Sequence[MemberBatch]) -> None:
    """Refuse a teacher or a dataset that is not what the run has learnt from so far."""
    for group, batch in zip(saved, batches, strict=False):
        for key, digest in batch.guidance.digests(batch.group.members).items():
            if group.get("digests", {}).get(key) != digest:
                raise ConfigError.at(
                    key,
                    f"this has changed since {folder.path} was trained on it. Put back what it "
                    "was, or add --accept-edits (in Python, accept_edits=True) to go on with it.",
                )


def _checked(folder: RunFolder, old: Config, new: Config) -> Config:
    changes = forbidden_changes(old, new, MAY_CHANGE, bool(kept_code(folder.path)))
    if not changes and list(old.sweep) != list(new.sweep):
        raise ConfigError.at(
            "sweep",
            f"its order numbers the members, and in {folder.path} it is "
            f"{', '.join(old.sweep)}. Keep that.",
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
                raise ConfigError.at(
                    f"stop.{key}",
                    f"member {member.number} has already done {entry[key]:,}. Set at least that.",
                )


def check_settings(batch: MemberBatch, checkpoint: Checkpoint) -> None:
    """Refuse changed settings in a run that has no record of its config but its checkpoint."""
    group, saved = batch.group, checkpoint.arrays("policy.settings")["policy.settings"]
    searched, now = group.config.pbt.space if group.config.pbt else {}, group.hparams().table.value
    for i, (member, entry) in enumerate(
        zip(group.members, checkpoint.manifest["members"], strict=True)
    ):
        pairs = {"seed": (entry["seed"], member.seed)} | {
            setting_key(name): (saved[i, j], now[i, j, 0])
            for j, (name, value) in enumerate(settings_of(member.config, group.env).items())
            if not isinstance(value, Schedule)
        }
        for key, (before, after) in pairs.items():
            if before != after and key not in searched:
                raise ConfigError.at(
                    key,
                    f"member {member.number} was trained with {before!s}, not {after!s}. "
                    "Undo that change, or start a new run from its weights with init_from.",
                )


def restored(
    checkpoint: Checkpoint, batch: MemberBatch, hparams: HParams, warn: Callable[[str], None]
) -> tuple[State, MemberHistory]:
    """A batch's state on this run's devices, with its envs as they were unless they are void."""
    program, count = batch.program, len(batch.group.members)
    like, rows = (
        program.shapes(hparams),
        np.minimum(np.arange(program.population.padded), count - 1),
    )
    void = checkpoint.manifest.get("outdated") or ()
    history = MemberHistory.from_named(
        checkpoint.arrays("ledger."), count, batch.outline.layout.weights
    )
    if SCORES in void:
        _score_again(history, checkpoint, batch)
    with checkpoint.reading():
        arrays = checkpoint.stored("state.")
    anew = {"envs"} if ENVS in void and isinstance(batch.group.env, JaxEnv) else set()
    if batch.group.env.spec.spaces_fixed and (changed := _reshaped(arrays, like, count)):
        warn("jaxrl now keeps these envs in another form, so their episodes start again.")
        anew |= changed
    fresh: dict[str, Any] = {}
    if anew:
        fresh = {name: x for name, x in program.init(hparams)._asdict().items() if name in anew}
        program.close()  # this frees the rest of that state
        like = like._replace(**cast(Any, dict.fromkeys(anew)))

    def place(spec: Any, wanted: Any, x: Any) -> Any:
        if isinstance(wanted, tables.HostTable):
            table = program.with_host_tables(wanted)
            read_into(tables.contents(table)[:count], x)
            return table
        if isinstance(x, np.ndarray):  # an empty one, which is not stored
            return program.population.place(x, spec)
        return to_devices(x, rows, program.population.shardings(spec))

    with checkpoint.reading():
        stored = trees.from_named("state", arrays, tables.contents(like), count)
        state = jax.tree.map(place, jax.tree.broadcast(STATE_SPECS, stored), like, stored)
    state = state._replace(**fresh)
    if ENVS in void:
        return program.restore_envs(state, hparams, None, lambda _: None), history
    envs = unpack_envs(checkpoint.arrays("host."))
    return program.restore_envs(state, hparams, envs, warn), history


def _reshaped(arrays: Mapping[str, Any], like: State, members: int) -> set[str]:
    """Return which of the envs and the log window are stored with other arrays than `like` has."""
    found = set()
    for name in ("envs", "window"):
        try:
            trees.from_named(f"state.{name}", arrays, getattr(like, name), members)
        except ConfigError:
            found.add(name)
    return found


def _score_again(history: MemberHistory, checkpoint: Checkpoint, batch: MemberBatch) -> None:
    """Evaluate the best policies as this run now does, so that later ones are compared fairly."""
    program, evaluate = batch.program, batch.group.config.evaluate
    history.evaluated[:], history.eval_return[:] = -1, np.nan
    kept = np.isfinite(history.best_return)
    if not (kept.any() and evaluate.episodes):
        return
    settings = checkpoint.arrays("policy.settings")["policy.settings"]
    streams = np.maximum(history.best_iteration, 0).astype(np.uint32)
    own = Contestants(history.best, batch.group.hparams().seed, streams, settings)
    with contextlib.closing(program):  # some envs can be open only once
        who = program.population.place(own)
        result = program.evaluate(batch.evaluation_env, who, evaluate.episodes, evaluate.greedy)
    history.best_return[kept] = result.mean[: len(kept)][kept]
