import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import priorities
from jaxrl.ops.replay import Replay
from tests.probes import rollout_of


def filled(capacity, *writes):
    """Each write is the ids `[T, N]`, with -1 for a step beyond the budget."""
    rollouts = [rollout_of(ids, valid=np.array(ids) >= 0) for ids in writes]
    replay = Replay.of(rollouts[0], capacity)
    ring = replay.init()
    for rollout in rollouts:
        ring, _ = replay.write(ring, rollout)
    return replay, ring


@pytest.mark.parametrize(
    ("writes", "held"),
    [
        (np.arange(12).reshape(3, 1, 4), range(2, 12)),
        (np.arange(10).reshape(1, 1, 10), range(10)),
        (np.arange(25).reshape(1, 5, 5), range(15, 25)),
        ([[[1, 2, 3, -1]]], range(1, 4)),
    ],
)
def test_only_the_newest_are_drawn(writes, held):
    replay, ring = filled(10, *writes)
    steps, _ = replay.steps(ring, replay.draw(replay.noise(jax.random.key(0), 500), ring))
    assert set(steps.obs.ravel().tolist()) == set(held)


def windows(replay, ring, start, length):
    steps = replay.window(ring, jnp.arange(ring.size[0]), start, length).steps
    return sorted(
        ids[valid].tolist() for ids, valid in zip(steps.obs[..., 0].T, steps.valid.T, strict=True)
    )


def test_a_window_follows_one_env_and_never_crosses_the_cursor():
    replay, ring = filled(7, *[[[t, 100 + t]] for t in range(5)])
    assert windows(replay, ring, 0, 3) == [
        [2, 3, 4],
        [3, 4],
        [4],
        [101, 102, 103],
        [102, 103, 104],
        [103, 104],
        [104],
    ]
    assert windows(replay, ring, -1, 1) == [[], [], [2], [3], [101], [102], [103]]


def test_a_window_ends_where_a_budget_cut_a_row():
    replay, ring = filled(9, [[0, 100]], [[1, -1]], [[2, 101]], [[3, 102]])
    assert windows(replay, ring, 0, 2) == [[0, 1], [1], [2, 3], [3], [100], [101, 102], [102]]


@pytest.mark.parametrize("updates", [0, 1_000_000])
def test_priorities(updates):
    slots, everywhere = jnp.array([5, 40, 1500]), jnp.ones(3, bool)

    def disturb(i, tree):
        return priorities.update(
            tree, slots, jnp.abs(jnp.sin(i + jnp.arange(3.0))) * 1e6, everywhere
        )

    tree = jax.lax.fori_loop(0, updates // 3, disturb, priorities.init(2000))
    tree = priorities.update(tree, slots, jnp.array([1.0, 0, 3]), everywhere)
    drawn, probability = priorities.draw(priorities.noise(jax.random.key(0), tree, 8000), tree)
    assert set(drawn.tolist()) == {5, 1500}
    assert abs((drawn == 5).mean() - 0.25) < 0.015
    weights = priorities.importance(probability, 1.0)
    np.testing.assert_allclose(weights / weights.max(), np.where(drawn == 5, 1, 1 / 3), rtol=1e-6)
