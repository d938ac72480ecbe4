"""Proximal policy optimisation (Schulman et al. 2017), with CleanRL's defaults."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp, nn
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]

_LEAST_STD = 1e-3  # of a deviation that depends on the state
_BOX = ("Box actions", lambda agent: agent.continuous)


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
            "not centred on zero, the unit is half its width. With `init_from`, setting it "
            "replaces the deviation that was learnt.",
            low=-20,
            high=5,
            static=True,
            needs=_BOX,
        ),
        "squash": Key(
            False,
            "With Box actions: pass the Gaussian's draw through tanh onto the bounds, in place of "
            "clipping it.",
            carried=True,
        ),
        "state_dependent_std": Key(
            False,
            "With Box actions: the network gives the standard deviation for each state.",
            needs=_BOX,
            carried=True,
        ),
        "adaptive_kl": Key(
            None,
            "Steer the learning rate so that a minibatch's approximate KL stays near this.",
            low=0,
            above=True,
            choices=(None, float),
        ),
    }
    defaults = {
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 2.5e-4, 1: 0}},
        "agent.adam_epsilon": 1e-5,
        "network.hidden": (64, 64),
        "network.activation": "tanh",
    }
    composite_actions = True
    early_stop = ("target_kl", "approx_kl")
    steer_rate = ("adaptive_kl", "approx_kl")

    @staticmethod
    def actions(config: Any) -> str:
        return "squashed" if config.squash else "any"

    @functools.cached_property
    def policy(self) -> extend.Gaussian | extend.Categorical | extend.Hybrid:
        space = self.action_space
        if isinstance(space, extend.Box):
            return extend.Gaussian(space.size)
        if isinstance(space, extend.Discrete):
            return extend.Categorical(space.sizes)
        return extend.Hybrid(space.sizes, space.size)

    @property
    def continuous(self) -> int:
        """How many elements of an action are continuous. They come last."""
        return getattr(self.action_space, "size", 0)

    @property
    def has_std_head(self) -> bool:
        return self.continuous > 0 and self.config.state_dependent_std

    def networks(self) -> extend.Network:
        heads, vectors = self.policy.heads, {}
        if self.has_std_head:
            heads["std"] = self.continuous
        elif self.continuous:
            vectors["log_std"] = [self.config.initial_log_std] * self.continuous
        return extend.Network(
            {**heads, "value": 1},
            vectors=vectors,
            gains=dict.fromkeys(heads, 0.01),
            towers={"actor": list(heads), "critic": ["value"]},
        )

    def with_log_std(self, outputs: Arrays) -> Arrays:
        """The outputs as the policy reads them. A softplus keeps the head "std" from exploding."""
        if not self.has_std_head:
            return outputs
        first = math.exp(self.config.initial_log_std)
        shift = first + math.log(-math.expm1(-first))  # softplus(shift) is `first`
        return outputs | {"log_std": jnp.log(nn.softplus(outputs["std"] + shift) + _LEAST_STD)}

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        return self.policy.choose(self.with_log_std(outputs), mask, noise)

    def targets(
        self, networks: extend.Networks, batch: extend.Batch, key: Array, settings: Arrays
    ) -> dict[str, Any]:
        """Generalised advantage estimation (Schulman et al. 2016)."""
        outputs, value, next_value = networks.values(batch)
        target = batch.lambda_returns(next_value, settings["gae_lambda"])
        outputs = self.with_log_std(outputs)
        log_prob, _ = self.policy.log_prob_entropy(outputs, batch.obs.mask, batch.action)
        entries = {
            "action": batch.action,
            "mask": batch.obs.mask,
            "log_prob": log_prob,  # under the policy that collected the rollout, like the value
            "value": value,
            "advantage": target - value,
            "target": target,
        }
        if self.config.squash:
            drawn, mean = (x[..., -self.continuous :] for x in (batch.action, outputs["policy"]))
            entries["noise"] = (drawn - mean) * jnp.exp(-outputs["log_std"])
        return entries

    def standardized(self) -> list[str]:
        return ["advantage"] if self.config.normalize_advantages else []

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        """The clipped objective of equation 7, with the value and entropy terms of equation 9."""
        clip, outputs = settings["clip_range"], self.with_log_std(outputs)
        log_prob, entropy = self.policy.log_prob_entropy(outputs, sample.mask, sample.action)
        if self.config.squash:
            # The slope of tanh cancels in the ratio. In the entropy, one draw estimates it.
            mean = outputs["policy"][..., -self.continuous :]
            drawn = mean + jnp.exp(outputs["log_std"]) * sample.noise
            entropy += extend.Gaussian(self.continuous).log_squash(drawn)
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
