"""Where each weight of a network comes from in the weights of another run.

Weights move a tower at a time. A tower's body, which is all below its heads, must be the same but
for new inputs. Those get zero weights, so the tower first computes what it did.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.sections import NetworkConfig
from jaxrl.core.spaces import Box, Discrete, EnvSpec, Space
from jaxrl.learn.actor import Actor, is_scaled, parameter_shapes, visible

if TYPE_CHECKING:
    from jaxrl.networks.network import Model

NEW, ZERO = -1, -2  # in place of an index into the other run's flat weights
_BODY = re.compile(r"(torso|core|hidden_\d+(_norm)?|joined_\d+(_norm)?)/")
_CONVOLUTION = re.compile(r"torso/conv_(\d+)_")
Indices = dict[str, np.ndarray]  # for each parameter by its path, the index of each of its weights


class Source(NamedTuple):
    """What a run folder says of the network that it holds."""

    layers: Mapping[str, list[int]]
    spec: EnvSpec
    network: NetworkConfig


class Misfit(Exception):
    """Says why a tower cannot take the other run's weights."""


class Transfer(NamedTuple):
    """What can be taken from a `Source`."""

    indices: Indices  # of the parameters that can
    misfits: dict[str, str]  # for each of the others that the source has in another form, why not
    entries: dict[str, dict[str, str]]  # for each tower, the source's name of each input it shares


def is_body(path: str) -> bool:
    """Return whether a parameter lies below the heads of its tower."""
    return bool(_BODY.search(path))


def observed(spec: EnvSpec, names: tuple[str, ...] | None = None) -> dict[str, Space]:
    """Return the inputs that a tower reads by their dotted paths, in the order of its features."""
    seen = visible(spec, spec.observation)
    pairs = jax.tree.leaves_with_path(
        seen if names is None else {name: seen[name] for name in names}
    )
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}


def old_elements(old: Space, new: Space) -> np.ndarray:
    """Return where the features of an input lie among those of one that may have grown."""
    if isinstance(new, Discrete):
        return np.arange(sum(new.sizes))
    assert isinstance(old, Box)
    places = np.arange(new.size)
    return (
        places if old.size == new.size else places.reshape(new.shape)[..., : old.shape[-1]].ravel()
    )


def match(source: Source, actor: Actor) -> Transfer:
    """Find the source's weights for each of the actor's towers, heads and vectors."""
    shapes = {
        path: jax.ShapeDtypeStruct(tuple(shape), int) for path, shape in source.layers.items()
    }
    ends = itertools.accumulate(x.size for x in shapes.values())
    theirs = {
        k: np.arange(end - x.size, end).reshape(x.shape)
        for (k, x), end in zip(shapes.items(), ends, strict=True)
    }
    ours, found = parameter_shapes(actor.shapes), Transfer({}, {}, {})
    for name, model in actor.models.items():
        root = f"{name}/" * actor.is_plural
        for tower, heads in model.towers.items():
            prefix = f"{root}{tower}/"
            other = _counterpart(prefix, heads, name == actor.acting, theirs)
            own = _within(prefix, ours)
            if other is None:
                continue
            is_critic = (
                model.critic or tower == "critic" if other == prefix else other.startswith("critic")
            )
            read = source.network.critic_inputs if is_critic else source.network.actor_inputs
            try:
                given, shared = _padded(
                    _within(other, theirs), own, source, read, actor, model, tower
                )
                _check_shapes(_body(given), _body(own), prefix)
            except Misfit as reason:
                found.misfits.update(dict.fromkeys((prefix + path for path in own), str(reason)))
                continue
            found.entries[prefix] = shared
            found.indices.update({prefix + path: x for path, x in _body(given).items()})
            for head in heads:
                _add_head(found, prefix, head, given, own, isinstance(actor.spec.action, Discrete))
        for vector in model.vectors:
            if (old := theirs.get(path := root + vector)) is not None and list(old.shape) == ours[
                path
            ]:
                found.indices[path] = old
    return found


def _within(prefix: str, layers: Mapping[str, Any]) -> dict[str, Any]:
    return {path.removeprefix(prefix): x for path, x in layers.items() if path.startswith(prefix)}


def _body(layers: Mapping[str, Any]) -> dict[str, Any]:
    return {path: x for path, x in layers.items() if _BODY.match(path)}


def _counterpart(prefix: str, heads: Mapping[str, int], acts: bool, theirs: Indices) -> str | None:
    """Return the source's tower of this name, or else the one that does the same job."""

    def with_head(head: str) -> str | None:
        ending = f"/{head}/kernel"
        towers = (path[: 1 - len(ending)] for path in theirs if path.endswith(ending))
        return next((x for x in towers if head == "value" or not x.startswith("critic")), None)

    if any(path.startswith(prefix) for path in theirs) and not any(
        path.startswith(f"{prefix}shared/") for path in theirs
    ):
        return prefix
    if acts and {*heads} == {"value"}:
        return None if with_head("q") else with_head("value")
    return (with_head("policy") or with_head("q")) if acts else None


