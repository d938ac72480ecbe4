"""What a Q-network predicts for one action: a number, or a distribution of the return.

Each kind works on `[..., K]`, the `K` outputs that the network has for that action, so an agent is
written once for all three.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxrl.agents.deferred import jax, jnp, lax, nn
from jaxrl.errors import ConfigError
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]

_SCALED_RANGE = 5.0  # normalised returns have reached at most 3, and a better policy's need room
DISTRIBUTION_KEYS = {
    "distribution": Key(
        None,
        "Learn the distribution of the return: `categorical` (C51) or `quantile` (QR-DQN). null "
        "learns its mean alone.",
        choices=(None, "categorical", "quantile"),
        carried=True,
    ),
    "num_atoms": Key(
        101,
        "With `distribution`: its atoms or quantiles.",
        low=2,
        high=10_000,
        needs=("agent.distribution", lambda agent: agent.config.distribution),
        carried=True,
    ),
    "value_range": Key(
        (-100.0, 100.0),
        "A `categorical` distribution requires it: the lowest and the highest discounted return, "
        "after `reward_scale`. For rewards from 0 to 1 and a `gamma` of 0.99, that is [0, 100]. "
        "`quantile` needs no range, and with `normalize_rewards` it is ±5 times `reward_scale`.",
        needs=(
            "agent.distribution: categorical, without normalize_rewards",
            lambda agent: (
                agent.config.distribution == "categorical" and not agent.config.normalize_rewards
            ),
        ),
        required_with="distribution",
        carried=True,
    ),
}
RANGE_WARNING = {
    "outside_value_range": (
        1e-3,
        "Some returns lie outside agent.value_range, so their values are clipped to it. The column "
        "outside_value_range has their share. Widen the range to cover 0 and every reward "
        "times reward_scale / (1 - gamma), or lower agent.reward_scale. With "
        "agent.normalize_rewards the range is fixed, so lower SAC's agent.initial_entropy_coef or "
        "agent.entropy_coef, or set agent.distribution to quantile.",
    )
}


def huber(error: Array) -> Array:
    """Half the square up to a size of 1, and linear beyond."""
    size = jnp.abs(error)
    return jnp.where(size < 1, 0.5 * jnp.square(error), size - 0.5)


def _quantile_loss(outputs: Array, targets: Array) -> Array:
    """The loss of each of the quantiles `[..., K]`, summed over the targets `[..., N]`."""
    levels = (jnp.arange(outputs.shape[-1]) + 0.5) / outputs.shape[-1]
    errors = targets[..., :, None] - outputs[..., None, :]
    return (jnp.where(errors < 0, 1 - levels, levels) * huber(errors)).sum(-2)


def _quantile_loss_in_turn(outputs: Array, targets: Array) -> Array:
    """Sum the loss over one target at a time, which on a CPU is 3 to 10 times faster."""

    def add(total: Array, target: Array) -> tuple[Array, None]:
        return total + _quantile_loss(outputs, target[..., None]), None

    return lax.scan(jax.checkpoint(add), jnp.zeros_like(outputs), jnp.moveaxis(targets, -1, 0))[0]


def _project(masses: Array, positions: Array) -> Array:
    """Share each of the masses `[..., K]` between the two atoms nearest to its position."""
    distances = jnp.abs(positions[..., None] - jnp.arange(masses.shape[-1]))
    return (jnp.maximum(1 - distances, 0) * masses[..., None]).sum(-2)


def _project_by_index(masses: Array, positions: Array) -> Array:
    """Project with a scatter, which is 10 times faster on a CPU but not repeatable on a GPU."""
    below = jnp.minimum(positions.astype(jnp.int32), masses.shape[-1] - 2)
    upper = masses * (positions - below)

    def row(below: Array, lower: Array, upper: Array) -> Array:
        return jnp.zeros_like(lower).at[below].add(lower).at[below + 1].add(upper)

    return jnp.vectorize(row, signature="(k),(k),(k)->(k)")(below, masses - upper, upper)


@dataclasses.dataclass(frozen=True)
class ValueHead:
    """One number, the expected return. The two distributions override parts of this."""

    size: int = 1  # K
    huber: bool = False

    def mean(self, outputs: Array) -> Array:
        """The expected return `[...]`."""
        return outputs[..., 0]

    def targets(self, next_outputs: Array, reward: Array, discount: Array) -> Arrays:
        """The entries that `loss` reads, for the return `reward + discount * next`.

        Args:
            next_outputs: The prediction for the next state and action, `[..., K]`.
            reward: `[...]`.
            discount: `[...]`.
        """
        return {"target": reward + discount * self.mean(next_outputs)}

    def distance(self, outputs: Array, sample: Any) -> Array:
        """How far a prediction is from its target, `[...]`."""
        error = self.mean(outputs) - sample.target
        return huber(error) if self.huber else jnp.square(error)

    def loss(self, outputs: Array, sample: Any) -> tuple[Array, Arrays]:
        """The loss `[...]` of a prediction, and the values to log."""
        loss, value = self.distance(outputs, sample), self.mean(outputs)
        return loss, {"q_loss": loss, "q_value": value, "td_error": jnp.abs(value - sample.target)}


class QuantileHead(ValueHead):
    """The return's quantiles at the midpoints of `K` equal shares (Dabney et al. 2018)."""

    def mean(self, outputs: Array) -> Array:
        return outputs.mean(-1)

    def targets(self, next_outputs: Array, reward: Array, discount: Array) -> Arrays:
        quantiles = reward[..., None] + discount[..., None] * next_outputs
        return super().targets(next_outputs, reward, discount) | {"quantiles": quantiles}

    def distance(self, outputs: Array, sample: Any) -> Array:
        """The quantile Huber loss of equation 10."""
        loss = lax.platform_dependent(
            outputs, sample.quantiles, cpu=_quantile_loss_in_turn, default=_quantile_loss
        )
        return loss.sum(-1) / self.size


