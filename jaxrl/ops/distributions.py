"""Rules that turn a network's outputs into actions. Any leading axes are allowed, or none.

Choices are made with comparisons and sums, not gathers, so that a kernel can run the same code.
"""

from __future__ import annotations

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import Outputs, Settings

FORBIDDEN = -1e9  # finite, so that 0 times it is 0


def pick(values: Array, index: Array) -> Array:
    """`values[..., index]`."""
    return jnp.where(jnp.arange(values.shape[-1]) == index[..., None], values, 0).sum(-1)


def allowed(values: Array, mask: Array | None) -> Array:
    # An episode's final observation may allow nothing, and is still valued at a time limit.
    if mask is None:
        return values
    return jnp.where(mask | ~mask.any(-1, keepdims=True), values, FORBIDDEN)


def _parts(values: Array, sizes: tuple[int, ...]) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [values[..., start:end] for start, end in edges]


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Independent softmax choices, one per action element."""

    sizes: tuple[int, ...]

    @property
    def heads(self) -> dict[str, int]:
        return {"policy": sum(self.sizes), "value": 1}

    def _logits(self, outputs: Outputs, mask: Array | None) -> list[Array]:
        masks = [None] * len(self.sizes) if mask is None else _parts(mask, self.sizes)
        return list(map(allowed, _parts(outputs["policy"], self.sizes), masks))

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*shape, sum(self.sizes)))

    def choose(
        self, outputs: Outputs, mask: Array | None, noise: Array | None, settings: Settings
    ) -> Array:
        scores = {"policy": outputs["policy"] if noise is None else outputs["policy"] + noise}
        return jnp.stack([part.argmax(-1) for part in self._logits(scores, mask)], -1)

    def log_prob_entropy(
        self, outputs: Outputs, mask: Array | None, action: Array
    ) -> tuple[Array, Array]:
        logs = [jax.nn.log_softmax(part) for part in self._logits(outputs, mask)]
        log_prob = sum(pick(log, action[..., i]) for i, log in enumerate(logs))
        return jnp.asarray(log_prob), -jnp.asarray(
            sum((jnp.exp(log) * log).sum(-1) for log in logs)
        )

    def value(self, outputs: Outputs, mask: Array | None) -> Array:
        return outputs["value"][..., 0]


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """A diagonal normal distribution. The env gets the clipped action, the loss the drawn one."""

    size: int

    @property
    def heads(self) -> dict[str, int]:
        return {"policy": self.size, "value": 1}

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*shape, self.size))

    def choose(
        self, outputs: Outputs, mask: Array | None, noise: Array | None, settings: Settings
    ) -> Array:
        mean = outputs["policy"]
        return mean if noise is None else mean + jnp.exp(outputs["log_std"]) * noise

    def log_prob_entropy(
        self, outputs: Outputs, mask: Array | None, action: Array
    ) -> tuple[Array, Array]:
        deviation = (action - outputs["policy"]) * jnp.exp(-outputs["log_std"])
        normaliser = outputs["log_std"] + 0.5 * math.log(2 * math.pi)
        return -(0.5 * jnp.square(deviation) + normaliser).sum(-1), (normaliser + 0.5).sum(-1)

    def value(self, outputs: Outputs, mask: Array | None) -> Array:
        return outputs["value"][..., 0]


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy:
    """One Q-value for each combination of the action's elements."""

    sizes: tuple[int, ...]
    dueling: bool = False

    @property
    def heads(self) -> dict[str, int]:
        return {"q": math.prod(self.sizes)} | ({"value": 1} if self.dueling else {})

    @property
    def _strides(self) -> np.ndarray:
        return np.array([math.prod(self.sizes[i + 1 :]) for i in range(len(self.sizes))], np.int32)

    def _joint(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        joint, *others = _parts(mask, self.sizes)
        for part in others:
            joint = (joint[..., :, None] & part[..., None, :]).reshape(*mask.shape[:-1], -1)
        return joint

    def q_values(self, outputs: Outputs, mask: Array | None = None) -> Array:
        q = outputs["q"]
        if self.dueling:  # Wang et al. 2016, equation 9
            q = outputs["value"] + q - q.mean(-1, keepdims=True)
        return allowed(q, self._joint(mask))

    def q_of(self, outputs: Outputs, action: Array) -> Array:
        return pick(self.q_values(outputs), (action * self._strides).sum(-1))

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, (*shape, 2))

    def choose(
        self, outputs: Outputs, mask: Array | None, noise: Array | None, settings: Settings
    ) -> Array:
        index = self.q_values(outputs, mask).argmax(-1)
        if noise is not None:
            explore = noise[..., 0] < settings["epsilon"]
            index = jnp.where(explore, self._uniform(noise[..., 1], self._joint(mask)), index)
        if len(self.sizes) == 1:
            return index[..., None]
        return index[..., None] // self._strides % np.array(self.sizes, np.int32)

    def _uniform(self, draw: Array, mask: Array | None) -> Array:
        count = math.prod(self.sizes) if mask is None else mask.sum(-1)
        rank = jnp.minimum((draw * count).astype(jnp.int32), count - 1)
        return rank if mask is None else (jnp.cumsum(mask, -1) <= rank[..., None]).sum(-1)

    def value(self, outputs: Outputs, mask: Array | None) -> Array:
        return self.q_values(outputs, mask).max(-1)


Rule = Categorical | Gaussian | EpsilonGreedy
