"""A plan in plain words."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.build.memory import size_text
from jaxrl.config.sections import TuneConfig
from jaxrl.config.values import label

_MOST_LISTED = 12
_TOTALS = (
    "iterations",
    "env_steps",
    "episodes",
    "gradient_steps",
    "samples_trained",
    "target_updates",
)
Plan = Mapping[str, Any]


def counted(count: float, noun: str) -> str:
    number = f"{count:,}" if isinstance(count, int) else f"{count:,.4g}"
    return f"{number} {noun}{'' if count == 1 else 'es' if noun.endswith('batch') else 's'}"


def explain(plan: Plan, *, short: bool = False) -> str:
    groups = plan["groups"]
    turns = f" in {len(groups)} groups, trained in turn" if len(groups) > 1 else ""
    lines = [
        f"{counted(plan['members'], 'member')}{turns}; {counted(plan['compiles'], 'compile')}; "
        f"{plan['devices']} x {plan['device_kind']}; about {size_text(plan['memory_bytes'])} of "
        "memory."
    ]
    shown = groups[: 3 if short else len(groups)]
    for group in shown:
        lines += [] if short else [""]
        lines.append(
            f"{group['agent'].upper()} on {group['env']}, "
            f"{counted(len(group['members']), 'member')}:"
        )
        details = (
            _essentials(group, 2)
            if short
            else itertools.chain(_essentials(group, _MOST_LISTED), _details(group))
        )
        lines += [f"  {line}" for line in details]
    if len(shown) < len(groups):
        lines.append(f"... and {len(groups) - len(shown)} more groups; `jaxrl explain` lists them.")
    warnings = plan["warnings"]
    lines += [f"Warning: {text}" for text in warnings[:_MOST_LISTED]]
    if len(warnings) > _MOST_LISTED:
        lines.append(
            f"... and {len(warnings) - _MOST_LISTED} more warnings; `jaxrl explain --json` lists "
            "them."
        )
    return "\n".join(lines)


def _essentials(group: Plan, most: int) -> Iterator[str]:
    step, points = group["iteration"], group["settings"]
    envs = counted(step["num_envs"], "env")
    if step["env_steps"]:
        yield (
            f"One iteration collects {envs} x {counted(step['steps_per_env'], 'step')} = "
            f"{counted(step['env_steps'], 'env step')}."
        )
    else:
        each = step["episodes_per_env"]
        yield (
            f"One iteration collects {envs} x {counted(each, 'whole episode')} = "
            f"{counted(each * step['num_envs'], 'episode')}, of up to {group['time_limit']:,} "
            "steps each."
        )
    yield from _replay(step) if group["agent"] == "dqn" else _epochs(step, points)
    texts = [_totals(point) for point in points]
    if len(set(texts)) == 1:
        yield f"Each member {texts[0]}"
        return
    for point, text in list(zip(points, texts, strict=True))[:most]:
        yield f"With {label(point['swept'])}, each member {text}"
    if len(points) > most:
        yield f"... and {len(points) - most} more settings; `jaxrl explain --json` lists them."


def _epochs(step: Plan, points: list[Plan]) -> Iterator[str]:
    length, sizes, epochs = step["sequence_length"], step["minibatches"], points[0]["epochs"]
    plural = "" if step["minibatch_windows"] == 1 else "s"
    unit = (
        f"sample{plural}" if length == 1 else f"window{plural} of up to {length} consecutive steps"
    )
    constant = isinstance(epochs, int) and all(point["epochs"] == epochs for point in points)
    passes = counted(epochs, "epoch") if constant else "its scheduled or swept number of epochs"
    order = "shuffled" if step["shuffle"] else "in collection order"
    if sizes is not None:
        runs = [f"{len(list(same))} x {size:,}" for size, same in itertools.groupby(sizes)]
        total = f": {counted(epochs * len(sizes), 'gradient step')}" if constant else ""
        yield (
            f"It then trains {passes}, each of {counted(len(sizes), 'minibatch')} "
            f"({' + '.join(runs)} {unit}, {order}){total}."
        )
    elif step["minibatch_windows"]:
        yield (
            f"It then trains {passes}, in minibatches of {step['minibatch_windows']:,} {unit} "
            f"({order}), and a last one with the remainder."
        )
    else:
        yield (
            f"It then trains {passes}, each of {counted(step['num_minibatches'], 'minibatch')} "
            f"with equal shares of the {unit} ({order})."
        )


def _replay(step: Plan) -> Iterator[str]:
    length, tau = step["sequence_length"], step["target_tau"]
    batch = counted(step["batch_windows"], "sample" if length == 1 else f"{length}-step window")
    yield (
        f"After a warm-up of {counted(step['warmup_env_steps'], 'env step')}, it makes one "
        "gradient step per "
        f"{counted(step['env_steps_per_update'], 'env step')} ({step['gradient_steps']:.4g} per "
        f"iteration), on {batch} "
        f"from the last {step['replay_capacity']:,} steps."
    )
    how = "a scheduled share" if isinstance(tau, dict) else "a copy" if tau == 1 else f"{tau:g}"
    options = ", ".join(step["options"]) or "no double, dueling or prioritized"
    yield (
        f"The target network takes {how} of the online one every "
        f"{counted(step['target_every_env_steps'], 'env step')}; "
        f"{step['n_step']}-step targets, {step['loss']} loss, {options}."
    )


def _totals(point: Plan) -> str:
    stop = " or ".join(f"{key} {value:,}" for key, value in point["stop"].items())
    known = [(name, point["totals"][name]) for name in _TOTALS if point["totals"][name] is not None]
    if not known:
        return f"stops at {stop}; its totals depend on its episodes or the clock."
    counts = ", ".join(f"{value:,} {name}" for name, value in known)
    return (
        f"stops at {stop}, after {'exactly' if point['totals']['exact'] else 'at most'} {counts}."
    )


def _details(group: Plan) -> Iterator[str]:
    limit = (
        f"at most {group['time_limit']:,} steps an episode"
        if group["time_limit"]
        else "no known time limit"
    )
    yield f"Observation {group['observation']}, action {group['action']}, {limit}."
    yield from map(_image, group["images"])
    if group["action_rescaled"]:
        yield "The actions are not centred on zero, so the policy's -1 to 1 is mapped onto them."
    yield from group["notes"]
    schedules = dict.fromkeys(
        item for point in group["settings"] for item in point["schedules"].items()
    )
    yield from (f"Schedule of {name}: {text}." for name, text in list(schedules)[:_MOST_LISTED])
    if pbt := group["pbt"]:
        yield (
            f"Every {counted(pbt['every_iterations'], 'iteration')} the weakest "
            f"{pbt['fraction']:.0%} copy the strongest; pbt.space sets {', '.join(pbt['space'])}."
        )
    yield f"Network, {group['parameters']:,} parameters, {group['activation']}:"
    layers: dict[str, list[list[int]]] = {}
    for name, shape in group["layers"].items():
        layers.setdefault(name.rpartition("/")[0] or name, []).append(shape)
    for name in sorted(layers, key=_depth):
        matrix = max(layers[name], key=len)
        shape = " x ".join(map(str, matrix))
        yield f"  {name:<28}{shape:<18}{sum(map(math.prod, layers[name])):>10,}"
    sizes = ", ".join(
        f"{name} {size_text(size)}" for name, size in group["member_bytes"].items() if size
    )
    yield f"Memory per member: {sizes}."
    for stage, path in group["kernels"].items():
        yield f"Path of the {stage}: {path['path']} ({path['reason']})."


def _image(image: Plan) -> str:
    ways = []
    if image["layout"]:
        height, width, channels = image["size"]
        size = f"{height} x {width} pixels, {counted(channels, 'channel')}"
        ways.append(f"read as {image['layout']} ({size})")
    if image["scaled"] is not None:
        ways.append(f"{'' if image['scaled'] else 'not '}divided by 255")
    return f"The {image['entry']} is {' and '.join(ways)}."


def _depth(layer: str) -> tuple[str, int, str]:
    """Sorts a tower's layers from its input to its heads."""
    tower, _, name = layer.partition("/")
    stage = next(
        (
            i
            for i, start in enumerate(("torso", "hidden", "core/", "core"))
            if name.startswith(start)
        ),
        4,
    )
    return tower, stage, name if "_" in name else f"{name}~"


def describe_search(tune: TuneConfig) -> str:
    shares = [tune.reduction**rung for rung in reversed(range(tune.rungs))]
    budgets = ", then ".join(f"1/{share}" if share > 1 else "all" for share in shares)
    cost = tune.trials * tune.seeds * tune.rungs / shares[0] + tune.final_seeds
    return (
        f"The search trains {counted(tune.trials, 'trial')} of {counted(tune.seeds, 'seed')}, "
        f"{tune.trials_per_round} at a time, on {budgets} of the budget. With the winner's fresh "
        f"seeds that is about {cost:,.0f} members' budgets."
    )
