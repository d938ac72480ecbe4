"""Random keys as pairs of integer lanes, giving the same draws as under XLA."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry_prng_impl as threefry

from jaxrl.kernels.lanes.graph import WORD, Box, Call, Key, Lane, box, constant, each
from jaxrl.kernels.lanes.rules import Rule


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_threefry(dtype: Any) -> bool:
    return str(dtype) == f"key<{threefry.tag}>"


def wrap(words: Box) -> Box:
    return box((Key(tuple(pair)) for pair in words.reshape(-1, 2)), words.shape[:-1])


def unwrap(keys: Box) -> Box:
    return box(itertools.chain(*(key.words for key in keys.flat)), (*keys.shape, 2))


def _hash(call: Call, *operands: Box) -> list[Box]:
    pairs = each(lambda *words: Lane("threefry", WORD, words), *operands)
    return [each(lambda pair, i: Lane("part", WORD, (pair,), (i,)), pairs, i) for i in (0, 1)]


def _counters(call: Call) -> list[Box]:
    low = np.arange(np.prod(call.shape, dtype=int)).reshape(call.shape)
    return [each(lambda count: constant(count, WORD), counts) for counts in (0 * low, low)]


RULES: dict[str, Rule] = {
    "iota_2x32_shape": _counters,
    "random_clone": lambda call, keys: keys,
    "random_unwrap": lambda call, keys: unwrap(keys),
    "random_wrap": lambda call, words: wrap(words),
    "threefry2x32": _hash,
}

# JAX's own definitions on the words of one key, so that its settings for threefry hold here too.
DEFINITIONS: dict[str, Callable] = {
    "random_bits": lambda params, key: threefry.random_bits(
        key, params["bit_width"], params["shape"]
    ),
    "random_fold_in": lambda params, key, data: threefry.fold_in(key, data),
    "random_seed": lambda params, seed: threefry.seed(seed),
    "random_split": lambda params, key: threefry.split(key, params["shape"]),
}
