"""The parts of `gpu.py`: which jobs each has, and how their results read as a table.

A part's `jobs(setting)` lists them, most important first. Its `table(rows)` yields a header and
then lines, from the results by row and column, of which any may be missing.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gpu_runner import Job
from scores import FIRST_SEED, MINATAR, ROWS

from jaxrl.results.report.statistics import summarize


class Setting(NamedTuple):
    rehearse: bool
    work: Path  # for runs that go on in the next call
    scratch: Path  # for this call alone

    @property
    def default(self):
        """The value of `runtime.kernels` that stands for the default. A CPU has to be told."""
        return "on" if self.rehearse else "auto"

    def sized(self, cases):
        """The cases as `name: (source, changes)`. A rehearsal has the first, at a tiny size."""
        if not self.rehearse:
            return cases
        name, (source, changes) = next(iter(cases.items()))
        others = {key: value for key, value in changes.items() if not key.startswith("stop.")}
        return {name: (source, others | TINY)}


class Part(NamedTuple):
    about: str
    jobs: Callable
    table: Callable
    timed: bool = False  # its jobs take turns
    alone: bool = False  # they do not even compile side by side


TINY = {
    "num_seeds": 3,
    "collect": {"num_envs": 2, "steps_per_env": 8},
    "stop": {"env_steps": 480, "iterations": None, "seconds": None},
    "evaluate.episodes": 1,
}
KERNELS = {
    *("rollout", "values", "recurrence", "update", "gradient", "replay", "gather"),
    *("wide_rollout", "wide_values", "wide_gradient", "wide_replay"),
    *("core_forward", "core_backward"),
}
NORM = {"network.layer_norm": True, "network.activation": "relu", "network.hidden": [40, 24, 40]}
WIDE = {"network.hidden": [256, 256]}
CHECKS = {
    **{name: (name, {}) for name in ("cartpole-many", "cartpole-1", "dqn-many", "dqn-1", "wide")},
    **{name: (name, {}) for name in ("breakout-many", "recurrent-many", "recurrent-1")},
    **{name: (name, {}) for name in ("dqn-wide-many", "dqn_breakout", "pqn_cartpole")},
    "continuous actions": ("pendulum-many", {}),
    "layer norm": ("pendulum-many", NORM),
    "wide layer norm": ("dqn-wide-many", {"network.layer_norm": True, "agent.double": True}),
    "lstm": ("recurrent-many", {"network.core": "lstm"}),
    "prioritised replay": ("dqn-1", {"agent.prioritized": True}),
}
# The speed that the default must have in the loop, as a multiple of rejax's.
TARGETS = {
    "cartpole-many": 7,
    "cartpole-1": 10,
    "dqn-many": 8,
    "dqn-1": 8,
    "wide": 3,
    "breakout-many": 2,
}
OTHERS = ("pendulum-many", "acrobot-many", "breakout-1", "dqn-wide-many")
OTHERS += ("recurrent-1", "recurrent-many", "sac-1", "sac-many")
SOON = {"agent.warmup_env_steps": 100}
SHAPES = {
    "PPO 256-256, 4 envs": ("cartpole-1", WIDE),
    "PPO 256-256, 256 envs": ("cartpole-1", WIDE | {"collect.num_envs": 256}),
    "PPO 256-256, 1,024 envs": ("cartpole-1", WIDE | {"collect.num_envs": 1024}),
    "PPO 256-256, 256 members": ("cartpole-1", WIDE | {"num_seeds": 256}),
    "PPO 192-192, 1,024 envs": (
        "cartpole-1",
        {"network.hidden": [192] * 2, "collect.num_envs": 1024},
    ),
    "DQN 120-84": ("dqn-1", SOON | {"network.hidden": [120, 84]}),
    "DQN 256-256": ("dqn-1", SOON | WIDE),
    "DQN 256-256, 64 members": ("dqn-1", SOON | WIDE | {"num_seeds": 64}),
    "dqn_breakout": ("dqn_breakout", SOON),
    "dqn_breakout, 128 members": ("dqn_breakout", SOON | {"num_seeds": 128}),
    "DQN 64-64, batches of 512": ("dqn-1", SOON | {"agent.batch_size": 512}),
    "DQN 64-64, batches of 1,024": ("dqn-1", SOON | {"agent.batch_size": 1024}),
}
NOISE = 0.95  # a path that has this share of the best one's speed is level with it
SEEDS = {"num_seeds": 256}
LEARNING = {
    "ppo_cartpole": ("ppo_cartpole", SEEDS | {"stop.env_steps": 153_600}),
    "dqn-many": ("dqn-many", SEEDS | {"stop.env_steps": 200_000}),
    "ppo_pendulum": ("ppo_pendulum", SEEDS),
    "ppo_cartpole_memory": ("ppo_cartpole_memory", SEEDS),
    "ppo_breakout": ("ppo_breakout", SEEDS | {"stop.env_steps": 1_000_000}),
}
REPEATED = {"cartpole-many": 200, "dqn-many": 10_000, "breakout-many": 60, "recurrent-many": 60}
WAITING = {  # preset: the module that it needs, and its seeds
    **dict.fromkeys(MINATAR, ("gymnax", 8)),
    "ppo_playground_cartpole": ("mujoco_playground", 8),  # a GPU runs Playground's tasks on Warp
    "ppo_smax_2s3z": ("jaxmarl", 3),
    "ppo_playground_cheetah": ("mujoco_playground", 3),
    "sac_playground_cheetah": ("mujoco_playground", 3),
    "sac_playground_humanoid": ("mujoco_playground", 3),
    "ppo_pong": ("ale_py", 1),
}
# preset: the figure of its summary that is scored, and the mark for that.
MARKS = {name: ("eval_return", row[0]) for name, row in ROWS.items()} | {
    "ppo_smax_2s3z": ("eval_info_won_final", 0.94)
}


def cell(row, column, key, form="{}"):
    result = row.get(column, {})
    if result.get(key) is None:
        return "FAILED" if "failure" in result else ""
    return form.format(result[key])


def ratio(row, column, other, key="rate"):
    values = [row.get(name, {}).get(key) for name in (column, other)]
    return values[0] / values[1] if all(values) else None


def stages(row, column):
    paths = row.get(column, {}).get("paths")
    return "" if paths is None else ", ".join(paths) or "none"


def check_jobs(setting):
    for name, (source, changes) in setting.sized(CHECKS).items():
        arguments = {"source": source, "changes": changes | {"runtime.kernels": "on"}}
        yield Job(name, "check", "check", arguments)
    names = ("translation", "gradients", "recurrent", "acting")
    for name in names[1:2] if setting.rehearse else names:
        selection = [f"tests/accel/cuda/test_{name}.py", *["-k", "wrong_size"] * setting.rehearse]
        yield Job(selection[0], "check", "tests", {"selection": selection})


def check_table(rows):
    yield ["case", "kernels", "relative error", "verdict"]
    passed = set()
    for name, row in rows.items():
        result = row["check"]
        errors = [f"{stage} {x:.1g}" for stage, x in result.get("errors", {}).items() if x]
        kernels = result.get("kernels", [])
        passed |= set() if "failure" in result else set(kernels)
        yield [name, ", ".join(kernels), ", ".join(errors), result.get("failure", "passed")]
    yield ["kernels that passed in no case", ", ".join(sorted(KERNELS - passed)) or "none", "", ""]


def loop_jobs(names, scale, setting):
    for name, (source, changes) in setting.sized({name: (name, {}) for name in names}).items():
        peer = "plain" if name.startswith("recurrent") else "rejax"
        for column, side in {"default": setting.default, "xla": "off", "peer": peer}.items():
            arguments = {"source": source, "changes": changes, "scale": scale, "side": side}
            yield Job(name, column, "loop", arguments)


def loop_table(rows):
    yield ["workload", "kernels", "steps/s", "XLA alone", "peer", "to XLA", "to peer", "return"]
    for name, row in rows.items():
        columns, compared = ("default", "xla", "peer"), []
        for other, least in (("xla", NOISE), ("peer", TARGETS.get(name))):
            times = ratio(row, "default", other)
            missed = f" (under {least:g})" if times and least and times < least else ""
            compared.append(f"{times:.2f}{missed}" if times else "")
        rates = [cell(row, column, "rate", "{:,.0f}") for column in columns]
        returns = " / ".join(cell(row, column, "score", "{:.1f}") for column in columns)
        yield [name, stages(row, "default"), *rates, *compared, returns]


def command_jobs(names, setting):
    for name, (source, changes) in setting.sized({name: (name, {}) for name in names}).items():
        for column, side in {"default": setting.default, "peer": "rejax", "xla": "off"}.items():
            cache = str(setting.scratch / f"{name}-{column}")
            arguments = {"source": source, "changes": changes, "scale": 1, "side": side}
            for start in ("first", "again")[: 1 if setting.rehearse and side != "off" else 2]:
                yield Job(f"{name}, {start}", column, "command", arguments | {"cache": cache})


def command_table(rows):
    yield ["workload", "seconds", "XLA alone", "rejax", "speed to rejax's"]
    for name, row in rows.items():
        times = ratio(row, "peer", "default", "seconds")
        seconds = [cell(row, column, "seconds", "{:.1f}") for column in ("default", "xla", "peer")]
        yield [name, *seconds, f"{times:.2f}" if times else ""]


def rule_jobs(setting):
    briefly = {"stop": {"env_steps": 10**12, "seconds": 3}, "evaluate.episodes": 0}
    cases = {name: (source, changes | briefly) for name, (source, changes) in SHAPES.items()}
    for name, (source, changes) in setting.sized(cases).items():
        for side in ("on", "auto", "off"):
            arguments = {"source": source, "changes": changes, "scale": 1, "side": side}
            yield Job(name, side, "loop", arguments)


def rule_table(rows):
    yield ["shape", "auto's kernels", "steps/s", "every kernel", "XLA alone", "auto's choice"]
    for name, row in rows.items():
        shares = [ratio(row, "auto", other) for other in ("on", "off")]
        verdict = "" if None in shares else "right" if min(shares) >= NOISE else "WRONG"
        rates = [cell(row, side, "rate", "{:,.0f}") for side in ("auto", "on", "off")]
        yield [name, stages(row, "auto"), *rates, verdict]


def return_jobs(setting):
    for name, (source, changes) in setting.sized(LEARNING).items():
        for column, side in {"default": setting.default, "xla": "off"}.items():
            keys = changes | {"runtime.kernels": side, "evaluate.episodes": 0}
            yield Job(name, column, "returns", {"source": source, "changes": keys})


def return_table(rows):
    yield ["config", "kernels", "mean training return", "XLA alone", "diverged", "difference"]
    for name, row in rows.items():
        sides = [row.get(column, {}).get("scores") for column in ("default", "xla")]
        if not all(sides):
            yield [name, "", *(cell(row, column, "") for column in ("default", "xla")), "", ""]
            continue
        means = list(map(np.mean, sides))
        halves = [1.96 * np.std(x, ddof=1) / np.sqrt(len(x)) for x in sides]
        gap, half = means[0] - means[1], np.hypot(*halves)
        yield [
            name,
            stages(row, "default"),
            *(f"{mean:.1f} ± {own:.1f}" for mean, own in zip(means, halves, strict=True)),
            " / ".join(cell(row, column, "diverged") for column in ("default", "xla")),
            f"{gap:+.1f} ± {half:.1f}" + " (DIFFERS)" * bool(abs(gap) > half),
        ]


def repeat_jobs(setting):
    cases = {
        name: (
            name,
            {"num_seeds": 64, "stop.iterations": n, "checkpoint.every_iterations": n // 10},
        )
        for name, n in REPEATED.items()
    }
    flags = {"default": "", "deterministic": "--xla_gpu_deterministic_ops=true"}
    for name, (source, changes) in setting.sized(cases).items():
        keys = changes | {"runtime.kernels": setting.default, "evaluate.episodes": 0}
        keys |= {"checkpoint.every_iterations": 2} if setting.rehearse else {}
        for column in list(flags)[: 1 if setting.rehearse else 2]:
            arguments = {"source": source, "changes": keys, "flags": flags[column]}
            yield Job(name, column, "repeats", arguments)


def repeat_table(rows):
    yield ["workload", "XLA's flags", "the same bits again", "after a kill and a resume"]
    for name, row in rows.items():
        for column in row:
            yield [name, column, cell(row, column, "again"), cell(row, column, "resumed")]


def profile_jobs(setting):
    cases = {name: (name, {}) for name in (*TARGETS, "recurrent-many", "dqn-wide-many")}
    for name, (source, changes) in setting.sized(cases).items():
        keys = changes | {"runtime.kernels": setting.default}
        keys |= SOON if name.startswith("dqn") else {}
        yield Job(name, "profile", "profile", {"source": source, "changes": keys, "scale": 0.05})


def profile_table(rows):
    yield ["workload", "launch", "times in an iteration", "µs in an iteration"]
    for name, row in rows.items():
        found = functools.partial(cell, row, "profile", form="{:,.1f}")
        yield [name, "the whole iteration", "", found("whole")]
        yield ["", "all launches", found("launches"), found("busy")]
        for launch, times, microseconds in row["profile"].get("largest", ()):
            yield ["", launch, f"{times:.3g}", f"{microseconds:,.1f}"]


def score_jobs(setting):
    cases = {
        name: (name, {"seed": FIRST_SEED, "num_seeds": seeds})
        for name, (module, seeds) in WAITING.items()
        if importlib.util.find_spec(module)
    }
    for name, (source, changes) in setting.sized(cases).items():
        arguments = {"source": source, "changes": changes, "folder": str(setting.work / name)}
        yield Job(name, "score", "score", arguments | {"figure": MARKS[name][0]})


def score_table(rows):
    yield ["preset", "seeds x env steps", "return, or share of wins", "mark"]
    for name, (module, _) in WAITING.items():
        result = rows.get(name, {}).get("score", {})
        if "env_steps" not in result:
            absent = "" if importlib.util.find_spec(module) else f": {module} is not installed"
            yield [name, "", result.get("failure", f"not run{absent}"), MARKS[name][1]]
            continue
        found = "not finished; run this part again"
        if None not in result["figure"]:
            found = summarize(result["figure"])
        elif None not in result["train_return"]:
            found += f" (training return {statistics.median(result['train_return']):.4g})"
        steps = result["env_steps"]
        yield [name, f"{len(steps)} x {min(steps):,}", found, MARKS[name][1]]


def _loops(about, names, scale):
    return Part(about, functools.partial(loop_jobs, names, scale), loop_table, timed=True)


def _commands(about, *names):
    return Part(about, functools.partial(command_jobs, names), command_table, alone=True)


PARTS = {
    "kernels": Part("Every kernel against XLA", check_jobs, check_table),
    "speed": _loops("The training loop, on the workloads that have targets", TARGETS, 1),
    "command": _commands("The whole command: PPO", "cartpole-many", "cartpole-1"),
    "command-dqn": _commands("The whole command: DQN", "dqn-many", "dqn-1"),
    "speed-others": _loops("The loop of the other workloads, on a tenth of the steps", OTHERS, 0.1),
    "rule": Part("The shapes on either side of auto's rule", rule_jobs, rule_table, timed=True),
    "returns": Part("Returns over 256 seeds, with 95% intervals", return_jobs, return_table),
    "repeats": Part("Exact repeats, and a kill with a resume", repeat_jobs, repeat_table),
    "profile": Part("The largest launches", profile_jobs, profile_table, timed=True),
    "scores": Part("The scores that wait for a GPU", score_jobs, score_table),
}
