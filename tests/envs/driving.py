"""One way to play any env, so that the same assertions run over every adapter."""

import contextlib

import jax
import numpy as np

from jaxrl.config.sections import EnvConfig
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.envs import make_env
from jaxrl.envs.protocol import HostEnv
from jaxrl.plan.env_cache import with_physics


def make(env_id, **settings):
    return make_env(with_physics(EnvConfig(id=env_id, **settings), ()))


def play(env, actions, params=None, seed=0):
    """The first observation, then the observations to act on and the outcomes, stacked in time."""
    actions = np.asarray(actions, env.spec.action.dtype)
    if isinstance(env, HostEnv):
        with contextlib.closing(env.open(1)) as pool:
            first = jax.tree.map(lambda leaf: leaf[0], pool.reset([seed]))
            steps = [pool.step(action[None], np.ones(1, bool)) for action in actions]
        return first, *jax.tree.map(lambda *rows: np.concatenate(rows), *steps)

    @jax.jit
    def run(keys, params):
        starts = jax.vmap(lambda key: env.reset(key, params))(keys)
        first, state = jax.tree.map(lambda leaf: leaf[0], starts)

        def step(state, inputs):
            key, action, fresh = inputs
            obs, state, outcome = env.step(key, state, action, params, fresh)
            return state, (obs, outcome)

        later = jax.tree.map(lambda leaf: leaf[1:], starts)
        return first, *jax.lax.scan(step, state, (keys[1:], actions, later))[1]

    bits = np.random.default_rng(seed).integers(2**32, size=(len(actions) + 1, 2), dtype=np.uint32)
    return jax.device_get(run(jax.random.wrap_key_data(bits), params or {}))


def assert_keeps_its_types(env):
    """A JAX env returns what its spec says, and a state of one strong type."""
    params = dict.fromkeys(env.traced_params, np.float32(1))

    def both(key):
        fresh = env.reset(key, params)
        action = np.zeros(env.spec.action.shape, env.spec.action.dtype)
        return fresh, env.step(key, fresh[1], action, params, fresh)

    (first, start), (obs, state, outcome) = results = jax.eval_shape(both, jax.random.key(0))
    expected = jax.eval_shape(env.spec.zeros)
    assert first == obs == outcome.next_obs == expected
    assert jax.tree.flatten(start) == jax.tree.flatten(state)
    assert [(x.shape, x.dtype) for x in outcome[1:4]] == [((), "float32"), *[((), bool)] * 2]
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(results))


def of_an_earlier_release(env_id):
    """The env as a run gets it that began before its faults were refused."""
    return make_env(EnvConfig(id=env_id), [EnvSpec(Box((1,)), Box((1,)), lenient=True)])
