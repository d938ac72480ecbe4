"""A config's grid of settings, and the config as plain data."""

from __future__ import annotations

import datetime
import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config.ambiguity import is_free, unmarked
from jaxrl.config.bounds import MAX_SWEEP_SIZE, size_of
from jaxrl.config.layers import ConfigLayer, flatten, has, make_layer, merge, place_of
from jaxrl.config.objects import Tagged, Unsaved, is_small_array, saved
from jaxrl.config.schema import MAX_MEMBERS, Config
from jaxrl.config.secrets import masked
from jaxrl.config.section import Section
from jaxrl.config.validation import validate
from jaxrl.config.values import Range, Schedule, shown
from jaxrl.errors import ConfigError

MAX_POINTS = 10_000
_SCALARS = (str, int, float, bool, type(None))
# These describe the run as a whole.
WHOLE_RUN = (
    "extends",
    "sweep",
    "num_seeds",
    "tune",
    "callbacks",
    "runtime.distributed",
    "runtime.compile_cache",
    "log.tensorboard",
    "log.wandb",
)


class SweepPoint(NamedTuple):
    settings: dict[str, Any]  # the swept values as plain data, by dotted key
    config: Config


class Member(NamedTuple):
    number: int
    seed: int
    settings: dict[str, Any]  # its swept values, for labels, with credentials masked
    config: Config


def validate_with_sweep(layer: ConfigLayer) -> Config:
    """The config at the first point of its sweep, once every point has been found valid."""
    points = _points(layer)
    config = points[0].config
    config._given = layer.data
    if len(points) * config.num_seeds > MAX_MEMBERS:
        raise ConfigError(
            f"{place_of(layer.places, 'num_seeds')}: num_seeds: {len(points):,} settings times "
            f"{config.num_seeds:,} seeds is more than {MAX_MEMBERS:,} members. Split the run."
        )
    return config


def layer_of(config: Config) -> ConfigLayer:
    return ConfigLayer(config._given, {(): "config", **config._places}, config._imports)


def members(config: Config, imports: bool = True) -> list[Member]:
    """Every member, in sweep order with seeds fastest. `imports` is that of `ConfigLayer`."""
    points = _points(layer_of(config)._replace(imports=imports))
    pairs = itertools.product(points, range(config.num_seeds))
    return [Member(n, point.config.seed + i, *point) for n, (point, i) in enumerate(pairs)]


def _points(layer: ConfigLayer) -> list[SweepPoint]:
    sweep = layer.data.get("sweep")
    if not sweep or not isinstance(sweep, dict):
        return [SweepPoint({}, validate(layer))]
    lists = {key: values for key, values in sweep.items() if isinstance(values, list) and values}
    _check_size(layer.data, lists, place_of(layer.places, "sweep"))
    places = dict(layer.places)
    for key, values in sweep.items():
        where = places[tuple(key.split("."))] = place_of(layer.places, f"sweep.{key}")
        if any(f"{key}.".startswith(f"{whole}.") for whole in WHOLE_RUN):
            raise ConfigError(f"{where}: sweep.{key}: this holds for the whole run. Set it once.")
        drawn = key.replace("env.params.", "env.randomize.")
        if drawn != key and has(layer.data, drawn):
            raise ConfigError(f"{where}: sweep.{key}: {drawn} draws this. Remove one of them.")
        if key not in lists:
            raise ConfigError(
                f"{where}: sweep.{key}: expected a list of values like [1, 2], got "
                f"{shown(masked({key: values})[key])}."
            )
    grid = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    points = [point_at(layer._replace(places=places), settings) for settings in grid]
    labels = masked([point.settings for point in points])
    points = [SweepPoint(label, point.config) for label, point in zip(labels, points, strict=True)]
    _refuse_repeats(points, places)
    return points


