"""The gradient kernels: an MLP's forward pass, a loss of each sample, and the backward pass.

A launch makes one gradient. Each block writes its own sums, which are then added up in a fixed
order. `src/spread.cu` is for a small MLP, and `src/wide_gradient.cu` for any other.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda.kernels import costs, passes
from jaxrl.accel.cuda.kernels.assembly import Kernel, words_of
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.accel.cuda.kernels.network import FlatNetwork, blocks
from jaxrl.accel.cuda.kernels.translation import one_of
from jaxrl.accel.cuda.kernels.wide import WideLayout

SampleLoss = Callable[[dict[str, Array], Any, Any], tuple[Array, list[Array]]]
"""From the outputs, a sample's fields and its minibatch's statistics, to its loss and its terms."""

_Launcher = Callable[[Kernel, Array], Array]  # to the flat gradient, then the sums of the terms


class SampleTable(NamedTuple):
    """The `S` samples from which a gradient kernel gathers its minibatches."""

    features: Callable[[Any], Any]  # makes the network's input from one observation
    obs: Any  # [S, ...]
    fields: Any  # [S, ...] what the loss reads beside the network's outputs
    used: Array  # [S] false for those that are in no minibatch


class MinibatchTable(NamedTuple):
    """`E` epochs of `U` minibatches, each of up to `B` samples."""

    indices: Array  # [E, U, B] the real samples, then -1
    counts: Array  # [E, U] the real samples, over all shards
    statistics: Any  # [E, U, ...] what else the loss needs to know about each minibatch


def gradient(
    network: FlatNetwork, gpu: TargetGPU, weights: Array, samples: SampleTable, loss: SampleLoss
) -> tuple[Array, Array]:
    """The flat gradient of the sum of all samples' losses, and each one's terms `[S, terms]`."""
    kernel, launch, terms = _prepare(network, gpu, samples, None, loss)
    row = jax.ShapeDtypeStruct((terms,), jnp.float32)
    each = kernel.new_table("terms", row, len(samples.used))
    return launch(kernel, weights)[: weights.size], each()


class MinibatchGradients:
    """The gradients of some minibatches' mean losses. The samples are laid out once for all."""

    def __init__(
        self,
        network: FlatNetwork,
        gpu: TargetGPU,
        samples: SampleTable,
        minibatches: MinibatchTable,
        loss: SampleLoss,
    ) -> None:
        kernel, self._launch, _ = _prepare(network, gpu, samples, minibatches, loss)
        self._new_kernel, self._per_epoch = kernel.template(), minibatches.counts.shape[1]

    def __call__(self, weights: Array, epoch: Array, minibatch: Array) -> tuple[Array, Array]:
        """This shard's part of the flat gradient, and its sums of the terms."""
        kernel = self._new_kernel()
        kernel.inputs(number=epoch * self._per_epoch + minibatch)
        total = self._launch(kernel, weights)
        return total[: weights.size], total[weights.size :]


def _prepare(
    network: FlatNetwork,
    gpu: TargetGPU,
    samples: SampleTable,
    minibatches: MinibatchTable | None,
    loss: SampleLoss,
) -> tuple[Kernel, _Launcher, int]:
    """A kernel that lacks only the weights, how to launch it, and the number of the terms."""
    batch = len(samples.used) if minibatches is None else minibatches.indices.shape[-1]
    if is_narrow(network):
        with contextlib.suppress(Unsupported):  # its weights may not fit this GPU's shared memory
            kernel = Kernel("gradient", "tiles.cuh", "narrow.cuh", "gradient.cuh", "spread.cu")
            sizes = add_narrow_loss(kernel, network, samples, minibatches, loss)
            return kernel, _narrow_launcher(network, gpu, sizes, batch), sizes.terms
    layout = WideLayout(network, backward=True)
    kernel = Kernel(
        "wide_gradient", "tiles.cuh", "wide.cuh", "wide_gradient.cuh", "wide_gradient.cu"
    )
    features = network.add_features(kernel, samples.features, one_of(samples.obs, 1), team=True)
    terms, step = _add_minibatch_loss(kernel, network, samples, minibatches, loss)
    kernel.table("obs", samples.obs, 1)
    kernel.table("samples", samples.fields, 1)
    kernel.table("steps", step, 2)
    kernel.define(SUM_NUMBERS=layout.sum_numbers(terms))
    rows = layout.rows_for(gpu, batch, features.array_bytes, terms)
    count = blocks(batch, rows * blocks(batch, rows * gpu.blocks_each))
    kernel.loses = costs.of_wide_gradient(gpu, layout.sum_numbers(terms), batch, rows)

    def launch(kernel: Kernel, weights: Array) -> Array:
        sums = kernel.output("sums", (count, layout.sum_numbers(terms)))
        layout.launch(kernel, weights, count, rows=rows, arena=features.array_bytes, terms=terms)
        return layout.add_up(sums(), terms)

    return kernel, launch, terms


