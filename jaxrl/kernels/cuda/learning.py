"""The update kernel: epochs of gradient steps with the optimiser, in one launch and in place.

One block takes one member. Where there are too few members to fill the GPU and minibatches are
large, `Spread` gives each gradient a launch of many blocks instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels.cuda import layout
from jaxrl.kernels.cuda.assembly import Kernel, words_of
from jaxrl.kernels.cuda.network import MLP, blocks
from jaxrl.kernels.devices import Target
from jaxrl.kernels.translation import one_of, word_count

_PASSES_PER_LAUNCH = 3  # what the launches around a spread gradient cost, in passes of one block
_FLOAT, _INT = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)


class Minibatches(NamedTuple):
    """`S` samples, and `U` minibatches of up to `B` of them."""

    features: Array  # [S, inputs]
    samples: Any  # [S, ...]
    largest: Array  # [] the largest magnitude among the features that are used
    indices: Array  # [U, B] the real samples, then -1
    counts: Array  # [U] the real samples, over all shards
    statistics: Any  # [U, ...] what else the loss needs to know about each minibatch


# (outputs, sample, statistics) to one sample's loss and the terms to sum.
SampleLoss = Callable[[dict[str, Array], Any, Any], tuple[Array, list[Array]]]
# (weight, optimiser's state, gradient, the whole gradient's norm) to the first two after a step.
Descend = Callable[[Array, Any, Array, Array], tuple[Array, Any]]


class Updated(NamedTuple):
    weights: Array
    optimizer: Any
    steps: Array
    samples: Array
    epochs: Array
    ended: Array  # no epoch ran, or the last one was enough
    sums: Array  # of each term, then of the gradients' norms


def blocks_for(network: MLP, target: Target, batch: int) -> int:
    """Over how many blocks to spread one member's minibatch of `batch` samples."""
    passes = blocks(batch, layout.most_rows(network))
    each = blocks(passes, target.blocks_each)
    return blocks(passes, each) if passes - each >= _PASSES_PER_LAUNCH else 1


