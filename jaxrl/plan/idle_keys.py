"""Keys that only some runs read: those that the user set in vain, and those that must be set."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxrl.config.origins import set_by_user
from jaxrl.config.schema import Config
from jaxrl.config.sections import NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.plan.groups import CompileGroup, configs_of

if TYPE_CHECKING:
    from jaxrl.networks.network import Model


class Need(NamedTuple):
    """A key that is not always read."""

    key: str  # dotted
    what: str  # the run must have for that
    met: bool


def _has_layers(model: Model, tower: NetworkConfig) -> bool:
    after_core = model.inputs and tower.core != "none"
    return bool(tower.hidden or tower.head_hidden or tower.has_image_torso or after_core)


# What some keys need, and whether a network's tower has that. See also `Key.needs`.
_NETWORK_NEEDS: list[tuple[str, str, Callable[[Model, NetworkConfig], bool]]] = [
    ("network.shared", "an actor and a critic in one network", lambda m, _: bool(m.separable)),
    ("network.channels", "network.torso: cnn or impala", lambda _, t: t.has_image_torso),
    ("network.kernel_sizes network.strides", "network.torso: cnn", lambda _, t: t.torso == "cnn"),
    ("network.core_size agent.sequence_length", "network.core", lambda _, t: t.core != "none"),
    ("network.layer_norm", "network.hidden", _has_layers),
    (
        "network.activation network.dtype",
        "network.hidden",
        lambda m, t: t.torso == "residual" or _has_layers(m, t),
    ),
]


def needs_of(config: Config, actor: Actor) -> Iterator[Need]:
    """Yield each key that is not always read."""
    towers = [(m, m.config_of(tower)) for m in actor.models.values() for tower in m.towers]
    for keys, what, met in _NETWORK_NEEDS:
        yield from (Need(key, what, any(met(*each) for each in towers)) for key in keys.split())
    for name, (what, holds) in config.agent.needs.items():
        yield Need(f"agent.{name}", what, bool(holds(actor.agent)))


def check_required(config: Config, needs: Sequence[Need]) -> None:
    """Refuse the default of a key that has none for every env, if the agent reads that key."""
    keys, idle = config.agent, {need.key for need in needs if not need.met}
    for name, switch in keys.required_with.items():
        field, key = type(keys).model_fields[name], f"agent.{name}"
        # A stored config has the default filled in, which counts only if that run read it.
        inherited = name in keys.model_fields_set and not set_by_user(config, f"agent.{switch}")
        chosen = getattr(keys, name) != field.default or set_by_user(config, key)
        if not (key in idle or chosen or inherited):
            raise ConfigError.at(
                key, f"set this key, since no default suits every env. {field.description}"
            )


def idle_key_warnings(groups: Iterable[tuple[CompileGroup, Sequence[Need]]]) -> list[str]:
    """One warning for all the keys that the user set and no member uses, if there are any."""
    idle: dict[str, str] = {}
    used: set[str] = set()
    for group, needs in groups:
        configs = configs_of(group.members)
        for key, what, met in needs:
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
