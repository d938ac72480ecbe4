import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core import normalization, returns
from jaxrl.core.distributions import Categorical, EpsilonGreedy, Gaussian
from jaxrl.core.reductions import Shards
from jaxrl.core.rows import RowFormat


def column(*values):
    return jnp.array(values)[:, None]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_both_forms_of_the_recurrence(monkeypatch, reverse, platform):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, **forms: forms[platform](*xs))
    result = returns.recurrence(jnp.array([0.5, 0.25, 2]), jnp.array([1.0, 2, 4]), reverse=reverse)
    assert result.tolist() == ([2.5, 3, 4] if reverse else [1, 2.25, 8.5])


def test_running_sums_carry_over_and_skip_invalid_steps():
    done, valid = column(False, True, False, True), column(True, True, True, False)
    sums, rest = returns.running_sums(column(1.0, 2, 4, np.nan), done, valid, jnp.array([10.0]))
    assert (sums[:3, 0].tolist(), rest.tolist()) == ([11, 13, 4], [4])


@pytest.mark.parametrize(
    ("ended", "closed", "going"),
    [((0, 1, 0, 1), 13, 4), ((1, 0, 1, 0), 17, 0), ((0, 0, 0, 0), 0, 17)],
)
def test_episode_sums_part_the_ended_episodes_from_the_one_that_goes_on(ended, closed, going):
    values, valid = column(1.0, 2, 4, np.nan), column(True, True, True, False)
    sums = returns.episode_sums(values, column(*ended) > 0, valid, jnp.array([10.0]))
    assert [x.item() for x in sums] == [closed, going]


def test_gaussian():
    outputs = {"policy": jnp.zeros(1), "log_std": jnp.zeros(1)}
    action = Gaussian(1).choose(outputs, None, jnp.array([3.0]))
    np.testing.assert_allclose(
        Gaussian(1).log_prob_entropy(outputs, None, action), [-5.419, 1.419], atol=1e-3
    )


def test_a_mask_takes_choices_out_of_the_softmax():
    rule, mask = Categorical((3, 2)), jnp.array([1, 0, 1, 1, 1], bool)
    outputs = {"policy": jnp.array([0, 50, np.log(3), 0, 0])}
    log_prob, entropy = rule.log_prob_entropy(outputs, mask, jnp.array([2, 0]))
    np.testing.assert_allclose(
        [jnp.exp(log_prob), entropy], [0.75 / 2, 0.5623 + np.log(2)], atol=1e-4
    )
    drawn = rule.choose(outputs, mask, jax.random.gumbel(jax.random.key(0), (4000, 5)))
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 4000, [0.25, 0, 0.75], atol=0.02)


def test_epsilon_greedy_explores_allowed_combinations_evenly():
    rule, mask = EpsilonGreedy((3, 2)), jnp.array([1, 1, 0, 1, 1], bool)
    outputs = {"q": jnp.arange(6.0)}
    assert rule.choose(outputs, mask, None, 0.4).tolist() == [1, 1]
    assert (rule.q_values(outputs, mask).max(), rule.q_of(outputs, jnp.array([2, 0]))) == (3, 4)
    drawn = rule.choose(outputs, mask, rule.noise(jax.random.key(0), (8000,)), 0.4)
    shares = np.bincount(drawn[:, 0] * 2 + drawn[:, 1], minlength=6) / 8000
    np.testing.assert_allclose(shares, [0.1, 0.1, 0.1, 0.7, 0, 0], atol=0.015)


def test_moments_match_numpy_far_from_zero():
    data = np.float32(1000 + np.random.default_rng(0).normal(size=(3, 50, 2)))
    valid, moments = np.arange(50) < 40, normalization.init_moments((2,))
    for part in data:
        moments = normalization.update_moments(moments, part, valid, Shards())
    np.testing.assert_allclose(moments.mean, data[:, :40].mean((0, 1), float), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, data[:, :40].var((0, 1), float), rtol=1e-3)


def test_an_input_is_zero_until_it_varies():
    random, valid = np.random.default_rng(0), np.ones(5000, bool)
    data = np.float32(
        [9.81, 12345.678, 0, 5, 0] + [0, 0, 0, 1e-3, 1e-3] * random.normal(size=(5000, 5))
    )
    moments = normalization.init_moments((5,))
    for part in (data[:1], data, data[:700]):
        moments = normalization.update_inputs(moments, part, valid[: len(part)], Shards())
    seen = normalization.standardize(moments, moments.mean + 1e-3)
    np.testing.assert_allclose(seen, [0, 0, 0, 1, 1], atol=0.04)
    moments = normalization.update_inputs(moments, data + 2, valid, Shards())
    np.testing.assert_allclose(moments.variance, 1, atol=0.01)


def test_equal_values_have_no_spread_whatever_their_sum_rounds_to():
    values = jnp.float32([0.1, 9.81, 12345.678]) * jnp.ones((30_001, 1))
    _, mean, variance = Shards().moments(values, jnp.ones(30_001, bool))
    assert (mean.tolist(), variance.tolist()) == (values[0].tolist(), [0, 0, 0])


def test_rows_keep_every_bit_and_images_their_dtype():
    items = {
        "image": np.arange(200, dtype=np.uint8).reshape(2, 10, 10),
        "float": np.float32([[np.nan, 1e-45], [-0.0, 3]]),
        "int": np.int32([-1, 2**31 - 1]),
        "flag": np.array([True, False]),
        "empty": np.zeros((2, 0), np.float32),
    }
    row_format = RowFormat.of(items, 1)
    tables = row_format.pack(jax.tree.map(jnp.asarray, items))
    assert sorted(str(table.dtype) for table in tables.values()) == ["uint32", "uint8"]
    for name, value in row_format.take(tables, jnp.array([1, 0])).items():
        assert np.asarray(value).tobytes() == items[name][::-1].tobytes()
