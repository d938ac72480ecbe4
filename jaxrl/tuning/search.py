"""The search loop, with successive halving.

Each round trains one population, which holds new trials and the last round's survivors. A rung is a
level of the training budget, and a trial that survives one moves up to the next.
"""

from __future__ import annotations

import dataclasses
import math
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.names import user_traceback
from jaxrl.config.schema import Config
from jaxrl.config.secrets import masked
from jaxrl.config.sweeps import Member, layer_of, point_at
from jaxrl.config.values import in_words, values_of
from jaxrl.display import Display
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.plan.batches import Builder, MemberBatch
from jaxrl.plan.explanation import describe_search
from jaxrl.plan.groups import CompileGroup, make_groups
from jaxrl.plan.start import prepare
from jaxrl.plan.warm_start import first_weights
from jaxrl.run import training
from jaxrl.run.callbacks import callbacks_of
from jaxrl.run.signals import Interruption
from jaxrl.storage import code, files
from jaxrl.storage.folder import RunFolder
from jaxrl.tuning.space import SearchSpace
from jaxrl.tuning.study import Study, Trial


@dataclasses.dataclass
class Result:
    """How a search ended: with a summary, or with the signal that interrupted it."""

    summary: dict[str, Any]  # as in result.json; empty if the search was interrupted
    signal: int = 0


class Search:
    """One worker's loop over the rounds of a study."""

    def __init__(
        self, space: SearchSpace, study: Study, builder: Builder, interruption: Interruption
    ) -> None:
        self.space, self.study, self.builder = space, study, builder
        self.interruption = interruption
        self.display = Display(warnings=False)
        self.programs: set[Any] = set()

    def run(self) -> None:
        """Train rounds until the study has all its trials, or a signal arrives."""
        self.display.say(describe_search(self.space.tune))
        if whole := self.space.whole_keys:
            self.display.say(f"It draws whole numbers for {in_words(whole)}.")
        trials, size = self.study.unfinished(), self.space.tune.trials_per_round
        while not self.interruption.received and (
            trials := trials + self.study.ask(size - len(trials))
        ):
            members = self._members(trials)
            trials = [trial for trial in trials if trial.handle.number in members]
            if not trials:
                continue
            results: dict[int, dict[str, Any]] = {}
            everyone = [member for own in members.values() for member in own]
            for group in make_groups(everyone, self.builder.envs):
                results |= {entry["member"]: entry for entry in self._train(group)}
                if self.interruption.signal:
                    return
            scored = [
                t
                for t in trials
                if self._record(t, [results[m.number] for m in members[t.handle.number]])
            ]
            trials = [trial for trial in scored if self.study.judge(trial)]
            self.display.say(self.study.progress(len(trials)))

    def _train(self, group: CompileGroup) -> Iterator[dict[str, Any]]:
        """Train the trials of a group, and yield each member's summary or its `failure`.

        An exception ends a whole batch. Its trials are then trained again in halves, until those
        that raise are found; a member's result does not depend on the others in its batch.
        """
        try:
            entries = [entry for batch in self._batches(group) for entry in self._summary(batch)]
        except Exception as error:  # a trial's values can break any of the user's code
            cause = str(error) if isinstance(error, JaxrlError) else user_traceback(error)
            entries = [{"member": member.number, "failure": cause} for member in group.members]
        seeds = self.space.tune.seeds
        half = len(group.members) // seeds // 2 * seeds
        if half and entries and "failure" in entries[0]:
            for some in (group.members[:half], group.members[half:]):
                yield from self._train(dataclasses.replace(group, members=some))
        else:
            yield from entries

    def _summary(self, batch: MemberBatch) -> list[dict[str, Any]]:
        if self.interruption.signal:
            return []
        weights = [first_weights(batch, self.display.warn)]
        outcome = training.train_batches(
            self.space.config, [batch], None, self.display, self.interruption, weights=weights
        )
        if outcome.error:
            raise outcome.error
        return outcome.summary["members"]

    def _members(self, trials: list[Trial]) -> dict[int, list[Member]]:
        """Return the members that train each trial, one for each seed, by the trial's number.

        A trial is marked as failed here if its values make an invalid config or break the env.
        """
        result, seeds, envs = {}, self.space.tune.seeds, self.builder.envs
        for slot, trial in enumerate(trials):
            try:
                settings = self.space.settings(trial.handle.params)
                whole = point_at(layer_of(self.space.config), settings).config
                # Only the final return is needed, and only the winner's run plays the test.
                changes = {
                    "log.every_iterations": 2**30,
                    "evaluate.test_env": None,
                    "evaluate.baselines": None,
                }
                changes |= self.space.budget(whole, trial.rung)
                config = point_at(layer_of(whole), changes).config
                own = [Member(slot * seeds + i, config.seed + i, {}, config) for i in range(seeds)]
                env = make_groups(own, envs)[0].env
                env.check({k: values_of(config.env.params[k])[0] for k in env.traced_params})
                envs.for_evaluation(whole, "test_env")
                if env.seed_fault and self.space.tune.final_seeds > 1:
                    raise env.seed_fault
            except JaxrlError as error:
                self.study.fail(trial, str(error))
                continue
            result[trial.handle.number] = own
        return result

    def _batches(self, group: CompileGroup) -> list[MemberBatch]:
        """Divide a group's members into batches.

        Batches are padded to the same size in every round, so a search over traced keys compiles
        only once.
        """
        tune = self.space.tune
        if {"agent.epochs", "agent.target_kl"} & set(tune.space):
            group = dataclasses.replace(
                group, structure=dataclasses.replace(group.structure, fixed_epochs=None)
            )
        room = self.builder.batch_size(group, tune.trials_per_round * tune.seeds)
        parts = (group.members[i : i + room] for i in range(0, len(group.members), room))
        batches = [self.builder.batch(dataclasses.replace(group, members=x), room) for x in parts]
        self.programs |= {batch.program for batch in batches}
        return batches

    def _record(self, trial: Trial, entries: list[dict[str, Any]]) -> bool:
        """Report a trial's mean return over its seeds, or its failure. Return whether it scored."""
        if failures := [entry["failure"] for entry in entries if "failure" in entry]:
            self.study.fail(trial, failures[0])
            return False
        key = "eval_return" if self.space.config.evaluate.episodes else "train_return"
        returns = [entry[key] for entry in entries]
        if any(entry["stopped_by"] == "diverged" for entry in entries):
            self.study.fail(trial, "diverged")
        elif None in returns and trial.rung + 1 < self.space.tune.rungs:
            self.study.report(trial, math.nan)  # an episode may end on a longer rung
            return True
        elif None in returns or not math.isfinite(sum(returns)):
            self.study.fail(trial, "no episode ended")
        else:
            self.study.report(trial, statistics.mean(returns))
            return True
        return False


