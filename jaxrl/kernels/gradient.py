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
from jaxrl.kernels.mlp import Layer, Loaded, Tower
from jaxrl.kernels.precision import Operand, narrow, product

TILE = 64  # rows
_TILES_PER_BLOCK, _MOST_BLOCKS = 4, 256
_WIDEST_INPUT = 64  # a longer first layer is a large product, which XLA does well
_WEIGHTS_FOR_FOUR_WARPS = 8192
_MOST_SUMS = 24576  # more weights than this leave no registers to sum gradients across tiles

Loss = Callable[[dict[str, Array], Any, dict[str, Array]], tuple[Array, dict[str, Array]]]


class _Share(NamedTuple):
    """The part of the differentiated loss that one tower's blocks compute."""

    cotangents: dict[str, lanes.Words]  # of its heads
    free: dict[str, lanes.Words]
    aux: dict[str, lanes.Words]


class _Plan(NamedTuple):
    activation: str
    batch: int
    tiles: int  # in each block
    heads: dict[str, lanes.Words]  # as the loss reads them
    shares: list[_Share]
    schedules: list[lanes.Schedule]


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
    weights = max(map(mlp.padded_weights, on_chip))
    blocks, tiles = _partition(batch, weights)

    program = _differentiate(loss, towers, free, samples, settings)
    heads, free_words, sample_words, setting_words, weight_words = program.arguments
    shares = _divide(program, towers)
    schedules = [lanes.Schedule(share, "the loss") for share in shares]
    reads = frozenset().union(*(schedule.reads for schedule in schedules))
    shared_words = free_words, setting_words, program.captured_words
    inputs = _Inputs(
        on_chip,
        tuple(x.astype(jnp.float32) @ t.hidden[0].kernel if outside else x for t in towers),
        lanes.source((samples, weight.astype(jnp.float32)), (sample_words, weight_words), reads),
        lanes.source((free, settings, program.captured), shared_words, reads),
    )
    plan = _Plan(activation, batch, tiles, heads, shares, schedules)
    shapes = [_output_shapes(*pair, batch, blocks) for pair in zip(on_chip, shares, strict=True)]
    warps = 4 if weights <= _WEIGHTS_FOR_FOUR_WARPS else 8
    outputs = backend.launch(_kernel(plan), inputs, shapes, (blocks, len(towers)), warps)
    aux = lanes.assemble(program.results[2], (batch,), *(output.aux for output in outputs))
    return _add_up(outputs, x), aux


