"""What a checkpoint holds, by name, and the policies among it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.agents.actor import NetworkActor
from jaxrl.build.groups import EnvCache, first_bounds
from jaxrl.build.plan import parameter_shapes
from jaxrl.build.programs import MemberBatch
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member, members
from jaxrl.core.spaces import Box, EnvSpec, action_frame
from jaxrl.core.types import Weights
from jaxrl.errors import ConfigError
from jaxrl.storage import trees
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.folder import RunFolder
from jaxrl.training.setup import env_params

FINAL, BEST = "state.learner.weights", "ledger.best"
POLICY_PREFIXES = (FINAL, "ledger.", "policy.")
Arrays = Mapping[str, np.ndarray]


def layout_of(batches: Sequence[MemberBatch]) -> list[dict[str, Any]]:
    """What opens a run's policies without its env."""
    return [
        {
            "members": [member.number for member in batch.group.members],
            "spec": batch.group.env.spec.to_json(),
            "settings": list(batch.group.setting_names),
            "parameters": parameter_shapes(batch.actor.shapes),
        }
        for batch in batches
    ]


def envs_of(layout: Sequence[Mapping[str, Any]] | None) -> EnvCache:
    """What builds envs as they were for the run with this layout, or for a new run."""
    return EnvCache(EnvSpec.from_json(layout[0]["spec"]).revision) if layout else EnvCache()


def policy_arrays(batch: MemberBatch, settings: np.ndarray) -> dict[str, np.ndarray]:
    """Each member's settings `[P, S]` as they now are, and the action bounds that they give."""
    env, setup = batch.group.env, batch.program.setup
    bounds = jax.vmap(lambda values: env.action_bounds(env_params(setup.named(values))))(settings)
    return trees.to_named("policy", {"settings": settings, "bounds": jax.device_get(bounds)})


def pack_envs(saved: Sequence[bytes] | None) -> dict[str, np.ndarray]:
    if not saved:
        return {}
    return {
        "host.bytes": np.frombuffer(b"".join(saved), np.uint8),
        "host.ends": np.cumsum([len(x) for x in saved]),
    }


def unpack_envs(arrays: Arrays) -> list[bytes] | None:
    if "host.bytes" not in arrays:
        return None
    return [part.tobytes() for part in np.split(arrays["host.bytes"], arrays["host.ends"][:-1])]


class SavedPolicy(NamedTuple):
    arrays: Arrays  # of its whole batch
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

    def envs(self) -> EnvCache:
        """What builds envs that take this policy's actions as its own env did."""
        return EnvCache(self.spec.revision, self.rescaled)

    def starting_weights(self, batch: MemberBatch) -> Weights:
        """These weights for a new run, in which they give the same actions as before."""
        weights, then, now = self.weights(batch.actor), self.spec.action, batch.actor.spec.action
        if not (isinstance(then, Box) and isinstance(now, Box)) or then.rescaled == now.rescaled:
            return weights
        if then.rescaled:
            assert self.bounds is not None
            return batch.actor.remapped(weights, *action_frame(then, self.bounds))
        centre, half = action_frame(now, first_bounds(batch.group.config.env, batch.group.env))
        half = np.where(half > 0, half, 1)
        return batch.actor.remapped(weights, -centre / half, 1 / half)

    def weights(self, actor: NetworkActor) -> Weights:
        saved, wanted = self.layout["parameters"], parameter_shapes(actor.shapes)
        if saved != wanted:
            name = next(k for k in (*saved, *wanted) if saved.get(k) != wanted.get(k))
            raise ConfigError(
                f"network: the saved weights have {saved.get(name, 'nothing')} for {name}, and "
                "this network has "
                f"{wanted.get(name, 'nothing')}. Use the network and the spaces that they were "
                "trained with."
            )
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), actor.weight_shapes
        )
        rows = trees.from_named(self.prefix, self.arrays, like, self.row + 1)
        return jax.tree.map(lambda x: x[self.row], rows)


@dataclasses.dataclass
class Policies:
    """A run's policies, read a batch at a time."""

    config: Config
    layout: list[dict[str, Any]]
    read: Callable[[int], Arrays | None]

    @classmethod
    def in_folder(
        cls,
        folder: RunFolder,
        config: Config,
        layout: list[dict[str, Any]],
        warn: Callable[[str], None],
    ) -> Policies:
        @functools.lru_cache(maxsize=1)
        def read(index: int) -> Arrays | None:
            checkpoint = Checkpoints(folder.checkpoints(index)).newest(warn)
            return None if checkpoint is None else checkpoint.arrays(*POLICY_PREFIXES)

        return cls(config, layout, read)

    @functools.cached_property
    def members(self) -> list[Member]:
        return members(self.config)

    @functools.cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        return {
            n: (index, row)
            for index, group in enumerate(self.layout)
            for row, n in enumerate(group["members"])
        }

    def batch_of(self, member: int) -> int:
        if member not in self._places:
            raise ConfigError(
                f"There is no member {member}. Choose one from 0 to {len(self._places) - 1}."
            )
        return self._places[member][0]

    def get(self, member: int, best: bool = False) -> SavedPolicy:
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
