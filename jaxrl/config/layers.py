"""Layers of plain config data (a preset, a file, overrides), and how they stack."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config.bounds import MAX_DEPTH, MAX_DIGITS, MAX_KEY, MAX_SIZE, size_of, too_deep
from jaxrl.config.files import preset_folder
from jaxrl.config.guidance import MINARI, RANDOM
from jaxrl.config.names import is_name, names_file
from jaxrl.config.objects import Imported
from jaxrl.config.players import AUTO, SELF
from jaxrl.config.values import is_null
from jaxrl.config.yaml_reader import KeyPath
from jaxrl.errors import ConfigError

# Mappings whose own keys are dotted config keys.
DOTTED = (("sweep",), ("tune", "space"), ("pbt", "space"))
OTHER_ENVS = (("evaluate", "env"), ("evaluate", "test_env"))  # laid over `env`
_FREE = (
    ("env", "kwargs"),
    ("env", "params"),
    ("env", "randomize"),
    ("network", "kwargs"),
    ("network", "core_kwargs"),
    ("agent", "optimizer", "kwargs"),
    *DOTTED,
)
_SECTIONS = (
    "env",
    "agent",
    "network",
    "collect",
    "stop",
    "evaluate",
    "log",
    "checkpoint",
    "runtime",
    "players",
    "self_play",
)
_NAMES = (
    "env.id",
    "env.randomize",
    "network.torso",
    "network.core",
    "env.wrappers",
    "env.wrappers.id",
    "agent.name",
    "agent.optimizer",
    "agent.optimizer.id",
    "agent.extra_loss",
    "callbacks",
    "teacher",
    "teacher.policy",
    "evaluate.opponent",
)
# The keys that take a run's folder, and those that take it as the short form of their `run`.
_POLICIES = r"init_from|teacher(\.policy)?|evaluate\.(opponent|baselines\.[^.]+)"
_PLACES = re.compile(rf"({_POLICIES})(\.run)?|demonstrations(\.source)?")
_SHORT_FORMS = {"teacher": "policy", "demonstrations": "source"}
_BITS_PER_DIGIT = 3.33
_PAIRS = [
    ("collect", "steps_per_env", "episodes_per_env"),
    ("agent", "num_minibatches", "minibatch_size"),
    ("checkpoint", "every_seconds", "every_iterations"),
    ("curriculum", "above", "below"),
]
_RIVAL: dict[KeyPath, str] = {
    (section, a): b for section, *pair in _PAIRS for a, b in (pair, pair[::-1])
}


class ConfigLayer(NamedTuple):
    data: dict[str, Any]
    places: dict[KeyPath, str]  # where each key was written; () holds the place of the rest
    imports: bool = True  # false leaves a user's agent unimported, and its keys unchecked


def place_of(places: Mapping[KeyPath, str], key: str) -> str:
    """Where a dotted key or a part of it was last written, or else the nearest key above it."""
    path = tuple(key.split("."))
    if own := [place for keys, place in places.items() if keys[: len(path)] == path]:
        return next(place for place in own if _source(place) == _source(own[-1]))
    return next(
        (places[path[:n]] for n in range(len(path), -1, -1) if path[:n] in places), "config"
    )


def culprit_of(places: Mapping[KeyPath, str], key: str, section: str | None = None) -> str:
    """The place to blame for a fault in a key. A preset is sound, so that is what lies over it.

    With `section`, only a change within that section is blamed.
    """
    place, presets = place_of(places, key), preset_folder()
    changes = [
        at
        for keys, at in places.items()
        if keys and section in (None, keys[0]) and Path(_source(at)).parent != presets
    ]
    if not changes or Path(_source(place)).parent != presets:
        return place
    written = tuple(key.split(".")) in places
    return _source(changes[-1]) + f", over {Path(place).name}" * written


def _source(place: str) -> str:
    """A place without its line."""
    return re.sub(r":\d+$", "", place)


def make_layer(data: Mapping[Any, Any], places: dict[KeyPath, str], folder: Path) -> ConfigLayer:
    """Nest dotted keys, and make the paths of files absolute, trying `folder` first."""
    nested: dict[str, Any] = {}
    for path, value in _entries(_plain(data, places[()]), ()):
        if len(path) > MAX_DEPTH:
            raise too_deep(places[()])
        target = nested
        for name in path[:-1]:
            target = target.setdefault(name, {}) if isinstance(target, dict) else target
        key = ".".join(path)
        if not isinstance(target, dict) or path[-1] in target:
            raise ConfigError(f"{place_of(places, key)}: {key}: set twice. Remove one of them.")
        target[path[-1]] = map_paths(value, lambda given: _anchored(given, folder), key)
    return ConfigLayer(nested, places)


def _plain(data: Any, source: str) -> Any:
    """A copy with only Python's own containers and numbers, and within the limits of a config."""
    size = 0

    def count(more: int) -> None:
        nonlocal size
        size += more
        if size > MAX_SIZE:
            raise ConfigError(
                f"{source}: more than {MAX_SIZE:,} values. Pass data as a NumPy array or a file."
            )

    def copy(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(source)
        if isinstance(value, list | tuple | range):
            count(len(value[: MAX_SIZE + 1]))
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, str):
            count(size_of(value) - 1)
        elif isinstance(value, int):
            if value.bit_length() > MAX_DIGITS * _BITS_PER_DIGIT:
                raise ConfigError(f"{source}: a number has over {MAX_DIGITS:,} digits. Quote it.")
        elif isinstance(value, Mapping):
            count(len(value))
            if any(len(str(copy(key, depth))) > MAX_KEY for key in value):
                raise ConfigError(f"{source}: a key has over {MAX_KEY:,} characters. Shorten it.")
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if type(value).__module__ == "numpy" and not getattr(value, "ndim", 1):
            return value.item()
        return fspath(value) if isinstance(value, PathLike) else value

    return copy(data, 0)


