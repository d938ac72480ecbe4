"""`init_from`: starting a run with the weights of an earlier one.

What is loaded gives the same actions and values as it did. Where the new config or env would give
the weights another meaning, they are converted if that can be done, and refused otherwise.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.origins import set_by_user
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members, to_data
from jaxrl.config.values import in_words, shown, suggestion
from jaxrl.core import games
from jaxrl.core.actions import action_frame
from jaxrl.core.spaces import ActionSpace, Box, EnvSpec, box_size, named_leaves, parts_of
from jaxrl.core.types import Weights
from jaxrl.engine.state import Start
from jaxrl.errors import ConfigError
from jaxrl.learn import transfer
from jaxrl.learn.actor import Actor, parameter_shapes
from jaxrl.learn.parts import ACTOR, CRITIC, actor_parameters
from jaxrl.learn.teams.lineup import join_weights
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.env_cache import ONTO_BOUNDS, first_bounds
from jaxrl.plan.groups import configs_of
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.saved import SavedPolicy
from jaxrl.storage.stored import open_policies

# The keys that change what weights mean although their shapes may stay. An agent marks its own.
_NETWORK_KEYS = ("activation", "image_layout", "scale_images", "strides", "kwargs", "core_kwargs")
_REWARD_KEYS = ("normalize_rewards", "reward_scale")
_TANH = (
    "Only one of the two agents passes its actions through tanh, so after init_from they agree "
    "only "
    "near the middle of the bounds. To take over a policy whole, name that run as the teacher."
)


class WarmStart(NamedTuple):
    """What a batch takes from the run that `init_from` names."""

    start: Start  # [P, ...] in NumPy
    layers: dict[str, list[str]]  # the names of those that are "loaded", "padded" and "new"
    warnings: list[str]


def first_weights(batch: MemberBatch, warn: Callable[[str], None]) -> Start | None:
    """Return the weights that `init_from` names, or None if the config has no such key."""
    found = warm_start(batch, warn)
    for text in found.warnings if found else ():
        warn(text)
    return found.start if found else None


def warm_start(batch: MemberBatch, warn: Callable[[str], None]) -> WarmStart | None:
    """Load what `init_from` names. `warn` is told of faults in that run's folder."""
    origin = batch.group.config.init_from
    if origin is None:
        return None
    try:
        policies = open_policies(RunFolder.existing(origin.run), warn)
        sources, converters = members(policies.config, imports=False), dict[Any, _Converter]()

        targets = _targets(batch)

        def converted(number: int, target: _Target) -> Start:
            saved = policies.get(number, origin.best)  # it refuses a member that is not there
            source, policy = _source(sources[number].config, saved, target)
            key = id(sources[number].config), policies.batch_of(number), id(target)
            if key not in converters:
                converters[key] = _Converter(target, source, policy)
            return converters[key].start(policy)

        @functools.cache
        def load(number: int) -> Start:
            weights, loaded = zip(*(converted(number, target) for target in targets), strict=True)
            return Start(join_weights(weights, np), np.concatenate(loaded))  # type: ignore[arg-type]

        starts = [load(origin.member_for(member.number)) for member in batch.group.members]
    except ConfigError as error:
        if error.key == "init_from.parts":
            raise
        raise ConfigError.at("init_from", f"{error}") from None
    warnings = dict.fromkeys(
        text for converter in converters.values() for text in converter.warnings
    )
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *starts)
    layers = collections.defaultdict[str, list[str]](list)
    for target, converter in zip(targets, converters.values(), strict=False):
        prefix = f"{target.team.name}/" if target.team and len(targets) > 1 else ""
        for kind, names in converter.listed().items():
            layers[kind] += [prefix + name for name in names]
    return WarmStart(stacked, dict(layers), list(warnings))


class _Target(NamedTuple):
    """An actor that is to take weights: a batch's only one, or that of a team."""

    actor: Actor
    config: Config
    bounds: list[Any]  # of its Box actions, for each point of the sweep
    idle: set[str]  # the keys that it does not read
    team: games.Team | None = None


def _targets(batch: MemberBatch) -> list[_Target]:
    from jaxrl.learn.build import for_team  # it imports Flax

    group, actor = batch.group, batch.actor
    bounds = [first_bounds(config.env, group.env) for config in configs_of(group.members)]
    idle = {key for key, _, met in batch.outline.needs if not met}
    if isinstance(actor, Actor):
        return [_Target(actor, group.config, bounds, idle)]
    return [
        _Target(own, for_team(group.config, team), [*map(team.seats[0].bounds, bounds)], idle, team)
        for own, team in zip(actor.actors, actor.teams, strict=True)
    ]


def _source(config: Config, policy: SavedPolicy, target: _Target) -> tuple[Config, SavedPolicy]:
    """Pick the earlier run's team that had one of the target's players, or else its only one."""
    from jaxrl.learn.build import for_team

    if policy.spec.game is None:
        return config, policy
    teams, ours = games.teams(policy.spec), target.team.seats if target.team else ()
    names = {seat.name for seat in ours}
    found = [i for i, team in enumerate(teams) if names & {seat.name for seat in team.seats}]
    if not found and len(teams) > 1:
        raise ConfigError(
            f"that run has the teams {in_words([team.name for team in teams])}, and none of them "
            f"had {in_words(sorted(names), 'or') or 'this player'}. Use a run with those players."
        )
    number = found[0] if found else 0
    return for_team(config, teams[number]), policy.of_team(number)


