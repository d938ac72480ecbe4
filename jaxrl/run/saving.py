"""What a run folder records of a batch, so that its policies load without the env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.envs.protocol import env_params
from jaxrl.plan.batches import MemberBatch


def layout_of(batches: Sequence[MemberBatch]) -> list[dict[str, Any]]:
    """Describe each batch's spaces and network, and what else it learns from."""
    return [
        {
            "members": [member.number for member in batch.group.members],
            "spec": batch.group.env.spec.to_json(),
            "settings": list(batch.group.setting_names),
            "parameters": batch.outline.layout.layers,
            "digests": batch.guidance.digests(batch.group.members),
        }
        for batch in batches
    ]


def policy_arrays(batch: MemberBatch, settings: np.ndarray) -> dict[str, np.ndarray]:
    """Name the settings `[P, S]`, and the action bounds that they give, for a checkpoint."""
    env, names = batch.group.env, batch.outline.names

    def bounds_of(values: Any) -> Any:
        return env.action_bounds(env_params(names.named(values)))

    if env.bounds_vary:
        bounds = jax.device_get(jax.vmap(bounds_of)(settings))
    else:
        bounds = jax.tree.map(lambda x: np.stack([x] * len(settings)), bounds_of(settings[0]))
    return trees.to_named("policy", {"settings": settings, "bounds": bounds})
