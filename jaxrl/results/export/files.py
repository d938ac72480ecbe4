"""Writing a run's policy to a file, in the format that the file's name asks for."""

from __future__ import annotations

import importlib.util
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

if TYPE_CHECKING:
    from jaxrl.results.run import Run

MAX_BATCH = 2**16


def _is_onnx(out: Path) -> bool:
    """Whether `out` names an ONNX file. If not, it must name one for JAX."""
    suffix = out.suffix.lower()
    if suffix == ".onnx":
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise ConfigError(
                f"{out}: an ONNX file needs onnx and onnxruntime. Install the extra: "
                'pip install ".[onnx]" in a clone of jaxrl.'
            )
        return True
    if suffix not in (".bin", ".jax"):
        raise ConfigError(
            f"{out}: export writes no {suffix or 'such'} file. End --out in .onnx for ONNX, or in "
            ".bin or .jax for a program that JAX runs."
        )
    return False


def export(
    run: Run | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    member: int = 0,
    best: bool = False,
    batch: int | None = None,
    player: str | int | None = None,
) -> Run:
    """Write a member's greedy policy as a file that runs without jaxrl, as `jaxrl export` does.

    Args:
        run: A run, or the path of its folder.
        out: The file. End it in `.onnx` for ONNX, or in `.bin` or `.jax` for `jax.export`.
        member: The member's number.
        best: Take the policy with the best evaluation in place of the final one.
        batch: The number of observations that the file takes in one call. With None it takes any
            number, which some runtimes do not support.
        player: In an env with several, the one whose policy it is.

    Returns:
        The run.

    Raises:
        ConfigError: The run has no such policy, or it cannot be written in that format.
    """
    if batch is not None and (type(batch) is not int or not 1 <= batch <= MAX_BATCH):
        raise ConfigError(f"batch: expected a whole number from 1 to {MAX_BATCH:,}, got {batch!r}.")
    out = Path(out).expanduser()
    folder = run if isinstance(run, str | os.PathLike) else run.path
    if folder is not None:
        RunFolder.existing(folder).prepare_output(out)
    as_onnx = _is_onnx(out)

    # JAX is imported only now, so that a mistake is reported at once.
    from jaxrl.results.policy import exported
    from jaxrl.results.run import load

    run = load(run) if isinstance(run, str | os.PathLike) else run
    policy = run.policy(member, best=best, player=player)
    if as_onnx:
        from jaxrl.results.export.policies import to_onnx

        files.replace(out, to_onnx(policy, batch, {"run": _origin(run, member, best, player)}))
    else:
        files.replace(out, exported(policy, batch))
    return run


def _origin(run: Run, member: int, best: bool, player: str | int | None) -> str:
    """Say which policy a file holds, as JSON without credentials or the machine's folders."""
    from jaxrl.config.layers import map_paths
    from jaxrl.config.secrets import masked
    from jaxrl.config.sweeps import members, to_data

    entry, config = run.summary[member], members(run.config, imports=False)[member].config
    keys = {"env": config.env, "agent": config.agent, "network": config.network}
    origin = {
        "name": run.path and run.path.name,
        "member": member,
        **({} if player is None else {"player": str(player)}),
        "seed": entry["seed"],
        "policy": "best" if best else "final",
        "iteration": entry["best_iteration" if best else "iterations"],
        "eval_return": entry["best_eval_return" if best else "eval_return"],
        "config": map_paths(to_data(keys), os.path.basename),
    }
    return json.dumps(masked(origin))