def _narrow_launcher(
    network: FlatNetwork, gpu: TargetGPU, sizes: passes.WordCounts, batch: int
) -> _Launcher:
    layout, count = NarrowLayout(network), passes.blocks_for(network, gpu, batch)
    shape = passes.choose(layout, gpu, sizes, batch, 0)

    def launch(kernel: Kernel, weights: Array) -> Array:
        kernel.inputs(weights=weights)
        sums = kernel.output("sums", (count, weights.size + sizes.terms))
        passes.launch(kernel, layout, shape, batch, count)
        return sums().sum(0)

    return launch


def add_loss(kernel: Kernel, network: FlatNetwork, loss: SampleLoss, *examples: Any) -> int:
    """Translate the gradient of one sample's `loss` as `Loss`. Returns the number of its terms."""

    def differentiated(raw: Array, *others: Any) -> tuple[Array, list[Array]]:
        cotangents, terms = jax.grad(lambda x: loss(network.named(x), *others), has_aux=True)(raw)
        return cotangents, [jnp.float32(term) for term in terms]

    made = kernel.function("Loss", "the loss", differentiated, network.raw_outputs, *examples)
    kernel.define(TERMS=len(made.results[1]))
    return len(made.results[1])


def _add_minibatch_loss(
    kernel: Kernel,
    network: FlatNetwork,
    samples: SampleTable,
    minibatches: MinibatchTable | None,
    loss: SampleLoss,
) -> tuple[int, Any]:
    """Translate `Loss`. Returns the number of its terms, and what it reads of each minibatch."""

    def share(outputs: Any, fields: Any, step: Any) -> tuple[Array, list[Array]]:
        if step is None:
            return loss(outputs, fields, None)
        value, terms = loss(outputs, fields, step[1])
        return value * (1 / jnp.maximum(step[0], 1)), terms

    step = minibatches and (minibatches.counts, minibatches.statistics)
    terms = add_loss(kernel, network, share, one_of(samples.fields, 1), one_of(step, 2))
    shape = (1, 1, len(samples.used)) if minibatches is None else minibatches.indices.shape
    kernel.define(GATHERS=minibatches is not None, SAMPLES=len(samples.used))
    kernel.define(EPOCHS=shape[0], MINIBATCHES=shape[1], WIDTH=shape[2])
    if minibatches is not None:
        kernel.inputs(indices=minibatches.indices)
    return terms, step


def add_narrow_loss(
    kernel: Kernel,
    network: FlatNetwork,
    samples: SampleTable,
    minibatches: MinibatchTable | None,
    loss: SampleLoss,
) -> passes.WordCounts:
    """Give a kernel the samples and the loss in the form that `gradient.cuh` takes."""
    terms, step = _add_minibatch_loss(kernel, network, samples, minibatches, loss)
    features = jax.vmap(lambda obs: network.flat_features(samples.features(obs)))(samples.obs)
    rows, step_words = words_of((features, samples.fields), samples.used.shape, 4), 0
    kernel.inputs(samples=rows, largest=jnp.where(samples.used[:, None], abs(features), 0).max())
    if minibatches is not None:
        kernel.inputs(steps=(steps := words_of(step, minibatches.counts.shape, 4)))
        step_words = steps.shape[-1]
    kernel.define(FIELDS=rows.shape[1], STEP_WORDS=step_words)
    return passes.WordCounts(rows.shape[1], step_words, terms, kernel.constant_words)