def tune(config: Config, folder: RunFolder) -> Result:
    """Run or continue the search in `folder`, then train the best trial on new seeds."""
    interruption = Interruption()
    with interruption.listening(), prepare(config, join=False) as builder:
        space = SearchSpace(config, builder.envs)
        callbacks_of(config)  # the winner's run is too late to find a mistake
        if (
            not os.path.exists(folder.path / "tune.json")
            and os.path.exists(folder.path)
            and any(folder.path.glob("[!.]*"))
        ):
            raise ConfigError(
                f"{folder.path} is not empty and holds no study. Choose another --out."
            )
        with folder.locked():
            code.hold_study(folder.path, config)
            study, began = Study(space, folder), time.perf_counter()
            search = Search(space, study, builder, interruption)
            search.run()
            if interruption.received:
                return Result({}, interruption.received)
            spent = {
                "search_seconds": time.perf_counter() - began,
                "compiles": len(search.programs),
            }
            return _confirm(space, study, folder, spent, interruption)


def _confirm(
    space: SearchSpace,
    study: Study,
    folder: RunFolder,
    spent: dict[str, Any],
    interruption: Interruption,
) -> Result:
    """Write the best trial's config, and train it on new seeds.

    Its score in the search is biased upward, because it was selected for that score.
    """
    if not study.counts()["complete"]:
        reasons = sorted(
            {
                trial.user_attrs["failure"]
                for trial in study.trials()
                if "failure" in trial.user_attrs
            }
        )
        raise ConfigError.at(
            "tune.space",
            "no trial was completed "
            f"({'; '.join(reasons[:3]) or 'others are still running'}). Narrow the space.",
        )
    best = study.study.best_trial
    settings = space.settings(best.params)
    winner = load_config(space.config, {**settings, "tune": None})
    files.replace(folder.path / "best.yaml", resolved_yaml(winner).encode())
    fresh = {"seed": winner.seed + space.tune.seeds, "num_seeds": space.tune.final_seeds}
    final = RunFolder(folder.path / f"trial-{best.number}-on-{space.tune.final_seeds}-seeds")
    outcome = training.run(winner, fresh, final, resume=True, interruption=interruption)
    if outcome.error:
        raise outcome.error
    if outcome.signal:
        return Result({}, outcome.signal)
    summary = {
        "trials": study.counts(),
        **spent,
        "best_trial": best.number,
        "settings": masked(settings),
        "search_return": best.value,
        "run": final.path.name,
        "members": outcome.summary["members"],
    }
    files.write_json(folder.path / "result.json", summary)
    return Result(summary)
