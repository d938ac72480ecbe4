"""A network as the kernels see it: where each layer's parameters lie in one flat vector."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.translation import Translation

Arrays = tuple[Array, ...]
Cell = Callable[[Arrays, Arrays, Arrays], Arrays]
"""`cell(state, from_input, from_state)` gives the next state, and treats each unit on its own."""


class DenseLayer(NamedTuple):
    """A dense layer, with an optional layer norm between it and the activation."""

    kernel: np.ndarray  # [in, out]
    bias: np.ndarray  # [out]
    scale: np.ndarray | None = None  # [out]
    offset: np.ndarray | None = None  # [out]


class CoreLayers(NamedTuple):
    """A recurrent core of `H` units, with `G` gates."""

    cell: Cell
    states: int  # how many arrays its state has; the first is its output
    from_input: DenseLayer  # to G * H numbers
    from_state: np.ndarray  # [G, H, H]


class TowerLayers(NamedTuple):
    """Hidden layers, then perhaps a core, then heads. A head's last layer is linear."""

    hidden: tuple[DenseLayer, ...]
    core: CoreLayers | None
    heads: dict[str, tuple[DenseLayer, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class FlatNetwork:
    """Towers that read the same features. Each array holds indices into the flat weights.

    `free` are outputs that are parameters themselves, such as a Gaussian's log deviation. The
    kernels treat them as outputs of the first tower that have a bias and no weights.
    """

    towers: tuple[TowerLayers, ...]
    free: dict[str, np.ndarray]
    activation: str
    size: int  # of the flat weights

    def __post_init__(self) -> None:
        if self.activation not in ("tanh", "relu"):
            raise Unsupported(f"kernels have the activations tanh and relu, not {self.activation}")

    def hidden_layers(self) -> Iterator[DenseLayer]:
        """Every layer that has an activation, in the towers and in their heads."""
        for tower in self.towers:
            yield from tower.hidden
            for layers in tower.heads.values():
                yield from layers[:-1]

    @property
    def inputs(self) -> int:
        """How many features it reads."""
        hidden, core, heads = self.towers[0]
        first = hidden or ([core.from_input] if core else next(iter(heads.values())))
        return len(first[0].kernel)

    @property
    def layer_norm(self) -> bool:
        return any(layer.scale is not None for layer in self.hidden_layers())

    @property
    def recurrent(self) -> bool:
        return self.towers[0].core is not None

    @property
    def plain(self) -> bool:
        """Whether each tower is an MLP whose heads all read its last hidden layer."""
        depths = {len(layers) for tower in self.towers for layers in tower.heads.values()}
        return not self.recurrent and depths == {1}

    @functools.cached_property
    def biases(self) -> list[dict[str, np.ndarray]]:
        """The biases of each tower's outputs, by name and in order."""
        heads = [{name: head[-1].bias for name, head in t.heads.items()} for t in self.towers]
        return [heads[0] | self.free, *heads[1:]]

    @property
    def outputs(self) -> int:
        """How many outputs the tower with the most has."""
        return max(sum(x.size for x in biases.values()) for biases in self.biases)

    @property
    def raw_outputs(self) -> jax.ShapeDtypeStruct:
        """All towers' outputs for one sample, as a kernel holds them."""
        return jax.ShapeDtypeStruct((len(self.towers), self.outputs), jnp.float32)

    def named(self, raw: Array) -> dict[str, Array]:
        """`raw_outputs` by the names of the heads."""
        outputs = {}
        for tower, biases in enumerate(self.biases):
            ends = itertools.accumulate(x.size for x in biases.values())
            for (name, bias), end in zip(biases.items(), ends, strict=True):
                outputs[name] = raw[tower, end - bias.size : end]
        return outputs

    def flat_features(self, features: Any) -> Array:
        """One sample's features as a vector."""
        row = jnp.concatenate([x.ravel() for x in jax.tree.leaves(features)]).astype(jnp.float32)
        if row.size != self.inputs:  # kernels pad with zeros, so this would pass unnoticed
            raise ValueError(f"the network takes {self.inputs} features, and was given {row.size}")
        return row

    def add_features(
        self, kernel: Kernel, features: Callable[[Any], Any], example: Any, *, team: bool
    ) -> Translation:
        """Translate the function that makes one sample's features, as `Features`."""

        def flat(source: Any) -> Array:
            return self.flat_features(features(source))

        return kernel.function("Features", "the observation", flat, example, team=team)


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` hold `count` things."""
    return -(-count // size)


def padded(places: np.ndarray, *shape: int) -> np.ndarray:
    """Indices into the flat weights, extended to a `shape` with -1, which stands for a zero."""
    spare = [(0, size - own) for size, own in zip(shape, places.shape, strict=True)]
    return np.pad(places, spare, constant_values=-1)
