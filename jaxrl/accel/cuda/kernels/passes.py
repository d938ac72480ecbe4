"""How a small MLP's gradient fits into a block's shared memory and registers.

A pass is as many rows as go forward and backward together in `src/gradient.cuh`.
"""

from typing import NamedTuple

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, stride
from jaxrl.accel.cuda.kernels.network import FlatNetwork, blocks

_PASSES_PER_LAUNCH = 3  # what the launches around a spread gradient cost, in passes of one block
_SLACK = 256  # bytes, for alignment and the update's own few numbers
_FREE_REGISTERS = {1: 150, 2: 100}  # of 255, beside a pass of so many tiles to a warp


class WordCounts(NamedTuple):
    """The 32-bit words that the loss reads and writes."""

    fields: int  # of a sample
    step_words: int  # of a minibatch's statistics
    terms: int
    constants: int


class PassShape(NamedTuple):
    """How many samples a block takes at once, and where it keeps what it needs for them."""

    rows: int  # of one pass
    roomy: bool  # cotangents do not take the place of activations
    parked: int  # of a thread's weights and moments, those in shared memory
    shared_bytes: int
    spilled: int = 0  # of those numbers, the ones that fit nowhere on chip

    @property
    def tiles(self) -> int:
        """The number of tiles of 16 rows that each of a tower's four warps takes."""
        return blocks(self.rows, 64)


def _threads(network: FlatNetwork) -> int:
    return 128 * len(network.towers)


def _slots(layout: NarrowLayout) -> int:
    """How many weights a thread owns."""
    hidden = (len(layout.widths) - 1) * layout.padded_width // 8
    outer = blocks(layout.network.inputs, 8) + blocks(layout.network.outputs, 8)
    return 4 * (hidden + outer) + layout.vectors // 2


def most_rows(network: FlatNetwork) -> int:
    """The rows of the tallest pass. Going back through a layer norm takes twice the registers."""
    return 64 if network.layer_norm else 128


def _pass_bytes(layout: NarrowLayout, sizes: WordCounts, rows: int, roomy: bool) -> int:
    network = layout.network
    depth, width, outputs = len(layout.widths), layout.padded_width, network.outputs
    tower = (
        layout.tower_bytes
        + 2 * rows * ((1 + roomy) * depth * (width + 8) + stride(outputs))
        + 4 * outputs * (rows + 4)
        + 32 * depth * width * network.layer_norm
        + 16 * (depth + 1)
    )
    samples = rows * (2 * stride(network.inputs) + 4 * sizes.fields + 1)
    small = 4 * (sizes.step_words + 5 * sizes.terms + sizes.constants) + _SLACK
    return len(network.towers) * tower + samples + small


def choose(
    layout: NarrowLayout, gpu: TargetGPU, sizes: WordCounts, batch: int, arrays: int, more: int = 0
) -> PassShape:
    """The tallest pass that fits, for minibatches of `batch` samples, beside `more` bytes.

    A thread keeps `arrays` numbers for each of its weights. Those for which there are neither
    registers nor shared memory are spilled by the compiler, and cost a trip to the cache each step.
    """
    shapes = [
        PassShape(rows, roomy, 0, more + _pass_bytes(layout, sizes, rows, roomy))
        for rows in (128, 64, 32)
        if rows <= most_rows(layout.network) and (rows < 2 * batch or rows <= 64)
        for roomy in (True, False)
    ]
    fitting = [shape for shape in shapes if shape.shared_bytes <= gpu.shared_bytes]
    gpu.fitting(shapes[-1].shared_bytes)

    def parking(shape: PassShape) -> PassShape:
        """The same pass, with as many numbers parked as need it and fit."""
        # The gradient outlives a pass if there are several, and overlaps it unless there is room.
        held = (arrays + (batch > shape.rows or not shape.roomy)) * _slots(layout)
        excess = max(0, min(held - _FREE_REGISTERS[shape.tiles], arrays * _slots(layout)))
        each = 4 * _threads(layout.network)
        parked = min(excess, (gpu.shared_bytes - shape.shared_bytes) // each)
        shared_bytes = shape.shared_bytes + parked * each
        return shape._replace(parked=parked, shared_bytes=shared_bytes, spilled=excess - parked)

    tallest = [parking(shape) for shape in fitting if shape.rows == fitting[0].rows]
    return min(tallest, key=lambda shape: shape.spilled)


def launch(kernel: Kernel, layout: NarrowLayout, shape: PassShape, batch: int, count: int) -> None:
    """Run `count` blocks of a kernel that takes minibatches of `batch` samples in such passes."""
    layout.add_to(kernel, shape.tiles)
    kernel.define(ROWS=shape.rows, ROOMY=shape.roomy, PARKED=shape.parked)
    kernel.define(PASSES=blocks(batch, shape.rows))
    kernel.launch(count, _threads(layout.network), shape.shared_bytes)


def blocks_for(network: FlatNetwork, gpu: TargetGPU, batch: int) -> int:
    """Over how many blocks to spread one member's minibatch of `batch` samples."""
    passes = blocks(batch, most_rows(network))
    each = blocks(passes, gpu.blocks_each)
    return blocks(passes, each) if passes - each >= _PASSES_PER_LAUNCH else 1
