"""Move lanes between device memory and a kernel. Each array has a buffer [*leading, words]."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels import backend
from jaxrl.kernels.lanes import keys
from jaxrl.kernels.lanes.graph import WORD, Lane
from jaxrl.kernels.lanes.program import Values, Words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Port:
    """Buffers and the lane in each of their columns. A launch turns the buffers into refs."""

    buffers: tuple[Any, ...]
    words: tuple[Words, ...] = dataclasses.field(metadata={"static": True})

    def read(self, wanted: Collection[Lane], *index: backend.Index) -> Values:
        return {
            lane: backend.load(ref, *index, column)
            for ref, column, lane in self._columns()
            if lane in wanted
        }

    def write(self, values: Mapping[Lane, Array], *index: backend.Index) -> None:
        for ref, column, lane in self._columns():
            backend.store(ref, values[lane], *index, column)

    def _columns(self) -> list[tuple[Any, int, Lane]]:
        return [
            (ref, column, lane)
            for ref, words in zip(self.buffers, self.words, strict=True)
            for column, lane in enumerate(words.lanes)
        ]


def source(arrays: Any, tree: Any, wanted: Collection[Lane], leading: tuple[int, ...] = ()) -> Port:
    """A port for the arguments `tree`. Arrays with no wanted lane stay out, for XLA to drop."""
    used = [
        (jnp.asarray(x), words)
        for x, words in zip(jax.tree.leaves(arrays), jax.tree.leaves(tree), strict=True)
        if any(lane in wanted for lane in words.lanes)
    ]
    buffers = tuple(_buffer(x, words, leading) for x, words in used)
    return Port(buffers, tuple(words for _, words in used))


def sink(tree: Any, leading: tuple[int, ...]) -> Port:
    """A port that asks a launch for the buffers of the results `tree`."""
    used = tuple(words for words in jax.tree.leaves(tree) if words.lanes)
    return Port(tuple(_buffer_shape(words, leading) for words in used), used)


def assemble(tree: Any, leading: tuple[int, ...], *ports: Port) -> Any:
    """The results `tree` as arrays, from the sinks that a launch has filled."""
    buffers = {w: x for port in ports for w, x in zip(port.words, port.buffers, strict=True)}

    def array(words: Words) -> Array:
        x = buffers[words] if words.lanes else jnp.zeros_like(_buffer_shape(words, leading))
        if keys.is_key(words.dtype):
            data = x.reshape(*leading, *words.shape, 2)
            return jax.random.wrap_key_data(data, impl="threefry2x32")
        return x.reshape(leading + words.shape)

    return jax.tree.map(array, tree)


def _buffer(x: Array, words: Words, leading: tuple[int, ...]) -> Array:
    # Loads are padded with zeros, so a short array would otherwise pass unnoticed.
    if x.shape != leading + words.shape:
        raise ValueError(f"expected an array with leading axes {leading}, not of shape {x.shape}")
    data = jax.random.key_data(x) if keys.is_key(x.dtype) else x
    return data.reshape(*leading, len(words.lanes))


def _buffer_shape(words: Words, leading: tuple[int, ...]) -> Any:
    dtype = WORD if keys.is_key(words.dtype) else words.dtype
    return jax.ShapeDtypeStruct((*leading, len(words.lanes)), dtype)
