"""Population-based training (Jaderberg et al. 2017) by truncation selection."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.values import Range
from jaxrl.core.control import select
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import Evolution, KeyPurpose, State, keys_for


def init(setup: TrainingSetup, seed: Array) -> Evolution | None:
    """Draw a member's first place in the searched space, if the run has one."""
    if setup.pbt is None:
        return None
    position = jax.random.uniform(keys_for(seed, 0, KeyPurpose.SEARCH)[0], (len(setup.pbt.space),))
    return Evolution(position, jnp.zeros(2), jnp.int32(-1))


def _value(bounds: Range, position: Array) -> Array:
    low, high = bounds.low, bounds.high
    value = low * (high / low) ** position if bounds.log else low + (high - low) * position
    return value.clip(low, high)


def override(setup: TrainingSetup, evolution: Evolution | None, values: Array) -> Array:
    """The settings, with the searched ones in place of the config's."""
    if setup.pbt is None or evolution is None:
        return values
    for i, (key, bounds) in enumerate(setup.pbt.space.items()):
        index = setup.setting_names.index(key.removeprefix("agent."))
        values = values.at[index].set(_value(bounds, evolution.position[i]))
    return values


def score(evolution: Evolution | None, returns: Array, trained: Array) -> Evolution | None:
    """Add an iteration's `[total, count]` of returns to the fitness of a member.

    One that has `trained` since the last selection no longer names a parent.
    """
    if evolution is None:
        return None
    parent = jnp.where(trained, -1, evolution.parent)
    return evolution._replace(fitness=evolution.fitness + returns, parent=parent)


def selection(setup: TrainingSetup, state: State, seeds: Array, running: Array) -> State:
    """Let the weakest running members of each sweep point copy its strongest.

    This sees the whole population, `[P]`, in which the seeds of each point stand in a row. A
    member sits the round out if no episode has ended since the last one, or if it has only played
    with its first weights. No member copies one that is only as good as itself. In a
    curriculum, the level counts before the return, and is copied too.
    """
    assert setup.pbt is not None and state.evolution is not None
    position, fitness, _ = state.evolution
    member = jnp.arange(len(running))
    first = member - member % setup.num_seeds  # the first member of each one's point
    ranked = running & (fitness[:, 1] > 0) & (state.iteration > 1)
    mean = jnp.where(ranked, fitness[:, 0] / fitness[:, 1], -jnp.inf)
    level = jnp.where(ranked, 0 if state.standing is None else state.standing.level, -1)
    order = jnp.lexsort((-mean, -level, first))
    rank, count = jnp.argsort(order) - first, jnp.zeros_like(member).at[first].add(ranked)[first]
    cut = jnp.clip(jnp.int32(setup.pbt.fraction * count + 1e-3), 1, count // 2)

    def draw(seed: Array, iteration: Array, cut: Array) -> tuple[Array, Array]:
        pick, nudge = jax.random.split(keys_for(seed, iteration, KeyPurpose.SELECTION)[0])
        return jax.random.randint(pick, (), 0, cut), jax.random.rademacher(
            nudge, position.shape[1:]
        )

    place, direction = jax.vmap(draw)(seeds, state.iteration, cut)
    strong = order[first + place]
    weak = ranked & (rank >= count - cut) & ((level < level[strong]) | (mean < mean[strong]))
    source = jnp.where(weak, strong, member)
    moved = (position[source] + setup.pbt.perturb * direction).clip(0, 1)
    evolution = Evolution(select(weak, moved, position), 0 * fitness, jnp.where(weak, source, -1))
    copied = {name: getattr(state, name) for name in ("learner", "standing", "past")}
    return state._replace(evolution=evolution, **jax.tree.map(lambda x: x[source], copied))
