"""Policies that turn a network's outputs into actions.

Their methods take any leading axes, or none. They choose with comparisons and sums instead of
gathers, so that a GPU kernel can run the same code.
"""

from __future__ import annotations

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import Outputs
from jaxrl.errors import ConfigError

FORBIDDEN = -1e9  # finite, so that 0 times it is 0
MAX_JOINT_ACTIONS = 100_000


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
    """A softmax policy on the head "policy", with an independent choice for each action element.

    Args:
        sizes: The number of choices of each element: a Discrete action space's `sizes`.
    """

    sizes: tuple[int, ...]

    @property
    def heads(self) -> dict[str, int]:
        """The heads that it needs from a network."""
        return {"policy": sum(self.sizes)}

    def _logits(self, outputs: Outputs, mask: Array | None) -> list[Array]:
        masks = [None] * len(self.sizes) if mask is None else _parts(mask, self.sizes)
        return list(map(allowed, _parts(outputs["policy"], self.sizes), masks))

    def choose(self, outputs: Outputs, mask: Array | None, noise: Array | None) -> Array:
        """Draw an action `[..., A]`, or take the likeliest if there is no noise.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None.
            noise: Gumbel noise `[..., sum(sizes)]`, which is an agent's default; or None.
        """
        scores = {"policy": outputs["policy"] if noise is None else outputs["policy"] + noise}
        return jnp.stack([part.argmax(-1) for part in self._logits(scores, mask)], -1)

    def log_prob_entropy(
        self, outputs: Outputs, mask: Array | None, action: Array
    ) -> tuple[Array, Array]:
        """The log-probability of an action and the policy's entropy, each `[...]`.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None.
            action: Choices from 0, `[..., A]`.
        """
        logs = [jax.nn.log_softmax(part) for part in self._logits(outputs, mask)]
        log_prob = sum(pick(log, action[..., i]) for i, log in enumerate(logs))
        return jnp.asarray(log_prob), -jnp.asarray(
            sum((jnp.exp(log) * log).sum(-1) for log in logs)
        )


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """A diagonal normal policy, with its mean in the head "policy".

    The network also needs "log_std", as a head or as one of its `vectors`. The env gets the action
    clipped to its bounds, and the loss gets it as it was drawn.

    Args:
        size: The number of elements in an action: a Box action space's `size`.
    """

    size: int

    @property
    def heads(self) -> dict[str, int]:
        """The heads that it needs from a network, beside "log_std"."""
        return {"policy": self.size}

    def choose(self, outputs: Outputs, mask: Array | None, noise: Array | None) -> Array:
        """Draw an action `[..., A]`, or take the mean if there is no noise.

        Args:
            outputs: The network's heads.
            mask: Not used.
            noise: Standard normal noise `[..., A]`, which is an agent's default; or None.
        """
        mean = outputs["policy"]
        return mean if noise is None else mean + jnp.exp(outputs["log_std"]) * noise

    def log_prob_entropy(
        self, outputs: Outputs, mask: Array | None, action: Array
    ) -> tuple[Array, Array]:
        """The log-density of an action and the policy's entropy, each `[...]`.

        Args:
            outputs: The network's heads.
            mask: Not used.
            action: `[..., A]`.
        """
        deviation = (action - outputs["policy"]) * jnp.exp(-outputs["log_std"])
        normaliser = outputs["log_std"] + 0.5 * math.log(2 * math.pi)
        return -(0.5 * jnp.square(deviation) + normaliser).sum(-1), (normaliser + 0.5).sum(-1)

    def log_squash(self, action: Array) -> Array:
        """The log of tanh's slope at an action, summed over its elements, `[...]`.

        Take it from the log-density of `action` to get that of `tanh(action)`.

        Args:
            action: `[..., A]`, before the tanh.
        """
        size = jnp.abs(action)
        return 2 * (math.log(2) - size - jnp.log1p(jnp.exp(-2 * size))).sum(-1)


