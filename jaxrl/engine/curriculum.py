"""A curriculum, which raises a member's level each time that it passes a check."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxrl.config.guidance import TOP_LEVEL
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import Standing, State


def init(setup: TrainingSetup) -> Standing | None:
    return Standing(jnp.int32(0), jnp.zeros(2)) if setup.curriculum else None


def level_of(state: State) -> Array | int:
    return 0 if state.standing is None else state.standing.level


def note(setup: TrainingSetup, standing: Standing | None, rows: Array) -> Standing | None:
    """Add an iteration's metrics `[metrics, 2]` to what the next check will judge."""
    if setup.curriculum is None or standing is None:
        return None
    return standing._replace(
        score=standing.score + rows[setup.names.metrics.index(setup.curriculum.metric)]
    )


def checked(setup: TrainingSetup, state: State, trained: Array) -> State:
    """Make the check that is due, if the member has just `trained` up to one.

    If nothing was counted since the last one, as when no episode has ended, it does not pass.
    """
    if setup.curriculum is None or state.standing is None:
        return state
    (level, score), settings = state.standing, setup.named(state.settings)
    due = trained & (state.iteration % setup.curriculum.every_iterations == 0)
    mean = score[0] / jnp.where(score[1] > 0, score[1], 1)
    if setup.curriculum.below is None:
        good = mean > settings["curriculum.above"]
    else:
        good = mean < settings["curriculum.below"]
    level = jnp.minimum(level + (due & good & (score[1] > 0)), TOP_LEVEL)
    return state._replace(standing=Standing(level, jnp.where(due, 0.0, score)))
