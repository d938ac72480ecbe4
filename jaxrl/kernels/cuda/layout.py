"""How the gradient's tiles fit into a block's shared memory and registers (`src/gradient.cuh`)."""

from typing import NamedTuple

from jaxrl.kernels.cuda.network import MLP, blocks, stride
from jaxrl.kernels.devices import Target

_SLACK = 256  # bytes, for alignment and the update's own few numbers
_FREE_REGISTERS = {1: 150, 2: 100}  # of 255, beside a pass of so many tiles to a warp


class Sizes(NamedTuple):
    """Counts of 32-bit words."""

    fields: int  # of a sample
    step_words: int  # of a minibatch's statistics
    terms: int
    constants: int


class Layout(NamedTuple):
    rows: int  # of one pass
    roomy: bool  # cotangents do not take the place of activations
    parked: int  # of a thread's weights and moments, those in shared memory
    shared_bytes: int

    @property
    def tiles(self) -> int:
        """Of 16 rows, for each of a tower's four warps."""
        return blocks(self.rows, 64)


def threads(network: MLP) -> int:
    return 128 * len(network.towers)


def slots(network: MLP) -> int:
    """The weights that a thread owns."""
    hidden = (len(network.widths) - 1) * blocks(network.padded_width)
    return 4 * (blocks(network.inputs) + hidden + blocks(network.outputs)) + network.vectors // 2


def most_rows(network: MLP) -> int:
    """Going back through a layer norm takes twice the registers."""
    return 64 if network.layer_norm else 128


def _pass_bytes(network: MLP, sizes: Sizes, rows: int, roomy: bool) -> int:
    depth, width, outputs = len(network.widths), network.padded_width, network.outputs
    tower = (
        network.tower_bytes
        + 2 * rows * ((1 + roomy) * depth * (width + 8) + stride(outputs))
        + 4 * outputs * (rows + 4)
        + 32 * depth * width * network.layer_norm
        + 16 * (depth + 1)
    )
    samples = rows * (2 * stride(network.inputs) + 4 * sizes.fields + 1)
    small = 4 * (sizes.step_words + 5 * sizes.terms + sizes.constants) + _SLACK
    return len(network.towers) * tower + samples + small


def choose(network: MLP, target: Target, sizes: Sizes, batch: int, arrays: int) -> Layout:
    """The tallest pass that fits, for minibatches of `batch` samples.

    A thread keeps `arrays` numbers for each of its weights. Those for which there are neither
    registers nor shared memory are spilled by the compiler, and cost a trip to the cache each step.
    """
    heights = [rows for rows in (128, 64, 32) if rows <= most_rows(network)]
    layouts = [
        Layout(rows, roomy, 0, _pass_bytes(network, sizes, rows, roomy))
        for rows in heights
        if rows < 2 * batch or rows <= 64
        for roomy in (True, False)
    ]
    fitting = [layout for layout in layouts if layout.shared_bytes <= target.shared_bytes]
    target.fitting(layouts[-1].shared_bytes)

    def parking(layout: Layout) -> tuple[int, Layout]:
        """Also how many numbers are still left over."""
        # The gradient outlives a pass if there are several, and overlaps it unless there is room.
        held = (arrays + (batch > layout.rows or not layout.roomy)) * slots(network)
        excess = max(0, min(held - _FREE_REGISTERS[layout.tiles], arrays * slots(network)))
        each = 4 * threads(network)
        parked = min(excess, (target.shared_bytes - layout.shared_bytes) // each)
        shared_bytes = layout.shared_bytes + parked * each
        return excess - parked, layout._replace(parked=parked, shared_bytes=shared_bytes)

    tallest = [parking(layout) for layout in fitting if layout.rows == fitting[0].rows]
    return min(tallest, key=lambda pair: pair[0])[1]