@dataclasses.dataclass(frozen=True)
class Hybrid:
    """A `Categorical` and a `Gaussian` side by side and independent, for a Dict or Tuple action.

    An action is float32 `[..., len(sizes) + size]`: the choices from 0, and then the continuous
    elements. In the same order, the head "policy" holds the logits and the means. With any
    continuous element, the network also needs "log_std" `[..., size]`.

    Args:
        sizes: The number of choices of each discrete element: the action space's `sizes`.
        size: The number of continuous elements: the action space's `size`.
    """

    sizes: tuple[int, ...]
    size: int

    @property
    def heads(self) -> dict[str, int]:
        """The heads that it needs from a network, beside "log_std"."""
        return {"policy": sum(self.sizes) + self.size}

    def _split(self, outputs: Outputs) -> tuple[Outputs, Outputs]:
        logits, means = _parts(outputs["policy"], (sum(self.sizes), self.size))
        return {"policy": logits}, outputs | {"policy": means}

    def choose(self, outputs: Outputs, mask: Array | None, noise: Array | None) -> Array:
        """Draw an action `[..., A]`, or take the likeliest if there is no noise.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None.
            noise: Gumbel and then standard normal noise `[..., sum(sizes) + size]`, which is an
                agent's default; or None.
        """
        (discrete, continuous), parts = self._split(outputs), []
        gumbel, normal = (
            (None, None) if noise is None else _parts(noise, (sum(self.sizes), self.size))
        )
        if self.sizes:
            parts.append(Categorical(self.sizes).choose(discrete, mask, gumbel).astype(jnp.float32))
        if self.size:
            parts.append(Gaussian(self.size).choose(continuous, None, normal))
        return jnp.concatenate(parts, -1)

    def log_prob_entropy(
        self, outputs: Outputs, mask: Array | None, action: Array
    ) -> tuple[Array, Array]:
        """The log-probability of an action and the policy's entropy, each `[...]`.

        Both are sums over the discrete and the continuous elements.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None.
            action: `[..., A]`.
        """
        (discrete, continuous), terms = self._split(outputs), []
        choices, numbers = _parts(action, (len(self.sizes), self.size))
        if self.sizes:
            choices = choices.astype(jnp.int32)
            terms.append(Categorical(self.sizes).log_prob_entropy(discrete, mask, choices))
        if self.size:
            terms.append(Gaussian(self.size).log_prob_entropy(continuous, None, numbers))
        log_prob, entropy = (jnp.asarray(sum(parts)) for parts in zip(*terms, strict=True))
        return log_prob, entropy


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy:
    """An epsilon-greedy policy on the head "q", with a Q-value for each combination of choices.

    Args:
        sizes: The number of choices of each element: a Discrete action space's `sizes`.
    """

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if math.prod(self.sizes) > MAX_JOINT_ACTIONS:
            raise ConfigError.at(
                "agent.name",
                f"Q-learning needs a Q-value for each of the {math.prod(self.sizes):,} "
                f"combinations of the choices {list(self.sizes)}, and the limit is "
                f"{MAX_JOINT_ACTIONS:,}. Use ppo.",
            )

    @property
    def heads(self) -> dict[str, int]:
        """The heads that it needs from a network."""
        return {"q": math.prod(self.sizes)}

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
        """The Q-value of each combination of choices, `[..., prod(sizes)]`.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None. The others get -1e9.
        """
        return allowed(outputs["q"], self._joint(mask))

    def index_of(self, action: Array) -> Array:
        """Where an action's Q-value lies among all of them, `[...]`.

        Args:
            action: Choices from 0, `[..., A]`.
        """
        return (action * self._strides).sum(-1)

    def q_of(self, outputs: Outputs, action: Array) -> Array:
        """The Q-value of an action, `[...]`.

        Args:
            outputs: The network's heads.
            action: Choices from 0, `[..., A]`.
        """
        return pick(outputs["q"], self.index_of(action))

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """The noise that `choose` takes, for an agent's `noise` to return.

        Args:
            key: A random key.
            shape: The leading axes.
        """
        return jax.random.uniform(key, (*shape, 2))

    def choose(
        self, outputs: Outputs, mask: Array | None, noise: Array | None, epsilon: Array | float
    ) -> Array:
        """Choose an action `[..., A]`: the best allowed one, or by chance any allowed one.

        Args:
            outputs: The network's heads.
            mask: The allowed choices `[..., sum(sizes)]`, or None.
            noise: From `noise`, or None for the best action.
            epsilon: The chance of a random action.
        """
        index = self.q_values(outputs, mask).argmax(-1)
        if noise is not None:
            explore = noise[..., 0] < epsilon
            index = jnp.where(explore, self._uniform(noise[..., 1], self._joint(mask)), index)
        if len(self.sizes) == 1:
            return index[..., None]
        return index[..., None] // self._strides % np.array(self.sizes, np.int32)

    def _uniform(self, draw: Array, mask: Array | None) -> Array:
        count = math.prod(self.sizes) if mask is None else mask.sum(-1)
        rank = jnp.minimum((draw * count).astype(jnp.int32), count - 1)
        return rank if mask is None else (jnp.cumsum(mask, -1) <= rank[..., None]).sum(-1)