@dataclasses.dataclass(frozen=True)
class CategoricalHead(ValueHead):
    """The logits of `K` evenly spaced returns from `low` to `high` (Bellemare et al. 2017)."""

    low: float = 0.0
    high: float = 1.0

    @property
    def spacing(self) -> float:
        return (self.high - self.low) / (self.size - 1)

    @property
    def atoms(self) -> Array:
        return self.low + self.spacing * jnp.arange(self.size, dtype=jnp.float32)

    def mean(self, outputs: Array) -> Array:
        return (nn.softmax(outputs) * self.atoms).sum(-1)

    def targets(self, next_outputs: Array, reward: Array, discount: Array) -> Arrays:
        """The projection of equation 7."""
        masses = nn.softmax(next_outputs)
        moved = (reward[..., None] + discount[..., None] * self.atoms - self.low) / self.spacing
        kept = jnp.clip(moved, 0, self.size - 1)
        clipped = jnp.where(jnp.abs(moved - kept) > 1e-3, masses, 0).sum(-1)
        return super().targets(next_outputs, reward, discount) | {
            "masses": lax.platform_dependent(masses, kept, cpu=_project_by_index, default=_project),
            # An untrained network has a little mass at each end, which says nothing of the range.
            "outside": clipped > 0.5,
        }

    def distance(self, outputs: Array, sample: Any) -> Array:
        """The cross-entropy."""
        return -(sample.masses * nn.log_softmax(outputs)).sum(-1)

    def loss(self, outputs: Array, sample: Any) -> tuple[Array, Arrays]:
        loss, terms = super().loss(outputs, sample)
        return loss, terms | {"outside_value_range": sample.outside}


def value_head(config: Any, huber: bool = False) -> ValueHead:
    """The kind that an agent's `DISTRIBUTION_KEYS` choose. `huber` is for a plain number."""
    if config.distribution is None:
        return ValueHead(1, huber)
    if config.distribution == "quantile":
        return QuantileHead(config.num_atoms)
    reach = _SCALED_RANGE * config.reward_scale
    ends = (-reach, reach) if config.normalize_rewards else config.value_range
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ConfigError.at(
            "agent.value_range",
            f"expected the lowest and then the highest return, like [-10, 10]; got {list(ends)}.",
        )
    return CategoricalHead(config.num_atoms, low=ends[0], high=ends[1])
