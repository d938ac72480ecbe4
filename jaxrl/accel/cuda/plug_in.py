"""What the rest of jaxrl calls, as `plan.acceleration.PlugIn` describes it.

Every start asks for `check_ahead`, so the kernels are imported only once they are needed.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from jaxrl.accel.cuda import driver
from jaxrl.config.schema import Config
from jaxrl.errors import JaxrlError
from jaxrl.kept.store import stamp
from jaxrl.learn.stages import Stages
from jaxrl.plan.acceleration import Fused, Languages, Meanwhile, Paths
from jaxrl.plan.groups import CompileGroup

_gpu_is_open = False  # by an earlier run of this process


def paths(
    group: CompileGroup,
    device: Any,
    members: int,
    kept: Languages | None,
    check: bool,
    meanwhile: Meanwhile,
) -> Paths:
    from jaxrl.accel.cuda import choice

    return choice.paths(group, device, members, kept, check, meanwhile)


def stages(group: CompileGroup, device: Any, members: int, fused: Fused) -> Stages:
    from jaxrl.accel.cuda import choice
    from jaxrl.accel.cuda.stages import record

    return record.stages(group, fused, choice.target(group, device, members))


def fingerprint() -> str:
    files = [*sorted(Path(__file__).with_name("kernels").glob("src/*")), driver.compiler()]
    return repr((driver.version(), [file and (str(file), stamp(file)) for file in files]))


def verdicts(failed: bool) -> list[str]:
    from jaxrl.accel.cuda.check import verdicts

    return verdicts.listed(failed)


def check_ahead(config: Config) -> None:
    """Where a GPU admits one process at a time, make the missing checks before this one opens it.

    Whatever goes wrong here, the run meets again and reports.
    """
    global _gpu_is_open
    if not _gpu_is_open and driver.admits_one_process():
        from jaxrl.accel.cuda.check import configs

        with contextlib.suppress(JaxrlError):
            configs.check(config, anew=False)
    _gpu_is_open = True


def check_anew(config: Config) -> list[tuple[str, bool]]:
    from jaxrl.accel.cuda.check import configs

    return configs.described(configs.check(config, anew=True))


def serve(descriptor: int) -> None:
    from jaxrl.accel.cuda.check import child

    child.serve(descriptor)
