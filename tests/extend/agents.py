"""Small agents, written against `jaxrl.extend` alone, whose right answers are known."""

import jax.numpy as jnp
import optax

from jaxrl.extend import Categorical, EpochAgent, Key, Network, Update


class Reinforce(EpochAgent):
    keys = {"trace": Key(0.9, "The lambda of the returns.", low=0, high=1), "squared": True}
    actions = "discrete"

    def networks(self):
        return Network({"policy": sum(self.action_space.sizes), "value": 1})

    def act(self, outputs, mask, noise, settings):
        return Categorical(self.action_space.sizes).choose(outputs, mask, noise)

    def targets(self, networks, batch, key, settings):
        _, value, next_value = networks.values(batch)
        target = batch.lambda_returns(next_value, settings["trace"])
        return {"action": batch.action, "target": target, "advantage": target - value}

    def loss(self, outputs, sample, settings):
        policy = Categorical(self.action_space.sizes)
        log_prob, _ = policy.log_prob_entropy(outputs, None, sample.action)
        error = jnp.square(outputs["value"][..., 0] - sample.target)
        return error - log_prob * sample.advantage, {"error": error}


class TwoCounters(Reinforce):
    """Plain SGD lowers `a` by its rate on each step, and `b` by its rate times `a` on some."""

    keys = {"b_rate": 0.5, "b_every": 3}
    defaults = {"agent.max_grad_norm": None}

    def networks(self):
        counters = {name: Network({}, vectors={"x": [0.0]}) for name in "ba"}
        return {"policy": super().networks(), **counters}

    def a_loss(self, networks, obs, sample, key, settings):
        a = networks["a"](obs)["x"][..., 0]
        return a, {"a": a}

    def b_loss(self, networks, obs, sample, key, settings):
        a, b = (networks[name](obs)["x"][..., 0] for name in "ab")
        return a * b, {"a_seen_by_b": a}

    def updates(self):
        every = self.config.b_every
        return [
            Update("a", self.a_loss, optax.sgd),
            Update("b", self.b_loss, optax.sgd, learning_rate="b_rate", every=every),
        ]


def variant(base=Reinforce, **changes):
    """An agent called Mine, which differs from `base` in these attributes."""
    return type("Mine", (base,), changes)