class _Converter:
    """Converts the weights of the earlier run's members that have the config `source`."""

    def __init__(self, target: _Target, source: Config, example: SavedPolicy) -> None:
        self.target, self.source, self.actor = target, source, target.actor
        self.layers, self.warnings = parameter_shapes(self.actor.shapes), list[str]()
        config, own = target.config, actor_parameters(self.actor)
        keys = list(_network_keys(source, config))
        if not _same_agent(source, config):  # whose defaults differ, so all are named at once
            keys.append(("network.hidden", source.network.hidden, config.network.hidden))
        _check_same(keys, target.idle)
        found = transfer.match(
            transfer.Source(example.layout["parameters"], example.spec, source.network), self.actor
        )
        self.indices = self._chosen(found, own)
        self.entries = {
            name: was
            for tower, shared in found.entries.items()
            if any(path.startswith(tower) for path in self.indices)
            for name, was in shared.items()
        }
        heads = {path.split("/")[-2] for path in self.indices if "/" in path}
        had_q = any(path.endswith("/q/kernel") for path in example.layout["parameters"])
        self.values = bool(self.indices.keys() - own) or (had_q and "q" in heads)
        _check_same(_agent_keys(source, config, self.values), target.idle)
        self.acts = bool(heads & {"policy", "q"}) or own <= self.indices.keys()
        if self.acts:
            _check_actions(example.spec, self.actor.spec)
        paths = self.layers.items()
        self.index = np.concatenate(
            [self.indices.get(k, np.full(x, transfer.NEW)).ravel() for k, x in paths]
        )

    def _chosen(self, found: transfer.Transfer, own: set[str]) -> transfer.Indices:
        """Return the indices of the parts that are asked for, or of all that fit."""
        assert self.target.config.init_from is not None
        parts, actor = self.target.config.init_from.parts, self.actor
        known = {
            name: {k for k in self.layers if k.startswith(f"{name}/")} for name in actor.models
        }
        known = known if actor.is_plural else {actor.acting: {*self.layers}}
        known = {ACTOR: own, CRITIC: self.layers.keys() - own} | known
        if parts is None:
            acting = {k for k in own if transfer.is_body(k)} or own
            if not acting & found.indices.keys():
                reason = next(
                    (found.misfits[k] for k in sorted(acting) if k in found.misfits),
                    "that run has no such actor",
                )
                raise ConfigError(
                    f"{reason}. Use the network and the spaces that they were trained with, or "
                    "name "
                    "the other parts in init_from.parts."
                )
            for reason in dict.fromkeys(found.misfits.values()):
                layers = in_words(_layers_of(k for k, x in found.misfits.items() if x == reason))
                self.warnings.append(f"init_from leaves {layers} as new, since {reason}.")
            return found.indices
        for part in parts:
            if not (paths := known.get(part)):
                names = [name for name, paths in known.items() if paths]
                problem = (
                    f"the agent has no part {part}.{suggestion(part, names)} It has "
                    f"{in_words(names)}."
                )
            elif misfits := sorted(paths & found.misfits.keys()):
                problem = (
                    f"{part} does not fit: {found.misfits[misfits[0]]}. Make the two agree, or "
                    "leave it out."
                )
            elif not paths & found.indices.keys():
                problem = (
                    f"that run has nothing that does the job of this agent's {part}. Leave it out."
                )
            else:
                continue
            raise ConfigError.at("init_from.parts", problem)
        return {k: x for k, x in found.indices.items() if any(k in known[part] for part in parts)}

    def listed(self) -> dict[str, list[str]]:
        padded = _layers_of(k for k, x in self.indices.items() if (x == transfer.ZERO).any())
        taken = _layers_of(k for k, x in self.indices.items() if (x >= 0).any())
        layers = _layers_of(self.layers)
        return {
            "loaded": [name for name in layers if name in taken and name not in padded],
            "padded": padded,
            "new": [name for name in layers if name not in taken],
        }

    def start(self, policy: SavedPolicy) -> Start:
        saved, actor = policy.as_stored(), self.actor
        params = actor.params(np.where(self.index >= 0, saved.flat[self.index], 0))
        if self.acts and box_size(actor.spec.action):
            self.warnings += _keep_actions(params, policy, self.source, self.target)
        _set_deviation(params, self.source, self.target)
        flat: Any = np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)], dtype=np.float32)
        return Start(
            self._statistics(saved, policy.spec)._replace(flat=flat), self.index != transfer.NEW
        )

    def _statistics(self, saved: Weights, then: EnvSpec) -> Weights:
        """Return the normalisers: fresh, but for the inputs and the values that are loaded."""
        blank = self._untrained
        fresh = jax.tree.map(np.copy, blank.observations)
        old, new = transfer.observed(then), transfer.observed(self.actor.spec)
        for name, was in self.entries.items():
            if moments := fresh.get(str([*new].index(name))):
                places = transfer.old_elements(old[was], new[name])
                for own, x in zip(moments, saved.observations[str([*old].index(was))], strict=True):
                    own.flat[places] = np.broadcast_to(x, old[was].shape).ravel()
        return blank._replace(
            observations=fresh, returns=saved.returns if self.values else blank.returns
        )

    @functools.cached_property
    def _untrained(self) -> Weights:
        return jax.device_get(self.actor.untrained(jax.numpy.zeros(0)))