def _partition(batch: int, weights: int) -> tuple[int, int]:
    """The number of blocks for each tower, and of tiles in each block."""
    tiles = max(1, -(-batch // TILE))
    blocks = tiles if weights > _MOST_SUMS else min(-(-tiles // _TILES_PER_BLOCK), _MOST_BLOCKS)
    each = -(-tiles // blocks)
    return -(-tiles // each), each


def _with_first_kernel(tower: Tower, kernel: Array | None) -> Tower:
    return Tower((tower.hidden[0]._replace(kernel=kernel), *tower.hidden[1:]), tower.heads)


def _differentiate(
    loss: Loss, towers: Sequence[Tower], free: dict[str, Array], samples: Any, settings: Any
) -> lanes.Program:
    """One sample's cotangents of the heads and of the free vectors, and its aux."""

    def weighted(heads: dict, free: dict, sample: Any, settings: Any, weight: Array) -> Any:
        value, aux = loss(heads | free, sample, settings)
        return weight * value, aux

    def differentiated(*arguments: Any) -> Any:
        gradients, aux = jax.grad(weighted, (0, 1), has_aux=True)(*arguments)
        return *gradients, aux

    examples = lanes.one_of(free), lanes.one_of(samples, 1), lanes.one_of(settings)
    weight = jax.ShapeDtypeStruct((), jnp.float32)
    return lanes.trace(differentiated, mlp.output_shapes(towers), *examples, weight)


def _divide(program: lanes.Program, towers: Sequence[Tower]) -> list[_Share]:
    """Give each free gradient and aux value to the last tower that it reads."""
    cotangents, free, aux = program.results
    heads = [lanes.lanes_of([program.arguments[0][name] for name in t.heads]) for t in towers]

    def owner(result: Any) -> int:
        reads = lanes.Schedule(result, "the loss").reads
        return max((i for i, own in enumerate(heads) if not reads.isdisjoint(own)), default=0)

    shares = [_Share({name: cotangents[name] for name in t.heads}, {}, {}) for t in towers]
    for name, result in free.items():
        shares[owner(result)].free[name] = result
    for name, result in aux.items():
        shares[owner(result)].aux[name] = result
    return shares


def _output_shapes(tower: Tower, share: _Share, batch: int, blocks: int) -> _Outputs:
    def shape(*sizes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    first = tower.hidden[0]
    return _Outputs(
        jax.tree.map(lambda x: shape(blocks, *x.shape), (tower, share.free)),
        shape(batch, first.bias.size) if first.kernel is None else None,
        lanes.sink(share.aux, (batch,)),
    )


def _add_up(outputs: Sequence[_Outputs], x: Array) -> tuple[tuple[Tower, ...], dict[str, Array]]:
    towers, free = [], {}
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
    reads = plan.schedules[own].reads
    towers = {
        i: _load(tower)
        for i, tower in enumerate(inputs.towers)
        if i == own or reads.intersection(lanes.lanes_of([plan.heads[h] for h in tower.heads]))
    }
    shared = inputs.shared.read(reads)

    def tile(number: int | Array) -> Any:
        rows = Span((block * plan.tiles + number) * TILE, TILE)
        return _tile(plan, own, towers, shared, rows, inputs, outputs)

    def add_tile(number: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, tile(number))

    if plan.tiles == 1:
        tower, free = tile(0)
    else:
        tower, free = lax.fori_loop(0, plan.tiles, add_tile, _zeros(*outputs.sums))
    layers = jax.tree.map(
        lambda layer: layer._replace(bias=layer.bias.sum(1) / SMALLEST_PRODUCT),
        tower,
        is_leaf=lambda node: isinstance(node, Layer),
    )
    sums = layers, {name: columns.sum(0) for name, columns in free.items()}
    for ref, value in zip(jax.tree.leaves(outputs.sums), jax.tree.leaves(sums), strict=True):
        backend.store(ref, value, block, *mlp.whole(ref.shape[1:]))


def _load(refs: Tower) -> tuple[list[Loaded], dict[str, Loaded]]:
    heads = {name: mlp.load_layer(head) for name, head in refs.heads.items()}
    return [mlp.load_layer(layer) for layer in refs.hidden], heads


def _zeros(tower: Tower, free: dict[str, Any]) -> Any:
    """Empty sums, in the shapes that `_tile` gives, for the refs that they end in."""

    def layer(refs: Layer) -> Layer:
        zeros = jax.tree.map(lambda r: jnp.zeros([*map(padded, r.shape[1:])], jnp.float32), refs)
        return zeros._replace(bias=jnp.zeros((zeros.bias.size, SMALLEST_PRODUCT), jnp.float32))

    return (
        jax.tree.map(layer, tower, is_leaf=lambda node: isinstance(node, Layer)),
        {name: jnp.zeros((TILE, padded(ref.shape[1])), jnp.float32) for name, ref in free.items()},
    )


def _tile(
    plan: _Plan,
    own: int,
    towers: dict[int, tuple[list[Loaded], dict[str, Loaded]]],
    shared: lanes.Values,
    rows: Span,
    inputs: _Inputs,
    outputs: _Outputs,
) -> tuple[Tower, dict[str, Array]]:
    """One tile's gradient for its tower, and each row's for the free vectors."""
    share, schedule = plan.shares[own], plan.schedules[own]
    values, passes = shared | inputs.samples.read(schedule.reads, rows), {}
    for i, (hidden, heads) in towers.items():
        x: Any = backend.load(inputs.x[i], rows, *mlp.whole(inputs.x[i].shape[1:]))
        x = x if hidden[0].kernel is None else narrow(x.astype(jnp.float32))
        passes[i] = x, mlp.forward(hidden, plan.activation, x, narrow)
        for name, head in heads.items():
            results = mlp.columns(mlp.linear(head, passes[i][1][-1].output), head.width)
            values.update(zip(plan.heads[name].lanes, results, strict=True))
    values = schedule.run(values, (TILE,))
    outputs.aux.write(values, rows)

    # Rows beyond the batch hold zeros, on which a loss may well be NaN.
    real = rows.indices() < plan.batch
    cotangents, free = jax.tree.map(
        lambda words: mlp.from_columns([jnp.where(real, values[lane], 0) for lane in words.lanes]),
        (share.cotangents, share.free),
    )
    gradient, first = _backward(*towers[own], *passes[own], cotangents)
    if outputs.first is not None:
        backend.store(outputs.first, first, rows, Span(0, first.shape[1]))
    return gradient, free


def _backward(
    hidden: list[Loaded],
    heads: dict[str, Loaded],
    x: Any,
    results: list[mlp.Activated],
    cotangents: dict[str, Array],
) -> tuple[Tower, Array]:
    """The tower's gradient, and the cotangent of its first product."""
    by_head = {
        name: _through_linear(head, results[-1].output, cotangents[name])
        for name, head in heads.items()
    }
    cotangent = functools.reduce(jnp.add, (flow for _, flow in by_head.values()))
    layers: list[Layer] = []
    for i in reversed(range(len(hidden))):
        before, *norm = mlp.through_activation(hidden[i], results[i], cotangent)
        dense, cotangent = _through_linear(hidden[i], results[i - 1].output if i else x, before)
        layers.insert(0, Layer(dense.kernel, dense.bias, *norm))
    return Tower(tuple(layers), {name: dense for name, (dense, _) in by_head.items()}), before


def _through_linear(layer: Loaded, x: Operand, cotangent: Array) -> tuple[Layer, Any]:
    """A dense layer's gradient, and the cotangent of its input.

    The bias's is a product with ones, [out, 16] with equal columns, because a sum over rows would
    pass through every warp for each tile.
    """
    flow = narrow(cotangent)
    bias = product(flow, Operand(jnp.ones((TILE, SMALLEST_PRODUCT), jnp.float16), 1.0), (0, 0))
    if layer.kernel is None:
        return Layer(None, bias), None
    return Layer(product(x, flow, (0, 0)), bias), product(flow, layer.kernel, (1, 1))