def _add_gradient(
    kernel: Kernel, network: MLP, data: Minibatches, loss: SampleLoss, per_epoch: int
) -> layout.Sizes:
    """Give a kernel what `gradient.cuh` needs but its layout. Returns the sizes for that."""

    def differentiated(raw: Array, sample: Any, step: tuple[Array, Any]) -> Any:
        def share(raw: Array) -> tuple[Array, list[Array]]:
            value, terms = loss(network.named(raw), sample, step[1])
            return value * (1 / jnp.maximum(step[0], 1)), terms

        return jax.grad(share, has_aux=True)(raw)

    step = (data.counts, data.statistics)
    examples = network.raw_outputs, one_of(data.samples, 1), one_of(step, 1)
    terms = len(kernel.function("Loss", "the loss", differentiated, *examples).results[1])
    samples = words_of((data.features, data.samples), data.features.shape[:1], 4)
    steps = words_of(step, data.counts.shape, 4)
    kernel.inputs(samples=samples, steps=steps, indices=data.indices, largest=data.largest)
    kernel.define(SAMPLES=len(samples), WIDTH=data.indices.shape[1], TERMS=terms)
    kernel.define(FIELDS=samples.shape[1], STEP_WORDS=steps.shape[1])
    kernel.define(EPOCHS=len(data.counts) // per_epoch, MINIBATCHES=per_epoch)
    return layout.Sizes(samples.shape[1], steps.shape[1], terms, kernel.constant_words)


def _launch(kernel: Kernel, network: MLP, chosen: layout.Layout, batch: int, count: int) -> None:
    network.add_to(kernel, chosen.tiles)
    kernel.define(ROWS=chosen.rows, ROOMY=chosen.roomy, PARKED=chosen.parked)
    kernel.define(PASSES=blocks(batch, chosen.rows))
    kernel.launch(count, layout.threads(network), chosen.shared_bytes)


def update(
    network: MLP,
    target: Target,
    weights: Array,
    optimizer: Any,
    data: Minibatches,
    loss: SampleLoss,
    descend: Descend,
    epochs: Array,
    per_epoch: int,
    enough: Callable[[Array, Array], Array | bool],
) -> Updated:
    """A gradient step on the mean loss of each minibatch, for up to `epochs` x `per_epoch`.

    They end after an epoch for which `enough(the terms' sums, the samples)` holds. The optimiser
    must treat each weight on its own. An empty minibatch changes nothing. If a sum or a new weight
    is not finite, the weights and the optimiser stay as they were, and all sums are NaN.
    """
    leaves, tree = jax.tree.flatten(optimizer)
    moments = [x for x in leaves if x.shape == weights.shape]
    clock = [x for x in leaves if x.shape != weights.shape]

    def joined(moments: list[Array], clock: list[Array]) -> Any:
        parts = iter(moments), iter(clock)
        return jax.tree.unflatten(tree, [next(parts[x.shape != weights.shape]) for x in leaves])

    def one_weight(clock: list[Array], norm: Array, own: list[Array], gradient: Array) -> Any:
        weight, state = descend(own[0], joined(own[1:], clock), gradient, norm)
        pairs = list(zip(jax.tree.leaves(state), leaves, strict=True))
        return (
            [weight, *(new for new, old in pairs if old.shape == weights.shape)],
            [new for new, old in pairs if old.shape != weights.shape],
        )

    kernel = Kernel("update", "mlp.cuh", "gradient.cuh", "update.cu")
    sizes, arrays = _add_gradient(kernel, network, data, loss, per_epoch), [weights, *moments]
    examples = one_of(clock), _FLOAT, one_of(arrays, 1), _FLOAT
    kernel.function("Descend", "the optimiser", one_weight, *examples, fixed=2, approximate=True)
    sums = jax.ShapeDtypeStruct((sizes.terms,), jnp.float32)
    kernel.function("Enough", "the test for the last epoch", enough, sums, _INT)
    kernel.define(ARRAYS=len(arrays), CLOCK=word_count(examples[0]))
    kernel.inputs(epochs=epochs)
    new_arrays = kernel.in_place("arrays", arrays)
    new_clock = kernel.table("clock", clock, 0, written=True)
    counts = kernel.new_table("counts", [_INT] * 4)
    totals = kernel.output("sums", (sizes.terms + 1,))
    batch, sizes = data.indices.shape[1], sizes._replace(constants=kernel.constant_words)
    _launch(kernel, network, layout.choose(network, target, sizes, batch, len(arrays)), batch, 1)
    (weights, *moments), (steps, samples, done, ended) = new_arrays(), counts()
    return Updated(weights, joined(moments, new_clock()), steps, samples, done, ended > 0, totals())


class Spread:
    """The gradients of minibatches, `per_epoch` to an epoch, each in a launch of `count` blocks."""

    def __init__(
        self,
        network: MLP,
        target: Target,
        count: int,
        data: Minibatches,
        loss: SampleLoss,
        per_epoch: int,
    ) -> None:
        self._network, self._count, self._batch = network, count, data.indices.shape[1]
        kernel = Kernel("gradient", "mlp.cuh", "gradient.cuh", "spread.cu")
        self._sizes = _add_gradient(kernel, network, data, loss, per_epoch)
        self._layout = layout.choose(network, target, self._sizes, self._batch, 0)
        self._new_kernel = kernel.template()

    def __call__(self, weights: Array, epoch: Array, minibatch: Array) -> tuple[Array, Array]:
        """This shard's part of the mean loss's gradient, and its sums of the terms."""
        kernel = self._new_kernel()
        kernel.inputs(weights=weights, epoch=epoch, minibatch=minibatch)
        parts = kernel.output("sums", (self._count, weights.size + self._sizes.terms))
        _launch(kernel, self._network, self._layout, self._batch, self._count)
        total = parts().sum(0)
        return total[: weights.size], total[weights.size :]
