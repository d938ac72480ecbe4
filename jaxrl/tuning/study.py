"""One worker's view of an Optuna study: its trials, their rungs, and which of them go on."""

from __future__ import annotations

import dataclasses
import math
import uuid
import zlib
from typing import Any

import optuna
from optuna.trial import TrialState

from jaxrl.config.layers import flatten
from jaxrl.config.secrets import from_environment, masked, masked_message
from jaxrl.config.stored import changed_keys
from jaxrl.config.sweeps import layer_of, to_data
from jaxrl.display import rounded
from jaxrl.errors import ConfigError
from jaxrl.storage import documents, files
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.paths import plain_name
from jaxrl.tuning.space import SearchSpace


@dataclasses.dataclass
class Trial:
    """A running Optuna trial, and how far it has come."""

    handle: optuna.Trial
    rung: int  # the rung that it trains next


class Study:
    """Opens or creates the Optuna study, and applies successive halving to its trials.

    Each trial belongs to the folder of the worker that started it, and is resumed only from there.
    """

    def __init__(self, space: SearchSpace, folder: RunFolder) -> None:
        self.space, self.tune, marker = space, space.tune, folder.path / "tune.json"
        if not marker.exists():
            files.write_json(marker, {"worker": uuid.uuid4().hex})
        self.worker = documents.read(marker, documents.StudyMarker)["worker"]
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = from_environment(self.tune.storage, "tune.storage")
        url = url or f"sqlite:///{plain_name(folder.path) / 'study.db'}"
        name = from_environment(self.tune.study, "tune.study")
        try:
            self.study = optuna.create_study(
                storage=url, study_name=name, direction="maximize", load_if_exists=True
            )
        except Exception as error:
            cause = self._masked(str(error)).partition("\n")[0]
            raise ConfigError.at(
                "tune.storage", f"could not open the study: {cause}. Check the URL and its driver."
            ) from None
        self._check_identity()

    def _masked(self, message: str) -> str:
        return masked_message(message, to_data(self.space.config))

    def _check_identity(self) -> None:
        ours = self.space.identity()
        theirs = masked(self.study.user_attrs.get("config", ours))
        # A key that a later jaxrl has added is no change while it keeps its default.
        known = {*theirs, *flatten(layer_of(self.space.config).data)}
        if changed := [key for key in changed_keys(theirs, ours) if key in known]:
            raise ConfigError(
                f"The study was started with other values of {', '.join(changed)}. Undo that, or "
                "choose another --out or tune.study."
            )
        self.study.set_user_attr("config", ours)

    def trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        """Return all workers' trials in the given states, or in any state if none is given."""
        return self.study.get_trials(deepcopy=False, states=states or None)

    def unfinished(self) -> list[Trial]:
        """Return the trials that this worker left running when it was stopped, and that go on."""
        own = [
            t for t in self.trials(TrialState.RUNNING) if t.user_attrs.get("worker") == self.worker
        ]
        trials = [
            Trial(optuna.Trial(self.study, t._trial_id), len(t.intermediate_values)) for t in own
        ]
        return [
            trial
            for trial, t in zip(trials, own, strict=True)
            if not t.intermediate_values or self.judge(trial)
        ]

    def ask(self, count: int) -> list[Trial]:
        """Start up to `count` new trials, without exceeding `tune.trials` in the study."""
        known = len(self.trials())
        # Workers of a shared study must not draw the same points.
        seed = zlib.crc32(
            f"{self.space.config.seed} {known} {self.worker if self.tune.storage else ''}".encode()
        )
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        trials: list[Trial] = []
        while len(trials) < count and len(self.trials()) < self.tune.trials:
            handle = self.study.ask(self.space.distributions)
            handle.set_user_attr("worker", self.worker)
            trials.append(Trial(handle, 0))
        return trials

    def fail(self, trial: Trial, reason: str) -> None:
        """End a trial as failed, and store the reason."""
        trial.handle.set_user_attr("failure", self._masked(reason))
        self.study.tell(trial.handle, state=TrialState.FAIL)

    def report(self, trial: Trial, score: float) -> None:
        """Store a trial's score on the rung that it has just trained, or NaN if it has none."""
        trial.handle.report(score, trial.rung)
        trial.rung += 1

    def judge(self, trial: Trial) -> bool:
        """Return whether a trial moves up a rung, and otherwise end it as complete or pruned.

        To move up, it must be in the best `1 / tune.reduction` of all trials with a score on the
        rung that it has just trained. Trials with equal scores fare alike, and one without a score
        moves up.
        """
        rung = trial.rung - 1
        scores = {
            t.number: t.intermediate_values[rung]
            for t in self.trials()
            if rung in t.intermediate_values
        }
        if trial.rung == self.tune.rungs:
            self.study.tell(trial.handle, scores[trial.handle.number])
            return False
        known = [score for score in scores.values() if not math.isnan(score)]
        better = sum(score > scores[trial.handle.number] for score in known)
        if better * self.tune.reduction < max(len(known), 1):
            return True
        self.study.tell(trial.handle, state=TrialState.PRUNED)
        return False

    def progress(self, going: int) -> str:
        """Describe the search so far in one line. `going` trials move up a rung."""
        counts = ", ".join(f"{count} {name}" for name, count in self.counts().items())
        scores = (item for t in self.trials() for item in t.intermediate_values.items())
        rung, best = max((x for x in scores if not math.isnan(x[1])), default=(0, math.nan))
        return (
            f"Of {self.tune.trials} trials: {counts}, {going} going on. Best return on rung "
            f"{rung + 1} of {self.tune.rungs}: {rounded(best, 5)}"
        )

    def counts(self) -> dict[str, Any]:
        """Count the trials that are complete, pruned and failed."""
        states = {
            "complete": TrialState.COMPLETE,
            "pruned": TrialState.PRUNED,
            "failed": TrialState.FAIL,
        }
        return {name: len(self.trials(state)) for name, state in states.items()}
