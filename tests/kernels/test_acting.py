import functools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels import Unsupported, rollout
from tests.kernels.reference import (
    assert_lowers,
    error,
    exactly,
    network,
    normal,
    plain,
    random_tower,
    stack,
)

TOLERANCE = 3e-3


def by_scan(tower, free, activation, features, step, state, xs, constants):
    def one(state, x):
        outputs = network([tower], free, activation, jnp.ravel(features(state, constants)))
        return step(state, outputs, x, constants)

    return jax.lax.scan(jax.vmap(one), state, xs)


def task(name, steps=12, envs=19, widths=(64,), **overrides):
    """An env with resets and frozen slots, as a function of a rollout and then of its arrays."""
    env, params = gymnax.make(name)
    params = params.replace(**{"max_steps_in_episode": 5} | overrides)
    space, rng = env.action_space(params), np.random.default_rng(0)
    discrete = hasattr(space, "n")
    actions = space.n if discrete else int(np.prod(space.shape))

    def step(state, outputs, x, constants):
        if discrete:
            action = jnp.argmax(outputs["policy"] + x["noise"])
        else:
            action = outputs["policy"] + jnp.exp(outputs["log_std"]) * x["noise"]
            action = action.reshape(space.shape)
        obs, after, reward, ended, _ = env.step_env(x["key"], state[1], action, constants["env"])
        ended |= env.is_truncated(after, constants["env"])

        def choose(old, fresh, new):
            return jnp.where(x["active"], jnp.where(ended, fresh, new), old).astype(old.dtype)

        record = {"obs": obs, "action": action, "reward": reward, "ended": ended}
        return jax.tree.map(choose, state, x["fresh"], (obs, after)), record | outputs

    def features(state, constants):
        return jnp.clip(state[0] - constants["mean"], -10, 10)

    def run(scan, tower, free, state, xs, constants):
        return scan(tower, free, "tanh", features, step, state, xs, constants)

    keys = jax.random.wrap_key_data(rng.integers(2**32, size=(steps, envs, 2), dtype=np.uint32))
    fresh = plain(jax.jit(jax.vmap(jax.vmap(lambda key: env.reset_env(key, params))))(keys))
    state = jax.tree.map(lambda x: x[-1], fresh)
    # Wide noise keeps the best action clear of the second, whatever the rounding.
    noise = normal(rng, steps, envs, actions, scale=100 if discrete else 1)
    xs = {"key": keys, "fresh": fresh, "noise": noise, "active": rng.random((steps, envs)) < 0.9}
    tower = random_tower(rng, state[0][0].size, widths, {"policy": actions, "value": 1})
    for head in tower.heads.values():
        head.bias[:] += 0.5  # an output that cancels to nothing has no meaningful relative error
    free = {} if discrete else {"log_std": normal(rng, actions, scale=0.1)}
    constants = {"env": params, "mean": normal(rng, *state[0].shape[1:], scale=0.1)}
    return run, (tower, free, state, xs, constants)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("CartPole-v1", {}),
        ("Acrobot-v1", {"torque_noise_max": 0.5}),
        ("MountainCar-v0", {}),
        ("MountainCarContinuous-v0", {}),
        ("Pendulum-v1", {}),
    ],
)
def test_classic_control_matches_a_scan(name, overrides):
    run, arrays = task(name, **overrides)
    kernel = jax.jit(functools.partial(run, rollout))
    actual, expected = kernel(*arrays), exactly(functools.partial(run, by_scan), *arrays)
    assert expected[1]["ended"].any()
    assert error(actual, expected) < TOLERANCE
    if name == "Pendulum-v1":
        assert_lowers(kernel, *arrays)


def drift(scan, tower, state, xs, gain):
    """A toy whose step closes over a traced value, and whose state holds a key."""

    def step(state, outputs, x, constants):
        key, draw = jax.random.split(jax.random.wrap_key_data(state["key"]))
        position = gain * state["position"] + x * outputs["q"]
        record = {"q": outputs["q"], "key": draw, "nothing": jnp.zeros(0)}
        return {"position": position, "key": jax.random.key_data(key)}, record

    return scan(tower, {}, "relu", lambda state, _: state["position"], step, state, xs, ())


def drift_arrays(seed, steps, envs, size, widths, norm):
    rng = np.random.default_rng(seed)
    keys = rng.integers(2**32, size=(envs, 2), dtype=np.uint32)
    state = {"position": normal(rng, envs, size), "key": keys}
    tower = random_tower(rng, size, widths, {"q": size}, norm)
    return tower, state, normal(rng, steps, envs, scale=0.1), np.float32(rng.uniform(0.5, 1))


def test_random_shape_under_vmap_and_lowered():
    rng = np.random.default_rng(1)
    shape = *rng.integers((2, 65, 2), (9, 150, 5)), rng.integers(65, 129, 2), True
    members = stack([drift_arrays(member, *shape) for member in range(3)])
    kernel, reference = (jax.vmap(functools.partial(drift, f)) for f in (rollout, by_scan))
    assert error(jax.jit(kernel)(*members), exactly(reference, *members)) < TOLERANCE
    assert_lowers(kernel, *members)


def test_huge_and_broken_envs_leave_their_neighbours_alone():
    arrays = drift_arrays(0, 3, 4, 2, (16,), False)
    arrays[1]["position"] *= np.float32([[np.nan], [1e15], [1e6], [1]])
    actual = jax.jit(functools.partial(drift, rollout))(*arrays)[1]["q"]
    expected = exactly(functools.partial(drift, by_scan), *arrays)[1]["q"]
    assert np.isnan(actual[:, 0]).all()
    for env in range(1, 4):
        assert error(actual[:, env], expected[:, env]) < TOLERANCE


@pytest.mark.parametrize(
    ("size", "step", "reason"),
    [
        (129, lambda s: s, "observations of up to 128 numbers, not 129"),
        (400, lambda s: s, "observations of up to 128 numbers, not 400"),
        (3, lambda s: s.astype(int), "changes the type of its state"),
        (3, jnp.sort, "the environment's step cannot run in a kernel: .*'sort'"),
    ],
)
def test_declines_while_tracing(size, step, reason):
    def run(tower, state, xs):
        return rollout(
            tower, {}, "tanh", lambda s, _: s, lambda s, *_: (step(s), ()), state, xs, ()
        )

    tower = random_tower(np.random.default_rng(0), size, (8,), {"q": 2})
    with pytest.raises(Unsupported, match=reason):
        jax.eval_shape(run, tower, np.zeros((2, size), np.float32), np.zeros((5, 2)))