def _add_head(
    found: Transfer, prefix: str, head: str, given: Indices, own: Mapping[str, Any], discrete: bool
) -> None:
    def layers(name: str, among: Mapping[str, Any]) -> dict[str, Any]:
        pattern = re.compile(rf"{re.escape(name)}((_\d+(_norm)?)?/.*)")
        return {head + m[1]: x for path, x in among.items() if (m := pattern.fullmatch(path))}

    # Logits and Q-values choose the same greedy action. A dueling network's "value" is no critic.
    other = {"policy": "q", "q": "policy"}.get(head) if discrete else None
    wanted, same_job = layers(head, own), ("q/kernel" in given) == ("q/kernel" in own)
    old = layers(head, given) if same_job or head != "value" else {}
    if old := old or (layers(other, given) if other else {}):
        try:
            _check_shapes(old, wanted, prefix)
            found.indices.update({prefix + path: x for path, x in old.items()})
        except Misfit as reason:
            found.misfits.update(dict.fromkeys((prefix + path for path in wanted), str(reason)))


def _check_shapes(given: Indices, wanted: Mapping[str, list[int]], prefix: str) -> None:
    saved = {path: list(x.shape) for path, x in given.items()}
    for path in (path for path in (*saved, *wanted) if saved.get(path) != wanted.get(path)):
        raise Misfit(
            f"the saved weights have {saved.get(path, 'nothing')} for {prefix}{path}, and this "
            f"network has {wanted.get(path, 'nothing')}"
        )


def _padded(
    given: Indices,
    own: Mapping[str, list[int]],
    source: Source,
    read: tuple[str, ...] | None,
    actor: Actor,
    model: Model,
    tower: str,
) -> tuple[Indices, dict[str, str]]:
    """Return a tower's saved layers with room for new inputs, and the inputs of both runs."""
    from jaxrl.networks.network import feature_widths, first_layers

    config = model.config_of(tower)
    old, new = observed(source.spec, read), observed(actor.spec, config.actor_inputs)
    shared = dict(zip(new, old, strict=True)) if len(old) == len(new) == 1 else {k: k for k in old}
    changed = (
        f"that run's observation space is {_described(old)}, and this env's is {_described(new)}"
    )
    if not all(name in new and _holds(config, old[was], new[name]) for name, was in shared.items()):
        raise Misfit(f"{changed}, whose numbers mean something else or have another range")
    if len(old) == len(new) and all(
        _size(old[was]) == _size(new[name]) for name, was in shared.items()
    ):
        return given, shared
    if model.custom.torso is not None:
        raise Misfit(f"{changed}, and jaxrl cannot tell which weights of this torso read what")
    shapes = [(_size(x),) if isinstance(x, Discrete) else x.shape for x in new.values()]
    widths = feature_widths(config, shapes, model.frame_stack)
    starts = dict(zip(new, itertools.accumulate((w for w, _ in widths), initial=0), strict=False))
    kinds, names, rows = (
        dict(zip(new, widths, strict=True)),
        {was: name for name, was in shared.items()},
        [],
    )
    for was, name in ((was, names[was]) for was in old):
        width, is_image = kinds[name]
        if is_image and old[was].shape != new[name].shape:
            raise Misfit(f"{changed}, and an image cannot grow")
        rows.append(
            starts[name] + (np.arange(width) if is_image else old_elements(old[was], new[name]))
        )
    # An image's layers are numbered by its place among the inputs.
    places = {str([*old].index(was)): [*new].index(name) for name, was in shared.items()}
    given = {
        _CONVOLUTION.sub(lambda m: f"torso/conv_{places[m[1]]}_", k): x for k, x in given.items()
    }
    for path in (
        k for k in own if (m := _CONVOLUTION.match(k)) and int(m[1]) not in places.values()
    ):
        given[path] = np.full(own[path], NEW)
    features = sum(width for width, _ in widths)
    rows.append(features + np.arange(model.inputs if config.core == "none" else 0))
    kept = np.concatenate(rows)
    for path in first_layers(config, [path.partition("/")[0] for path in given]):
        if path in given and len(given[path]) == len(kept):
            grown = np.full((features + len(rows[-1]), *given[path].shape[1:]), ZERO)
            grown[kept] = given[path]
            given[path] = grown
    return given, shared


def _described(inputs: Mapping[str, Space]) -> str:
    return ", ".join(f"{name}: " * bool(name) + str(space) for name, space in inputs.items())


def _size(space: Space) -> int:
    return sum(space.sizes) if isinstance(space, Discrete) else math.prod(space.shape)


def _holds(config: NetworkConfig, old: Space, new: Space) -> bool:
    """Return whether an input is what it was, but for new elements at the end of its last axis."""
    if isinstance(old, Discrete) and isinstance(new, Discrete):
        return (old.sizes, old.starts) == (new.sizes, new.starts)
    if (
        isinstance(old, Discrete)
        or isinstance(new, Discrete)
        or is_scaled(config, old) != is_scaled(config, new)
    ):
        return False
    same = old.size == new.size if config.torso == "mlp" else old.shape == new.shape
    grown = (
        len(old.shape) == len(new.shape)
        and old.shape[:-1] == new.shape[:-1]
        and old.size < new.size
    )
    return same or grown
