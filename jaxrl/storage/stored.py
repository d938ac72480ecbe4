"""The config and the policies that a run folder holds, and which edits to that config they bear."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from jaxrl.config import imports
from jaxrl.config.layers import flatten
from jaxrl.config.loading import load_layer, load_record
from jaxrl.config.schema import Config
from jaxrl.config.secrets import masked
from jaxrl.config.sections import RuntimeConfig
from jaxrl.config.stored import changed_keys
from jaxrl.config.sweeps import resolved_data, validate_with_sweep
from jaxrl.config.values import shown
from jaxrl.errors import ConfigError
from jaxrl.storage import code, documents
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.saved import Policies

# The keys that a run may go on with other values of.
MAY_CHANGE = (
    "stop.",
    "schedule_budget.",
    "log.",
    "checkpoint.",
    "evaluate.",
    "tune",
    "callbacks",
    "env.workers",
    *(f"runtime.{key}" for key in RuntimeConfig.model_fields if key != "env_shards"),
)


def last_used(folder: RunFolder) -> Config:
    """Return the config as the run last used it, without any later edit."""
    return load_record(folder.config_lock if _is_edited(folder) else folder.config)


def _is_edited(folder: RunFolder) -> bool:
    """Return whether `config.yaml` differs from its lock file. Without one, it passes."""
    lock = folder.config_lock
    return lock.is_file() and lock.read_bytes() != folder.config.read_bytes()


def stored_config(folder: RunFolder) -> Config:
    """`config.yaml`, unless an edit would make it misdescribe the saved policies."""
    config, free = load_record(folder.config), (*MAY_CHANGE, "runtime.", "env.")
    if _is_edited(folder) and (
        changes := forbidden_changes(load_record(folder.config_lock), config, free)
    ):
        raise ConfigError(
            f"{folder.config} has been edited, and no longer describes this run:{changes}\nUndo "
            f"that, or copy {folder.config_lock.name} over it. For other settings, start a new run "
            "from its weights with init_from."
        )
    return config


def forbidden_changes(
    old: Config, new: Config, free: tuple[str, ...], recorded: bool = False
) -> str:
    """A line for each changed key, except for those that start with one of `free`."""
    data = resolved_data(old), resolved_data(new)
    before, after = masked([flatten(each) for each in data])
    return "".join(
        f"\n  {key}: {shown(before.get(key))} -> {shown(after.get(key))}"
        for key in changed_keys(*data, recorded)
        if not key.startswith(free)
    )


def open_policies(folder: RunFolder, warn: Callable[[str], None]) -> Policies:
    """Open a run's policies. No code of the user's is imported until one is asked for."""
    layout = documents.read(folder.layout, documents.RunLayout)["groups"]
    config = stored_config(folder)
    if _is_edited(folder) and (
        changes := forbidden_changes(load_record(folder.config_lock), config, MAY_CHANGE)
    ):
        warn(f"{folder.config} has been edited since training, and these edits apply:{changes}")

    def as_trained() -> Config:
        imports.renew()
        layer = code.with_trained_networks(load_layer(folder.config), folder.path)
        return validate_with_sweep(layer._replace(imports=False))

    policies = Policies.in_folder(folder, config, layout, warn)
    return dataclasses.replace(policies, as_trained=as_trained)
