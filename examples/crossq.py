"""CrossQ (Bhatt et al. 2024): SAC with BatchNorm in its critics, and no target networks."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
import optax

from jaxrl.extend import built_in


class Critic(nn.Module):
    width: int = 256

    @nn.compact
    def __call__(self, obs, action, train):
        x = nn.BatchNorm(use_running_average=not train)(jnp.concatenate([obs, action], -1))
        for _ in range(2):
            x = nn.BatchNorm(use_running_average=not train)(nn.relu(nn.Dense(self.width)(x)))
        return x


class CrossQ(built_in("sac")):
    keys = {"critic_width": 256}
    defaults = {"agent.learning_rate": 1e-3, "agent.actor_every_updates": 3}
    target_networks = False

    def networks(self):
        own = {"torso": Critic, "kwargs": {"width": self.config.critic_width}, "hidden": []}
        return {
            name: dataclasses.replace(network, config=own) if network.critic else network
            for name, network in super().networks().items()
        }

    def targets(self, networks, target_networks, batch, key, settings):
        # SAC values next actions in one batch with those from replay. Here the online critics do.
        return super().targets(networks, networks, batch, key, settings)

    def updates(self):
        adam = functools.partial(optax.adam, b1=0.5)
        return [dataclasses.replace(update, optimizer=adam) for update in super().updates()]
