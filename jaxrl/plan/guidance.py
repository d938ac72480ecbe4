"""What a group learns from beside its rewards: its teacher and its demonstrations."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.sweeps import Member
from jaxrl.engine.state import HParams
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.plan import controllers, demonstrations
from jaxrl.plan.groups import CompileGroup
from jaxrl.storage import datasets

TEACHER = "teacher.policy"


class Guidance(NamedTuple):
    """A group's teacher and demonstrations, loaded and checked."""

    teacher: controllers.Loaded | None = None
    demonstrations: Demonstrations | None = None  # in NumPy
    unrecorded: frozenset[str] = frozenset()  # the observation's arrays that those lack

    @classmethod
    def of(cls, group: CompileGroup) -> Guidance:
        config, found = group.config, cls()
        if config.teacher:
            teacher = controllers.load(
                config.teacher.policy, TEACHER, group.env, group.members[0], True
            )
            found = found._replace(teacher=teacher)
        if config.demonstrations:
            data, absent = demonstrations.load(group)
            found = found._replace(demonstrations=data, unrecorded=frozenset(absent))
        return found

    @property
    def calls_python(self) -> bool:
        """Whether the teacher is plain Python, which the compiled program calls back into."""
        return bool(self.teacher and self.teacher.controller.calls_python)

    @property
    def shared_bytes(self) -> int:
        """What each device holds once, whatever its number of members."""
        return sum(x.nbytes for x in jax.tree.leaves(self.demonstrations))

    def hparams(self, group: CompileGroup) -> HParams:
        """Return a group's `hparams`, with the numbers of each member's teacher."""
        return group.hparams()._replace(
            teacher=self.teacher and self.teacher.numbers(group.members)
        )

    def digests(self, members: Sequence[Member]) -> dict[str, str]:
        """Hash the teacher's weights and the dataset, by key. A function is kept as code."""
        found = {
            TEACHER: self.teacher and self.teacher.numbers(members),
            datasets.KEY: self.demonstrations,
        }
        return {key: _digest(tree) for key, tree in found.items() if tree is not None}


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for x in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(x).data)
    return digest.hexdigest()