def _entries(data: Mapping[Any, Any], prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in data.items():
        path = (*prefix, *str(key).strip().split("."))
        dotted = next((root for root in DOTTED if path[: len(root)] == root != path), None)
        is_domain = dotted and isinstance(value, dict) and {"low", "high", "choices"} & set(value)
        own = _as_env(path)
        opaque = is_domain or (not dotted and any(own[: len(x)] == x != own for x in _FREE))
        is_schedule = isinstance(value, dict) and "unit" in value and path not in DOTTED
        if isinstance(value, dict) and value and not is_schedule and not opaque:
            yield from _entries(value, path)
        elif dotted:
            yield (*dotted, ".".join(path[len(dotted) :])), value
        elif not (len(path) == 1 and path[0] in _SECTIONS and value in (None, {})):
            yield path, value


def _as_env(path: KeyPath) -> KeyPath:
    """The keys below `evaluate.env` and `evaluate.test_env` behave like those below `env`."""
    return ("env", *path[2:]) if path[:2] in OTHER_ENVS else path


def _anchored(path: str, folder: Path) -> str:
    try:
        beside = folder / Path(path).expanduser()
        return str((beside if beside.exists() else Path(path).expanduser()).resolve())
    except (OSError, ValueError, RuntimeError):
        return path  # reported when it is opened


def takes_name(key: str) -> bool:
    """Return whether a dotted key can name something to import."""
    return key in _NAMES or key.rpartition(".")[0] == "evaluate.baselines"


def is_place(key: str, value: Any) -> bool:
    """Return whether the value of a dotted key is the path of a run or of a dataset."""
    if not (isinstance(value, str) and _PLACES.fullmatch(key)) or is_null(value):
        return False
    text = value.strip()
    return not (
        text.startswith((MINARI, "<"))
        or (key == "evaluate.opponent" and text.lower() in (AUTO, SELF))
        or (takes_name(key) and (text.lower() == RANDOM or is_name(text)))
    )


def map_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """The value of a dotted key, with `change` applied to the path of each file or run in it."""
    key = key.removeprefix(".").removeprefix("sweep.").removeprefix("tune.space.")
    key = ".".join(_as_env(tuple(key.split("."))))
    if isinstance(value, list):
        return [map_paths(item, change, key) for item in value]
    if isinstance(value, dict):
        return {name: map_paths(item, change, f"{key}.{name}") for name, item in value.items()}
    if is_place(key, value):
        return change(value)
    if not names_file(value) or not (takes_name(key) or isinstance(value, Imported)):
        return value
    file, _, name = value.strip().rpartition(":")
    named = f"{change(file)}:{name}"
    return Imported(named) if isinstance(value, Imported) else named


def stack(base: ConfigLayer, top: ConfigLayer) -> ConfigLayer:
    """`top` over `base`. A plain value in `top` also ends an inherited sweep of its key."""
    data = base.data
    if isinstance(data.get("sweep"), dict):
        data = {**data, "sweep": {k: v for k, v in data["sweep"].items() if not has(top.data, k)}}
    # Places are kept in the order in which they were written. A list is replaced with its items.
    lists = {tuple(key.split(".")) for key, x in flatten(top.data).items() if isinstance(x, list)}
    kept = {
        keys: place
        for keys, place in base.places.items()
        if keys not in top.places and not any(keys[:n] in lists for n in range(len(keys) + 1))
    }
    return ConfigLayer(merge(data, top.data), {**kept, **top.places, (): base.places[()]})


def merge(base: Any, top: Any, path: KeyPath = ()) -> Any:
    if isinstance(base, str) and isinstance(top, dict) and not is_null(base):
        dotted = ".".join(map(str, path))
        if dotted in _SHORT_FORMS or is_place(dotted, base):
            base = {_SHORT_FORMS.get(dotted, "run"): base}
    if path == ("agent", "optimizer") and isinstance(top, dict) and not is_null(base):
        base = base if isinstance(base, dict) else {"id": base}
        # Another optimiser would not take the old one's arguments.
        base = base if top.get("id", base.get("id")) == base.get("id") else {}
    if not isinstance(base, dict) or not isinstance(top, dict):
        return top
    is_schedule = "unit" in top and not any(str(name).endswith("kwargs") for name in path)
    own = _as_env(path)
    is_free = own in _FREE or path in (*OTHER_ENVS, ("evaluate", "baselines"))
    if (
        is_schedule
        or path == ("players", "teams")
        or (not top and is_free)
        or own[:-1] in (*DOTTED, ("env", "randomize"))
    ):
        return top
    if own == ("env",):
        base = _without_rival_fields(base, top)
    spelt = {str(key): key for key in base}  # a schedule's positions are numbers, but text in a key
    top = {spelt.get(key, key): value for key, value in top.items()}
    rivals = {_RIVAL.get((*path, key)) for key, value in top.items() if not is_null(value)}
    result = {key: value for key, value in base.items() if key not in rivals}
    return result | {key: merge(base.get(key), value, (*path, key)) for key, value in top.items()}


def _without_rival_fields(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """An env's field is either set or drawn, and the upper layer says which."""
    for key, rival in (("params", "randomize"), ("randomize", "params")):
        if isinstance(base.get(key), dict) and isinstance(top.get(rival), dict):
            kept = {name: x for name, x in base[key].items() if is_null(top[rival].get(name))}
            base = {**base, key: kept}
    return base


def has(data: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(data, dict) or name not in data:
            return False
        data = data[name]
    return True


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted key to value. A schedule is one value."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict) and value and "unit" not in value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
