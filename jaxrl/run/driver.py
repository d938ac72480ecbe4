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

from jaxrl.accel import cpu
from jaxrl.config.secrets import masked, variables_in
from jaxrl.config.sweeps import to_data
from jaxrl.config.values import Schedule
from jaxrl.core import counters, trees
from jaxrl.display import Pace, Work
from jaxrl.engine.evaluation import Contestants, Evaluation, EvaluationEnv
from jaxrl.engine.population import STATE_SPECS, fetch
from jaxrl.engine.program import Chunk, ChunkInterrupted
from jaxrl.engine.state import Start, State
from jaxrl.engine.status import MemberStats, Status, StatusPoint
from jaxrl.engine.stopping import REASONS
from jaxrl.envs.protocol import ENV_PARAM, HostEnv
from jaxrl.envs.python.variables import without_variables
from jaxrl.errors import JaxrlError
from jaxrl.learn.imitation import PRETRAIN_STEPS
from jaxrl.learn.replay import tables
from jaxrl.plan.batches import EVALUATION_LIMIT, MemberBatch
from jaxrl.plan.controllers import Loaded
from jaxrl.plan.groups import configs_of
from jaxrl.plan.players import judged_by_opponent
from jaxrl.results import comparison
from jaxrl.run import alerts, chunks, resuming, rows, saving
from jaxrl.run.context import RunContext
from jaxrl.run.history import Latest, MemberHistory
from jaxrl.run.recorder import CLOCKS
from jaxrl.storage import saved
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.table import Rows


def stop_rules(batch: MemberBatch) -> list[Any]:
    """Return the settings that decide when a batch is finished.

    A resumed run skips a batch that has already finished under the same ones.
    """
    return [
        [to_data(config.stop), config.evaluate.episodes]
        + ([masked(to_data(config.evaluate.test_env))] if config.evaluate.test_env else [])
        + ([to_data(config.evaluate.baselines)] if config.evaluate.baselines else [])
        + ([to_data(config.evaluate.opponent)] if batch.group.env.spec.game else [])
        for config in configs_of(batch.group.members)
    ]


