"""The update kernel: epochs of gradient steps with the optimiser, in one launch and in place.

One block takes one member, whose weights stay on chip (`src/update.cu`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda.kernels import passes
from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.gradients import (
    MinibatchTable,
    SampleLoss,
    SampleTable,
    add_narrow_loss,
)
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.accel.cuda.kernels.network import FlatNetwork
from jaxrl.accel.cuda.kernels.translation import one_of, word_count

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


class SplitOptimizer:
    """The weights and an optimiser's state, as `arrays` of the weights' shape and a small rest."""

    def __init__(self, weights: Array, state: Any) -> None:
        leaves, self._tree = jax.tree.flatten(state)
        self._is_array = [x.shape == weights.shape for x in leaves]
        moments, self._clock = self._parted(state)
        self.arrays = [weights, *moments]

    def _parted(self, state: Any) -> tuple[list[Array], list[Array]]:
        pairs = list(zip(jax.tree.leaves(state), self._is_array, strict=True))
        return [x for x, array in pairs if array], [x for x, array in pairs if not array]

    def _joined(self, moments: list[Array], clock: list[Array]) -> Any:
        parts = iter(clock), iter(moments)
        return jax.tree.unflatten(self._tree, [next(parts[array]) for array in self._is_array])

    def add_to(self, kernel: Kernel, descend: Callable[..., Any], *given: Any) -> None:
        """Give a kernel `clock` and `Descend`. `given` are examples of any further arguments."""

        def one_weight(clock: list[Array], norm: Array, *others: Any) -> Any:
            *given, (weight, *moments), gradient = others
            weight, state = descend(weight, self._joined(moments, clock), gradient, norm, *given)
            moments, clock = self._parted(state)
            return [weight, *moments], clock

        fixed = one_of(self._clock), _FLOAT, *given
        examples = *fixed, one_of(self.arrays, 1), _FLOAT
        kernel.function(
            "Descend", "the optimiser", one_weight, *examples, fixed=len(fixed), approximate=True
        )
        kernel.define(ARRAYS=len(self.arrays), CLOCK=word_count(fixed[0]))
        self._new_clock = kernel.table("clock", self._clock, 0, written=True)

    def after(self, arrays: list[Array]) -> tuple[Array, Any]:
        """The weights and the optimiser's state, from the `arrays` that the launch has left."""
        return arrays[0], self._joined(arrays[1:], self._new_clock())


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
    kept: Array | float = 1.0,
) -> UpdateResult:
    """A gradient step on the mean loss of each minibatch, for up to so many `epochs`.

    They end after an epoch for which `enough(the terms' sums, the samples)` holds. The optimiser
    must treat each weight on its own. An empty minibatch changes nothing. If a sum or a new weight
    is not finite, the weights and the optimiser stay as they were, and all sums are NaN.
    With `kept` below 1, the weights and the optimiser's arrays keep that share of their change.
    """
    kernel = Kernel("update", "tiles.cuh", "narrow.cuh", "gradient.cuh", "owned.cuh", "update.cu")
    sizes = add_narrow_loss(kernel, network, samples, minibatches, loss)
    split = SplitOptimizer(weights, optimizer)
    split.add_to(kernel, descend)
    sums = jax.ShapeDtypeStruct((sizes.terms,), jnp.float32)
    kernel.function("Enough", "the test for the last epoch", enough, sums, _INT)
    # As a function, it joins the other constants, and XLA needs no launch to make a buffer of it.
    kernel.function("Kept", "the share that is kept", lambda: jnp.float32(kept))
    kernel.inputs(epochs=epochs)
    arrays = kernel.in_place("arrays", split.arrays)
    counts = kernel.new_table("counts", [_INT] * 4)
    totals = kernel.output("sums", (sizes.terms + 1,))
    batch, sizes = minibatches.indices.shape[-1], sizes._replace(constants=kernel.constant_words)
    layout = NarrowLayout(network)
    shape = passes.choose(layout, gpu, sizes, batch, len(split.arrays))
    passes.launch(kernel, layout, shape, batch, 1)
    steps, trained, done, ended = counts()
    return UpdateResult(*split.after(arrays()), steps, trained, done, ended > 0, totals())
