"""Each recipe of the migration page gives the counts that the other library's loop would."""

import re

import pytest
from ruamel.yaml import YAML

from jaxrl.config.loading import load_config
from jaxrl.plan.totals import totals
from tests.pages import ROOT

ROWS = re.findall(r"(?m)^\| ((?:SB3|Brax) [A-Z].*)\|$", (ROOT / "docs/migrating.md").read_text())


def sb3_ppo(steps, n_envs, n_steps, batch_size, n_epochs):
    batch = n_envs * n_steps
    return steps // batch * n_epochs * len(range(0, batch, batch_size)), None


def sb3_replay(name, steps, n_envs, train_freq, gradient_steps, learning_starts, **intervals):
    """Stable-Baselines3's loop. A target that is set twice to the same weights has moved once."""
    (interval,), block = intervals.values(), n_envs * train_freq
    updates, moved_at = 0, set()
    for call in range(1, steps // n_envs + 1):
        if name == "dqn" and call % max(interval // n_envs, 1) == 0:
            moved_at.add(updates)
        if call % train_freq == 0 and call * n_envs > learning_starts:
            for index in range(block if gradient_steps == -1 else gradient_steps):
                updates += 1
                if {"dqn": 1, "sac": index % interval, "td3": updates % interval}[name] == 0:
                    moved_at.add(updates)
    if name == "dqn" and interval <= block:  # the next collection would begin with one more
        moved_at.add(updates)
    return updates, len(moved_at - {0})


def brax_ppo(steps, num_envs, batch_size, num_minibatches, unroll_length, num_updates_per_batch):
    iterations = steps // (batch_size * num_minibatches * unroll_length)
    return iterations * num_updates_per_batch * num_minibatches, None


def brax_sac(steps, num_envs, grad_updates_per_step, min_replay_size):
    return ((steps - min_replay_size) // num_envs * grad_updates_per_step,) * 2


@pytest.mark.parametrize("number", range(8))
def test_a_recipe_has_the_counts_of_its_source(number):
    assert len(ROWS) == 8
    title, *cells = (cell.strip(" `") for cell in ROWS[number].split("|"))
    theirs, collect, agent = (YAML(typ="safe").load(f"{{{cell}}}") for cell in cells[:3])
    steps, *stated = (int(cell.replace(",", "")) if cell else None for cell in cells[3:])
    library, name = re.match(r"(\w+) (\w+)", title.lower()).groups()
    if library == "sb3" and name != "ppo":
        expected = sb3_replay(name, steps, **theirs)
    else:
        expected = globals()[f"{library}_{name}"](steps, **theirs)
    sections = {"collect": collect, "agent": {"name": name, **agent}, "stop": {"env_steps": steps}}
    counts = totals(load_config({"env": {"id": "Pendulum-v1"}, **sections}))
    assert (counts.gradient_steps, counts.target_updates or None) == expected == tuple(stated)
