"""`init_from`: starting a run with the weights of an earlier one.

The new run starts with the same actions and values. Where its config or its env would give the
weights another meaning, they are converted if that is exact, and refused otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl.config.origins import set_by_user
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members, to_data
from jaxrl.config.values import shown
from jaxrl.core.actions import action_frame
from jaxrl.core.spaces import ActionSpace, Box, EnvSpec, box_size, named_leaves, parts_of
from jaxrl.core.types import Weights
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor, flatten_params, is_scaled, visible
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.env_cache import first_bounds
from jaxrl.plan.groups import configs_of
from jaxrl.plan.idle_keys import Need
from jaxrl.results.saved import SavedPolicy
from jaxrl.results.stored import open_policies
from jaxrl.storage.folder import RunFolder

# The keys that change what weights mean although their shapes may stay. An agent marks its own.
_NETWORK_KEYS = (
    *("activation", "image_layout", "scale_images", "strides", "actor_inputs", "critic_inputs"),
    *("kwargs", "core_kwargs"),
)
_AGENT_KEYS = ("normalize_observations", "normalize_rewards", "reward_scale")


def first_weights(batch: MemberBatch, warn: Callable[[str], None]) -> Weights | None:
    """Return the weights that `init_from` names, or None if the config has no such key."""
    config, origin = batch.group.config, batch.group.config.init_from
    if origin is None:
        return None
    try:
        policies = open_policies(RunFolder.existing(origin.run), warn)
        policy = policies.get(origin.member, origin.best)
        source = members(policies.config, imports=False)[origin.member].config
        for key, theirs, ours in _settings(source, config, batch.outline.needs):
            if to_data(theirs) != to_data(ours):
                raise ConfigError(
                    f"that run has {key} {shown(to_data(theirs))}. Set the same here."
                )
        weights = policy.weights(batch.outline.layout)
        _check_spaces(policy.spec, batch)
        params = batch.actor.params(weights.flat)
        _keep_actions(params, policy, batch)
        _set_deviation(params, source, batch)
        return weights._replace(flat=jax.device_get(flatten_params(params)))
    except ConfigError as error:
        raise ConfigError.at("init_from", f"{error}") from None


def _settings(source: Config, config: Config, needs: list[Need]) -> Iterator[tuple[str, Any, Any]]:
    """The keys that must be the same in both runs, each with its two values."""
    idle = {key for key, _, met in needs if not met}
    for section, names in (
        ("agent", (*_AGENT_KEYS, *config.agent.carried)),
        ("network", _NETWORK_KEYS),
    ):
        theirs, ours = getattr(source, section), getattr(config, section)
        fields = type(ours).model_fields
        for name in names:
            if f"{section}.{name}" not in idle:
                # An agent that lacks a key behaves as its default would.
                default = fields[name].default if name in fields else False
                old, new = (getattr(each, name, default) for each in (theirs, ours))
                yield f"{section}.{name}", old, new
    for name in ("torso", "core"):
        # The user's module is known by its name alone, since its file may have moved.
        old, new = (str(to_data(getattr(each.network, name))) for each in (source, config))
        yield f"network.{name}", old.rpartition(":")[2], new.rpartition(":")[2]
    yield "env.frame_stack", source.env.frame_stack, config.env.frame_stack


def _check_spaces(then: EnvSpec, batch: MemberBatch) -> None:
    """Refuse spaces that have as many numbers as those of the earlier run, with other meanings."""
    network, now = batch.group.config.network, batch.actor.spec

    def meaning(parts: list[tuple[str, Any]], observed: bool) -> list[Any]:
        def of(space: Any) -> Any:
            if not isinstance(space, Box):
                return space.sizes, space.starts
            shape = space.shape if observed and network.torso != "mlp" else space.size
            return shape, observed and is_scaled(network, space)

        return [(name if len(parts) > 1 else "", of(space)) for name, space in parts]

    inputs = (
        sorted(named_leaves(visible(x, x.observation)), key=lambda p: p[0]) for x in (then, now)
    )
    actions = (named_leaves(parts_of(x.action)) for x in (then, now))
    for what, (old, new) in ("observation", inputs), ("action", actions):
        if meaning(old, what == "observation") != meaning(new, what == "observation"):
            theirs, ours = (str(jax.tree.map(str, getattr(x, what))) for x in (then, now))
            raise ConfigError.at(
                "env",
                f"that run's {what} space is {theirs}, and this env's is {ours}, whose "
                "numbers mean something else or have another range. Use an env with the same.",
            )


def _frame(space: ActionSpace, bounds: Any) -> np.ndarray:
    """The centre and the half width `[2, A]` with which an agent's numbers become the env's."""
    if getattr(space, "rescaled", False):
        return np.stack(action_frame(space, bounds))
    return np.stack([np.zeros(box_size(space)), np.ones(box_size(space))])


def _keep_actions(params: Any, policy: SavedPolicy, batch: MemberBatch) -> None:
    """Change `params` so that the env gets the same Box actions, also under other bounds."""
    actor, group = batch.actor, batch.group
    then, now = policy.spec.action, actor.spec.action
    if not box_size(now):
        return
    bounds = [first_bounds(config.env, group.env) for config in configs_of(group.members)]
    old, frames = _frame(then, policy.bounds), [_frame(now, each) for each in bounds]
    squashed = [getattr(space, "squashed", False) for space in (then, now)]
    moved = [
        each
        for each, frame in zip(bounds, frames, strict=True)
        if not np.allclose(frame, old, rtol=1e-6, atol=0) or squashed[0] != squashed[1]
    ]
    if not moved:
        return
    linear = not any(squashed) and group.config.agent.actions == "any"
    alike = all(np.array_equal(frame, frames[0]) for frame in frames)
    if not (
        linear
        and alike
        and "log_std" in actor.network.vectors
        and (head := _head(params, actor, "policy"))
    ):
        spans = [
            " to ".join(str(np.round(np.float64(x), 6).tolist()) for x in ends or ())
            for ends in (policy.bounds, moved[0])
        ]
        raise ConfigError.at(
            "env",
            f"that run's actions have the bounds {spans[0]}, and this env's {spans[1]}. The "
            "same weights would take other actions. Give the env that run's bounds, in env.kwargs, "
            "env.params or env.wrappers, and use the same agent.",
        )
    (centre, half), (new_centre, new_half) = old, frames[0]
    new_half = np.where(new_half > 0, new_half, 1)
    shift, scale = np.array([centre - new_centre, half], np.float32) / np.float32(new_half)
    logits = (len(head["bias"]) - len(scale), 0)  # those of any choices come first
    factor, offset = np.pad(scale, logits, constant_values=1), np.pad(shift, logits)
    head.update(kernel=head["kernel"] * factor, bias=offset + head["bias"] * factor)
    own = actor.by_network(params)[actor.acting]
    own["log_std"] = own["log_std"] + np.log(np.where(scale > 0, scale, 1))


def _set_deviation(params: Any, source: Config, batch: MemberBatch) -> None:
    """Put the user's `agent.initial_log_std` in place of the deviation that was learnt."""
    actor, config, name = batch.actor, batch.group.config, "initial_log_std"
    if not hasattr(config.agent, name):
        return
    value, head = getattr(config.agent, name), _head(params, actor, "std")
    if value != type(config.agent).model_fields[name].default or set_by_user(
        config, f"agent.{name}"
    ):
        if head:  # its output is added to the first deviation
            head.update(jax.tree.map(np.zeros_like, head))
        elif first := actor.network.vectors.get("log_std"):
            actor.by_network(params)[actor.acting]["log_std"] = np.array(first, np.float32)
    elif head and (theirs := getattr(source.agent, name, value)) != value:
        raise ConfigError(
            f"that run has agent.{name} {theirs:g}, which its state-dependent deviation builds on. "
            "Set this key, and the deviation starts anew from its value."
        )


def _head(params: Any, actor: Actor, name: str) -> dict[str, Any] | None:
    """The last layer of one of the acting network's heads, within `params`."""
    own, towers = actor.by_network(params)[actor.acting], actor.network.towers
    return next((own[tower][name] for tower, heads in towers.items() if name in heads), None)
