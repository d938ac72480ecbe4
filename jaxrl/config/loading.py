"""From what a user gives (a preset's name, a path, a dict, overrides) to a Config, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl import migrate
from jaxrl.config import imports, moved
from jaxrl.config.files import read_file
from jaxrl.config.layers import ConfigLayer, make_layer, place_of, stack
from jaxrl.config.schema import Config
from jaxrl.config.stored import readable_yaml
from jaxrl.config.sweeps import layer_of, resolved_data, validate_with_sweep
from jaxrl.config.values import shown, suggestion
from jaxrl.config.yaml_reader import YamlReader
from jaxrl.errors import ConfigError

MAX_EXTENDS = 16
Source = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Mapping[str, Any] | Sequence[str]  # a dict, or KEY=VALUE words


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    installed = package / "presets"
    folder = installed if installed.is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: Source, overrides: Overrides | None = None) -> Config:
    """The config for a new run, which takes the user's files as they are now."""
    imports.renew()
    return validate_with_sweep(load_layer(source, overrides))


def load_record(path: Path) -> Config:
    """The config that a run folder holds. This runs none of the user's code."""
    return validate_with_sweep(load_layer(path)._replace(imports=False))


def load_layer(source: Source, overrides: Overrides | None = None) -> ConfigLayer:
    if isinstance(source, Config):
        layer = layer_of(source)
    elif isinstance(source, Mapping):
        layer = _extended(make_layer(source, {(): "config"}, Path()), Path(), ())
    else:
        layer = _file_layer(_find(os.fspath(source), Path(), ""), ())
    return stack(layer, override_layer(overrides or {}))


def _find(name: str, folder: Path, where: str) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path / "config.yaml") and name.lower() not in presets():
        return path / "config.yaml"
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if name.lower() in presets():
        return presets()[name.lower()]
    hint = suggestion(name, presets()) or " `jaxrl list presets` names the presets."
    raise ConfigError(f"{where}there is no config file or preset {shown(name)}.{hint}")


def _file_layer(path: Path, chain: tuple[Path, ...]) -> ConfigLayer:
    if path.resolve() in chain or len(chain) >= MAX_EXTENDS:
        cause = "loops" if path.resolve() in chain else f"is over {MAX_EXTENDS} files long"
        names = " -> ".join(file.name for file in (*chain, path))
        raise ConfigError(f"{chain[-1]}: extends: the chain {names} {cause}. Remove one extends.")
    data, lines, resolved = read_file(path)
    if not isinstance(data, dict):
        raise ConfigError(
            f"{path}: expected keys and values like `agent: {{name: ppo}}`, got "
            f"{'an empty file' if data is None else shown(data)}."
        )
    data = moved.followed(migrate.config(data), path) if resolved else data
    places = {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()}
    return _extended(make_layer(data, places, path.parent), path.parent, (*chain, path.resolve()))


def _extended(layer: ConfigLayer, folder: Path, chain: tuple[Path, ...]) -> ConfigLayer:
    parent = layer.data.pop("extends", None)
    if parent is None:
        return layer
    where = f"{place_of(layer.places, 'extends')}: extends: "
    if not isinstance(parent, str):
        raise ConfigError(f"{where}expected one preset or path, got {shown(parent)}.")
    merged = stack(_file_layer(_find(parent.strip(), folder, where), chain), layer)
    return ConfigLayer(merged.data, {**merged.places, (): layer.places[()]})


def override_layer(overrides: Overrides) -> ConfigLayer:
    source = "overrides" if isinstance(overrides, Mapping) else "command line"
    values = overrides if isinstance(overrides, Mapping) else _parse_words(overrides)
    places = {(): source} | {tuple(str(key).split(".")): source for key in values}
    layer = make_layer(values, places, Path())
    _claim(layer.data, (), places, source)
    return layer


def _claim(
    data: Any, path: tuple[str, ...], places: dict[tuple[str, ...], str], source: str
) -> None:
    if isinstance(data, dict) and data:
        for key, value in data.items():
            _claim(value, (*path, *str(key).split(".")), places, source)
    else:
        places[path] = source


def _parse_words(words: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    reader = YamlReader()
    for word in [words] if isinstance(words, str) else words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not key or not equals:
            raise ConfigError(
                f"command line: expected KEY=VALUE without spaces, like agent.gamma=0.9; "
                f"got {shown(word)}."
            )
        if key in values:
            raise ConfigError(f"command line: {key}: set twice. Remove one of them.")
        if text.startswith("#"):
            raise ConfigError(
                f"command line: {key}: # starts a comment in YAML. For text, write "
                f"\"{key}='{text}'\"."
            )
        values[key] = reader.parse(text, f"command line: {key}", tuple(key.split("."))).data
    return values


def resolved_yaml(config: Config) -> str:
    """The text of a run's `config.yaml`."""
    return readable_yaml(resolved_data(config, exact=True))
