"""Cosine schedules. tests/engine/test_counting.py trains with one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.sweeps import members
from jaxrl.config.values import Schedule
from jaxrl.core import counters, schedules
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.plan.totals import totals
from tests.probes import config_for

STEPS = np.arange(120)


def values(settings, budget=("iterations", 100)):
    table = schedules.make_table(settings, 4, budget, cosine=True)
    read = jax.vmap(schedules.read, (None, 0, 0))
    return jax.jit(read)(table, STEPS, np.stack([counters.from_int(n * 2**30) for n in STEPS])).T


@pytest.mark.parametrize("budget", [("iterations", 100), ("env_steps", 100 * 2**30)])
def test_a_cosine_is_optaxs_and_leaves_its_neighbours_alone(budget):
    cosine, line = (Schedule("fraction", kind, ((0, 3), (1, 0))) for kind in ("cosine", "linear"))
    found = values([cosine, line, 7.0, None], budget)
    np.testing.assert_allclose(found[0], optax.cosine_decay_schedule(3, 100)(STEPS), atol=1e-6)
    np.testing.assert_allclose(found[1], optax.linear_schedule(3, 0, 100)(STEPS), atol=1e-6)
    assert (found[0] >= 0).all() and (found[2] == 7).all() and (found[3] == np.inf).all()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cosine", [1, 1, 1.5, 2.5, 3, 2, 1, 1]),
        ("linear", [1, 1, 5 / 3, 7 / 3, 3, 2, 1, 1]),
        ("step", [1, 1, 1, 1, 3, 3, 1, 1]),
    ],
)
def test_the_plan_and_the_device_agree_between_several_knots(kind, expected):
    schedule = Schedule("iterations", kind, ((1, 1), (4, 3), (6, 1)))
    np.testing.assert_allclose(values([schedule])[0, :8], expected, atol=1e-6)
    np.testing.assert_allclose(schedules.course(schedule, 1, STEPS[:8]), expected)


def test_a_cosine_is_read_planned_and_saved(tmp_path):
    config = load_config(config_for(), ["agent.epochs={unit: fraction, Cosine: {0: 1, 1: 21}}"])
    assert str(config.agent.epochs) == "cosine in fraction (1 at 0, 21 at 1)"
    assert totals(config).gradient_steps == 4 * (1 + 4 + 11 + 18)
    (tmp_path / "c.yaml").write_text(resolved_yaml(config))
    assert load_config(tmp_path / "c.yaml").agent == config.agent
    with pytest.raises(jaxrl.ConfigError, match="one of step, linear and cosine"):
        config_for(changes={"agent.gamma": {"unit": "fraction", "cos": {0: 1}}})


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_only_a_program_with_a_cosine_computes_one(kind):
    sweep = {"sweep.env.params.reward": [1, {"unit": "iterations", kind: {0: 0, 4: 1}}]}
    (group,) = make_groups(members(config_for(changes=sweep)), EnvCache())
    table = jax.tree.map(lambda x: x[0], group.hparams().table)
    program = jax.make_jaxpr(schedules.read)(table, jnp.int32(0), counters.from_int(0))
    assert ("= sin " in str(program)) == (kind == "cosine")
