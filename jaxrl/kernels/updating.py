"""The update kernel: epochs of gradient steps with the optimiser, in one launch and in place.

One block takes one member, whose weights stay on chip (`src/update.cu`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels import passes
from jaxrl.kernels.assembly import Kernel
from jaxrl.kernels.devices import TargetGPU
from jaxrl.kernels.gradients import MinibatchTable, SampleLoss, SampleTable, add_narrow_loss
from jaxrl.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.kernels.network import FlatNetwork
from jaxrl.kernels.translation import one_of, word_count

_FLOAT, _INT = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)


# (weight, optimiser's state, gradient, the whole gradient's norm) to the first two after a step.
Descend = Callable[[Array, Any, Array, Array], tuple[Array, Any]]


class UpdateResult(NamedTuple):
    """The weights and the optimiser after some epochs, and the counts of what was done."""

    weights: Array
    optimizer: Any
    steps: Array
    samples: Array
    epochs: Array
    ended: Array  # no epoch ran, or the last one was enough
    sums: Array  # of each term, then of the gradients' norms


def stays_on_chip(network: FlatNetwork, gpu: TargetGPU, batch: int) -> bool:
    """Whether `update` suits minibatches of `batch` samples, rather than a launch for each."""
    return is_narrow(network) and passes.blocks_for(network, gpu, batch) == 1


def update(
    network: FlatNetwork,
    gpu: TargetGPU,
    weights: Array,
    optimizer: Any,
    samples: SampleTable,
    minibatches: MinibatchTable,
    loss: SampleLoss,
    descend: Descend,
    epochs: Array,
    enough: Callable[[Array, Array], Array | bool],
) -> UpdateResult:
    """A gradient step on the mean loss of each minibatch, for up to so many `epochs`.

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

    kernel = Kernel("update", "tiles.cuh", "narrow.cuh", "gradient.cuh", "update.cu")
    sizes = add_narrow_loss(kernel, network, samples, minibatches, loss)
    arrays = [weights, *moments]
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
    batch, sizes = minibatches.indices.shape[-1], sizes._replace(constants=kernel.constant_words)
    layout = NarrowLayout(network)
    passes.launch(kernel, layout, passes.choose(layout, gpu, sizes, batch, len(arrays)), batch, 1)
    (weights, *moments), (steps, trained, done, ended) = new_arrays(), counts()
    return UpdateResult(
        weights, joined(moments, new_clock()), steps, trained, done, ended > 0, totals()
    )
