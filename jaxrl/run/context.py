"""What all the batches of a run share: its files, its display, its signals and its callbacks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxrl.display import Display
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.learn.actor import WeightLayout
from jaxrl.results.policy import Policy, policy_of
from jaxrl.run.callbacks import Callback, Progress, offering
from jaxrl.run.recorder import Recorder
from jaxrl.run.signals import Interruption
from jaxrl.storage.saved import Arrays, Policies
from jaxrl.storage.table import Rows


@dataclasses.dataclass
class RunContext:
    """The objects that one run passes to the `Driver` of each of its batches."""

    recorder: Recorder
    display: Display
    interruption: Interruption
    callbacks: Sequence[Callback]
    policies: Policies  # those of the batches that are not training now

    def call_back(self, new: Rows, seconds: float, index: int, fetch: Callable[[], Arrays]) -> None:
        """Call the callbacks. If one fails in any process, all raise, so that they save together.

        Args:
            new: The rows of this log point.
            seconds: The time spent training.
            index: The number of the batch that is training.
            fetch: Copies that batch's policies from the devices.
        """
        interruption, metrics = self.interruption, {name: x.copy() for name, x in new.items()}
        progress = Progress(int(new["iteration"].max()), seconds, metrics)
        fetch = functools.cache(fetch)
        if jax.process_count() > 1:
            fetch()  # all processes must take part, and a callback may ask in only one
        try:
            with offering(progress, functools.partial(self._policy, index, fetch)):
                answers = [callback(progress) for callback in self.callbacks]
            interruption.by_callback = any(isinstance(a, bool | np.bool_) and a for a in answers)
        except BaseException:
            interruption.callback_failed = True
            raise
        finally:
            interruption.agree(0)
        if interruption.callback_failed:
            raise JaxrlError("A callback failed in another process of this run. See its output.")

    def _policy(
        self, training: int, fetch: Callable[[], Arrays], member: int, player: str | int | None
    ) -> Policy:
        index = self.policies.batch_of(member)
        if index > training and not self.recorder.records[index]["logged"]:
            raise ConfigError(
                f"Member {member} has not started, since this run trains its members in groups, "
                'one after another. Choose one of progress.metrics["member"].'
            )
        source = self.policies
        if index == training:
            source = dataclasses.replace(source, read=lambda _: fetch())
        saved, actor = source.get(member), self.recorder.batches[index].actor
        weights = saved.weights(WeightLayout.of(actor))
        return policy_of(actor, weights, saved.settings, saved.bounds, player)
