"""Reading what earlier releases have stored. No other module knows how that differs from today.

Each function takes stored data, and gives it as today's jaxrl would have written it. The files
themselves stay as they are. Format 1 was written by two releases: the first (f268f07) gave an env's
spec no `revision`, and the second (a535d1e) gave it revision 2.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

Data = dict[str, Any]
_MOVED_PACKAGES = {"jaxrl.envs.host.": "jaxrl.envs.python."}


def document(data: Data) -> Data:
    """Bring a `run.json`, a `summary.json` or a checkpoint's manifest up to date."""
    for group in data.get("groups", ()) if data["format"] == 1 else ():
        if spec := group.get("spec"):
            # The first release neither rescaled actions nor widened integers, and had no frames.
            first = spec.pop("revision", 1) == 1
            spec |= {"lenient": True, "spaces_fixed": first, "whole_observations": first}
            spec["shared_counts"] = True
        for path in group.get("kernels", {}).values():
            # The first release had kernels of another kind, and did not say so.
            path.setdefault("language", "other" if path["path"] == "kernel" else None)
    return data


def config(data: Data) -> Data:
    """Bring the data of a run's `config.yaml` up to date."""
    network, log = data.get("network"), data.get("log")
    wandb = log.get("wandb") if isinstance(log, dict) else None
    first = isinstance(network, dict) and not {"image_layout", "scale_images"} & {*network}
    if first and isinstance(wandb, dict):
        # It wrote these defaults as if they had been chosen, so they would beat W&B's variables.
        for key, default in (("mode", "online"), ("project", "jaxrl")):
            if wandb.get(key) == default:
                wandb[key] = None
    return data


def lacks_quotes(config_text: str) -> bool:
    """Return whether a run's `config.yaml` has all its text without quotes, even the word `no`."""
    return "image_layout:" not in config_text  # only the first release lacks this key


def has_stale_schedule_budget(folder: Path, config: Any) -> bool:
    """Return whether a run's `schedule_budget` is to be dropped.

    Both releases set that key when a run was extended, and neither kept a record of the run's code.
    It goes if the run continues after a schedule in `fraction` has brought a learning rate to 0.
    """
    unit, end = config.fraction_budget()
    iterations, steps = config.iterations_of(config.stop) or 0, config.steps_per_iteration or 0
    length = iterations if unit == "iterations" else config.stop.env_steps or iterations * steps
    rates = [x for name, x in config.settings.items() if name.endswith("learning_rate")]
    ends_at_0 = any(getattr(x, "unit", None) == "fraction" and x.knots[-1][1] == 0 for x in rates)
    return end < length and ends_at_0 and not (folder / "code.json").exists()


def arrays_folder(folder: Path) -> str:
    """Return the part of an Orbax folder that holds its arrays.

    Under a path with brackets, the first release left them in their process's own part.
    """
    return "" if (folder / "manifest.ocdbt").exists() else "ocdbt.process_0/"


def module_name(stored: str) -> str:
    """Return today's name of a module that the pickle of a Python env refers to."""
    for old, new in _MOVED_PACKAGES.items():
        if stored.startswith(old):
            return new + stored.removeprefix(old)
    return stored
