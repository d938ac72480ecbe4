"""A multilayer perceptron's parameters, and its forward and backward pass on a tile of rows.

On chip every width is padded with zeros to a power of two. Padding units stay at zero, because
their weights, biases and layer-norm scales are zero and both activations map zero to zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels import backend, lanes
from jaxrl.kernels.backend import SMALLEST_PRODUCT, Span, padded
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.precision import Operand, narrow, narrow_fraction, product

WIDEST, DEEPEST, WIDEST_HEAD = 128, 3, 64
NORM_EPSILON = 1e-6
_SHARED_FOR_TILES = 40 * 1024  # bytes


class Layer(NamedTuple):
    """A dense layer, with an optional layer norm between it and the activation."""

    kernel: Any  # [in, out]
    bias: Any  # [out]
    scale: Any = None  # [out]
    offset: Any = None  # [out]


class Tower(NamedTuple):
    """Hidden layers, and linear heads that all read the last of them."""

    hidden: tuple[Layer, ...]
    heads: dict[str, Layer]


class Loaded(NamedTuple):
    """A layer on chip. Its vectors are rows [1, padded out]."""

    kernel: Operand | None  # None where the product is taken outside the kernel
    bias: Array
    scale: Array | None
    offset: Array | None
    width: int


class LoadedTower(NamedTuple):
    hidden: list[Loaded]
    heads: dict[str, Loaded]


class Activated(NamedTuple):
    """A hidden layer's result [rows, padded out], and what its backward pass needs."""

    output: Operand
    slope: Array
    normalised: Array | None
    inverse_deviation: Array | None  # [rows, 1]


def check(towers: Sequence[Tower], free: dict[str, Array], activation: str) -> None:
    """Raise `Unsupported` unless the Triton kernels can take this network."""
    check_structure(towers, free, activation)
    if others := {str(x.dtype) for x in jax.tree.leaves((towers, free))} - {"float32"}:
        raise Unsupported(f"kernels take float32 parameters, not {min(others)}")
    for tower in towers:
        if (width := max(layer.bias.size for layer in tower.hidden)) > WIDEST:
            raise Unsupported(f"kernels take hidden layers of up to {WIDEST} units, not {width}")
        if (width := max(head.bias.size for head in tower.heads.values())) > WIDEST_HEAD:
            raise Unsupported(f"kernels take heads of up to {WIDEST_HEAD} outputs, not {width}")


def check_structure(towers: Sequence[Tower], free: dict[str, Any], activation: str) -> None:
    """Raise `Unsupported` for a network that no kernel takes, whatever its widths."""
    if activation not in ("tanh", "relu"):
        raise Unsupported(f"kernels have the activations tanh and relu, not {activation}")
    names = [*(name for tower in towers for name in tower.heads), *free]
    if len(set(names)) < len(names):
        raise Unsupported(f"two of the network's outputs share a name: {', '.join(names)}")
    for tower in towers:
        _check_tower(tower)


def _check_tower(tower: Tower) -> None:
    if not 1 <= len(tower.hidden) <= DEEPEST:
        raise Unsupported(f"kernels take 1 to {DEEPEST} hidden layers, not {len(tower.hidden)}")
    if any((layer.scale is None) != (layer.offset is None) for layer in tower.hidden):
        raise Unsupported("kernels take a layer norm only with both a scale and an offset")
    if not tower.heads or any(head.scale is not None for head in tower.heads.values()):
        raise Unsupported("kernels need linear heads on every tower")


def check_input(tower: Tower, features: int) -> None:
    """Loads are padded with zeros, so a wrong input size would otherwise pass unnoticed."""
    if (expected := tower.hidden[0].kernel.shape[0]) != features:
        raise ValueError(f"the network takes {expected} features, and was given {features}")


def output_shapes(towers: Sequence[Tower]) -> dict[str, jax.ShapeDtypeStruct]:
    heads = (item for tower in towers for item in tower.heads.items())
    return {name: jax.ShapeDtypeStruct(head.bias.shape, jnp.float32) for name, head in heads}


def padded_weights(tower: Tower) -> int:
    """How many elements the tower's matrices have on chip."""
    kernels = (layer.kernel for layer in (*tower.hidden, *tower.heads.values()))
    return sum(math.prod(map(padded, kernel.shape)) for kernel in kernels if kernel is not None)


def shared_bytes(towers: Sequence[Tower]) -> int:
    """The most shared memory that a block which loads these towers will use."""
    return 2 * sum(map(padded_weights, towers)) + _SHARED_FOR_TILES


def whole(shape: Sequence[int]) -> list[Span]:
    return [Span(0, padded(size)) for size in shape]


def load(refs: Tower) -> LoadedTower:
    heads = {name: _load_layer(head) for name, head in refs.heads.items()}
    return LoadedTower([_load_layer(layer) for layer in refs.hidden], heads)


def _load_layer(refs: Layer) -> Loaded:
    def row(ref: backend.Ref) -> Any:
        return None if ref is None else backend.load(ref, *whole(ref.shape))[None]

    kernel = refs.kernel
    matrix = None if kernel is None else narrow(backend.load(kernel, *whole(kernel.shape)))
    return Loaded(matrix, row(refs.bias), row(refs.scale), row(refs.offset), refs.bias.shape[0])


