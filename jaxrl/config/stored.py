"""A run's `config.yaml`: writing it, reading it again after a move, and comparing it."""

from __future__ import annotations

import filecmp
import io
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from jaxrl.config import moved
from jaxrl.config.ambiguity import doubt_about, is_free
from jaxrl.config.bounds import MAX_BYTES, MAX_VALUES, size_of
from jaxrl.config.layers import flatten, is_place
from jaxrl.config.names import names_file
from jaxrl.config.objects import UNSAVED, Tagged, Unsaved, usable
from jaxrl.config.sections import EnvConfig


def to_yaml(data: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = None
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 100
    text = io.StringIO()
    yaml.dump(dict(data), text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    """Writes one key per line, a schedule or a range on a single line, and no aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: Any, mapping: Any, flow_style: Any = None) -> Any:
        return super().represent_mapping(tag, mapping, "unit" in mapping or "low" in mapping)

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, Tagged) and isinstance(data.data, list):
            return self.represent_sequence(data.tag, data.data, flow_style=True)
        if isinstance(data, Tagged):
            return self.represent_scalar(data.tag, data.data, style="'")
        if isinstance(data, Unsaved):
            return super().represent_data(str(data))
        if isinstance(data, str) and _needs_quotes(data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def _needs_quotes(text: str) -> bool:
    """Whether, without them, the text would be refused or read back as an unsaved value."""
    return bool(doubt_about(text) or UNSAVED.fullmatch(text))


def readable_yaml(data: dict[str, Any]) -> str:
    """`data` as a file within the limits of a config. Its largest arguments give way for that."""
    largest = sorted(_arguments(data), key=lambda at: size_of(at[0][at[1]]))
    while True:
        # Writing is slow, so it is not tried on what cannot fit.
        text = to_yaml(data) if size_of(data) <= MAX_VALUES or not largest else None
        if text is not None and (len(text.encode()) <= MAX_BYTES or not largest):
            return text
        holder, name = largest.pop()
        holder[name] = Unsaved(f"<{type(holder[name]).__name__}>")


def _arguments(data: Any, inside: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each argument of an env, wrapper or network, as its container and its index there."""
    if isinstance(data, dict | list):
        for name, value in data.items() if isinstance(data, dict) else enumerate(data):
            if inside:
                yield data, name
            else:
                yield from _arguments(value, is_free(str(name).split(".")))


def usable_env(config: EnvConfig) -> EnvConfig:
    """`config` with the values that the env and its wrappers must get."""
    wrappers = tuple(
        each.model_copy(update={"kwargs": usable(each.kwargs, f"env.wrappers.{i}.kwargs")})
        for i, each in enumerate(config.wrappers)
    )
    kwargs, params = usable(config.kwargs, "env.kwargs"), usable(config.params, "env.params")
    return config.model_copy(update={"kwargs": kwargs, "params": params, "wrappers": wrappers})


def changed_keys(
    before: Mapping[str, Any], after: Mapping[str, Any], recorded: bool = False
) -> list[str]:
    """The dotted keys in which two results of `resolved_data` describe different runs.

    It is no change to give a value again that could not be saved, or a file's new place. If the
    run's code is `recorded`, it is checked by that record, and the places of its files do not
    count here.
    """
    old, new = flatten(before), flatten(after)
    if recorded:
        for keys in (old, new):
            names = {key: value for key, value in keys.items() if not is_free(key.split("."))}
            keys.update(moved.map_names(names, moved.without_place))
    unsaved = tuple(f"{key}." for key, value in old.items() if _is_unsaved(value))
    return [
        key
        for key in {**old, **new}
        if not key.startswith(unsaved) and not _same(old.get(key, {}), new.get(key, {}), key)
    ]


def _is_unsaved(value: Any) -> bool:
    return isinstance(value, str) and bool(UNSAVED.fullmatch(value))


def _same(old: Any, new: Any, key: str) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[name], new[name], key) for name in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new, itertools.repeat(key)))
    if old == new or (old != old and new != new):
        return True
    if _is_unsaved(old):
        return not _is_unsaved(new)
    if names_file(old) and names_file(new):
        (was, _, name), (now, _, new_name) = old.rpartition(":"), new.rpartition(":")
        gone = not os.path.isfile(was)
        return name == new_name and (gone or (os.path.isfile(now) and filecmp.cmp(was, now, False)))
    return is_place(key, old) and isinstance(new, str) and not os.path.exists(old)
