"""Running the jobs of `gpu.py`: each in its own process, within a deadline, with results on disk.

A wave of jobs starts together, so that they compile side by side. A job that is to be timed then
asks for a turn, and gets it while all others wait. So no compiler and no other program on the GPU
disturbs a timing.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 20  # in which a job that is out of time may save its run


class Job(NamedTuple):
    row: str
    column: str
    function: str  # of `gpu_jobs.py`
    arguments: dict


class Results:
    """The files in the output folder. Each result is on disk as soon as it is known."""

    def __init__(self, folder):
        self.folder, self.parts = Path(folder), {}
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            for line in (self.folder / "results.jsonl").read_text().splitlines():
                self._take(json.loads(line))

    def _take(self, line):
        if line.keys() == {"part"}:  # a part begins, and replaces any earlier run of it
            self.parts[line["part"]] = {}
        else:
            row = self.parts[line["part"]].setdefault(line["row"], {})
            row.setdefault(line["column"], {}).update(line["result"])

    def add(self, **line):
        self._take(line)
        with (self.folder / "results.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    def keep(self, name, files):
        """Add texts to the archive of what is needed to mend failures."""
        with zipfile.ZipFile(self.folder / "failures.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            for file, text in files.items():
                archive.writestr(f"{name}/{time.strftime('%H%M%S')}/{file}", text)

    def log(self, text):
        with (self.folder / "failures.log").open("a") as file:
            print(text, end="\n\n", file=file)


class _Process:
    def __init__(self, job):
        self.job, self.waiting, self.log = job, False, tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = Pipe()
        script = Path(__file__).with_name("gpu_jobs.py")
        self.command = [sys.executable, str(script), job.function, json.dumps(job.arguments)]
        with theirs:
            self.child = subprocess.Popen(
                [*self.command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)


class Runner:
    """Runs one part's jobs. `changed` is called after each result."""

    def __init__(self, part, results, seconds, changed):
        self.part, self.results, self.changed = part, results, changed
        self.deadline, self.alive = time.monotonic() + seconds - GRACE_SECONDS, []

    def run(self, jobs, width, timed):
        self.results.add(part=self.part)
        waves = [jobs[start : start + width] for start in range(0, len(jobs), width)]
        try:
            for number, wave in enumerate(waves):
                if time.monotonic() >= self.deadline:
                    for job in wave:
                        self.record(job, {"failure": "there was no time left to start it"})
                    continue
                # A job that hangs takes only a share of the time that is left.
                share = 1 if number == len(waves) - 1 else 0.7
                self._wave(wave, _after(share, self.deadline), timed)
        finally:
            for process in self.alive:
                process.signal(signal.SIGKILL)

    def _wave(self, jobs, end, timed):
        self.alive = list(map(_Process, jobs))
        self._listen(self.alive, _after(0.6, end) if timed else end)
        for process in list(self.alive):
            self._release([process], _after(0.5, end))
        self._release(self.alive, end)

    def _release(self, processes, end):
        for process in processes:
            process.waiting = False
            with contextlib.suppress(OSError):
                process.connection.send("go")
        self._listen(processes, end)

    def _listen(self, processes, end):
        """Until each has ended or waits for its turn. Any other is stopped at the `end`."""
        processes, late = list(processes), False
        while busy := {p.connection: p for p in processes if p in self.alive and not p.waiting}:
            ready = wait(list(busy), max(0, end - time.monotonic()))
            for connection in ready:
                self._receive(busy[connection], late)
            for process in () if ready else busy.values():
                if late:
                    self._end(process, "it ran out of time")
                else:
                    process.signal(signal.SIGTERM)
            if not ready:
                late, end = True, time.monotonic() + GRACE_SECONDS / 2

    def _receive(self, process, late):
        try:
            message = process.connection.recv()
        except (EOFError, OSError):
            status = process.child.wait()
            failure = "it ran out of time" if late else f"it ended with status {status}"
            return self._end(process, failure if status else None)
        if message == "waiting":
            process.waiting = True
            return
        if files := message.pop("files", None):
            self.results.keep(f"{self.part}/{process.job.row}", files)
        self.record(process.job, message)

    def _end(self, process, failure):
        process.signal(signal.SIGKILL)
        self.alive.remove(process)
        result = self.results.parts[self.part].get(process.job.row, {}).get(process.job.column, {})
        if failure := failure or result.get("failure"):
            process.log.seek(0)
            printed = process.log.read().decode(errors="replace")[-20_000:]
            title = f"{self.part}, {process.job.row}, {process.job.column}: {failure}"
            self.results.log(f"## {title}\n$ {shlex.join(process.command)}\n{printed}")
            self.record(process.job, {"failure": failure})

    def record(self, job, result):
        self.results.add(part=self.part, row=job.row, column=job.column, result=result)
        print(f"{self.part}, {job.row}, {job.column}: {json.dumps(result)[:160]}", flush=True)
        self.changed()


def _after(share, end):
    """The time at which that share of what is left until `end` has passed."""
    now = time.monotonic()
    return now + share * (end - now)
