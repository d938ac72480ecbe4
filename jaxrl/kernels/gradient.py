"""The gradient kernel: an MLP's forward pass, a per-sample loss and the backward pass, on chip.

A block takes one tower and a run of tiles of rows, and writes its own partial sums, which XLA adds
up. So no two blocks write to one place, and the result does not depend on their order. A block runs
the other tower forward only if its share of the loss reads that tower, which PPO's does not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels import backend, lanes, mlp
from jaxrl.kernels.backend import SMALLEST_PRODUCT, Span, padded
from jaxrl.kernels.mlp import Layer, Tower
from jaxrl.kernels.precision import narrow
from jaxrl.kernels.shares import Loss, Share, differentiate, divide

_ROWS_PER_BLOCK, _MOST_BLOCKS = 256, 256
_WIDEST_INPUT = 64  # a longer first layer is a large product, which XLA does well
_WEIGHTS_FOR_FOUR_WARPS = 7168


class _Layout(NamedTuple):
    blocks: int  # for each tower
    tiles: int  # in each block
    rows: int  # in each tile
    warps: int


class _Plan(NamedTuple):
    activation: str
    batch: int
    layout: _Layout
    heads: dict[str, lanes.Words]  # as the loss reads them
    shares: list[Share]


class _Inputs(NamedTuple):
    towers: tuple[Tower, ...]
    x: tuple[Any, ...]  # for each tower [B, D], or its first product if that layer has no kernel
    samples: lanes.Port
    shared: lanes.Port


class _Outputs(NamedTuple):
    """What one tower's blocks write."""

    sums: tuple[Tower, dict[str, Any]]  # gradients with a leading axis of blocks
    first: Any  # [B, out], the cotangent of the first product if that is taken outside
    aux: lanes.Port


def mlp_gradient(
    towers: Sequence[Tower],
    free: dict[str, Array],
    activation: str,
    x: Array,
    loss: Loss,
    samples: Any,
    settings: dict[str, Array],
    weight: Array,
) -> tuple[tuple[tuple[Tower, ...], dict[str, Array]], dict[str, Array]]:
    """The gradient of `sum_b weight[b] * loss(outputs_b, samples_b, settings)[0]`.

    `outputs_b` holds every head's result for `x[b]` and every vector in `free`. `x` is [B, D], of
    any real or boolean type. Returns `((tower_gradients, free_gradients), aux)`, where `aux` is
    the loss's second result for each sample.
    """
    mlp.check(towers, free, activation)
    batch, features = x.shape
    for tower in towers:
        mlp.check_input(tower, features)
    outside = features > _WIDEST_INPUT
    on_chip = tuple(_with_first_kernel(tower, None) if outside else tower for tower in towers)
    program = differentiate(loss, towers, free, samples, settings)
    heads, free_words, sample_words, setting_words, weight_words = program.arguments
    shares, layout = divide(program, towers), _layout(batch, on_chip)
    reads = frozenset().union(*(share.schedule.reads for share in shares))
    shared_words = free_words, setting_words, program.captured_words
    inputs = _Inputs(
        on_chip,
        tuple(x.astype(jnp.float32) @ t.hidden[0].kernel if outside else x for t in towers),
        lanes.source(
            (samples, weight.astype(jnp.float32)), (sample_words, weight_words), reads, (batch,)
        ),
        lanes.source((free, settings, program.captured), shared_words, reads),
    )
    kernel = _kernel(_Plan(activation, batch, layout, heads, shares))
    shapes = [_shapes(*pair, batch, layout.blocks) for pair in zip(on_chip, shares, strict=True)]
    shared_bytes = max(mlp.shared_bytes([on_chip[i] for i in share.towers]) for share in shares)
    needs = backend.Resources(layout.warps, shared_bytes)
    outputs = backend.launch(kernel, inputs, shapes, (layout.blocks, len(towers)), needs)
    aux = lanes.assemble(program.results[2], (batch,), *(output.aux for output in outputs))
    return _add_up(outputs, x), aux


