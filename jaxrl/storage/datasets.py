"""Recorded steps as arrays by name, from an `.npz` file or from Minari.

The names are `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. An entry of a
Dict or a Tuple has its dotted path after that, as in `obs.position`. Each array has a row for each
step.
"""

from __future__ import annotations

import importlib.util
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.config.guidance import MINARI
from jaxrl.core.spaces import named_leaves
from jaxrl.errors import ConfigError
from jaxrl.storage import files

KEY = "demonstrations.source"
Arrays = dict[str, np.ndarray]


def named(**trees: Any) -> Arrays:
    """Name the arrays in some dicts and tuples as a dataset does."""
    return dict(named_leaves(trees))


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        np.savez_compressed(file, **arrays)


def read(source: str) -> Arrays:
    """Read the dataset that `demonstrations.source` names. Nothing is unpickled or downloaded."""
    if source.startswith(MINARI):
        return _from_minari(source.removeprefix(MINARI))
    try:
        with open(source, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name.replace("/", "."): archive[name] for name in archive}
    except OSError as error:
        raise ConfigError.at(
            KEY, f"could not read {source}: {files.cause_of(error)}. Correct the path."
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ConfigError.at(
            KEY,
            f"{source} is not an .npz file of plain arrays. Write it with numpy.savez, and give "
            "each entry of a Dict an array of its own, named like obs.position.",
        ) from None


def _from_minari(name: str) -> Arrays:
    if importlib.util.find_spec("minari") is None:
        raise ConfigError.at(
            KEY, 'this needs the minari extra. In a clone of jaxrl, run: pip install ".[minari]"'
        )
    import minari

    try:
        dataset = minari.load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise ConfigError.at(
            KEY, f"Minari could not open {name}. To fetch it, run: minari download {name}\n{error}"
        ) from None
    episodes = []
    for episode in dataset.iterate_episodes():
        ends, seen = np.asarray(episode.terminations, bool), named(obs=episode.observations)
        last = np.arange(len(ends)) == len(ends) - 1
        episodes.append(
            named(
                action=episode.actions,
                reward=episode.rewards,
                terminated=ends,
                truncated=last & ~ends,
            )
            | {key: x[:-1] for key, x in seen.items()}
            | {f"next_{key}": x[1:] for key, x in seen.items()}
        )
    return {
        key: np.concatenate([each[key] for each in episodes]) for key in next(iter(episodes), ())
    }
