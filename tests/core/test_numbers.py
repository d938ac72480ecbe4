import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.config.values import Schedule
from jaxrl.core import control, counters, schedules
from jaxrl.core.reductions import Shards


@given(st.integers(0, 2**52), st.integers(0, 2**31 - 1))
def test_counters_add_like_integers(start, amount):
    total = counters.add(counters.from_int(start), jnp.int32(amount))
    assert counters.to_int(total) == start + amount
    assert counters.remaining(total, counters.from_int(start)) == 0
    left = counters.remaining(counters.from_int(start), total)
    assert left == amount if amount <= 2**30 else left >= 2**30


def read(schedule, iteration=0, env_steps=0, budget=("iterations", 4)):
    table = schedules.make_table([schedule, 7.0, None], 4, budget)
    values = schedules.read(table, jnp.int32(iteration), counters.from_int(env_steps))
    assert values[1:].tolist() == [7, np.inf]
    return float(values[0])


def test_a_fraction_is_of_the_budget():
    decay = Schedule("fraction", "linear", ((0, 1), (1, 0)))
    assert [read(decay, i) for i in range(6)] == [1, 0.75, 0.5, 0.25, 0, 0]
    assert read(decay, env_steps=2**33, budget=("env_steps", 2**35)) == 0.75


@pytest.mark.parametrize("knot", [100, 2**24, 2**31, 2**40 + 1])
def test_a_step_is_exact_at_any_count(knot):
    step = Schedule("env_steps", "step", ((5, 5), (knot, 20)))
    assert [read(step, env_steps=n) for n in (0, knot - 1, knot, knot + 1)] == [5, 5, 20, 20]


def test_a_loop_ends_when_no_member_wants_more():
    def member(wanted):
        def body(carry, inputs):
            return carry + (inputs[0] < wanted), jnp.int32(1)

        return control.scan(body, jnp.int32(0), None, 6, lambda _, index: index < wanted)

    done, ran = jax.vmap(member)(jnp.array([1, 3]))
    assert done.tolist() == [1, 3]
    assert ran.tolist() == [[1, 1, 1, 0, 0, 0]] * 2


def test_a_masked_mean_ignores_the_padding():
    count, mean, variance = Shards().moments(
        jnp.array([2, 4, np.nan, 9]), jnp.array([1, 1, 0, 0], bool)
    )
    assert (count, mean, variance) == (2, 3, 1)
