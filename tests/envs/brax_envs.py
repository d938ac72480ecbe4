"""An env with Brax's interface and known answers, which needs no Brax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct


@struct.dataclass
class System:
    pay: Any
    colour: Any


@struct.dataclass
class State:
    obs: Any
    reward: Any
    done: Any
    metrics: dict
    info: dict


class Cart:
    """Observes the steps taken and a random start. A positive action ends the episode."""

    action_size = 1

    def __init__(self, blows_up=False, on_reset=None):
        self.sys, self.blows_up, self.on_reset = System(1.0, 0.0), blows_up, on_reset

    def reset(self, rng):
        if self.on_reset:
            jax.debug.callback(self.on_reset)
        obs = {"time": jnp.zeros(1), "start": jax.random.uniform(rng, (1,))}
        metrics = {"reward/pay": 0.0, "time": 0.0, "several": jnp.zeros(2)}
        return State(obs, 0.0, 0.0, metrics, {"rng": rng})

    def step(self, state, action):
        time, done = state.obs["time"] + 1, action[0] > 0
        state.metrics.update({"reward/pay": self.sys.pay, "time": time[0]})
        spoil = jnp.where(done & self.blows_up, jnp.nan, 0)
        obs = {**state.obs, "time": time + spoil}
        return state.replace(obs=obs, reward=self.sys.pay + spoil, done=jnp.float32(done))


def draw_pay(sys, rng):
    pay = jax.vmap(lambda key: jax.random.uniform(key, minval=5, maxval=6))(rng)
    return sys.replace(pay=pay), System(0, None)


def draw_colour(sys, rng):
    return sys.replace(colour=jax.vmap(jax.random.uniform)(rng)), System(None, 0)
