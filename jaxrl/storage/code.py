"""Keeping a copy of the user's code in a run folder, and holding the run to that code."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl.config import sources
from jaxrl.config.kept import RECORD, KeptCode, digest_of, kept_code
from jaxrl.config.layers import ConfigLayer, has
from jaxrl.config.loading import Overrides, override_layer
from jaxrl.config.moved import map_names, recorded_names
from jaxrl.config.names import names_file, resolve
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import layer_of
from jaxrl.config.uses import IN_SCRIPT, Use, uses_of
from jaxrl.config.values import in_words
from jaxrl.errors import ConfigError
from jaxrl.storage import files

_POLICY_KEYS = ("agent", "network")  # the sections that say what a policy's weights mean


def keep(folder: Path, uses: Mapping[str, Use]) -> None:
    """Copy the files into `folder`, and then record them. Earlier copies stay."""
    texts = {file: text for use in uses.values() for file, text in use.texts.items()}
    search = dict.fromkeys(each for use in uses.values() for each in use.folders.values())
    search |= dict.fromkeys(each for file in texts for each in sources.kept_search(file))
    root = Path(os.path.commonpath([*search, *(file.parent for file in texts)] or [folder]))

    def name(path: Path) -> str:
        return path.relative_to(root).as_posix()

    digests = {name(file): digest_of(text) for file, text in sorted(texts.items())}
    kept = f"code/{digest_of(json.dumps([digests, sorted(map(name, search))]).encode())[:8]}"
    contents = {name(file): text for file, text in texts.items()}
    contents |= {sources.SEARCH: "\n".join(map(name, search)).encode()} if texts else {}
    for path, text in contents.items():
        with files.writing(folder):
            (folder / kept / path).parent.mkdir(parents=True, exist_ok=True)
        files.replace(folder / kept / path, text)
    before = kept_code(folder)
    record = KeptCode(
        run=str(folder.resolve()),
        root=str(root),
        kept=kept,
        files=digests,
        search=list(map(name, search)),
        uses={label: list(map(name, use.folders)) for label, use in uses.items()},
        named={use.name: label for label, use in reversed(list(uses.items())) if use.name},
        earlier=[*before.earlier, *[before.files] * bool(edits(folder, uses))] if before else [],
    )
    files.write_json(folder / RECORD, record.model_dump())


def edits(folder: Path, uses: Mapping[str, Use]) -> list[Path]:
    """The files in `uses` that are not as the run in `folder` imported them."""
    record, found = kept_code(folder), list[Path]()
    for label, use in uses.items():
        if record and label in record.uses:
            own, *others = record.uses[label]
            if use.name and IN_SCRIPT in Path(own).name:
                continue  # it has moved from a script into a file, so there is nothing to compare
            before = {(Path(name).name, record.files[name]) for name in (own, *others)}
            before.add((next(iter(use.folders)).name, record.files[own]))  # it may be renamed
            found += [x for x, text in use.texts.items() if (x.name, digest_of(text)) not in before]
    return list(dict.fromkeys(found))


def refuse_edits(folder: Path, edited: list[Path], way_on: str) -> None:
    """Raise if any file has been edited. `way_on` says how to go on with the edits."""
    if edited and (record := kept_code(folder)):
        raise ConfigError(
            f"The code has changed since {folder} was trained:"
            + "".join(f"\n  {file}" for file in edited)
            + f"\nUndo that; the files as they were lie in {folder / record.kept}. Or {way_on}."
        )


def hold_study(folder: Path, config: Config) -> None:
    """Keep the code of a search, or raise if it is not the code of the trials made so far."""
    space = layer_of(config).data["tune"]["space"]
    choices = {key: x.get("choices") if isinstance(x, dict) else x for key, x in space.items()}
    for use in uses_of([config, choices]).values():
        with contextlib.suppress(ConfigError):  # the trial that needs it reports that
            resolve(use.name, "tune.space")
    uses = uses_of([config, choices])
    refuse_edits(folder, edits(folder, uses), "choose another --out, to search with the new code")
    keep(folder, uses)


def with_edited_project(layer: ConfigLayer, folder: Path) -> ConfigLayer:
    """A run's own config, with the files of a project that has moved and been edited too.

    To resume on the run's copy instead would pass over that edit in silence.
    """
    edited = {
        name.at(name.kept): name.at(name.alongside)
        for name in recorded_names(folder)
        if names_file(name.text) and name.alongside
    }
    return layer._replace(data=map_names(layer.data, lambda text: edited.get(text, text)))


def with_trained_networks(layer: ConfigLayer, folder: Path) -> ConfigLayer:
    """A run's own config, with its copy of the agent's and the network's files if they are edited.

    The saved weights would act otherwise in other code.
    """
    copies = {
        name.present(): name.at(name.kept)
        for name in recorded_names(folder)
        if name.edits_at(name.present_file())
    }

    def trained(data: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in data.items() if key.startswith(_POLICY_KEYS)}
        return data | map_names(own, lambda text: copies.get(text, text))

    sweep = layer.data.get("sweep")
    return layer._replace(data=trained(layer.data) | ({"sweep": trained(sweep)} if sweep else {}))


def env_notes(folder: Path, overrides: Overrides) -> Iterator[str]:
    """Say where the env or a baseline is not simply what it was when the run was trained."""
    replaced = has(override_layer(overrides).data, "env.id")
    for name in recorded_names(folder):
        use, file = name.record.named[name.text], name.present_file()
        keys = [key for key, files in name.record.uses.items() if files == name.files]
        if any(key.startswith("evaluate.baselines.") for key in keys) and name.edits_at(file):
            yield f"The baselines in {file} are played as they are now, edited since training."
        if replaced or not use.startswith(("env.", "evaluate.env.")):
            continue
        if edited := name.edits_at(file):
            yield (
                f"The env is built from {in_words(list(map(str, edited)))}, edited since training. "
                f"The env as it was is {name.at(name.kept)}."
            )
        elif name.present() == name.at(name.kept):
            near = name.alongside if names_file(name.text) else None
            other = f" {near} has other content; name it in an override to use it." if near else ""
            yield f"{name.original} is gone, so the run's copy of it is used.{other}"
