"""Layers of plain config data (a preset, a file, overrides), and how they stack."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config.files import MAX_DEPTH, KeyPath, too_deep
from jaxrl.config.names import names_file
from jaxrl.config.values import is_null
from jaxrl.errors import ConfigError

# Mappings whose own keys are dotted config keys.
DOTTED = (("sweep",), ("tune", "space"), ("pbt", "space"))
_FREE = (("env", "kwargs"), ("env", "params"), ("network", "kwargs"), *DOTTED)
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
)
_PAIRS = [
    ("collect", "steps_per_env", "episodes_per_env"),
    ("agent", "num_minibatches", "minibatch_size"),
    ("checkpoint", "every_seconds", "every_iterations"),
]
_RIVAL: dict[KeyPath, str] = {
    (section, a): b for section, *pair in _PAIRS for a, b in (pair, pair[::-1])
}


class Layer(NamedTuple):
    data: dict[str, Any]
    places: dict[KeyPath, str]  # where each key was written; () holds the place of the rest


def place_of(places: Mapping[KeyPath, str], key: str) -> str:
    """Where a dotted key, or else the nearest key above it, was written."""
    path = tuple(key.split("."))
    return next(
        (places[path[:n]] for n in range(len(path), -1, -1) if path[:n] in places), "config"
    )


def make_layer(data: Mapping[Any, Any], places: dict[KeyPath, str], folder: Path) -> Layer:
    """Nest dotted keys, and make the paths of files absolute, trying `folder` first."""
    nested: dict[str, Any] = {}
    for path, value in _entries(_plain(data, places[()]), ()):
        target = nested
        for name in path[:-1]:
            target = target.setdefault(name, {}) if isinstance(target, dict) else target
        key = ".".join(path)
        if not isinstance(target, dict) or path[-1] in target:
            raise ConfigError(f"{place_of(places, key)}: {key}: set twice. Remove one of them.")
        target[path[-1]] = _anchored(key, value, folder)
    return Layer(nested, places)


def _plain(value: Any, source: str, depth: int = 0) -> Any:
    """A copy with only Python's own containers and numbers."""
    if depth > MAX_DEPTH:
        raise too_deep(source)
    if isinstance(value, Mapping):
        return {key: _plain(item, source, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, source, depth + 1) for item in value]
    if type(value).__module__ == "numpy" and not getattr(value, "ndim", 1):
        return value.item()
    return fspath(value) if isinstance(value, PathLike) else value


def _entries(data: Mapping[Any, Any], prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in data.items():
        path = (*prefix, *str(key).strip().split("."))
        dotted = next((root for root in DOTTED if path[: len(root)] == root != path), None)
        is_domain = dotted and isinstance(value, dict) and {"low", "high", "choices"} & set(value)
        opaque = is_domain or (path[:2] in _FREE and len(path) > 2 and not dotted)
        if isinstance(value, dict) and value and "unit" not in value and not opaque:
            yield from _entries(value, path)
        elif dotted:
            yield (*dotted, ".".join(path[len(dotted) :])), value
        elif not (len(path) == 1 and path[0] in _SECTIONS and value in (None, {})):
            yield path, value


def _anchored(key: str, value: Any, folder: Path) -> Any:
    def anchor(path: str) -> str:
        try:
            beside = folder / Path(path).expanduser()
            return str((beside if beside.exists() else Path(path).expanduser()).resolve())
        except (OSError, ValueError, RuntimeError):
            return path  # reported when it is opened

    key = key.removeprefix("sweep.").removeprefix("tune.space.")
    if isinstance(value, list):
        return [_anchored(key, item, folder) for item in value]
    if isinstance(value, dict):
        return {name: _anchored(f"{key}.{name}", item, folder) for name, item in value.items()}
    if key in ("init_from", "init_from.run") and isinstance(value, str) and not is_null(value):
        return anchor(value)
    if key in ("env.id", "network.torso", "env.wrappers", "env.wrappers.id") and names_file(value):
        file, _, name = value.strip().rpartition(":")
        return f"{anchor(file)}:{name}"
    return value


def stack(base: Layer, top: Layer) -> Layer:
    """`top` over `base`. A plain value in `top` also ends an inherited sweep of its key."""
    data = base.data
    if isinstance(data.get("sweep"), dict):
        data = {**data, "sweep": {k: v for k, v in data["sweep"].items() if not has(top.data, k)}}
    return Layer(merge(data, top.data), {**base.places, **top.places, (): base.places[()]})


def merge(base: Any, top: Any, path: KeyPath = ()) -> Any:
    if path == ("init_from",) and isinstance(base, str) and isinstance(top, dict):
        base = {"run": base}
    replaces = not isinstance(base, dict) or not isinstance(top, dict) or "unit" in top
    if replaces or (not top and path in _FREE) or path[:-1] in DOTTED:
        return top
    rivals = {_RIVAL.get((*path, key)) for key, value in top.items() if not is_null(value)}
    result = {key: value for key, value in base.items() if key not in rivals}
    return result | {key: merge(base.get(key), value, (*path, key)) for key, value in top.items()}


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
