"""A whole run: preparing its folder, and training its batches one after another."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import shlex
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxrl.config.loading import Overrides, Source, load_config, resolved_yaml
from jaxrl.config.names import user_traceback
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members
from jaxrl.config.uses import Use, uses_of
from jaxrl.config.values import in_words
from jaxrl.display import Display
from jaxrl.engine.state import Start, State
from jaxrl.errors import JaxrlError, StorageError
from jaxrl.plan.batches import MemberBatch
from jaxrl.plan.description import make_plan
from jaxrl.plan.explanation import explain
from jaxrl.plan.groups import configs_of
from jaxrl.plan.loading import load_to_run
from jaxrl.plan.start import prepare
from jaxrl.plan.warm_start import warm_start
from jaxrl.run import resuming, saving
from jaxrl.run.callbacks import Callback, callbacks_of, listed
from jaxrl.run.context import RunContext
from jaxrl.run.driver import Driver, stop_rules
from jaxrl.run.recorder import Recorder, blank_record
from jaxrl.run.signals import Interruption
from jaxrl.storage import code, documents, files, saved, table
from jaxrl.storage.checkpoints import Checkpoint, Checkpoints
from jaxrl.storage.folder import RunFolder

_ACCEPT = (
    "add --accept-edits (in Python, accept_edits=True) to go on with the new code and new envs; or "
    "start a new run"
)


@dataclasses.dataclass
class RunOutcome:
    """What a run leaves behind, whether it finished, was interrupted or failed."""

    summary: dict[str, Any]
    policies: saved.Policies
    metrics: io.BytesIO  # the contents of metrics.csv, for a run without a folder
    signal: int
    error: BaseException | None  # what ended the run early, for the caller to raise


def run(
    source: Source,
    overrides: Overrides | None,
    folder: RunFolder | None,
    *,
    resume: bool = False,
    accept_edits: bool = False,
    callbacks: Sequence[Callback | str] = (),
    progress: bool = True,
    interruption: Interruption | None = None,
) -> RunOutcome:
    """Start or resume a run. Both `jaxrl.train` and the command line call this.

    Args:
        source: The config, in any form that `load_config` takes.
        overrides: Keys to change in it.
        folder: Where the run is written, or None to keep it in memory.
        resume: Whether to continue the run that `folder` holds, if it holds one.
        accept_edits: Whether to continue it although the user's code has changed.
        callbacks: Functions to call at each log point, after the config's own.
        progress: Whether to print the plan and the progress.
        interruption: The caller's record of signals, if it already listens for them.
    """
    resumed = folder if folder and resume and folder.holds_run else None
    config = (
        resuming.continued(resumed, source, overrides)
        if resumed
        else load_to_run(source, overrides)
    )
    if folder:
        folder.require_unused(resume)
    with prepare(config) as builder, contextlib.ExitStack() as stack:
        primary = jax.process_index() == 0
        display = Display(progress=progress and primary, warnings=primary)
        callbacks = listed(callbacks)
        checked, everyone = callbacks_of(config, callbacks), members(config)
        layout = documents.read(resumed.layout, documents.RunLayout)["groups"] if resumed else None
        starts = [group["members"][0] for group in layout] if layout else None
        builder.paths = resuming.paths_taken(resumed, display.warn) if resumed else {}
        builder.use_envs(saved.specs_of(layout))
        builder.waiting, builder.runs_chunks = display.waiting, True
        batches = builder.batches(everyone, starts)
        named = [each for each in callbacks if isinstance(each, str)]
        uses = uses_of([*configs_of(everyone), {"callbacks": named}]) if folder else {}
        edited = code.edits(resumed.path, uses) if resumed else []
        if resumed and not accept_edits:
            code.refuse_edits(resumed.path, edited, _ACCEPT)
        if resumed and layout and not accept_edits:
            resuming.check_sources(resumed, layout, batches)
        void = resuming.outdated(resumed, config, bool(edited)) if resumed else []
        if resumed and primary:
            stack.enter_context(resumed.locked())
        if resumed:
            table.check_log(resumed.metrics)
        checkpoints = [
            each and each.outdated(void) for each in _checkpoints(resumed, batches, layout, display)
        ]
        warm = [
            None if c else warm_start(b, display.warn)
            for b, c in zip(batches, checkpoints, strict=True)
        ]
        plan = make_plan(
            batches, (e for c in checkpoints if c for e in c.manifest["members"]), warm
        )
        weights = [each and each.start for each in warm]
        display.say(explain({**plan, "warnings": []}, short=True))
        if edited:
            display.say(f"Going on with new envs and the edited {in_words([*map(str, edited)])}.")
        for text in plan["warnings"][:12]:
            display.warn(text)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("all have read the folder")
            stack.enter_context(_peers_may_die())
        if folder and primary:
            if not resumed:  # only now, so that bad input leaves no folder behind
                stack.enter_context(folder.locked())
            for index in range(len(batches)) if void else ():
                Checkpoints(folder.checkpoints(index)).outdate(void)
            _write_start(folder, config, batches, uses, resumed is not None)
        interruption = Interruption() if interruption is None else interruption
        with interruption.listening():
            return train_batches(
                config, batches, folder, display, interruption, checked, checkpoints, weights
            )


def save(config: Config, state: State, folder: RunFolder) -> RunOutcome:
    """Write a run folder for members that were trained elsewhere, and evaluate them.

    `state` is plain, in NumPy, and has a row for each of the config's members.
    """
    display, interruption = Display(progress=False), Interruption()
    with prepare(config, pure=True) as builder, contextlib.ExitStack() as stack:
        batches = builder.batches(members(config))
        rows = [[member.number for member in batch.group.members] for batch in batches]
        states = [jax.tree.map(lambda x, own=own: x[own], state) for own in rows]
        stack.enter_context(folder.locked())
        _write_start(folder, config, batches, uses_of([config]), False)
        with interruption.listening():
            return train_batches(config, batches, folder, display, interruption, weights=states)


def _checkpoints(
    folder: RunFolder | None, batches: list[MemberBatch], layout: Any, display: Display
) -> list[Checkpoint | None]:
    """Return each batch's newest checkpoint or None, after checking that it can be resumed."""
    if folder is None:
        return [None] * len(batches)
    resuming.check_layout(folder, layout, saving.layout_of(batches))
    found = []
    for index, batch in enumerate(batches):
        store = Checkpoints(folder.checkpoints(index))
        found.append(checkpoint := store.newest(display.warn))
        if checkpoint is not None:
            resuming.check_budgets(batch, checkpoint.manifest["members"])
            if not folder.config_lock.exists():
                resuming.check_settings(batch, checkpoint)
        if jax.process_index() == 0:
            store.set_aside_damaged()
    return found