def _layers_of(paths: Any) -> list[str]:
    """List the layers that some parameters belong to. A vector is one by itself."""
    return list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths))


def _check_same(keys: Iterable[tuple[str, Any, Any]], idle: set[str]) -> None:
    others = [
        f"{key} {shown(to_data(theirs))}"
        for key, theirs, ours in keys
        if key not in idle and to_data(theirs) != to_data(ours)
    ]
    if others:
        raise ConfigError(f"that run has {in_words(others)}. Set the same here.")


def _network_keys(source: Config, config: Config) -> Iterator[tuple[str, Any, Any]]:
    """The keys that must be the same for any weights, each with its values in the two runs."""
    name = "normalize_observations"
    yield f"agent.{name}", getattr(source.agent, name, False), getattr(config.agent, name)
    for name in config.agent.carried:
        if hasattr(source.agent, name) or _same_agent(source, config):
            default = type(config.agent).model_fields[name].default
            yield f"agent.{name}", getattr(source.agent, name, default), getattr(config.agent, name)
    for name in _NETWORK_KEYS:
        yield f"network.{name}", getattr(source.network, name), getattr(config.network, name)
    for name in ("torso", "core"):
        old, new = (_last_name(getattr(each.network, name)) for each in (source, config))
        yield f"network.{name}", old, new
    yield "env.frame_stack", source.env.frame_stack, config.env.frame_stack


def _agent_keys(source: Config, config: Config, values: bool) -> Iterator[tuple[str, Any, Any]]:
    """The keys that must be the same if weights that estimate `values` are loaded."""
    for name in _REWARD_KEYS if values else ():
        old, new = (getattr(each.agent, name, False) for each in (source, config))
        yield f"agent.{name}", old, new


def _last_name(name: Any) -> str:
    """The user's class is known by its name alone, since its file may have moved."""
    return str(to_data(name)).rpartition(":")[2]


def _same_agent(source: Config, config: Config) -> bool:
    return _last_name(source.agent.name) == _last_name(config.agent.name)


def _check_actions(then: EnvSpec, now: EnvSpec) -> None:
    """Refuse actions that have as many numbers as those of the earlier run, with other meanings."""

    def meaning(spec: EnvSpec) -> list[Any]:
        parts = named_leaves(parts_of(spec.action))
        return [
            (name * (len(parts) > 1), x.size if isinstance(x, Box) else (x.sizes, x.starts))
            for name, x in parts
        ]

    if meaning(then) != meaning(now):
        raise ConfigError.at(
            "env",
            f"that run's action space is {then.action}, and this env's is {now.action}, whose "
            "numbers mean something else or have another range. Use an env with the same.",
        )


def _frame(space: ActionSpace, bounds: Any) -> np.ndarray:
    """The centre and the half width `[2, A]` with which an agent's numbers become the env's."""
    if getattr(space, "rescaled", False):
        return np.stack(action_frame(space, bounds))
    return np.stack([np.zeros(box_size(space)), np.ones(box_size(space))])


def _keep_actions(params: Any, policy: SavedPolicy, source: Config, target: _Target) -> list[str]:
    """Change `params` so that the env gets the same Box actions, also under other bounds.

    Returns:
        A warning, if only one of the two agents passes its actions through tanh.
    """
    actor, config, bounds, *_ = target
    then, now, same = policy.spec.action, actor.spec.action, _same_agent(source, config)
    old, frames = _frame(then, policy.bounds), [_frame(now, each) for each in bounds]
    bent = config.agent.actions in ONTO_BOUNDS
    was_bent = (
        bent if same else bool(source.agent.definition) and source.agent.actions in ONTO_BOUNDS
    )
    moved = [
        each
        for each, frame in zip(bounds, frames, strict=True)
        if not np.allclose(frame, old, rtol=1e-6, atol=0) or bent != was_bent
    ]
    if not moved:
        return []
    linear = not (bent and was_bent) and ("log_std" in actor.network.vectors or not same)
    alike = all(np.array_equal(frame, frames[0]) for frame in frames)
    if not (linear and alike and (head := _head(params, actor, "policy"))):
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
    if "log_std" in actor.network.vectors:
        own["log_std"] = own["log_std"] + np.log(np.where(scale > 0, scale, 1))
    return [_TANH] * (bent != was_bent)


def _set_deviation(params: Any, source: Config, target: _Target) -> None:
    """Put the user's `agent.initial_log_std` in place of the deviation that was learnt."""
    actor, config, name = target.actor, target.config, "initial_log_std"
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