class Driver:
    """Trains one batch of members. Call `start`, `train` and `finish`, and `rescue` if one fails.

    Args:
        index: The batch's number within the run.
        batch: The members and their compiled program.
        context: What the run's batches share.
    """

    state: State
    stats: MemberStats
    upcoming: jax.Array  # [P, S] the settings of the next iteration

    def __init__(self, index: int, batch: MemberBatch, context: RunContext) -> None:
        self.index, self.batch, self.context = index, batch, context
        self.program, self.config, members = batch.program, batch.group.config, batch.group.members
        self.numbers = np.array([member.number for member in members])
        self.hparams = batch.hparams()
        self.history = MemberHistory.blank(len(members), batch.outline.layout.weights)
        self.record = dict(context.recorder.records[index])
        self.columns = rows.batch_columns(batch)
        intervals = {id(config): chunks.log_interval(config) for config in configs_of(members)}
        self.intervals = np.array([intervals[id(member.config)] for member in members])
        limits = {
            key: [getattr(m.config.stop, key) or np.inf for m in members]
            for key in ("iterations", "env_steps", "episodes", "seconds")
        }
        self.limits = {key: np.array(values, float) for key, values in limits.items()}
        self._judged = judged_by_opponent(self.config, batch.group.env)
        goals = [
            m.config.stop.mean_return if self.batch.evaluation_env.opponent else None
            for m in members
        ]
        self._goals = np.array(goals, float)  # NaN where evaluations stop nothing
        self.sizer = chunks.ChunkSizer()
        self._largest: dict[str, float] = {}  # see `alerts.scale_alerts`
        # Evaluations from before a resume, which may have had other settings.
        self._inherited = self.history.evaluated.copy()
        self._closing: list[dict[str, Any]] = [{} for _ in members]  # more for each one's summary

    def start(self, checkpoint: Checkpoint | None, weights: Start | State | None) -> None:
        """Restore the state from a checkpoint or make a new one, and compile the program.

        A new state starts from `weights` if they are given, and a whole one is taken as it is.
        """
        began, evaluate = time.perf_counter(), self.config.evaluate
        if isinstance(weights, State):
            self.state = self.program.population.place(weights, STATE_SPECS)
        elif checkpoint is None:
            self.batch.compile(weights, fresh=True)
            self.state = self.program.init(self.hparams, weights)
        else:
            self.batch.compile(None, fresh=False)
            warn = self.context.display.warn
            self.state, self.history = resuming.restored(checkpoint, self.batch, self.hparams, warn)
            self._inherited = self.history.evaluated.copy()
        self._take(self.program.run_chunk(self.state, self.hparams, self.program.standstill()), 1)
        if evaluate.every_iterations and evaluate.episodes:
            self._play(self.batch.evaluation_env, 0)  # so that the clock leaves out its compiling
        cpu.release_freed_memory()
        self.record["compile_seconds"] += time.perf_counter() - began + self.batch.compile_seconds

    def _take(self, chunk: Chunk, points: int) -> Status:
        """Adopt a chunk's final state, and copy its first `points` statuses to the host."""
        status = fetch(chunk.status, len(self.numbers), slice(points))
        self.state, self.upcoming = chunk.state, chunk.upcoming
        self.stats = MemberStats.of(self.batch.outline.names, status.at(-1))
        return status

    @property
    def running(self) -> np.ndarray:
        """Which members have not stopped yet, `[P]`."""
        history = self.history
        solved = (history.evaluated == self.stats.iteration) & (history.eval_return >= self._goals)
        return (self.stats.stop_code == 0) & self._has_time & ~solved

    @property
    def _has_time(self) -> np.ndarray:
        return self.history.seconds < self.limits["seconds"]

    def train(self) -> None:
        """Run chunks and save checkpoints until every member stops or the run is interrupted."""
        context, every = self.context, self.config.checkpoint
        pace = Pace(self._work())
        self._lap, saved_at = time.perf_counter(), self.record["train_seconds"]
        if not isinstance(self.batch.group.env, HostEnv):  # Python is idle while a chunk runs
            context.recorder.get_ready()
        context.interruption.agree(0)
        while self.running.any() and not context.interruption:
            until = self._chunk()
            if context.display.wants_update() or not self.running.any():
                self._show(pace)
            waited = self.record["train_seconds"] - saved_at >= (every.every_seconds or np.inf)
            if (waited or chunks.is_multiple(until, every.every_iterations)) and self.running.any():
                self._save(self._record(None))
                saved_at = self.record["train_seconds"]
            context.recorder.check()

    def log_as_it_stands(self) -> None:
        """Write one row for each member, of the last iteration that it has made."""
        which, history = self.stats.iteration > 0, self.history
        history.logged[which] = self.stats.iteration[which]
        if which.any():
            row = rows.log_rows(
                self.numbers, self.columns, self.stats, history.seconds, history.latest(), which
            )
            self.context.recorder.log([row])

    def _chunk(self) -> int:
        """Train, evaluate and log one chunk, and return the iteration at which it ends."""
        config, running, before = self.config, self.running, self.stats
        selection = config.pbt.every_iterations if config.pbt else None
        evaluation = config.evaluate.every_iterations if config.evaluate.episodes else None
        marks = self._marks(running, [evaluation, selection])
        points = [
            self._point(running, until, due, chunks.is_multiple(until, selection))
            for until, due in marks
        ]
        # Against an opponent, a selection must wait for the evaluation that ranks the members.
        ranked = "pbt" in self._judged and points[-1].select
        waiting = [points[-1]._replace(flush=np.zeros_like(points[-1].flush), select=np.False_)]
        first = points[:-1] + waiting if ranked else points
        # A chunk overwrites the state that it is given. If the env calls Python, which can fail
        # midway, the chunk gets a copy so that the original can still be saved.
        state = self.state
        if self.batch.calls_python:  # the copy of an empty array forgets its sharding
            state = jax.tree.map(lambda x: jax.device_put(x.copy(), x.sharding), state)
        try:
            status = self._take(self.program.run_chunk(state, self.hparams, first), len(points))
        except ChunkInterrupted as cut:
            self._count_time(before, running, self._take(cut.chunk, 1))
            raise cut.error from cut.error.__cause__
        seconds, until = self._count_time(before, running, status), marks[-1][0]
        self.batch.group.env.raise_failure()
        for text in alerts.divergence_alerts(self.batch, before, self.stats, self.state):
            self.context.display.warn(text)
        try:
            if ranked:
                status = self._select(points[-1], status)
            if chunks.is_multiple(until, evaluation):
                self._evaluate(running & (self.stats.iteration == until))
        finally:
            self._log(points, status, seconds)
        return until

    def _select(self, point: StatusPoint, status: Status) -> Status:
        """Select among the members by their evaluations, and complete the chunk's `status`."""
        assert self.state.evolution is not None
        mean = self._play(self.batch.evaluation_env, self.stats.iteration).mean
        fitness = self.program.population.place(np.stack([mean, mean * 0 + 1], 1, dtype=np.float32))
        state = self.state._replace(evolution=self.state.evolution._replace(fitness=fitness))
        last = self._take(self.program.run_chunk(state, self.hparams, [point]), 1)
        return jax.tree.map(lambda a, b: np.concatenate([a[:, :-1], b], 1), status, last)

    def _marks(self, running: np.ndarray, pauses: list[int | None]) -> list[tuple[int, np.ndarray]]:
        """Choose the next chunk's log points and its end, as `chunks.marks` lists them.

        The chunk ends early wherever the host needs the state: for an evaluation or a round of
        population-based training (the intervals in `pauses`), for a checkpoint, or for a callback.
        """
        checkpoint, now = self.config.checkpoint, int(self.stats.iteration[running].min())
        seconds_left = (self.limits["seconds"] - self.history.seconds)[running].min()
        end = min(
            now + self.sizer.iterations(min(seconds_left, checkpoint.every_seconds or np.inf)),
            chunks.next_multiple(now, [*pauses, checkpoint.every_iterations]),
        )
        most = 1 if self.context.callbacks else self.program.max_points
        return chunks.marks(now, end, self.intervals[running], pauses, most)

    def _point(self, running: np.ndarray, until: int, due: np.ndarray, select: bool) -> StatusPoint:
        padded, rows = np.zeros((2, self.program.population.padded), np.int32), running.nonzero()[0]
        padded[0, rows], padded[1, rows] = until, due
        return StatusPoint(padded[0], padded[1] > 0, np.bool_(select))

    def _count_time(self, before: MemberStats, running: np.ndarray, status: Status) -> np.ndarray:
        """Add a chunk's time to the clocks, and return each member's seconds, `[P, points]`.

        The time at a log point inside the chunk is interpolated by the number of iterations.
        """
        now = time.perf_counter()
        seconds, self._lap = self.context.interruption.agree(now - self._lap), now
        done = status.iteration - before.iteration[:, None]
        shares = running[:, None] * np.maximum(done, 1) / max(done.max(), 1)
        clocks = self.history.seconds[:, None] + seconds * shares
        self.history.seconds = clocks[:, -1].copy()
        self.record["train_seconds"] += seconds
        self.sizer.measured(int(done.max()), seconds)
        return clocks

    def _log(self, points: list[StatusPoint], status: Status, seconds: np.ndarray) -> None:
        """Send the rows that are due in a chunk to the recorder, and call the callbacks."""
        count, history, logged = len(self.numbers), self.history, []
        for i, point in enumerate(points):
            going = status.stop_code[:, i] == 0
            flushed = point.flush[:count] & going
            going = self.running if point is points[-1] else going & (point.until[:count] > 0)
            # A member that has stopped waits for the others' next row, so the order never varies.
            due = flushed | (~going & (flushed.any() or not going.any()))
            if (which := due & (status.iteration[:, i] > history.logged)).any():
                history.logged[which] = status.iteration[which, i]
                logged.append((i, which))
        if not logged:
            return
        evaluations = history.latest()
        make = functools.partial(self._rows, status, seconds, evaluations)
        if not self.context.callbacks:
            self.context.recorder.log(itertools.starmap(make, logged))
            return
        new = make(*logged[0])
        self.context.recorder.log([new])
        self.context.call_back(new, self.record["train_seconds"], self.index, self.policies)

    def _rows(
        self,
        status: Status,
        seconds: np.ndarray,
        evaluations: Latest,
        point: int,
        which: np.ndarray,
    ) -> Rows:
        """Make one log point's rows, and give its warnings.

        This may run on the recorder's thread, so it reads nothing that training changes.
        """
        stats = MemberStats.of(self.batch.outline.names, status.at(point))
        for text, topic in alerts.scale_alerts(self.batch, stats, self._largest):
            self.context.display.warn(text, topic)
        return rows.log_rows(
            self.numbers, self.columns, stats, seconds[:, point], evaluations, which
        )

    def _play(
        self, env: EvaluationEnv, streams: np.ndarray | int, other: Loaded | None = None
    ) -> Evaluation:
        """Play the policies, or an `other`. `streams`, one number or `[P]`, picks the episodes."""
        evaluate, weights = self.config.evaluate, self.state.learner.weights
        placed = self.program.population.place(np.full(len(self.numbers), streams, np.uint32))
        who = Contestants(weights, self.hparams.seed, placed, self.upcoming)
        if other is None:
            result = self.program.evaluate(env, who, evaluate.episodes, evaluate.greedy)
        else:
            result = comparison.played_by(
                other, self.program, env, who, self.batch.group, evaluate.episodes
            )
        if env.capped and result.lengths.max() >= EVALUATION_LIMIT:
            self.context.display.warn(
                f"Evaluation cut episodes at {EVALUATION_LIMIT:,} steps, as the env has no time "
                "limit. Set env.max_episode_steps."
            )
        return result

    def _evaluate(self, which: np.ndarray) -> None:
        if which.any() and self.config.evaluate.episodes:
            result = self._play(self.batch.evaluation_env, self.stats.iteration)
            weights = fetch(self.state.learner.weights, len(which))
            self.history.note(result, self.stats.iteration, weights, which, self._contenders())

    def _contenders(self) -> np.ndarray:
        """Return which members' policies may be chosen as their best, `[P]`.

        One must have learnt, and be evaluated on the env that any schedule of `env.params` ends on.
        """
        learnt = counters.to_int(self.stats.counts["gradient_steps"]) > 0
        learnt |= bool(self.config.init_from) or PRETRAIN_STEPS in self.config.settings
        contends, fixed = learnt, self.batch.evaluation_env.settings
        ends = [
            (i, ENV_PARAM + name, value.knots[-1][1])
            for i, member in enumerate(self.batch.group.members)
            for name, value in member.config.env.params.items()
            if isinstance(value, Schedule) and ENV_PARAM + name not in fixed
        ]
        if ends:
            now = self.batch.outline.names.named(fetch(self.upcoming, len(learnt)).T)
            for i, name, end in ends:
                contends[i] &= np.isclose(now[name][i], end)
        return contends

    def _compare_and_test(self) -> None:
        """Play the baselines on the final evaluation's episodes, and all on `evaluate.test_env`."""
        baselines, env, test = self.batch.baselines, self.batch.evaluation_env, self.batch.test_env
        if baselines:
            own = self._play(env, self.stats.iteration)
            others = {
                name: self._play(env, self.stats.iteration, x) for name, x in baselines.items()
            }
            for i, entry in enumerate(self._closing):
                entry["baselines"] = {
                    name: comparison.beside(own, x, i) for name, x in others.items()
                }
        if test is None:
            return
        self.program.close()
        for name, other in (None, None), *baselines.items():
            # No iteration has such a number, so no policy was chosen on these episodes.
            for entry, mean in zip(
                self._closing, self._play(test, 2**31, other).mean, strict=False
            ):
                (entry if name is None else entry["baselines"][name])["test_return"] = (
                    comparison.number(mean)
                )

    def _work(self) -> Work:
        """Return how far training has come."""
        counts = {key: counters.to_int(self.stats.counts[key]) for key in ("env_steps", "episodes")}
        used = counts | {"iterations": self.stats.iteration, "seconds": self.history.seconds}
        shares = np.max([used[key] / limit for key, limit in self.limits.items()], 0)
        done = float(np.where(self.running, shares, 1).min())
        return Work(self.record["train_seconds"], int(counts["env_steps"].sum()), done)

    def _show(self, pace: Pace) -> None:
        work = self._work()
        rate, left = pace.at(work)
        returns = self.stats.recent_return[np.isfinite(self.stats.recent_return)]
        mean = returns.mean() if returns.size else np.nan
        self.context.display.update(work.done or None, rate, mean, left)

    def finish(self) -> None:
        """Save a last checkpoint, then run the final evaluation and the test.

        Evaluation runs the user's code and may fail, so it waits until the checkpoint is on disk.
        """
        context, signal = self.context, self.context.interruption.signal
        finished = not (self.running.any() or signal)
        due = (self.history.evaluated != self.stats.iteration) | (
            self.history.evaluated == self._inherited
        )
        tests = self.batch.test_env is not None or bool(self.batch.baselines)
        evaluates = bool((due.any() or tests) and self.config.evaluate.episodes and not signal)
        context.display.closing()
        self._save(self._record("interrupted", finished and not evaluates))
        context.recorder.check(0)
        if evaluates:
            began = time.perf_counter()
            self.program.close()  # some envs, such as a robot, can be open only once
            self._evaluate(due)
            self._compare_and_test()
            self.record["closing_seconds"] += time.perf_counter() - began
            record = self._record("interrupted", finished)
            context.recorder.amend(self.index, self.history.to_named(), record)

    def rescue(self) -> bool:
        """After an error, try to save what has been trained since the last checkpoint.

        Returns:
            Whether the state is still intact.
        """
        context = self.context
        together = jax.process_count() == 1 or context.interruption.callback_failed
        if not together or any(x.is_deleted() for x in jax.tree.leaves(self.state)):
            return False
        can_save = context.recorder.recover()
        kept = [entry["iterations"] for entry in context.recorder.records[self.index]["members"]]
        if can_save and kept != self.stats.iteration.tolist():
            with contextlib.suppress(JaxrlError):  # the first error is the one to report
                self._save(self._record("error"))
                context.recorder.check(0)
        return True

    def policies(self) -> dict[str, np.ndarray]:
        """Copy the members' policies to the host, for callbacks and for a run without a folder."""
        weights = trees.to_named(saved.FINAL, fetch(self.state.learner.weights, len(self.numbers)))
        return weights | self._host_arrays()

    def _host_arrays(self) -> dict[str, np.ndarray]:
        settings = fetch(self.upcoming, len(self.numbers))
        return self.history.to_named() | saving.policy_arrays(self.batch, settings)

    def _record(self, unfinished: str | None, finished: bool = False) -> dict[str, Any]:
        """Return the batch's summary, which is stored with a checkpoint.

        `unfinished` becomes the `stopped_by` of the members that could train on.
        """
        each = zip(self.stats.stop_code, self.running, self._has_time, strict=True)
        reasons = [
            REASONS[code] or (unfinished if going else "mean_return" if has_time else "seconds")
            for code, going, has_time in each
        ]
        return {
            **{key: self.record[key] for key in CLOCKS},
            "members": rows.entries(self.batch, self.stats, self.history, reasons, self._closing),
            "logged": list(zip(self.numbers.tolist(), self.history.logged.tolist(), strict=True)),
            "finished": stop_rules(self.batch) if finished else None,
        }

    def _save(self, record: dict[str, Any]) -> None:
        for text in alerts.memory_alerts(self.batch, self.state):
            self.context.display.warn(text, "replay")
        # At a log point, the device resets its sums of metrics only for members that still run.
        written = self.history.logged == self.stats.iteration
        self.state = self.program.clear_windows(self.state, written)

        def arrays() -> dict[str, Any]:
            written = [value for _, value in variables_in(to_data(self.config.env))]
            envs = saved.pack_envs(without_variables(self.program.save_envs(), written))
            return trees.to_named("state", tables.contents(self.state)) | self._host_arrays() | envs

        self.context.recorder.save(self.index, arrays, record)