def _layout(batch: int, towers: Sequence[Tower]) -> _Layout:
    """A small tower's warps take 16 rows each. A larger one would spill its registers that way,
    so it gets a tile that is wider than it is tall, which Triton divides by columns."""
    normalised = any(layer.scale is not None for tower in towers for layer in tower.hidden)
    small = max(map(mlp.padded_weights, towers)) <= _WEIGHTS_FOR_FOUR_WARPS and not normalised
    rows, warps = (64, 4) if small else (32, 8)
    batch = max(batch, 1)  # the launch declines an empty one
    tiles = -(-batch // (rows * min(-(-batch // _ROWS_PER_BLOCK), _MOST_BLOCKS)))
    return _Layout(-(-batch // (rows * tiles)), tiles, rows, warps)


def _with_first_kernel(tower: Tower, kernel: Array | None) -> Tower:
    return Tower((tower.hidden[0]._replace(kernel=kernel), *tower.hidden[1:]), tower.heads)


def _shapes(tower: Tower, share: Share, batch: int, blocks: int) -> _Outputs:
    def shape(*sizes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    first = tower.hidden[0]
    return _Outputs(
        jax.tree.map(lambda x: shape(blocks, *x.shape), (tower, share.free)),
        shape(batch, first.bias.size) if first.kernel is None else None,
        lanes.sink(share.aux, (batch,)),
    )


def _add_up(outputs: Sequence[_Outputs], x: Array) -> tuple[tuple[Tower, ...], dict[str, Array]]:
    towers = []
    free: dict[str, Array] = {}
    for output in outputs:
        tower, vectors = jax.tree.map(lambda partial: partial.sum(0), output.sums)
        if output.first is not None:
            tower = _with_first_kernel(tower, x.astype(jnp.float32).T @ output.first)
        towers.append(tower)
        free |= vectors
    return tuple(towers), free


def _kernel(plan: _Plan) -> Callable:
    def mlp_gradient(block: tuple[Array, ...], inputs: _Inputs, outputs: list[_Outputs]) -> None:
        for own, refs in enumerate(outputs):
            run = functools.partial(_block, plan, own, block[0], inputs, refs)
            backend.when(block[1] == own, run)

    return mlp_gradient


def _block(plan: _Plan, own: int, block: Array, inputs: _Inputs, outputs: _Outputs) -> None:
    """Sum the gradient of tower number `own` over the block's tiles, and store it."""
    share, (_, tiles, height, _) = plan.shares[own], plan.layout
    towers = {i: mlp.load(inputs.towers[i]) for i in share.towers}
    shared = inputs.shared.read(share.schedule.reads)

    def add_tile(number: Array, sums: Any) -> Any:
        rows = Span((block * tiles + number) * height, height)
        return jax.tree.map(jnp.add, sums, _tile(plan, own, towers, shared, rows, inputs, outputs))

    tower, free = lax.fori_loop(0, tiles, add_tile, _zeros(*outputs.sums, height))
    layers = jax.tree.map(
        lambda layer: layer._replace(bias=layer.bias.sum(1) / SMALLEST_PRODUCT),
        tower,
        is_leaf=lambda node: isinstance(node, Layer),
    )
    sums = layers, {name: columns.sum(0) for name, columns in free.items()}
    for ref, value in zip(jax.tree.leaves(outputs.sums), jax.tree.leaves(sums), strict=True):
        backend.store(ref, value, block, *mlp.whole(ref.shape[1:]))


def _zeros(tower: Tower, free: dict[str, Any], rows: int) -> Any:
    """Empty sums, in the shapes that `_tile` gives, for the refs that they end in."""

    def layer(refs: Layer) -> Layer:
        zeros = jax.tree.map(lambda r: jnp.zeros([*map(padded, r.shape[1:])], jnp.float32), refs)
        return zeros._replace(bias=jnp.zeros((zeros.bias.size, SMALLEST_PRODUCT), jnp.float32))

    return (
        jax.tree.map(layer, tower, is_leaf=lambda node: isinstance(node, Layer)),
        {name: jnp.zeros((rows, padded(ref.shape[1])), jnp.float32) for name, ref in free.items()},
    )


def _tile(
    plan: _Plan,
    own: int,
    towers: dict[int, mlp.LoadedTower],
    shared: lanes.Values,
    rows: Span,
    inputs: _Inputs,
    outputs: _Outputs,
) -> tuple[Tower, dict[str, Array]]:
    """One tile's gradient for its tower, and each row's for the free vectors."""
    share = plan.shares[own]
    values, passes = shared | inputs.samples.read(share.schedule.reads, rows), {}
    for i, tower in towers.items():
        x: Any = backend.load(inputs.x[i], rows, *mlp.whole(inputs.x[i].shape[1:]))
        x = x if tower.hidden[0].kernel is None else narrow(x.astype(jnp.float32))
        results = mlp.forward(tower, plan.activation, x, narrow)
        values |= mlp.outputs(tower, results[-1], plan.heads)
        passes[i] = x, results
    values = share.schedule.run(values, (rows.size,))
    outputs.aux.write(values, rows)

    # Rows beyond the batch hold zeros, on which a loss may well be NaN.
    real = rows.indices() < plan.batch
    cotangents, free = jax.tree.map(
        lambda words: mlp.from_columns([jnp.where(real, values[lane], 0) for lane in words.lanes]),
        (share.cotangents, share.free),
    )
    gradient, first = mlp.backward(towers[own], *passes[own], cotangents)
    if outputs.first is not None:
        backend.store(outputs.first, first, rows, Span(0, first.shape[1]))
    return gradient, free
