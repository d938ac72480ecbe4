"""Proximal policy optimisation (Schulman et al. 2017), with CleanRL's defaults."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class PPO(extend.EpochAgent):
    keys = {
        "gae_lambda": Key(0.95, "The lambda of generalised advantage estimation.", low=0, high=1),
        "clip_range": Key(0.2, "How far the probability ratio may leave 1.", low=0),
        "clip_value": Key(True, "Also clip the change of the value to `clip_range`."),
        "entropy_coef": Key(0.01, "The weight of the entropy bonus.", low=0),
        "value_coef": Key(
            0.5, "The weight of the value loss, which is half the squared error.", low=0
        ),
        "target_kl": Key(
            None,
            "End an iteration's epochs after the first whose mean approximate KL is above this.",
            low=0,
            above=True,
        ),
        "normalize_advantages": Key(
            True, "Standardise advantages within each minibatch of more than one sample."
        ),
        "initial_log_std": Key(
            0.0,
            "With Box actions: the log of the policy's first standard deviation. For a Box that is "
            "not centred on zero, the unit is half its width.",
            low=-20,
            high=5,
            static=True,
        ),
    }
    defaults = {
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 2.5e-4, 1: 0}},
        "agent.adam_epsilon": 1e-5,
        "network.hidden": (64, 64),
        "network.activation": "tanh",
    }
    early_stop = ("target_kl", "approx_kl")

    @functools.cached_property
    def policy(self) -> extend.Gaussian | extend.Categorical:
        space = self.action_space
        is_box = isinstance(space, extend.Box)
        return extend.Gaussian(space.size) if is_box else extend.Categorical(space.sizes)

    def networks(self) -> extend.Network:
        vectors = {}
        if isinstance(self.policy, extend.Gaussian):
            vectors["log_std"] = [self.config.initial_log_std] * self.policy.size
        return extend.Network(
            {**self.policy.heads, "value": 1},
            vectors=vectors,
            gains={"policy": 0.01},
            towers={"actor": ["policy"], "critic": ["value"]},
        )

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        return self.policy.choose(outputs, mask, noise)

    def targets(
        self, networks: extend.Networks, batch: extend.Batch, key: Array, settings: Arrays
    ) -> dict[str, Any]:
        """Generalised advantage estimation (Schulman et al. 2016)."""
        outputs, value, next_value = networks.values(batch)
        target = batch.lambda_returns(next_value, settings["gae_lambda"])
        log_prob, _ = self.policy.log_prob_entropy(outputs, batch.obs.mask, batch.action)
        return {
            "action": batch.action,
            "mask": batch.obs.mask,
            "log_prob": log_prob,  # under the policy that collected the rollout, like the value
            "value": value,
            "advantage": target - value,
            "target": target,
        }

    def standardized(self) -> list[str]:
        return ["advantage"] if self.config.normalize_advantages else []

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        """The clipped objective of equation 7, with the value and entropy terms of equation 9."""
        clip = settings["clip_range"]
        log_prob, entropy = self.policy.log_prob_entropy(outputs, sample.mask, sample.action)
        log_ratio = log_prob - sample.log_prob
        ratio = jnp.exp(log_ratio)
        clipped_ratio = jnp.clip(ratio, 1 - clip, 1 + clip)
        policy_loss = -jnp.minimum(ratio * sample.advantage, clipped_ratio * sample.advantage)

        value = self.value(outputs, sample.mask)
        squared_error = jnp.square(value - sample.target)
        if self.config.clip_value:
            clipped_value = sample.value + jnp.clip(value - sample.value, -clip, clip)
            squared_error = jnp.maximum(squared_error, jnp.square(clipped_value - sample.target))
        value_loss = 0.5 * squared_error

        loss = (
            policy_loss + settings["value_coef"] * value_loss - settings["entropy_coef"] * entropy
        )
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > clip,
        }

    def diagnostics(self, batch: extend.Batch, sample: Any) -> Arrays:
        residual, total = batch.variance(sample.advantage), batch.variance(sample.target)
        explained = 1 - residual / jnp.maximum(total, 1e-12)
        return {"explained_variance": jnp.where(total > 1e-12, explained, jnp.nan)}
