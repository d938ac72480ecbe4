"""Dividing a node's GPUs among the tasks that SLURM or Open MPI has started on it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class Share(NamedTuple):
    """One task's GPUs.

    Attributes:
        ids: Their numbers among those that the task can see. Empty means all, and None leaves the
            choice to JAX, which gives each task one.
        note: What to tell the user if some GPUs stay unused.
    """

    ids: list[int] | None = None
    note: str | None = None


def own_gpus() -> Share:
    """Give each task an equal share of its node's GPUs, unless the user has chosen them."""
    env = os.environ
    listed = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE") or ""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        tasks, rank = int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]), env.get("OMPI_COMM_WORLD_LOCAL_RANK")
    elif counts := re.findall(r"(?:^|,)(\d+)", listed):  # written like "2(x3),1"
        tasks, rank = max(map(int, counts)), env.get("SLURM_LOCALID")
    else:
        tasks = -(-int(env.get("SLURM_NTASKS", 0)) // int(env.get("SLURM_STEP_NUM_NODES", 1)))
        rank = env.get("SLURM_LOCALID")
    if not tasks or rank is None or env.get("JAX_LOCAL_DEVICE_IDS"):
        return Share()
    on_node = int(env.get("SLURM_GPUS_ON_NODE", 0))
    named = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
    visible = len(named.split(",")) if named else on_node
    bound = visible * tasks <= on_node or "SLURM_GPUS_PER_TASK" in env or visible == 1
    if tasks == 1 or (named and bound):
        return Share(list(range(visible)))
    if visible < tasks:
        return Share()
    each, spare = divmod(visible, tasks)
    note = (
        f"{tasks} tasks share a node's {visible} GPUs, so the last {spare} of them stay unused. "
        f"Start one task on each node, or a number that divides {visible}."
    )
    return Share([int(rank) * each + i for i in range(each)], note if spare else None)