def _write_start(
    folder: RunFolder,
    config: Config,
    batches: list[MemberBatch],
    uses: dict[str, Use],
    resumed: bool,
) -> None:
    if not resumed:
        folder.require_unused(False)  # again, now that no other process can start here
    layout = saving.layout_of(batches)
    if not resumed or any(group["digests"] for group in layout):  # edits to them may be accepted
        files.write_json(folder.layout, {"groups": layout})
    code.keep(folder.path, uses)
    # How processes find each other belongs to one launch, not to the run.
    text = resolved_yaml(load_config(config, {"runtime.distributed": None})).encode()
    files.replace(folder.config, text)
    files.replace(folder.config_lock, text)


@contextlib.contextmanager
def _peers_may_die() -> Any:
    """Turn the error from losing another process of the run into a message that says what to do."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, JaxrlError) or not any(
            word in str(error) for word in ("Gloo", "NCCL", "peer", "UNAVAILABLE")
        ):
            raise
        raise JaxrlError(
            f"Lost another process of this run ({str(error).splitlines()[0][:200]}). Start them "
            "all again with --resume."
        ) from None


def train_batches(
    config: Config,
    batches: Sequence[MemberBatch],
    folder: RunFolder | None,
    display: Display,
    interruption: Interruption,
    callbacks: Sequence[Callback] = (),
    checkpoints: Sequence[Checkpoint | None] | None = None,
    weights: Sequence[Start | State | None] | None = None,
) -> RunOutcome:
    """Train each batch in turn. `interruption` must be listening already.

    A batch without a checkpoint begins with its `weights`. If those are a whole state, it is saved
    and evaluated as it stands.
    """
    checkpoints, weights = checkpoints or [None] * len(batches), weights or [None] * len(batches)
    records = [
        c.manifest if c else blank_record(b) for b, c in zip(batches, checkpoints, strict=True)
    ]
    in_memory: dict[int, saved.Arrays] = {}

    def policies() -> saved.Policies:
        layout = saving.layout_of(batches)
        on_disk = folder and saved.Policies.in_folder(folder, config, layout, display.warn)
        return saved.Policies(
            config,
            layout,
            lambda i: on_disk.read(i) if on_disk and i not in in_memory else in_memory.get(i),
        )

    recorder, error = Recorder(config, batches, folder, records, display.warn), None
    with contextlib.closing(recorder):
        interruption.agree(0)
        context = RunContext(recorder, display, interruption, callbacks, policies())
        for index, batch in enumerate(batches):
            if records[index]["finished"] == stop_rules(batch):
                continue
            if interruption or error:
                left = "error" if error else "interrupted"
                entries = [e | {"stopped_by": left} for e in records[index]["members"]]
                records[index] = records[index] | {"members": entries}
                continue
            for text in batch.kernels.warnings:
                display.warn(text)
            title = f"group {index + 1}/{len(batches)}" if len(batches) > 1 else "training"
            with display.task(title), contextlib.closing(batch.program):
                driver = Driver(index, batch, context)
                with display.waiting("compiling"):
                    driver.start(checkpoints[index], weights[index])
                if (following := index + 1) < len(batches):  # it compiles while this one trains
                    start = weights[following]
                    if not isinstance(start, State):
                        batches[following].compile(start, not checkpoints[following])
                error = _train(driver, not isinstance(weights[index], State))
            if folder is None or error:  # an error may have kept the folder from being written
                in_memory[index] = driver.policies()
            del driver  # its state must be gone before the next batch's is made
        with contextlib.suppress(*[StorageError] if error else []):
            recorder.write_summary()
        interruption.agree(0)
    summary, memory = recorder.summary(), recorder.table.memory
    return RunOutcome(summary, policies(), memory, interruption.signal, error)


def _train(driver: Driver, trains: bool) -> BaseException | None:
    """Train and finish a batch. If that fails, save what there is, and return the error."""
    context = driver.context
    try:
        if trains:
            driver.train()
        else:
            driver.log_as_it_stands()
        driver.finish()
        return None
    except BaseException as error:
        if context.interruption.insisted or not driver.rescue():
            raise
        folder, members = context.recorder.folder, context.recorder.records[driver.index]["members"]
        if folder and (iterations := max(entry["iterations"] for entry in members)):
            context.display.warn(
                f"The run has failed, and is saved up to iteration {iterations:,}. When the cause "
                f"is mended, continue with: jaxrl resume {shlex.quote(str(folder.path))}"
            )
        if isinstance(error, SystemExit):  # it would pass for a run that ended well
            return JaxrlError(
                f"The run's own code called sys.exit({error.code!r}). To stop a run, return True "
                f"from a callback.\n{user_traceback(error)}"
            )
        return error
