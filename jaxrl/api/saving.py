"""Turning a state of `jaxrl.make` into a run folder."""

from __future__ import annotations

import os
from typing import Any

import jax
import numpy as np

from jaxrl.config.guidance import LEVEL
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config, setting_key
from jaxrl.config.sweeps import members
from jaxrl.core import counters, schedules
from jaxrl.display import Display
from jaxrl.engine.setup import TrainingSetup, plain
from jaxrl.engine.state import HParams, State
from jaxrl.errors import ConfigError
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.results.run import Run, load
from jaxrl.run import training
from jaxrl.storage.folder import RunFolder


def saved_as_run(
    config: Config,
    hparams: HParams,
    setup: TrainingSetup,
    seed: Any,
    state: State,
    folder: str | os.PathLike[str],
) -> Run:
    """Save a member's state, or those of several, with the config that their last iteration had.

    Args:
        config: The program's.
        hparams: The config's own numbers.
        setup: The program's, which names the state's settings.
        seed: The two words of each member's key, `[..., 2]`.
        state: With the same leading axes.
        folder: The new run folder.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise ConfigError("state: save writes files, so call it outside jit, vmap and scan.")
    try:
        RunFolder(folder).require_unused(False)
    except ConfigError:
        raise ConfigError(
            f"{folder} already holds a run or other files. Choose a new folder."
        ) from None
    lead, shapes = np.shape(seed)[:-1], setup.collector.rollout_shapes
    state = plain(state._replace(memory=setup.regime.as_stored(state.memory, shapes)))
    count = int(np.prod(lead))
    state, seed = jax.tree.map(
        lambda x: np.reshape(jax.device_get(x), (count, *x.shape[len(lead) :])), (state, seed)
    )
    if state.envs.carry is None:
        carry = np.zeros((*state.envs.first.shape, 0), np.float32)
        state = state._replace(envs=state.envs._replace(carry=carry))
    changes = {"num_seeds": count} | _passed_settings(hparams, setup, state)
    if not seed[:, 0].any() and (np.diff(seed[:, 1]) == 1).all() and seed.max() < 2**31:
        changes["seed"] = int(seed[0, 1])  # so a resumed run goes on with the same random numbers
    else:
        Display().warn(
            "These keys are not those of consecutive seeds, so the run's members get the seeds "
            "from "
            f"{config.seed} on, for evaluating and resuming."
        )
    config = load_config(config, changes)
    names = make_groups(members(config), EnvCache())[0].setting_names
    settings = state.settings[:, [setup.setting_names.index(name) for name in names]]
    outcome = training.save(config, state._replace(settings=settings), RunFolder(folder))
    if outcome.error:
        raise outcome.error
    return load(folder)


def _passed_settings(hparams: HParams, setup: TrainingSetup, state: State) -> dict[str, Any]:
    """Return the settings of the last iteration that were not the config's, by dotted key."""
    used, steps = setup.named(state.settings.T), counters.to_int(state.counts.env_steps)
    iteration: Any = np.maximum(state.iteration - 1, 0)
    each = setup.collector.steps_per_iteration

    def read(env_steps: np.ndarray) -> np.ndarray:
        words: Any = np.stack([counters.from_int(int(n)) for n in env_steps])
        level = np.int32(used.get(LEVEL, 0 * iteration))
        return np.asarray(
            jax.vmap(schedules.read, (None, 0, 0, 0))(hparams.table, iteration, words, level)
        )

    # The last iteration began within a full one's steps of its end, and no sooner than at 0.
    began = np.minimum(iteration.astype(int) * each, steps)
    ends = np.stack([read(x) for x in (np.maximum(steps - each, 0), began, steps)])
    if not setup.collector.episodes_per_env:
        ends = ends[1:2]
    within = (ends.min(0) <= state.settings) & (state.settings <= ends.max(0))
    own = (within | np.isclose(state.settings, ends, rtol=1e-4, atol=1e-9).any(0)).all(0)
    changes = {}
    for name in (name for name, same in zip(setup.setting_names, own, strict=True) if not same):
        if (used[name] != used[name][0]).any():
            raise ConfigError(
                f"state: these members differ in {setting_key(name)}. Save each by itself, as "
                "jax.tree.map(lambda x: x[i], state)."
            )
        changes[setting_key(name)] = (
            float(str(used[name][0])) if np.isfinite(used[name][0]) else None
        )
    return changes