def _check_size(data: dict[str, Any], sweep: dict[str, list[Any]], where: str) -> None:
    points = math.prod(map(len, sweep.values()))
    if points > MAX_POINTS:
        many = f"{points:,}" if points < 10**18 else "over 10^18"
        raise ConfigError(
            f"{where}: sweep: the grid has {many} points, and the limit is {MAX_POINTS:,}. Sweep "
            "fewer values, or use jaxrl tune."
        )
    size = points * size_of({key: value for key, value in data.items() if key != "sweep"})
    size += sum(points // len(values) * size_of(values) for values in sweep.values())
    if size > MAX_SWEEP_SIZE:
        raise ConfigError(
            f"{where}: sweep: its {points:,} points hold more than {MAX_SWEEP_SIZE:,} values "
            "together. Sweep fewer, or move data out of the config."
        )


def point_at(layer: ConfigLayer, settings: Mapping[str, Any]) -> SweepPoint:
    """The config with some dotted keys changed."""
    change = make_layer(settings, layer.places, Path()).data
    config = validate(layer._replace(data=merge(layer.data, change)))
    return SweepPoint({key: _read(config, key, value) for key, value in settings.items()}, config)


def _read(config: Config, key: str, typed: Any) -> Any:
    """A value as the config understood it: 0.001 for "1e-3"."""
    value: Any = config
    for name in key.split("."):
        if not isinstance(value, Section | dict) or name not in dict(value):
            return to_data(typed)
        value = dict(value)[name]
    return to_data(typed if isinstance(value, Section) else value)


def _refuse_repeats(points: list[SweepPoint], places: Mapping[tuple[str, ...], str]) -> None:
    seen = set()
    for point in points:
        sections = [value for name, value in point.config if name != "sweep"]
        identity = hashlib.sha256(ascii(sections).encode()).digest()
        # Objects that could not be saved differ, although they read alike.
        if identity in seen and not any(isinstance(x, Unsaved) for x in point.settings.values()):
            values = ", ".join(f"{key}={shown(value)}" for key, value in point.settings.items())
            raise ConfigError(
                f"{place_of(places, 'sweep')}: sweep: {values} would be trained twice. Remove the "
                "repeated value; num_seeds repeats a setting with other seeds."
            )
        seen.add(identity)


def to_data(value: Any, exact: bool = False, _argument: bool = False) -> Any:
    """A config, or any part of one, as data that YAML and JSON can hold.

    With `exact` it is for `config.yaml` alone, and holds the user's objects as `saved` does.
    """
    value = unmarked(value) if isinstance(value, str | int | float) else value
    if isinstance(value, Schedule | Range):
        return value.to_data()
    if isinstance(value, Section | Mapping):
        items = {unmarked(key): item for key, item in dict(value).items()}
        if not all(type(key) in _SCALARS for key in items):
            return Unsaved("<dict>")
        return {
            key: to_data(item, exact, _argument or is_free(str(key).split(".")))
            for key, item in items.items()
        }
    if isinstance(value, list | tuple):
        return [to_data(item, exact, _argument) for item in value]
    if type(value) in (*_SCALARS, Unsaved):
        return value
    if exact and _argument:
        return saved(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if is_small_array(value):
        return to_data(value.tolist())
    name = saved(value)
    return name.data if isinstance(name, Tagged) else name


def resolved_data(config: Config, exact: bool = False) -> dict[str, Any]:
    """Every key with its value, except the defaults that differ between points of the sweep."""
    points = [point.config for point in _points(layer_of(config))]
    data = to_data(points[0], exact)
    first = flatten(data)
    varying: set[str] = set()
    for point in points[1:]:
        other = flatten(to_data({name: value for name, value in point if name != "sweep"}, exact))
        keys = (key for key in first.keys() | other.keys() if not key.startswith("sweep."))
        varying |= {key for key in keys if first.get(key, ...) != other.get(key, ...)}
    given = flatten(to_data(config._given, exact))
    for key in sorted(varying):
        *parents, name = key.split(".")
        section = data
        for parent in parents:
            section = section.get(parent) if isinstance(section.get(parent), dict) else {}
        section.pop(name, None)
        if key in given and key not in config.sweep:
            section[name] = given[key]
    return data
