import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.replay import priorities
from jaxrl.learn.replay.buffer import Replay
from jaxrl.learn.replay.frames import Frames, entries_of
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


def stacked_play(random, stack, length, writes, share):
    """Rollouts of 3 envs with no two frames alike, of which the budget cuts some short."""
    frames = itertools.count(1)
    now, first = [[next(frames)] * stack for _ in range(3)], [True] * 3
    for write in range(writes):
        obs, after = np.zeros((2, length, 3, stack))
        starts, valid = np.zeros((2, length, 3), bool)
        for t, env in list(np.ndindex(length, 3))[: -1 if write % 7 == 3 else None]:
            obs[t, env], starts[t, env], valid[t, env] = now[env], first[env], True
            after[t, env] = now[env] = [*now[env][1:], next(frames)]
            first[env] = random.random() < (share if write < writes // 2 else 0)
            now[env] = [next(frames)] * stack if first[env] else now[env]
        wide = [x[..., None].repeat(33, -1).squeeze(2) if stack == 1 else x for x in (obs, after)]
        yield rollout_of(wide[0], next_obs=wide[1], first=starts, valid=valid)


@pytest.mark.parametrize(
    ("stack", "length", "episodes", "share"),
    [(4, 2, 20, 0.3), (1, 1, 3, 0.5), (3, 2, 2, 1), (2, 25, 5, 0.5)],
)
def test_frames_give_back_the_steps_that_were_written(stack, length, episodes, share):
    shape = (33,) if stack == 1 else (stack,)
    spec = EnvSpec(Box(shape), Discrete((2,), (0,)), frame_stack=stack)
    rollouts = list(stacked_play(np.random.default_rng(0), stack, length, 40, share))
    replay = Replay.of(rollouts[0], 20, Frames(entries_of(spec), stack, 3, 20, episodes))
    ring, steps, noise = replay.init(), [], jnp.arange(20, dtype=jnp.uint32)
    # The frames' numbers wrap on the way.
    cursor = jnp.array([replay.frames.period - 50])
    ring = ring._replace(frames=ring.frames._replace(cursor=cursor))

    @jax.jit
    def write_and_read(ring, rollout):
        ring, _ = replay.write(ring, rollout)
        return ring, replay.steps(ring, replay.draw(noise, ring))[0]

    def rows(rollout):
        return np.concatenate([rollout.obs, rollout.next_obs, rollout.first[..., None]], -1)

    for rollout in jax.device_get(rollouts):
        ring, drawn = jax.device_get(write_and_read(ring, rollout))
        steps += map(tuple, rows(rollout)[rollout.valid])
        # A step needs a frame, and each later one that starts an episode needs two.
        later = np.cumsum([0] + [1 + step[-1] for step in steps[::-1]])[:-1]
        held = min(20, (later < 20 + episodes).sum())
        assert ring.held == held and set(map(tuple, rows(drawn))) == set(steps[-held:])
    assert held == 20 and (episodes == 20 or ring.most_lost > 0)


def test_a_slot_that_was_drawn_twice_takes_its_largest_new_priority():
    slots, valid = jnp.array([5, 40, 5, 40, 5]), jnp.arange(5) < 4
    tree = priorities.update(priorities.init(64), slots, jnp.full(1, 50.0), valid)
    tree = priorities.update(tree, slots, jnp.array([3.0, 1, 2, 4, 9]), valid)
    assert (tree.levels[0].ravel()[slots[:2]].tolist(), tree.levels[1].sum()) == ([3, 4], 7)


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
