"""DDPG (Lillicrap et al. 2016) as an agent of your own: two networks, two optimisers and replay.

jaxrl train examples/ddpg.yaml
"""

import functools

import jax.numpy as jnp
import optax

from jaxrl.extend import Key, Network, ReplayAgent, Update


class DDPG(ReplayAgent):
    # These work like built-in keys. A float is traced: it takes schedules, and a sweep over it
    # costs no compile. An int is static, and so is a float that says so.
    keys = {
        "critic_learning_rate": Key(1e-3, "The critic's step size.", low=0),
        "critic_weight_decay": Key(1e-2, "The critic's weight decay.", low=0, static=True),
        "exploration_noise": Key(0.1, "The deviation of the noise on actions.", low=0),
        "actor_every_updates": Key(1, "Gradient steps for each step of the actor.", low=1),
    }
    defaults = {
        "agent.learning_rate": 1e-4,
        "agent.replay_capacity": 1_000_000,
        "agent.batch_size": 64,
        "agent.random_warmup": True,
        "agent.env_steps_per_update": 1,
        "agent.target_every_env_steps": 1,
        "agent.target_tau": 0.001,
        "network.hidden": [400, 300],
    }
    actions = "bounded"  # we act from -1 to 1, and jaxrl maps that onto the env's bounds

    def networks(self):
        size = self.action_space.size
        critic = Network({"q": 1}, inputs=size, critic=True)  # it also takes an action
        return {"actor": Network({"action": size}), "critic": critic}

    def act(self, outputs, mask, noise, settings):
        """`outputs` are those of the first network. Without noise, the action is the greedy one."""
        action = jnp.tanh(outputs["action"])
        if noise is None:
            return action
        return jnp.clip(action + settings["exploration_noise"] * noise, -1, 1)

    def targets(self, networks, target_networks, batch, key, settings):
        """The Bellman target, from the target copies of both networks."""
        next_action = jnp.tanh(target_networks["actor"](batch.next_obs)["action"])
        next_q = target_networks["critic"](batch.next_obs, next_action)["q"][..., 0]
        # The discount is 0 after a termination, but not at a time limit.
        return {"action": batch.action, "target": batch.reward + batch.discount * next_q}

    def critic_loss(self, networks, obs, sample, key, settings):
        """Like every loss, one number for each sample, and a dict of values to log."""
        q = networks["critic"](obs, sample.action)["q"][..., 0]
        loss = jnp.square(q - sample.target)
        return loss, {"q_loss": loss, "q_value": q, "td_error": jnp.abs(q - sample.target)}

    def actor_loss(self, networks, obs, sample, key, settings):
        """The gradient flows through the critic, but this update moves only the actor."""
        action = jnp.tanh(networks["actor"](obs)["action"])
        loss = -networks["critic"](obs, action)["q"][..., 0]
        return loss, {"actor_loss": loss}

    def updates(self):
        """One gradient step makes these in order. Each has an optimiser of its own."""
        adamw = functools.partial(optax.adamw, weight_decay=self.config.critic_weight_decay)
        return [
            Update("critic", self.critic_loss, adamw, learning_rate="critic_learning_rate"),
            Update("actor", self.actor_loss, every=self.config.actor_every_updates),
        ]
