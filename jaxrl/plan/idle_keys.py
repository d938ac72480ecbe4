"""Keys that the user set, although nothing in the run reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from jaxrl.config.origins import set_by_user
from jaxrl.config.schema import Config
from jaxrl.config.sections import NetworkConfig
from jaxrl.learn.actor import NetworkActor
from jaxrl.networks.network import Model
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.groups import configs_of


def _has_layers(model: Model, tower: NetworkConfig) -> bool:
    after_core = model.inputs and tower.core != "none"
    return bool(tower.hidden or tower.head_hidden or tower.has_image_torso or after_core)


# What some keys need, and whether a network's tower has that. See also `Key.needs`.
_NETWORK_NEEDS: list[tuple[str, str, Callable[[Model, NetworkConfig], bool]]] = [
    ("network.shared", "an actor and a critic in one network", lambda m, _: bool(m.separable)),
    ("network.channels", "network.torso: cnn or impala", lambda _, t: t.has_image_torso),
    ("network.kernel_sizes network.strides", "network.torso: cnn", lambda _, t: t.torso == "cnn"),
    ("network.core_size agent.sequence_length", "network.core", lambda _, t: t.core != "none"),
    ("network.activation network.layer_norm network.dtype", "network.hidden", _has_layers),
]


def needs_of(config: Config, actor: NetworkActor) -> Iterator[tuple[str, str, bool]]:
    """Each key that is not always read: its dotted name, what it needs, and whether that is so."""
    towers = [(m, m.config_of(tower)) for m in actor.models.values() for tower in m.towers]
    for keys, what, met in _NETWORK_NEEDS:
        yield from ((key, what, any(met(*each) for each in towers)) for key in keys.split())
    for name, (what, holds) in config.agent.needs.items():
        yield f"agent.{name}", what, bool(holds(actor.agent))


def idle_key_warnings(batches: Sequence[MemberBatch]) -> list[str]:
    """One warning for all the keys that the user set and no member uses, if there are any."""
    idle: dict[str, str] = {}
    used: set[str] = set()
    for batch in batches:
        configs = configs_of(batch.group.members)
        for key, what, met in needs_of(batch.group.config, batch.actor):
            if met:
                used.add(key)
            elif any(_is_chosen(config, key) for config in configs):
                idle[key] = what
    parts = [f"{key} (it needs {what})" for key, what in idle.items() if key not in used]
    if not parts:
        return []
    these, them = ("This key has", "it") if len(parts) == 1 else ("These keys have", "them")
    return [f"{these} no effect in this run: {', '.join(parts)}. Remove {them}."]


def _is_chosen(config: Config, key: str) -> bool:
    searched = config.pbt and key in config.pbt.space and set_by_user(config, "pbt")
    value = functools.reduce(getattr, key.split("."), config)
    return bool(searched) or (value is not None and set_by_user(config, key))
