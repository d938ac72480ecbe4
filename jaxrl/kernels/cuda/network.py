"""Where an MLP's flat weights lie on chip. `src/mlp.cuh` has the other half of this layout."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.kernels import mlp
from jaxrl.kernels.cuda.assembly import Kernel
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.mlp import Tower

WIDEST, MOST_INPUTS, MOST_OUTPUTS = 64, 64, 32


def blocks(count: int, size: int = 8) -> int:
    return -(-count // size)


def stride(count: int) -> int:
    """The float16 numbers in a row of `count`: an odd number of blocks."""
    return 8 * (blocks(count) | 1)


@dataclasses.dataclass(frozen=True, eq=False)
class MLP:
    """One or two towers of equal hidden layers. Each array holds indices into the flat weights.

    `free` are outputs that are parameters themselves, such as a Gaussian's log deviation. They
    follow the first tower's heads, as outputs with a bias and no weights.
    """

    towers: tuple[Tower, ...]
    free: dict[str, np.ndarray]
    activation: str
    size: int  # of the flat weights

    def __post_init__(self) -> None:
        mlp.check_structure(self.towers, self.free, self.activation)
        limits = (
            (max(self.widths), WIDEST, "hidden layers of up to {} units"),
            (self.inputs, MOST_INPUTS, "observations of up to {} numbers"),
            (self.outputs, MOST_OUTPUTS, "up to {} outputs from a tower"),
        )
        for size, limit, what in limits:
            if size > limit:
                raise Unsupported(f"the CUDA kernels take {what.format(limit)}, not {size}")

    @property
    def widths(self) -> list[int]:
        return [layer.bias.size for layer in self.towers[0].hidden]

    @property
    def inputs(self) -> int:
        return len(self.towers[0].hidden[0].kernel)

    @property
    def layer_norm(self) -> bool:
        return self.towers[0].hidden[0].scale is not None

    @functools.cached_property
    def _biases(self) -> list[dict[str, np.ndarray]]:
        """Each tower's outputs, in order."""
        heads = [{name: head.bias for name, head in t.heads.items()} for t in self.towers]
        return [heads[0] | self.free, *heads[1:]]

    @property
    def outputs(self) -> int:
        """Of the tower that has the most."""
        return max(sum(x.size for x in biases.values()) for biases in self._biases)

    @property
    def padded_width(self) -> int:
        return 16 * blocks(max(*self.widths, self.outputs), 16)

    @property
    def vectors(self) -> int:
        return 2 * blocks(len(self.widths) * (1 + 2 * self.layer_norm) + 1, 2)

    @property
    def tower_bytes(self) -> int:
        return 2 * (self.places.shape[1] + self.vectors * self.padded_width)

    def workspace_bytes(self, rows: int) -> int:
        """What a warp needs to evaluate so many rows."""
        return rows * (2 * stride(self.inputs) + 4) + 4 * self.outputs * (rows + 4)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """`[towers, numbers]`: the flat index of each number on chip, or -1 for padding."""
        width = self.padded_width

        def padded(x: np.ndarray, rows: int, columns: int) -> np.ndarray:
            spare = (0, rows - len(x)), (0, columns - x.shape[1])
            return np.pad(x, spare, constant_values=-1).ravel()

        def numbers(tower: Tower, biases: dict[str, np.ndarray]) -> np.ndarray:
            head = np.concatenate([layer.kernel.T for layer in tower.heads.values()])
            vectors = [*(layer.bias for layer in tower.hidden), np.hstack(list(biases.values()))]
            vectors += jax.tree.leaves([(layer.scale, layer.offset) for layer in tower.hidden])
            vectors += [np.zeros(0, int)] * (self.vectors - len(vectors))
            return np.concatenate(
                [
                    padded(tower.hidden[0].kernel.T, width, stride(self.inputs)),
                    *(padded(layer.kernel.T, width, width + 8) for layer in tower.hidden[1:]),
                    padded(head, 8 * blocks(self.outputs), width + 8),
                    *(padded(vector[None], 1, width) for vector in vectors),
                ]
            )

        return np.stack(list(map(numbers, self.towers, self._biases))).astype(np.int32)

    @property
    def raw_outputs(self) -> jax.ShapeDtypeStruct:
        """All towers' outputs for one row, as a kernel holds them."""
        return jax.ShapeDtypeStruct((len(self.towers), self.outputs), jnp.float32)

    def named(self, raw: Array) -> dict[str, Array]:
        outputs = {}
        for tower, biases in enumerate(self._biases):
            ends = itertools.accumulate(x.size for x in biases.values())
            for (name, bias), end in zip(biases.items(), ends, strict=True):
                outputs[name] = raw[tower, end - bias.size : end]
        return outputs

    def flat_features(self, features: Any) -> Array:
        """One row's inputs. Rows are padded with zeros, so a wrong size would pass unnoticed."""
        row = jnp.concatenate([x.ravel() for x in jax.tree.leaves(features)]).astype(jnp.float32)
        mlp.check_input(self.towers[0], row.size)
        return row

    def add_to(self, kernel: Kernel, tiles: int) -> None:
        """Give a kernel what `mlp.cuh` needs, for warps that take so many tiles of 16 rows."""
        linear = [sum(head.bias.size for head in t.heads.values()) for t in self.towers]
        kernel.common("places", self.places)
        kernel.define(
            M=tiles,
            IN=self.inputs,
            H=self.padded_width,
            DEPTH=len(self.widths),
            OUT=self.outputs,
            TOWERS=len(self.towers),
            RELU=self.activation == "relu",
            LAYER_NORM=self.layer_norm,
            WEIGHTS=self.size,
            LINEAR_0=linear[0],
            LINEAR_1=linear[-1],
            **{f"WIDTH_{i}": self.widths[i % len(self.widths)] for i in range(mlp.DEEPEST)},
        )
