"""`jaxrl export`, which writes a policy to a file of its own."""

import importlib.util
import mimetypes
import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, MemberNumber
from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

# Formats of models and data that Python's table of media types lacks.
_OTHER_FORMATS = (
    "ort pt pth pt2 ptl pte ts torchscript pb pbtxt tflite lite litert keras hdf5 savedmodel "
    "mlmodel mlpackage engine trt plan gguf safetensors ckpt orbax msgpack flax eqx npy npz pkl "
    "pickle joblib dill mat parquet mlir hlo vmfb yaml yml toml md ipynb 7z zst webp"
)


def _is_onnx(out: Path) -> bool:
    """Whether `out` names an ONNX file. Any other file is for JAX, and its name must allow that."""
    suffix = out.suffix.lower()
    if suffix == ".onnx":
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise ConfigError(
                f"{out}: an ONNX file needs onnx and onnxruntime. Install the extra: "
                'pip install ".[onnx]" in a clone of jaxrl.'
            )
        return True
    media, packing = mimetypes.MimeTypes().guess_type(f"policy{suffix}")
    if suffix != ".bin" and (media or packing or suffix[1:] in _OTHER_FORMATS.split()):
        raise ConfigError(
            f"{out}: export writes no {suffix} file. End --out in .onnx for ONNX, or in .bin or "
            ".jax for a program that JAX runs."
        )
    return False


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="Such as policy.onnx or policy.bin.")],
    member: MemberNumber = 0,
    best: Best = False,
) -> None:
    """Write one member's greedy policy as a file for ONNX or JAX, which runs without jaxrl."""
    RunFolder.existing(folder).prepare_output(out)
    as_onnx = _is_onnx(out)

    from jaxrl.api.run import load
    from jaxrl.config.values import label

    if as_onnx:
        from jaxrl.exporting.policies import to_onnx as serialized
    else:
        from jaxrl.running.policy import exported as serialized

    run = load(folder)
    files.replace(out, serialized(run.policy(member, best=best)))
    if len(run.summary) > 1:
        settings = label(run.summary[member]["settings"])
        print(f"Member {member} of {len(run.summary)} {settings}".strip(), file=sys.stderr)
    print(out)
