"""The names of a checkpoint's arrays, and reading policies from them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member, members
from jaxrl.core import games, trees
from jaxrl.core.spaces import EnvSpec
from jaxrl.core.types import Moments, Weights
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import WeightLayout
from jaxrl.learn.teams.lineup import split_weights
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.folder import RunFolder

FINAL, BEST = "state.learner.weights", "ledger.best"
POLICY_PREFIXES = (FINAL, "ledger.", "policy.")
Arrays = Mapping[str, np.ndarray]


def specs_of(layout: Sequence[Mapping[str, Any]] | None) -> list[EnvSpec]:
    """Return the spec of each batch in a run's layout. A new run has none."""
    return [EnvSpec.from_json(group["spec"]) for group in layout or ()]


def pack_envs(saved: Sequence[bytes] | None) -> dict[str, np.ndarray]:
    """Store the pickles of Python envs as two arrays: all their bytes, and where each one ends."""
    if not saved:
        return {}
    return {
        "host.bytes": np.frombuffer(b"".join(saved), np.uint8),
        "host.ends": np.cumsum([len(x) for x in saved]),
    }


def unpack_envs(arrays: Arrays) -> list[bytes] | None:
    """Return the pickles that `pack_envs` stored, or None if there are none."""
    if "host.bytes" not in arrays:
        return None
    return [part.tobytes() for part in np.split(arrays["host.bytes"], arrays["host.ends"][:-1])]


class SavedPolicy(NamedTuple):
    """One member's final or best policy, within the saved arrays of its batch.

    Attributes:
        arrays: The arrays of the whole batch, by name.
        row: The member's index in their first axis.
        layout: The batch's entry in `layout_of`.
        prefix: `FINAL` or `BEST`.
    """

    arrays: Arrays
    row: int
    layout: dict[str, Any]
    prefix: str

    @property
    def spec(self) -> EnvSpec:
        return EnvSpec.from_json(self.layout["spec"])

    @property
    def settings(self) -> dict[str, np.float32]:
        return dict(
            zip(self.layout["settings"], self.arrays["policy.settings"][self.row], strict=True)
        )

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        if "policy.bounds.0" not in self.arrays:
            return None
        return self.arrays["policy.bounds.0"][self.row], self.arrays["policy.bounds.1"][self.row]

    @property
    def rescaled(self) -> bool:
        return getattr(self.spec.action, "rescaled", False)

    def as_stored(self) -> Weights:
        """Return the weights in the shapes that they have, whatever network those are of."""

        def moments(prefix: str) -> Moments:
            return Moments._make(
                self.arrays[f"{prefix}.{name}"][self.row] for name in Moments._fields
            )

        inputs, returns = f"{self.prefix}.observations.", f"{self.prefix}.returns"
        numbers = {
            k.removeprefix(inputs).partition(".")[0] for k in self.arrays if k.startswith(inputs)
        }
        return Weights._make(
            (
                self.arrays[f"{self.prefix}.flat"][self.row],
                {number: moments(inputs + number) for number in numbers},
                moments(returns) if f"{returns}.mean" in self.arrays else None,
            )
        )

    def of_team(self, number: int) -> SavedPolicy:
        """Return one team's policy, as if it had been trained for a lone player."""
        teams, layers = games.teams(self.spec), self.layout["parameters"]
        own = [layers]
        if len(teams) > 1:
            prefixes = [f"{team.name}/" for team in teams]
            own = [
                {k.removeprefix(p): x for k, x in layers.items() if k.startswith(p)}
                for p in prefixes
            ]
        sizes = [sum(map(math.prod, each.values())) for each in own]
        numbers = {
            self.prefix: split_weights(self.as_stored(), sizes)[number],
            "policy.settings": self.arrays["policy.settings"][self.row],
            "policy.bounds": teams[number].seats[0].bounds(self.bounds),
        }
        named = (trees.to_named(name, tree) for name, tree in numbers.items())
        arrays = {name: x[None] for each in named for name, x in each.items()}
        layout = self.layout | {"spec": teams[number].spec.to_json(), "parameters": own[number]}
        return SavedPolicy(arrays, 0, layout, self.prefix)

    def weights(self, layout: WeightLayout) -> Weights:
        """Return the weights, or raise if they do not fit a network of this layout."""
        saved, wanted = self.layout["parameters"], layout.layers
        if saved != wanted:
            name = next(k for k in (*saved, *wanted) if saved.get(k) != wanted.get(k))
            raise ConfigError.at(
                "network",
                f"the saved weights have {saved.get(name, 'nothing')} for {name}, and "
                "this network has "
                f"{wanted.get(name, 'nothing')}. Use the network and the spaces that they were "
                "trained with.",
            )
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), layout.weights)
        rows = trees.from_named(self.prefix, self.arrays, like, self.row + 1)
        return jax.tree.map(lambda x: x[self.row], rows)


@dataclasses.dataclass
class Policies:
    """A run's policies. `read(index)` gives one batch's arrays, or None if it has none yet.

    `as_trained()` gives `config` with the code that the agent and the network had in training.
    """

    config: Config
    layout: list[dict[str, Any]]
    read: Callable[[int], Arrays | None]
    as_trained: Callable[[], Config] | None = None

    @classmethod
    def in_folder(
        cls,
        folder: RunFolder,
        config: Config,
        layout: list[dict[str, Any]],
        warn: Callable[[str], None],
    ) -> Policies:
        """Read the policies from each batch's newest checkpoint, when they are asked for."""

        @functools.lru_cache(maxsize=1)
        def read(index: int) -> Arrays | None:
            checkpoint = Checkpoints(folder.checkpoints(index)).newest(warn)
            return None if checkpoint is None else checkpoint.arrays(*POLICY_PREFIXES)

        return cls(config, layout, read)

    @functools.cached_property
    def members(self) -> list[Member]:
        return members(self.as_trained() if self.as_trained else self.config)

    @functools.cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        return {
            n: (index, row)
            for index, group in enumerate(self.layout)
            for row, n in enumerate(group["members"])
        }

    def batch_of(self, member: int) -> int:
        """Return the index of the batch that a member belongs to."""
        if member not in self._places:
            raise ConfigError(
                f"There is no member {member}. Choose one from 0 to {len(self._places) - 1}."
            )
        return self._places[member][0]

    def get(self, member: int, best: bool = False) -> SavedPolicy:
        """Return a member's final policy, or the one that did best in evaluation."""
        index, row = self.batch_of(member), self._places[member][1]
        arrays = self.read(index)
        if arrays is None:
            raise ConfigError(
                f"Member {member} has no checkpoint yet. Let the run go on, or resume it."
            )
        if best and arrays["ledger.best_iteration"][row] < 0:
            raise ConfigError(
                f"Member {member} was never evaluated, so it has no best policy. Take its final "
                "one."
            )
        return SavedPolicy(arrays, row, self.layout[index], BEST if best else FINAL)
