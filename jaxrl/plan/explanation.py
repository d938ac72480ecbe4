"""A plan in plain words."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from jaxrl.config.sections import TuneConfig
from jaxrl.config.values import counted, in_words, label
from jaxrl.learn.planner import Plan
from jaxrl.learn.registry import PLANNERS
from jaxrl.plan import players
from jaxrl.plan.memory import size_text

_MOST_LISTED = 12
_TOTALS = (
    "iterations",
    "env_steps",
    "episodes",
    "gradient_steps",
    "samples_trained",
    "target_updates",
)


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
            f"{group['agent_class']} on {group['env']}, {counted(len(group['members']), 'member')}:"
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
    yield from players.explain(group["players"]) if group["players"] else ()
    for name, own in step.get("teams", {None: {}}).items():
        sentences = PLANNERS[group["regime"]].explain({**step, **own}, points)
        yield from (sentences if name is None else [f"Team {name}: {' '.join(sentences)}"])
    if group["untrained"]:
        yield f"No update trains {in_words(group['untrained'])}; those weights stay as they start."
    yield from _guidance(group)
    texts = [_totals(point) for point in points]
    if len(set(texts)) == 1:
        yield f"Each member {texts[0]}"
        return
    for point, text in list(zip(points, texts, strict=True))[:most]:
        yield f"With {label(point['swept'])}, each member {text}"
    if len(points) > most:
        yield f"... and {len(points) - most} more settings; `jaxrl explain --json` lists them."


def _guidance(group: Plan) -> Iterator[str]:
    def amount(value: Any) -> str:
        return "as scheduled" if isinstance(value, dict) else f"{value:g}"

    if layers := group["init_from"]:
        kinds = ", ".join(f"{len(names)} {kind}" for kind, names in layers.items() if names)
        yield f"Its layers after init_from: {kinds}."
    if steps := group["critic_warmup_env_steps"]:
        yield f"The actor is frozen until {counted(steps, 'env step')}."
    if shown := group["demonstrations"]:
        uses = {
            "pretrain_gradient_steps": lambda x: f"cloned first ({counted(x, 'gradient step')})",
            "weight": lambda x: f"cloned while it trains (weight {amount(x)})",
            "replay_share": lambda x: f"a share of each batch ({amount(x)})",
        }
        words = [say(shown[key]) for key, say in uses.items() if shown[key]] or ["not used"]
        yield f"{counted(shown['steps'], 'step')} of demonstrations are {in_words(words)}."
    if teacher := group["teacher"]:
        who = teacher["policy"]["run"] if isinstance(teacher["policy"], dict) else teacher["policy"]
        acts = (
            f", which takes a share of the steps ({amount(teacher['acts'])})"
            if teacher["acts"]
            else ""
        )
        yield (
            f"It imitates {who} (weight {amount(teacher['weight'])}; its own loss "
            f"{amount(teacher['own_weight'])}){acts}."
        )
    if rule := group["curriculum"]:
        side = "above" if rule["below"] is None else "below"
        yield (
            f"Every {counted(rule['every_iterations'], 'iteration')} a member's level rises if its "
            f"{rule['metric']} was {side} "
            f"{amount(rule[side]).replace('as scheduled', 'its schedule')}."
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
    if group["players"]:
        teams = group["players"]["teams"].items()
        yield from (f"Team {name}: {team['spaces']}, {limit}." for name, team in teams)
    else:
        yield f"Observation {group['observation']}, action {group['action']}, {limit}."
    yield from map(_image, group["images"])
    if group["action_rescaled"]:
        yield "The policy's -1 to 1 is mapped onto the bounds of the actions."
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
    if group["baselines"]:
        yield f"The final evaluation's episodes are also played by {in_words(group['baselines'])}."
    yield from map(_update, group["updates"])
    yield f"Network, {group['parameters']:,} parameters, {group['activation']}:"
    layers: dict[str, list[list[int]]] = {}
    for name, shape in group["layers"].items():
        layers.setdefault(name.rpartition("/")[0] or name, []).append(shape)
    origins = {name: kind for kind, names in (group["init_from"] or {}).items() for name in names}
    for name in sorted(layers, key=_depth):
        matrix = max(layers[name], key=len)
        shape = " x ".join(map(str, matrix))
        size = sum(map(math.prod, layers[name]))
        yield f"  {name:<28}{shape:<18}{size:>10,}  {origins.get(name, '')}".rstrip()
    sizes = ", ".join(
        f"{name.replace('_', ' ')} {size_text(size)}"
        for name, size in group["member_bytes"].items()
        if size
    )
    yield f"Memory per member: {sizes}."
    for stage, path in group["kernels"].items():
        yield f"Path of the {stage}: {path['path']} ({path['reason']})."


def _update(update: Plan) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in update["kwargs"].items())
    steps = (
        "Each gradient step" if update["every"] == 1 else f"One gradient step in {update['every']}"
    )
    trained = "the network" if update["networks"] == ["network"] else in_words(update["networks"])
    extra = f", and adds {update['extra_loss']} to its loss" if update["extra_loss"] else ""
    return (
        f"{steps} trains {trained} with {update['optimizer']}"
        f"{arguments and f' ({arguments})'} at agent.{update['learning_rate']}{extra}."
    )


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
    found = re.search(r"(^|/)(torso|hidden_\d|core|joined_\d)", layer)
    tower, name = (
        (layer[: found.start()], layer[found.start(2) :]) if found else posixpath.split(layer)
    )
    stages = ("torso", "hidden", "core/", "core", "joined", "")
    stage = next(i for i, start in enumerate(stages) if name.startswith(start))
    return tower or name, stage, name if "_" in name else f"{name}~"


def describe_search(tune: TuneConfig) -> str:
    shares = [tune.reduction**rung for rung in reversed(range(tune.rungs))]
    budgets = ", then ".join(f"1/{share}" if share > 1 else "all" for share in shares)
    cost = tune.trials * tune.seeds * tune.rungs / shares[0] + tune.final_seeds
    return (
        f"The search trains {counted(tune.trials, 'trial')} of {counted(tune.seeds, 'seed')}, "
        f"{tune.trials_per_round} at a time, on {budgets} of the budget. With the winner's fresh "
        f"seeds that is about {cost:,.0f} members' budgets."
    )
