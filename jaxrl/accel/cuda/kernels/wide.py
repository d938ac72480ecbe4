"""How a network whose weights stream from device memory is laid out (`src/wide.cuh`)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.network import DenseLayer, FlatNetwork, TowerLayers, blocks, padded
from jaxrl.accel.cuda.kernels.recurrent import add_cell

WARPS = 16  # of a block, unless it has fewer envs
_WIDEST, _MOST_INPUTS, _MOST_OUTPUTS = 256, 2048, 128  # XLA's own products suit larger layers
_HEIGHTS = (128, 64, 32, 16)  # the rows that a block may take at once
_GATHER_THREADS, _GATHER_NUMBERS = 256, 4096  # of a block, if a number has only one part
_DECLARATIONS = """enum Role { HIDDEN, HEAD, FROM_INPUT, FROM_STATE };
template <int, int, int> struct Matrix;
template <int> struct Dense;
"""


class _Operand(NamedTuple):
    """A float16 matrix in shared memory, which has a row for each sample."""

    number: int
    start: int  # the columns of all those before it
    columns: int


class WideLayout:
    """A network as a list of dense layers. With `backward`, it has what the gradient needs too."""

    def __init__(self, network: FlatNetwork, *, backward: bool = False) -> None:
        _check(network, backward)
        self._network, self._backward = network, backward
        self._operands: list[_Operand] = []
        self._layers: list[dict[str, Any]] = []
        self._matrices: list[np.ndarray] = []  # each layer's [inputs, units], padded
        self._vectors: list[np.ndarray] = []
        self._z_columns = self._carry_size = 0
        features = self._operand(network.inputs)
        for number, tower in enumerate(network.towers):
            self._add_tower(number, tower, features)
        self._tiles = list(map(_as_tiles, self._matrices))
        self.matrix_numbers = sum(x.size for x in self._tiles)
        for layer, matrix in zip(self._layers, self._matrices, strict=True):
            if backward and layer["From"] != features:
                layer["TRANSPOSED"] = sum(x.size for x in self._tiles)
                self._tiles.append(_as_tiles(matrix.T))
        self.packed_numbers = sum(x.size for x in self._tiles)  # with the transposed matrices

    def _operand(self, columns: int) -> _Operand:
        start = sum(operand.columns + 8 for operand in self._operands)
        self._operands.append(_Operand(len(self._operands), start, 16 * blocks(columns, 16)))
        return self._operands[-1]

    def _add_tower(self, number: int, tower: TowerLayers, x: _Operand) -> None:
        for layer in tower.hidden:
            x = self._add("HIDDEN", layer, x, layer.bias.size)
        if core := tower.core:
            size, recurrent = core.from_state.shape[1], np.hstack(list(core.from_state))
            self._add("FROM_INPUT", core.from_input, x, 0)
            unbiased = DenseLayer(recurrent, np.full(recurrent.shape[1], -1))
            x = self._add("FROM_STATE", unbiased, self._operand(size), size, self._carry_size)
            self._carry_size += core.states * size
        heads = list(tower.heads.values())
        if self._network.plain:  # one product then serves all heads
            parts = zip(*((head.kernel, head.bias) for (head,) in heads), strict=True)
            heads = [(DenseLayer(*map(np.hstack, parts)),)]
        output, free = number * self._network.outputs, self._network.free if number == 0 else {}
        for i, (*hidden, last) in enumerate(heads, 1):
            h = x
            for layer in hidden:
                h = self._add("HIDDEN", layer, h, layer.bias.size)
            bias = np.hstack([last.bias, *(free.values() if i == len(heads) else ())])
            self._add("HEAD", DenseLayer(last.kernel, bias), h, bias.size * self._backward, output)
            output += bias.size

    def _add(
        self, role: str, layer: DenseLayer, x: _Operand, kept: int, output: int = 0
    ) -> _Operand:
        """Add a layer that reads `x`. Returns the operand that holds its `kept` results."""
        units, normed = 16 * blocks(layer.bias.size, 16), layer.scale is not None
        result = self._operand(kept) if kept else x
        self._layers.append(
            {
                "From": x,
                "To": result,
                "Standard": self._operand(units) if normed and self._backward else result,
                "ROLE": role,
                "UNITS": layer.bias.size,
                "PADDED": units,
                "MATRIX": sum(matrix.size for matrix in self._matrices),
                "TRANSPOSED": -1,
                "VECTOR": sum(vector.size for vector in self._vectors),
                "OUTPUT": output,
            }
        )
        self._matrices.append(padded(layer.kernel, x.columns, units))
        self._vectors += [padded(vector, units) for vector in layer[1:] if vector is not None]
        self._z_columns = max(self._z_columns, units * (2 if role == "FROM_STATE" else 1))
        return result

    def add_core(self, kernel: Kernel) -> None:
        """Give a kernel what `carry.cuh` needs, whether or not the network has a core."""
        core = self._network.towers[0].core
        kernel.define(CARRY=self._carry_size, CORE_SIZE=core.from_state.shape[1] if core else 0)
        if core:
            add_cell(kernel, core.cell, core.states, len(core.from_state), len(core.from_state))

    @property
    def _sizes(self) -> dict[str, int]:
        return {
            "OPERANDS": len(self._operands),
            "OPERAND_COLUMNS": sum(operand.columns + 8 for operand in self._operands),
            "Z_STRIDE": self._z_columns + 8,
            "OUT_STRIDE": math.prod(self._network.raw_outputs.shape) | 1,
            "VECTOR_NUMBERS": sum(vector.size for vector in self._vectors),
            "MATRIX_NUMBERS": self.matrix_numbers,
            "PACKED_NUMBERS": self.packed_numbers,
        }

    def shared_bytes(self, rows: int, warps: int, arena: int, terms: int = 0) -> int:
        """The size of `Wide`, where each warp has an `arena` of so many bytes."""
        sizes = self._sizes
        words = sizes["Z_STRIDE"] + sizes["OPERANDS"] + sizes["OUT_STRIDE"] + terms + 1
        each_row = 2 * sizes["OPERAND_COLUMNS"] + 4 * words
        return rows * each_row + warps * (arena + 20) + 4 * sizes["VECTOR_NUMBERS"] + 16

    def rows_for(self, gpu: TargetGPU, count: int, arena: int, terms: int = 0) -> int:
        """How many of `count` samples a block takes at once: all that fit, if none is left idle."""
        gpu.fitting(self.shared_bytes(_HEIGHTS[-1], WARPS, arena, terms))
        wanted = max(count // gpu.blocks_each, min(count, 32))
        return next(
            rows
            for rows in _HEIGHTS
            if rows < 2 * max(wanted, _HEIGHTS[-1])
            and self.shared_bytes(rows, WARPS, arena, terms) <= gpu.shared_bytes
        )

    def launch(
        self,
        kernel: Kernel,
        weights: Array | None,
        count: int,
        *,
        rows: int,
        arena: int,
        warps: int = WARPS,
        terms: int = 0,
    ) -> None:
        """Give a kernel what `wide.cuh` needs, and run `count` blocks of it.

        `weights` is None for a kernel that lays them out itself.
        """
        network = self._network
        kernel.declare(_DECLARATIONS + "".join(map(_declaration, enumerate(self._layers))))
        kernel.define(**self._sizes, ROWS=rows, ARENA=arena + 16, TERMS=terms)
        kernel.define(LAYERS=len(self._layers), WEIGHTS=network.size)
        kernel.define(RELU=network.activation == "relu", LAYER_NORM=network.layer_norm)
        if weights is not None:
            matrices = _gather(weights[None], self._tiles, jnp.float16)
            kernel.common("vector_places", np.concatenate(self._vectors, dtype=np.int32))
            kernel.inputs(weights=weights, matrices=matrices)
        kernel.launch(count, 32 * warps, self.shared_bytes(rows, warps, arena, terms))

    def sum_numbers(self, terms: int) -> int:
        """How many sums a block of the gradient kernel has."""
        return 8 * blocks(self.matrix_numbers + self._sizes["VECTOR_NUMBERS"] + terms, 8)

    @property
    def places(self) -> np.ndarray:
        """For each of those sums that is a gradient, its weight's flat index, or -1 for padding."""
        return np.concatenate([*self._tiles[: len(self._layers)], *self._vectors], dtype=np.int32)

    @property
    def mirrors(self) -> np.ndarray:
        """For each tile of 16 x 16 weights, where its transposed copy starts, or -1."""
        found = []
        for layer, matrix in zip(self._layers, self._matrices, strict=True):
            order = np.arange(matrix.size // 256).reshape(len(matrix) // 16, -1).T.ravel()
            found.append(np.where(layer["TRANSPOSED"] < 0, -1, layer["TRANSPOSED"] + 256 * order))
        return np.concatenate(found, dtype=np.int32)

    def add_up(self, sums: Array, terms: int) -> Array:
        """The flat gradient and then the terms, from each block's sums `[blocks, sum_numbers]`."""
        size = self._network.size
        places = np.concatenate([self.places, size + np.arange(terms)])
        order = np.full(size + terms, -1)
        order[places[places >= 0]] = np.flatnonzero(places >= 0)
        return _gather(sums, [order], jnp.float32)


def _check(network: FlatNetwork, backward: bool) -> None:
    if backward and not network.plain:
        raise Unsupported("this kernel takes an MLP with no core and no network.head_hidden")
    widths = [layer.bias.size for layer in network.hidden_layers()]
    widths += [tower.core.from_state.shape[1] for tower in network.towers if tower.core]
    limits = (
        (max(widths, default=0), _WIDEST, "layers of up to {} units"),
        (network.outputs, _MOST_OUTPUTS, "up to {} outputs from a tower"),
        (network.inputs, _MOST_INPUTS, "observations of up to {} numbers"),
    )
    for size, limit, what in limits:
        if size > limit:
            raise Unsupported(f"kernels take {what.format(limit)}, not {size}")


def _as_tiles(matrix: np.ndarray) -> np.ndarray:
    """A matrix `[inputs, units]` in the order in which a warp reads it.

    That is by strip of 16 units, then by 16 inputs, then by lane. A lane's eight numbers are those
    that the tensor core wants from it.
    """
    split = matrix.reshape(len(matrix) // 16, 2, 4, 2, -1, 2, 8)
    return split.transpose(4, 0, 6, 2, 5, 1, 3).ravel()


def _declaration(numbered: tuple[int, dict[str, Any]]) -> str:
    members = (
        f"using {name} = Matrix<{', '.join(map(str, value))}>;"
        if isinstance(value, _Operand)
        else f"static constexpr int {name} = {value};"
        for name, value in numbered[1].items()
    )
    return f"template <> struct Dense<{numbered[0]}> {{ {' '.join(members)} }};\n"


def _gather(parts: Array, places: Sequence[np.ndarray], dtype: Any) -> Array:
    """The sum of the rows of `parts` at `places`, with zero for -1, in one launch."""
    kernel, indices = Kernel("gather", "gather.cu"), np.concatenate(places, dtype=np.int32)
    each = max(_GATHER_NUMBERS // len(parts) // _GATHER_THREADS, 1)
    kernel.define(COUNT=indices.size, PARTS=len(parts), LENGTH=parts.shape[1], EACH_THREAD=each)
    kernel.common("places", indices)
    kernel.inputs(parts=parts)
    result = kernel.output("result", indices.shape, dtype)
    kernel.launch(blocks(indices.size, each * _GATHER_THREADS), _GATHER_THREADS)
    return result()
