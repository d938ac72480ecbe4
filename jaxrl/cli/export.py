"""`jaxrl export`, which writes a policy to a file of its own."""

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
    "onnx ort pt pth pt2 ptl pte ts torchscript pb pbtxt tflite lite litert keras hdf5 savedmodel "
    "mlmodel mlpackage engine trt plan gguf safetensors ckpt orbax msgpack flax eqx npy npz pkl "
    "pickle joblib dill mat parquet mlir hlo vmfb yaml yml toml md ipynb 7z zst webp"
)


def _refuse_other_format(out: Path) -> None:
    suffix = out.suffix.lower()
    media, packing = mimetypes.MimeTypes().guess_type(f"policy{suffix}")
    if suffix != ".bin" and (media or packing or suffix[1:] in _OTHER_FORMATS.split()):
        raise ConfigError(
            f"{out}: export writes a program for jax.export, which is no {suffix} file. End --out "
            "in .bin or .jax."
        )


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file, such as policy.bin.")],
    member: MemberNumber = 0,
    best: Best = False,
) -> None:
    """Write one member's greedy policy as a file that JAX runs without jaxrl."""
    RunFolder.existing(folder).prepare_output(out)
    _refuse_other_format(out)

    from jaxrl.api.run import load
    from jaxrl.config.values import label
    from jaxrl.running.policy import exported

    run = load(folder)
    files.replace(out, exported(run.policy(member, best=best)))
    if len(run.summary) > 1:
        settings = label(run.summary[member]["settings"])
        print(f"Member {member} of {len(run.summary)} {settings}".strip(), file=sys.stderr)
    print(out)
