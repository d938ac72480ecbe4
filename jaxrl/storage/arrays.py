"""A flat dict of arrays on disk. Orbax writes it, and TensorStore, which Orbax is built on, reads
it. Both work in pieces, so that neither holds a second copy of a large array such as replay."""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from jaxrl.storage.paths import plain_name

_PIECE = 2**20  # bytes that are compressed together
_BLOCK = 2**23  # bytes that are read, or written to one file, at once
_MOST_COPIED = 2**25  # bytes that a CPU may copy in order to train on while they are written
Index = tuple[slice, ...]
_paste = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


@functools.cache
def _orbax() -> Any:
    """Imported on first use, as that is slow. It is also kept from repeating a failure that it
    raises: once in its log, and once for each write that ends after its event loop has closed."""
    import orbax.checkpoint

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
    return orbax.checkpoint


def start_writing(folder: Path, arrays: Mapping[str, Any]) -> Callable[[], None]:
    """Take the arrays off the devices, and return a function that waits until they are written.

    On a CPU, large arrays are written where they lie, before this returns.
    Every process calls both. A failure is an OSError or a ValueError.
    """
    ocp, size = _orbax(), sum(x.nbytes for x in arrays.values())
    if in_place := jax.default_backend() == "cpu" and size > _MOST_COPIED:
        arrays = {name: _alias(x) if isinstance(x, jax.Array) else x for name, x in arrays.items()}
    # Without some limit, Orbax keeps all that it has compressed in one transaction.
    writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(save_concurrent_gb=10**6))
    pieces = {name: ocp.SaveArgs(chunk_byte_size=piece_bytes(x)) for name, x in arrays.items()}
    file_bytes = max(_BLOCK, *map(piece_bytes, arrays.values()))
    wanted = ocp.args.PyTreeSave(dict(arrays), pieces, ocdbt_target_data_file_size=file_bytes)
    writer.save(plain_name(folder.parent) / folder.name, args=wanted)
    if in_place:
        writer.close()
        return lambda: None
    return writer.close


def _alias(array: jax.Array) -> jax.Array:
    """Another array on the same memory. JAX 0.11 keeps the NumPy view of an array that has been
    saved, and as long as that lives, the next chunk works on a copy."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def piece_bytes(array: Any) -> int:
    """Orbax cuts an axis only by its divisors, the longest axis first. A piece must be large
    enough that an axis of prime length is never cut, or the array falls into single numbers."""
    prime = max(map(_largest_prime_factor, array.shape), default=1)
    return max(_PIECE, array.dtype.itemsize * math.prod(min(n, prime) for n in array.shape))


def writing_bytes(arrays: Sequence[Any]) -> int:
    """The memory that writing them takes: the pieces in hand, and the files that they join."""
    total = sum(x.size * x.dtype.itemsize for x in arrays)
    return min(2 * total, 4 * max(2 * _BLOCK, *map(piece_bytes, arrays)))


def _largest_prime_factor(number: int) -> int:
    small = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), None)
    return number if small is None else _largest_prime_factor(number // small)


def open_arrays(folder: Path, names: Sequence[str]) -> dict[str, ts.TensorStore]:
    """Each has a shape and a dtype, and is read only when it is turned into a NumPy array."""
    # Under a path with brackets, the first release left the arrays in their process's own part.
    part = "" if (folder / "manifest.ocdbt").exists() else "ocdbt.process_0/"
    base = {"driver": "file", "path": f"{plain_name(folder)}/{part}"}
    opening = {
        name: ts.open(
            {
                "driver": "zarr",
                "kvstore": {"driver": "ocdbt", "base": base, "path": name},
                "fill_missing_data_reads": False,
            },
            read=True,
        )
        for name in names
    }
    return {name: future.result() for name, future in opening.items()}


def read_through(stored: ts.TensorStore) -> None:
    """Raise a ValueError unless every number can be read."""
    for block in _blocks(stored):
        stored[block].read().result()


def _blocks(stored: ts.TensorStore) -> Iterator[Index]:
    """Slices of whole pieces that cover the array."""
    shape, piece = stored.shape, [n or 1 for n in stored.chunk_layout.read_chunk.shape or ()]
    size = stored.size * stored.dtype.numpy_dtype.itemsize
    if size <= _BLOCK:
        yield tuple(slice(0, n) for n in shape)
        return
    axis = int(np.argmax(np.divide(shape, piece)))
    step = piece[axis] * max(1, _BLOCK * shape[axis] // (size * piece[axis]))
    for start in range(0, shape[axis], step):
        part = slice(start, min(start + step, shape[axis]))
        yield tuple(part if i == axis else slice(0, n) for i, n in enumerate(shape))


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
