"""The stages of an iteration that an accelerator's kernels can take over."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl.learn.epochs.descent import Epochs
from jaxrl.learn.epochs.values import Valuation
from jaxrl.learn.updates import GradientKernel

if TYPE_CHECKING:
    from jaxrl.networks.cores import TimeLoops


class Stages(NamedTuple):
    """Replacements for parts of training. The defaults leave every part to XLA.

    This record is the only way in which a kernel enters training.

    Attributes:
        core: The loops over time of a GRU or an LSTM, forward and backward.
        rollout: The loop over a rollout's steps, in place of `engine.jax_collector.step_loop`.
        values: The values of a rollout's steps, and the discounted sums over them.
        gradient: One minibatch's gradient, in place of autodiff.
        epochs: Makes the `Epochs` that run all epochs and minibatches of a rollout.
        block: All iterations of a block, in place of `engine.loop.play_and_learn`.
    """

    core: TimeLoops | None = None
    rollout: Callable[..., Any] | None = None
    values: Valuation = Valuation()
    gradient: GradientKernel | None = None
    epochs: Callable[..., Epochs] = Epochs
    block: Callable[..., Any] | None = None
