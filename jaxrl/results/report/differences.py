"""The configs behind a report: each setting's env, and the keys in which runs differ."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config.files import read_file
from jaxrl.config.guidance import RANDOM
from jaxrl.config.layers import flatten
from jaxrl.config.loading import load_record
from jaxrl.config.names import names_file
from jaxrl.config.players import AUTO, SELF
from jaxrl.config.secrets import masked
from jaxrl.config.stored import to_yaml
from jaxrl.config.sweeps import members, to_data
from jaxrl.errors import ConfigError

Keys = Mapping[str, Any]  # a config's values by dotted key
_UNSET, _MOST_CHARACTERS = "-", 60


def keys_by_member(config: Path) -> list[Keys]:
    """Read a run's `config.yaml`, and fill in each member's swept values and defaults."""
    everyone = members(load_record(config), imports=False)
    points = {id(member.config): member.config for member in everyone}
    keys = {
        point: flatten(to_data({name: x for name, x in config if name != "sweep"}))
        for point, config in points.items()
    }
    return [keys[id(member.config)] for member in everyone]


def shown_config(config: Path) -> str:
    """Return the text of a run's `config.yaml` for the page, without comments or credentials."""
    try:
        data = read_file(config)[0]
    except ConfigError:
        data = None
    if not isinstance(data, dict):
        return "This run's config.yaml cannot be read."
    return to_yaml(masked(to_data(data)))


def env_names(ids: Iterable[str]) -> dict[str, str]:
    """A short name for each `env.id`: a file's path loses the folders that it shares."""
    ids = set(ids)
    folders = [os.path.dirname(each) for each in ids if names_file(each) and os.path.isabs(each)]
    shared = os.path.join(os.path.commonpath(folders), "") if folders else ""
    return {each: each.removeprefix(shared).removeprefix("gymnax:") for each in ids}


def against(keys: Keys) -> str:
    """Name an opponent of the user's, since returns against another are on another scale."""
    other = keys.get("evaluate.opponent.run") or keys.get("evaluate.opponent", AUTO)
    return "" if other in (AUTO, SELF, RANDOM) else f" against {os.path.basename(str(other))}"


def differences(runs: Mapping[str, Sequence[Keys]]) -> list[list[str]]:
    """The keys in which runs differ, as rows of a key and its value in each run.

    A swept key has several values in one run. A key of one agent is no difference from a run of
    another agent that lacks it. Credentials are masked.
    """
    points = masked([list({id(keys): keys for keys in run}.values()) for run in runs.values()])
    one_agent = len({keys["agent.name"] for run in points for keys in run}) == 1
    names = dict.fromkeys(key for run in points for keys in run for key in keys)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in names))
    rows = []
    for key in sorted(names, key=lambda key: sections.index(key.partition(".")[0])):
        values = [list(dict.fromkeys(_text(k[key]) for k in run if key in k)) for run in points]
        compared = [x for x in values if x or one_agent or not key.startswith("agent.")]
        if len({frozenset(x if x not in ([], ["{}"]) else ["null"]) for x in compared}) > 1:
            rows.append([key, *_shortened([", ".join(x) or _UNSET for x in values])])
    return rows


def _text(value: Any) -> str:
    """A value as YAML would have it on one line."""
    if isinstance(value, str):
        return value if value.isprintable() else json.dumps(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(k)}: {_text(x)}" for k, x in value.items()) + "}"
    return json.dumps(value)


def _shortened(cells: list[str]) -> list[str]:
    """Cut long cells down to the part where they begin to differ."""
    long = [cell for cell in cells if len(cell) > _MOST_CHARACTERS]
    same = next((i for i, at in enumerate(zip(*long, strict=False)) if len(set(at)) > 1), 0)
    start = max(0, same - _MOST_CHARACTERS // 3)
    end = start + _MOST_CHARACTERS
    return [
        "..." * bool(start) + cell[start:end] + "..." * (len(cell) > end) if cell in long else cell
        for cell in cells
    ]
