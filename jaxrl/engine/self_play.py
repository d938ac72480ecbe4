"""Keeping earlier versions of a member's weights on the device, for it to play against."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Weights
from jaxrl.engine.setup import TrainingSetup
from jaxrl.learn.teams.versus import Past


def init(setup: TrainingSetup, weights: Weights) -> Past | None:
    """Begin with the first weights as the only version, if the run plays against any."""
    if setup.self_play is None:
        return None
    keep = setup.self_play.keep
    return Past(jax.tree.map(lambda x: jnp.stack([x] * keep), weights), jnp.int32(1))


def stored(
    setup: TrainingSetup, past: Past | None, weights: Weights, iteration: Array, trained: Array
) -> Past | None:
    """Add the weights in place of the oldest, if the member has just `trained` up to a version."""
    if setup.self_play is None or past is None:
        return None
    due = trained & (iteration % setup.self_play.every_iterations == 0)
    slot = past.stored % setup.self_play.keep
    versions = jax.tree.map(
        lambda kept, new: kept.at[slot].set(jnp.where(due, new, kept[slot])), past.versions, weights
    )
    return Past(versions, past.stored + due)
