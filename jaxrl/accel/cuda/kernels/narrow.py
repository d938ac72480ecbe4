"""How a small MLP lies on chip. `src/narrow.cuh` has the other half of this layout."""

import dataclasses
import functools

import jax
import numpy as np

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.network import FlatNetwork, TowerLayers, blocks, padded

_WIDEST, _DEEPEST, _MOST_INPUTS, _MOST_OUTPUTS, _MOST_TOWERS = 64, 3, 64, 32, 2


def is_narrow(network: FlatNetwork) -> bool:
    """Whether one warp can hold a layer's activations in its registers."""
    shapes = {tuple(layer.bias.size for layer in tower.hidden) for tower in network.towers}
    widths = shapes.pop()
    return (
        network.plain
        and not shapes
        and 1 <= len(widths) <= _DEEPEST
        and max(widths) <= _WIDEST
        and network.inputs <= _MOST_INPUTS
        and network.outputs <= _MOST_OUTPUTS
        and len(network.towers) <= _MOST_TOWERS
    )


def stride(count: int) -> int:
    """The float16 numbers in a row of `count`, which is padded to an odd number of blocks."""
    return 8 * (blocks(count, 8) | 1)


@dataclasses.dataclass(frozen=True, eq=False)
class NarrowLayout:
    """The weights in shared memory, for a network that `is_narrow`."""

    network: FlatNetwork

    @property
    def widths(self) -> list[int]:
        return [layer.bias.size for layer in self.network.towers[0].hidden]

    @property
    def padded_width(self) -> int:
        """The width that every hidden layer has on chip."""
        return 16 * blocks(max(*self.widths, self.network.outputs), 16)

    @property
    def vectors(self) -> int:
        """How many biases, scales and offsets a tower has, rounded up to an even number."""
        return 2 * blocks(len(self.widths) * (1 + 2 * self.network.layer_norm) + 1, 2)

    @property
    def tower_bytes(self) -> int:
        return 2 * (self.places.shape[1] + self.vectors * self.padded_width)

    def workspace_bytes(self, rows: int) -> int:
        """The shared memory that a warp needs to evaluate so many rows."""
        return rows * (2 * stride(self.network.inputs) + 4) + 4 * self.network.outputs * (rows + 4)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """`[towers, numbers]`: the flat index of each number on chip, or -1 for padding."""
        network, width = self.network, self.padded_width

        def numbers(tower: TowerLayers, biases: dict[str, np.ndarray]) -> np.ndarray:
            head = np.concatenate([layer.kernel.T for (layer,) in tower.heads.values()])
            vectors = [*(layer.bias for layer in tower.hidden), np.hstack(list(biases.values()))]
            vectors += jax.tree.leaves([(layer.scale, layer.offset) for layer in tower.hidden])
            vectors += [np.zeros(0, int)] * (self.vectors - len(vectors))
            parts = [
                padded(tower.hidden[0].kernel.T, width, stride(network.inputs)),
                *(padded(layer.kernel.T, width, width + 8) for layer in tower.hidden[1:]),
                padded(head, 8 * blocks(network.outputs, 8), width + 8),
                *(padded(vector, width) for vector in vectors),
            ]
            return np.concatenate(parts, None)

        return np.stack(list(map(numbers, network.towers, network.biases))).astype(np.int32)

    def add_to(self, kernel: Kernel, tiles: int) -> None:
        """Give a kernel what `narrow.cuh` needs, for warps that take so many tiles of 16 rows."""
        network = self.network
        linear = [sum(head.bias.size for (head,) in t.heads.values()) for t in network.towers]
        kernel.common("places", self.places)
        kernel.define(
            M=tiles,
            IN=network.inputs,
            H=self.padded_width,
            DEPTH=len(self.widths),
            OUT=network.outputs,
            TOWERS=len(network.towers),
            RELU=network.activation == "relu",
            LAYER_NORM=network.layer_norm,
            WEIGHTS=network.size,
            LINEAR_0=linear[0],
            LINEAR_1=linear[-1],
            **{f"WIDTH_{i}": self.widths[i % len(self.widths)] for i in range(_DEEPEST)},
        )
