"""An extra loss for PPO. `ppo_adamw.yaml` names it."""

import jax.numpy as jnp


def logit_penalty(outputs, sample, settings):
    """Keep the policy's logits small, so that no action's probability falls to zero.

    It is called for one sample: `outputs` are the network's heads, here "policy" and "value".
    """
    logits = outputs["policy"]
    return 1e-3 * jnp.square(logits).mean(), {"largest_logit": jnp.abs(logits).max()}
