"""`init_from`: starting a run with the weights of an earlier one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxrl.build.programs import MemberBatch
from jaxrl.config.sweeps import members, to_data
from jaxrl.config.values import shown
from jaxrl.core.types import Weights
from jaxrl.errors import ConfigError
from jaxrl.running.resuming import open_policies
from jaxrl.storage.folder import RunFolder


def first_weights(batch: MemberBatch, warn: Callable[[str], None]) -> Weights | None:
    """Return the weights that `init_from` names, or None if the config has no such key."""
    config, origin = batch.group.config, batch.group.config.init_from
    if origin is None:
        return None
    try:
        policies = open_policies(RunFolder.existing(origin.run), warn)
        policy = policies.get(origin.member, origin.best)
        source = members(policies.config, imports=False)[origin.member].config
        pairs: list[tuple[str, Any, Any]] = [
            (f"network.{key}", getattr(source.network, key), getattr(config.network, key))
            for key in ("activation", "image_layout", "scale_images", "actor_inputs")
        ]
        for key in ("normalize_observations", "normalize_rewards", "squash"):
            pairs.append(
                (
                    f"agent.{key}",
                    getattr(source.agent, key, False),
                    getattr(config.agent, key, False),
                )
            )
        for key, theirs, ours in pairs:
            if theirs != ours:
                raise ConfigError(
                    f"that run has {key} {shown(to_data(theirs))}. Set the same here."
                )
        return policy.starting_weights(batch)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None
