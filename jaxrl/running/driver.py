"""Training one batch of members, chunk by chunk.

A chunk is one call to the device, of about half a second. The device records its status at each log
point inside it, and another thread makes the rows from those while the next chunk runs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from typing import Any

import jax
import numpy as np

from jaxrl.build.groups import configs_of
from jaxrl.build.programs import EVALUATION_LIMIT, Batch
from jaxrl.config.sweeps import to_data
from jaxrl.core import counters
from jaxrl.core.types import Weights
from jaxrl.errors import JaxrlError
from jaxrl.running import alerts, cadence, resuming, rows, saved
from jaxrl.running.ledger import Ledger
from jaxrl.running.recorder import CLOCKS
from jaxrl.running.surroundings import Surroundings
from jaxrl.storage import trees
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.table import Rows
from jaxrl.training.evaluation import Evaluation
from jaxrl.training.host import CutShort
from jaxrl.training.population import fetch
from jaxrl.training.program import Bound, Reading, Status
from jaxrl.training.state import State
from jaxrl.training.stopping import REASONS


def stop_rules(batch: Batch) -> list[Any]:
    """A batch that finished under these has nothing left to do."""
    return [
        [to_data(config.stop), config.evaluate.episodes]
        for config in configs_of(batch.group.members)
    ]


class Driver:
    state: State
    reading: Reading

    def __init__(self, index: int, batch: Batch, around: Surroundings) -> None:
        self.index, self.batch, self.around = index, batch, around
        self.program, self.config, members = batch.program, batch.group.config, batch.group.members
        self.numbers = np.array([member.number for member in members])
        self.hyper = self.program.population.place(batch.group.hyper())
        self.ledger = Ledger.blank(len(members), batch.actor.weight_shapes)
        self.record = dict(around.recorder.records[index])
        self.columns = rows.batch_columns(batch)
        intervals = {id(config): cadence.log_interval(config) for config in configs_of(members)}
        self.intervals = np.array([intervals[id(member.config)] for member in members])
        limits = {
            key: [getattr(m.config.stop, key) or np.inf for m in members]
            for key in ("iterations", "env_steps", "episodes", "seconds")
        }
        self.limits = {key: np.array(values, float) for key, values in limits.items()}
        self.pace = cadence.Pace()
        # Evaluations from before a resume, which may have had other settings.
        self._inherited = self.ledger.evaluated.copy()

    def start(self, checkpoint: Checkpoint | None, weights: Weights | None) -> None:
        began = time.perf_counter()
        if checkpoint is None:
            self.state = self.program.init(self.hyper, weights)
        else:
            warn = self.around.display.warn
            self.state, self.ledger = resuming.restored(checkpoint, self.batch, self.hyper, warn)
            self._inherited = self.ledger.evaluated.copy()
        self._take(*self.program.warm_up(self.state, self.hyper), 1)
        if self.config.evaluate.every_iterations and self.config.evaluate.episodes:
            self._evaluation()  # compiled now, so that the clock does not count it
        self.record["compile_seconds"] += time.perf_counter() - began + self.batch.compile_seconds

    def _take(self, state: State, status: Status, bounds: int) -> Status:
        """Go on from a chunk's result. Returns its status at each bound, on the host."""
        status = fetch(status, len(self.numbers), slice(bounds))
        self.state, self.reading = state, Reading.of(self.program.job, status.at(-1))
        return status

    @property
    def running(self) -> np.ndarray:
        return (self.reading.stop_code == 0) & (self.ledger.seconds < self.limits["seconds"])

    def train(self) -> None:
        around, every = self.around, self.config.checkpoint
        start = (self.record["train_seconds"], *self._work())
        self._lap, saved_at = time.perf_counter(), start[0]
        around.interruption.agree(0)
        while self.running.any() and not around.interruption:
            until = self._chunk()
            if around.display.wants_update() or not self.running.any():
                self._show(*start)
            waited = self.record["train_seconds"] - saved_at >= (every.every_seconds or np.inf)
            if (
                waited or cadence.is_multiple(until, every.every_iterations)
            ) and self.running.any():
                self._save(self._record(None))
                saved_at = self.record["train_seconds"]
            around.recorder.check()

    def _chunk(self) -> int:
        config, running, before = self.config, self.running, self.reading
        selection = config.pbt.every_iterations if config.pbt else None
        evaluation = config.evaluate.every_iterations if config.evaluate.episodes else None
        marks = self._marks(running, [evaluation, selection])
        bounds = [
            self._bound(running, until, due, cadence.is_multiple(until, selection))
            for until, due in marks
        ]
        # A chunk uses its state up. If an env's callback into Python fails, the original is left.
        fragile = self.batch.group.env.calls_python
        state = jax.tree.map(lambda x: x.copy(), self.state) if fragile else self.state
        try:
            status = self._take(*self.program.run_chunk(state, self.hyper, bounds), len(bounds))
        except CutShort as cut:
            self._count_time(before, running, self._take(cut.state, cut.status, 1))
            raise cut.error from cut.error.__cause__
        seconds, until = self._count_time(before, running, status), marks[-1][0]
        for text in alerts.divergence_alerts(self.batch, before, self.reading, self.state):
            self.around.display.warn(text)
        try:
            if cadence.is_multiple(until, evaluation):
                self._evaluate(running & (self.reading.iteration == until))
        finally:
            self._log(bounds, status, seconds)
        return until

    def _marks(self, running: np.ndarray, pauses: list[int | None]) -> list[tuple[int, np.ndarray]]:
        """The next chunk's log points and end. It ends early for whatever needs the state itself:
        an evaluation or a selection (`pauses`), a checkpoint, or a callback, which may stop it."""
        checkpoint, now = self.config.checkpoint, int(self.reading.iteration[running].min())
        seconds_left = (self.limits["seconds"] - self.ledger.seconds)[running].min()
        end = min(
            now + self.pace.iterations(min(seconds_left, checkpoint.every_seconds or np.inf)),
            cadence.next_multiple(now, [*pauses, checkpoint.every_iterations]),
        )
        most = 1 if self.around.callbacks else self.program.most_bounds
        return cadence.marks(now, end, self.intervals[running], pauses, most)

    def _bound(self, running: np.ndarray, until: int, due: np.ndarray, select: bool) -> Bound:
        padded, rows = np.zeros((2, self.program.population.padded), np.int32), running.nonzero()[0]
        padded[0, rows], padded[1, rows] = until, due
        return Bound(padded[0], padded[1] > 0, np.bool_(select))

    def _count_time(self, before: Reading, running: np.ndarray, status: Status) -> np.ndarray:
        """Each member's seconds at each bound, `[P, bounds]`: its iterations share a chunk's."""
        now = time.perf_counter()
        seconds, self._lap = self.around.interruption.agree(now - self._lap), now
        done = status.iteration - before.iteration[:, None]
        shares = running[:, None] * np.maximum(done, 1) / max(done.max(), 1)
        clocks = self.ledger.seconds[:, None] + seconds * shares
        self.ledger.seconds = clocks[:, -1].copy()
        self.record["train_seconds"] += seconds
        self.pace.measured(int(done.max()), seconds)
        return clocks

    def _log(self, bounds: list[Bound], status: Status, seconds: np.ndarray) -> None:
        count, ledger, points = len(self.numbers), self.ledger, []
        for i, bound in enumerate(bounds):
            going = status.stop_code[:, i] == 0
            flushed = bound.flush[:count] & going
            going = self.running if bound is bounds[-1] else going & (bound.until[:count] > 0)
            # A member that has stopped waits for the others' next row, so the order never varies.
            due = flushed | (~going & (flushed.any() or not going.any()))
            if (which := due & (status.iteration[:, i] > ledger.logged)).any():
                ledger.logged[which] = status.iteration[which, i]
                points.append((i, which))
        if not points:
            return
        evaluations = ledger.evaluated.copy(), ledger.eval_return.copy()
        make = functools.partial(self._rows, status, seconds, evaluations)
        if not self.around.callbacks:
            self.around.recorder.log(itertools.starmap(make, points))
            return
        new = make(*points[0])
        self.around.recorder.log([new])
        self.around.call_back(new, self.record["train_seconds"])

    def _rows(
        self,
        status: Status,
        seconds: np.ndarray,
        evaluations: tuple[np.ndarray, np.ndarray],
        bound: int,
        which: np.ndarray,
    ) -> Rows:
        """One log point's rows, and its warnings. This reads nothing that training changes."""
        reading = Reading.of(self.program.job, status.at(bound))
        for text, topic in alerts.scale_alerts(self.batch, reading):
            self.around.display.warn(text, topic)
        return rows.log_rows(
            self.numbers, self.columns, reading, seconds[:, bound], evaluations, which
        )

    def _evaluation(self) -> Evaluation:
        state, settings = self.state, self.program.settings(self.state, self.hyper)
        return self.program.evaluate(
            state.learner.weights,
            self.hyper.seed,
            state.iteration,
            settings,
            self.config.evaluate.episodes,
        )

    def _evaluate(self, which: np.ndarray) -> None:
        if not (which.any() and self.config.evaluate.episodes):
            return
        result = self._evaluation()
        self.ledger.note(
            result, self.reading.iteration, fetch(self.state.learner.weights, len(which)), which
        )
        if (
            self.program.evaluation_env is not self.batch.group.env
            and result.longest.max() >= EVALUATION_LIMIT
        ):
            self.around.display.warn(
                f"Evaluation cut episodes at {EVALUATION_LIMIT:,} steps, as the env has no time "
                "limit. Set env.max_episode_steps."
            )

    def _work(self) -> tuple[int, float]:
        """All members' env steps, and the share of its budget that the slowest has used."""
        counts = {
            key: counters.to_int(self.reading.counts[key]) for key in ("env_steps", "episodes")
        }
        used = counts | {"iterations": self.reading.iteration, "seconds": self.ledger.seconds}
        shares = np.max([used[key] / limit for key, limit in self.limits.items()], 0)
        return int(counts["env_steps"].sum()), float(np.where(self.running, shares, 1).min())

    def _show(self, seconds_before: float, steps_before: int, done_before: float) -> None:
        (steps, done), seconds = self._work(), self.record["train_seconds"] - seconds_before
        left = seconds * (1 - done) / (done - done_before) if done > done_before else None
        returns = self.reading.recent_return[np.isfinite(self.reading.recent_return)]
        mean = returns.mean() if returns.size else np.nan
        self.around.display.update(done or None, (steps - steps_before) / seconds, mean, left)

    def finish(self) -> None:
        """Save, and only once that is on disk evaluate, which runs the user's code and may fail."""
        around, signal = self.around, self.around.interruption.signal
        finished = not (self.running.any() or signal)
        due = (self.ledger.evaluated != self.reading.iteration) | (
            self.ledger.evaluated == self._inherited
        )
        evaluates = bool(due.any() and self.config.evaluate.episodes and not signal)
        around.display.closing()
        self._save(self._record("interrupted", finished and not evaluates))
        around.recorder.check(0)
        if evaluates:
            began = time.perf_counter()
            self.program.close()  # some envs, such as a robot, can be open only once
            self._evaluate(due)
            self.record["closing_seconds"] += time.perf_counter() - began
            record = self._record("interrupted", finished)
            around.recorder.amend(self.index, self.ledger.to_named(), record)

    def rescue(self) -> bool:
        """After an error, save what has been trained since the last checkpoint, if that can be
        done. Returns whether the state is still whole."""
        around = self.around
        together = jax.process_count() == 1 or around.interruption.callback_failed
        if not together or any(x.is_deleted() for x in jax.tree.leaves(self.state)):
            return False
        can_save = around.recorder.recover()
        kept = [entry["iterations"] for entry in around.recorder.records[self.index]["members"]]
        if can_save and kept != self.reading.iteration.tolist():
            with contextlib.suppress(JaxrlError):  # the first error is the one to report
                self._save(self._record("error"))
                around.recorder.check(0)
        return True

    def policies(self) -> dict[str, np.ndarray]:
        """The arrays that a run without a folder keeps."""
        weights = trees.to_named(saved.FINAL, fetch(self.state.learner.weights, len(self.numbers)))
        return weights | self._host_arrays()

    def _host_arrays(self) -> dict[str, np.ndarray]:
        settings = fetch(self.program.settings(self.state, self.hyper), len(self.numbers))
        return self.ledger.to_named() | saved.policy_arrays(self.batch, settings)

    def _record(self, unfinished: str | None, finished: bool = False) -> dict[str, Any]:
        """`unfinished` is the `stopped_by` of the members that could go on."""
        reasons = [
            REASONS[code] or (unfinished if going else "seconds")
            for code, going in zip(self.reading.stop_code, self.running, strict=True)
        ]
        return {
            **{key: self.record[key] for key in CLOCKS},
            "members": rows.entries(self.batch, self.reading, self.ledger, reasons),
            "logged": list(zip(self.numbers.tolist(), self.ledger.logged.tolist(), strict=True)),
            "finished": stop_rules(self.batch) if finished else None,
        }

    def _save(self, record: dict[str, Any]) -> None:
        # The device starts a new window only for members that are still running at a log point.
        written = self.ledger.logged == self.reading.iteration
        self.state = self.program.clear_windows(self.state, written)

        def arrays() -> dict[str, Any]:
            envs = saved.pack_envs(self.program.save_envs())
            return trees.to_named("state", self.state) | self._host_arrays() | envs

        self.around.recorder.save(self.index, arrays, record)
