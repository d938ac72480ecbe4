"""The sizes at which XLA is expected to beat a kernel, so that `auto` leaves the work to it.

Each function returns the reason, or None where the kernel should win. It reads only sizes, so a
config always takes the same path on one kind of GPU. The constants are estimates for an H100 from
its bandwidths and the price of a launch. `python bench/gpu.py rule` times both sides of each.
"""

from typing import NamedTuple

from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.network import blocks

_CACHED_SUMS = 96 * 1024  # the float32 numbers in one processor's share of the L2 cache
_FEW_PASSES = 2  # up to which the launches that a kernel saves outweigh its trips to memory
_MOST_NARROW_PASSES = 4  # over a batch or the envs, while other processors have nothing to do
# In microseconds: XLA's launches for one step of the envs, and for one gradient step.
_XLA_ENV_STEP, _XLA_GRADIENT_STEP = 20, 40
_FORWARD_WAIT = 3  # microseconds that a forward pass spends at barriers, whatever its size
# In one microsecond, one processor multiplies by so many weights, moves so many by the optimiser,
# or gathers so many inputs.
_MULTIPLIED, _MOVED, _GATHERED = 16_000, 2_000, 8_000
_FORWARDS_IN_A_PASS = 4  # the target, the prediction, and the backward pass as two


class ReplayWork(NamedTuple):
    """The sizes of one iteration of an off-policy agent."""

    steps: int
    envs: int
    gradient_steps: float
    batch: int


def of_wide_gradient(gpu: TargetGPU, weights: int, batch: int, rows: int) -> str | None:
    """A block reads and writes its whole gradient in each pass of `rows` samples."""
    passes = gpu.members * blocks(batch, rows)
    if weights <= _CACHED_SUMS or passes <= _FEW_PASSES * gpu.processors:
        return None
    return (
        f"the kernel would rewrite a gradient that is too large for the cache {passes:,} times in "
        "each step"
    )


def of_narrow_replay(gpu: TargetGPU, work: ReplayWork, rows: int) -> str | None:
    """A member has one processor, which takes `rows` envs or samples at a time."""
    most = _MOST_NARROW_PASSES * rows
    if gpu.blocks_each == 1 or max(work.batch, work.envs) <= most:
        return None
    return f"with few members, one processor is too slow for over {most} envs or samples in a batch"


def of_wide_replay(
    gpu: TargetGPU, work: ReplayWork, rows: int, weights: int, inputs: int
) -> str | None:
    """A member has one processor, whereas XLA spreads its work over all and pays for launches."""

    def forward(count: int) -> float:
        each_pass = _FORWARD_WAIT + weights / _MULTIPLIED
        return blocks(count, rows) * each_pass + count * inputs / _GATHERED

    gradient_step = _FORWARDS_IN_A_PASS * forward(work.batch) + weights / _MOVED
    one_member = work.steps * forward(work.envs) + work.gradient_steps * gradient_step
    idle_share = blocks(gpu.members, gpu.processors) - gpu.members / gpu.processors
    launches = work.steps * _XLA_ENV_STEP + work.gradient_steps * _XLA_GRADIENT_STEP
    if idle_share * one_member <= launches:
        return None
    return (
        f"the kernel gives a member one of {gpu.processors} processors, which is too slow for this "
        f"network and batch unless the members fill the GPU"
    )