def forward(
    tower: LoadedTower, activation: str, x: Any, to_operand: Callable[[Array], Operand]
) -> list[Activated]:
    """Run the hidden layers on `x`: an operand, or the first product if that has no kernel."""
    results = []
    for layer in tower.hidden:
        results.append(_activate(layer, activation, _linear(layer, x), to_operand))
        x = results[-1].output
    return results


def outputs(tower: LoadedTower, last: Activated, words: dict[str, lanes.Words]) -> lanes.Values:
    """Run the heads, and give each of their columns to its lane in `words`."""
    values = {}
    for name, head in tower.heads.items():
        matrix = _linear(head, last.output)
        number = lax.broadcasted_iota(jnp.int32, matrix.shape, 1)
        for i, lane in enumerate(words[name].lanes):
            values[lane] = jnp.where(number == i, matrix, 0).sum(1)
    return values


def backward(
    tower: LoadedTower, x: Any, results: list[Activated], cotangents: dict[str, Array]
) -> tuple[Tower, Array]:
    """The tower's gradient, and the cotangent of its first product.

    Each bias's gradient is a product with ones, [out, 16] with equal columns, because a sum over
    rows would pass through every warp for each tile.
    """
    by_head = {
        name: _through_linear(head, results[-1].output, cotangents[name])
        for name, head in tower.heads.items()
    }
    cotangent = functools.reduce(jnp.add, (flow for _, flow in by_head.values()))
    layers: list[Layer] = []
    for i, layer in reversed(list(enumerate(tower.hidden))):
        before, *norm = _through_activation(layer, results[i], cotangent)
        dense, cotangent = _through_linear(layer, results[i - 1].output if i else x, before)
        layers.insert(0, Layer(dense.kernel, dense.bias, *norm))
    return Tower(tuple(layers), {name: dense for name, (dense, _) in by_head.items()}), before


def _linear(layer: Loaded, x: Any) -> Array:
    return (x if layer.kernel is None else product(x, layer.kernel)) + layer.bias


def _through_linear(layer: Loaded, x: Operand, cotangent: Array) -> tuple[Layer, Any]:
    """A dense layer's gradient, and the cotangent of its input."""
    flow = narrow(cotangent)
    ones = Operand(jnp.ones((len(cotangent), SMALLEST_PRODUCT), jnp.float16), 1.0)
    bias = product(flow, ones, (0, 0))
    if layer.kernel is None:
        return Layer(None, bias), None
    return Layer(product(x, flow, (0, 0)), bias), product(flow, layer.kernel, (1, 1))


def _activate(
    layer: Loaded, activation: str, z: Array, to_operand: Callable[[Array], Operand]
) -> Activated:
    normalised = inverse_deviation = None
    if layer.scale is not None and layer.offset is not None:
        centred = _centred(z, layer.width)
        inverse_deviation = lax.rsqrt(_mean(centred * centred, layer.width) + NORM_EPSILON)
        normalised = centred * inverse_deviation
        z = normalised * layer.scale + layer.offset
    if activation == "relu":
        # A maximum would turn NaN into zero on the GPU, and hide a run that has diverged.
        return Activated(to_operand(jnp.where(z < 0, 0, z)), z > 0, normalised, inverse_deviation)
    h = backend.fast_tanh(z)
    # This is 1 - h^2, without the cancellation that leaves no correct digit near saturation.
    slope = jnp.exp2(jnp.abs(z) * (-2 / math.log(2))) * jnp.square(1 + jnp.abs(h))
    return Activated(narrow_fraction(h), slope, normalised, inverse_deviation)


def _through_activation(layer: Loaded, result: Activated, cotangent: Array) -> tuple[Array, ...]:
    """From the cotangent of a layer's output: that of its product, then the norm's gradients."""
    if result.slope.dtype == bool:
        cotangent = jnp.where(result.slope, cotangent, 0)
    else:
        cotangent = cotangent * result.slope
    if layer.scale is None or result.normalised is None or result.inverse_deviation is None:
        return (cotangent,)
    scaled = cotangent * layer.scale
    along = result.normalised * _mean(scaled * result.normalised, layer.width)
    before = (_centred(scaled, layer.width) - along) * result.inverse_deviation
    return before, (cotangent * result.normalised).sum(0), cotangent.sum(0)


def from_columns(vectors: Sequence[Array]) -> Array:
    """The matrix that has these columns, followed by padding."""
    matrix = jnp.zeros((vectors[0].size, padded(len(vectors))), jnp.float32)
    number = lax.broadcasted_iota(jnp.int32, matrix.shape, 1)
    for i, vector in enumerate(vectors):
        matrix = jnp.where(number == i, vector[:, None], matrix)
    return matrix


def _mean(x: Array, width: int) -> Array:
    return x.sum(1)[:, None] * (1 / width)


def _centred(x: Array, width: int) -> Array:
    real = lax.broadcasted_iota(jnp.int32, x.shape, 1) < width
    return jnp.where(real, x - _mean(x, width), 0)
