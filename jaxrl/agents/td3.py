"""Twin delayed DDPG (Fujimoto et al. 2018), with CleanRL's defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.critics import ClippedDoubleQ
from jaxrl.agents.deferred import jnp
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class TD3(ClippedDoubleQ):
    keys = {
        "exploration_noise": Key(
            0.1, "The deviation of the noise on actions, which run from -1 to 1 here.", low=0
        ),
        "target_noise": Key(0.2, "The deviation of the noise on a target's action.", low=0),
        "target_noise_clip": Key(
            0.5, "The most that the noise on a target's action can be.", low=0
        ),
    }
    defaults = {"agent.warmup_env_steps": 25_000, "agent.target_every_env_steps": 2}

    def networks(self) -> dict[str, extend.Network]:
        return {"actor": extend.Network({"policy": self.action_space.size}), **self.critics}

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        action = jnp.tanh(outputs["policy"])
        if noise is None:
            return action
        return jnp.clip(action + settings["exploration_noise"] * noise, -1, 1)

    def targets(
        self,
        networks: extend.Networks,
        target_networks: extend.Networks,
        batch: extend.Batch,
        key: Array,
        settings: Arrays,
    ) -> Arrays:
        """The lowest target critic's value of the target actor's action, smoothed by noise."""
        noise = settings["target_noise"] * self.noise(key, batch.reward.shape)
        noise = jnp.clip(noise, -settings["target_noise_clip"], settings["target_noise_clip"])
        next_action = jnp.clip(jnp.tanh(target_networks(batch.next_obs)["policy"]) + noise, -1, 1)
        return self.critic_targets(target_networks, batch, next_action)

    def actor_loss(
        self, networks: extend.Networks, obs: Any, sample: Any, key: Array, settings: Arrays
    ) -> tuple[Array, Arrays]:
        """The deterministic policy gradient, through the first critic."""
        action = jnp.tanh(networks(obs)["policy"])
        loss = -self.head.mean(networks["critic_1"](obs, action)["q"])
        return loss, {"actor_loss": loss}

    def updates(self) -> list[extend.Update]:
        every = self.config.actor_every_updates
        return [self.critic_update(), extend.Update("actor", self.actor_loss, every=every)]
