"""TD3 (Fujimoto et al. 2018) as an agent of your own: three networks, two optimisers and replay.

jaxrl train examples/td3.yaml
"""

import jax
import jax.numpy as jnp

from jaxrl.extend import Key, Network, ReplayAgent, Update

CRITICS = ("critic_1", "critic_2")


class TD3(ReplayAgent):
    # These work like built-in keys. A float is traced: it takes schedules, and a sweep over it
    # costs no compile. An int is static.
    keys = {
        "critic_learning_rate": Key(3e-4, "The critics' step size.", low=0),
        "exploration_noise": Key(0.1, "The deviation of the noise on actions.", low=0),
        "target_noise": Key(0.2, "The deviation of the noise on the target's action.", low=0),
        "target_noise_clip": Key(0.5, "The most that this noise can be.", low=0),
        "actor_every_updates": Key(2, "Gradient steps for each step of the actor.", low=1),
    }
    defaults = {
        "agent.learning_rate": 3e-4,
        "agent.replay_capacity": 1_000_000,
        "agent.batch_size": 256,
        "agent.warmup_env_steps": 25_000,
        "agent.env_steps_per_update": 1,
        "agent.target_every_env_steps": 2,
        "agent.target_tau": 0.005,
        "network.hidden": [256, 256],
    }
    actions = "bounded"  # we act from -1 to 1, and jaxrl maps that onto the env's bounds

    def networks(self):
        size = self.action_space.size
        critic = Network({"q": 1}, inputs=size)  # it takes an action beside the observation
        return {"actor": Network({"action": size}), "critic_1": critic, "critic_2": critic}

    def act(self, outputs, mask, noise, settings):
        """`outputs` are those of the first network. Without noise, the action is the greedy one."""
        action = jnp.tanh(outputs["action"])
        if noise is None:
            return action
        return jnp.clip(action + settings["exploration_noise"] * noise, -1, 1)

    def targets(self, networks, target_networks, batch, key, settings):
        """Clipped double Q-learning, on a smoothed target policy."""
        noise = settings["target_noise"] * jax.random.normal(key, batch.action.shape)
        noise = jnp.clip(noise, -settings["target_noise_clip"], settings["target_noise_clip"])
        next_action = jnp.tanh(target_networks["actor"](batch.next_obs)["action"])
        next_action = jnp.clip(next_action + noise, -1, 1)
        next_q = jnp.minimum(*q_values(target_networks, batch.next_obs, next_action))
        # The discount is 0 after a termination, but not at a time limit.
        return {"action": batch.action, "target": batch.reward + batch.discount * next_q}

    def critic_loss(self, networks, obs, sample, key, settings):
        """Like every loss, one number for each sample, and a dict of values to log."""
        q_1, q_2 = q_values(networks, obs, sample.action)
        loss = jnp.square(q_1 - sample.target) + jnp.square(q_2 - sample.target)
        return loss, {"q_loss": loss, "q_value": q_1, "td_error": jnp.abs(q_1 - sample.target)}

    def actor_loss(self, networks, obs, sample, key, settings):
        """The gradient flows through the critic, but this update moves only the actor."""
        action = jnp.tanh(networks["actor"](obs)["action"])
        loss = -networks["critic_1"](obs, action)["q"][..., 0]
        return loss, {"actor_loss": loss}

    def updates(self):
        """One gradient step makes these in order. Each has an optimiser of its own."""
        return [
            Update(CRITICS, self.critic_loss, learning_rate="critic_learning_rate"),
            Update("actor", self.actor_loss, every=self.config.actor_every_updates),
        ]


def q_values(networks, obs, action):
    """Both critics' values of an action."""
    return [networks[name](obs, action)["q"][..., 0] for name in CRITICS]
