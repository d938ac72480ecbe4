"""A flat dict of arrays on disk, of which a large one such as replay is never copied whole.

Orbax writes the small arrays, from copies, while training goes on. TensorStore, which Orbax is
built on, writes each large one block by block, and reads them all.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from jaxrl import migrate
from jaxrl.storage.paths import plain_name

_BLOCK = 2**23  # bytes that are read, or written to one file, at once
_WRITES = 3  # blocks that are on their way to the disk at once
_LARGE, _LARGE_ON_AN_ACCELERATOR = 2**24, 2**28  # bytes, above which an array is not copied
Index = tuple[slice, ...]
_paste = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
_cut = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


@functools.cache
def orbax() -> Any:
    """Import Orbax, which is slow and so is left until it is needed.

    It is also kept from repeating a failure that it raises. It logs the failure and closes its
    event loop, and Python would then report each other write that had failed too, was under way
    or had not begun.
    """
    import orbax.checkpoint

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    with_traceback = logging.Formatter().format
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in with_traceback(record))
    warnings.filterwarnings("ignore", "coroutine 'async_serialize_from_host", RuntimeWarning)
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
    return orbax.checkpoint


def start_writing(folder: Path, arrays: Mapping[str, Any]) -> Callable[[], None]:
    """Write the large arrays, copy the others, and return a function that waits for their writing.

    Orbax's go into `folder`, and the large ones beside it. Every process calls both functions.
    A failure is an OSError or a ValueError.
    """
    ocp, limit = orbax(), _largest_copied(jax.default_backend() != "cpu")
    small = {name: x for name, x in arrays.items() if x.nbytes <= limit}
    for name in sorted(arrays.keys() - small):
        _write_large(_large_folder(folder, name), arrays[name])
    writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
    writer.save(plain_name(folder.parent) / folder.name, args=ocp.args.PyTreeSave(small))
    return writer.close


def _largest_copied(accelerator: bool) -> int:
    return _LARGE_ON_AN_ACCELERATOR if accelerator else _LARGE


def writing_bytes(sizes: Sequence[int], accelerator: bool) -> int:
    """The host memory that writing arrays of these sizes takes, as they are and compressed."""
    small = [size for size in sizes if size <= _largest_copied(accelerator)]
    return 2 * sum(small) + 5 * _WRITES * _BLOCK * (len(small) < len(sizes))


def _large_folder(folder: Path, name: str) -> Path:
    return plain_name(folder.parent) / "large" / quote(name, safe="")


def _large_spec(folder: Path) -> dict[str, Any]:
    # The checkpoint flushes all its files at the end.
    files = {"driver": "file", "path": f"{folder}/", "file_io_sync": False}
    return {"driver": "zarr", "kvstore": files, "fill_missing_data_reads": False}


def _write_large(folder: Path, array: Any) -> None:
    """Write what this process holds of an array, as a Zarr array with a file for each block."""
    room = _BLOCK // array.dtype.itemsize
    block: list[int] = []
    for length in reversed(array.shape):
        block.insert(0, max(1, min(length, room)))
        room //= length
    metadata = {"chunks": block, "compressor": {"id": "zstd", "level": 1}}
    spec = _large_spec(folder) | {"metadata": metadata}
    stored = ts.open(spec, create=True, open=True, dtype=array.dtype, shape=array.shape).result()
    parts = [(stored, array)]
    if isinstance(array, jax.Array):
        own = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        parts = [(stored[shard.index].translate_to[0], shard.data) for shard in own]
    pending: collections.deque[Any] = collections.deque()
    try:
        for target, source in parts:
            for index in _blocks(target):
                if len(pending) == _WRITES:
                    pending.popleft().result()
                pending.append(target[index].write(_block_of(source, index)))
    finally:
        errors = [each.exception() for each in pending]
    for error in filter(None, errors):
        raise error


def _block_of(array: Any, index: Index) -> np.ndarray:
    if isinstance(array, np.ndarray) or array.device.platform == "cpu":
        return np.asarray(array)[index].copy()  # NumPy sees a CPU's array where it lies
    sizes = tuple(part.stop - part.start for part in index)
    return np.asarray(_cut(array, tuple(part.start for part in index), sizes))


def open_arrays(folder: Path, names: Sequence[str]) -> dict[str, ts.TensorStore]:
    """Open arrays by name. Each is read only when it is turned into a NumPy array."""
    base = {"driver": "file", "path": f"{plain_name(folder)}/{migrate.arrays_folder(folder)}"}

    def spec(name: str) -> dict[str, Any]:
        large = _large_folder(folder, name)
        own = {"kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        return _large_spec(large) | ({} if os.path.isdir(large) else own)

    opening = {name: ts.open(spec(name), read=True) for name in names}
    return {name: future.result() for name, future in opening.items()}


def read_into(array: np.ndarray, stored: ts.TensorStore) -> None:
    """Fill an array of the same shape."""
    for block in _blocks(stored):
        array[block] = stored[block].read().result()


def read_through(stored: ts.TensorStore) -> None:
    """Raise a ValueError unless every number can be read."""
    for block in _blocks(stored):
        stored[block].read().result()


def _blocks(stored: ts.TensorStore) -> Iterator[Index]:
    """Slices of about a block that cover the array. None is less than was compressed together."""
    size, piece = stored.dtype.numpy_dtype.itemsize, stored.chunk_layout.read_chunk.shape or ()
    steps = [n or 1 for n in piece]
    for axis in reversed(range(len(steps))):
        more = max(1, _BLOCK // (size * math.prod(steps)))
        steps[axis] = min(stored.shape[axis], steps[axis] * more)
    axes = zip(stored.shape, steps, strict=True)
    return itertools.product(
        *([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in axes)
    )


def to_devices(stored: ts.TensorStore, rows: np.ndarray, sharding: Any) -> jax.Array:
    """`stored[rows]` on the devices. Each process reads only what its own devices hold."""
    shape = (len(rows), *stored.shape[1:])
    parts = [
        _to_device(stored[(slice(None), *index[1:])].translate_to[0], rows[index[0]], device)
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def _to_device(stored: ts.TensorStore, rows: np.ndarray, device: Any) -> jax.Array:
    """`rows` are consecutive, and then the last is repeated as padding."""
    stored, shape = stored[rows[0] : rows[-1] + 1].translate_to[0], (len(rows), *stored.shape[1:])
    blocks = list(_blocks(stored))
    if len(blocks) == 1:
        return jax.device_put(np.asarray(stored)[rows - rows[0]], device)
    result = jnp.zeros(shape, stored.dtype.numpy_dtype, device=device)
    for block in blocks:
        values, (first, *corner) = np.asarray(stored[block]), (part.start for part in block)
        result = _paste(result, values, (first, *corner))
        if block[0].stop == stored.shape[0]:
            for spare in range(stored.shape[0], len(rows)):
                result = _paste(result, values[-1:], (spare, *corner))
    return result
