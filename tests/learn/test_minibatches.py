import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.learn.epochs.minibatches import Split


def epoch(split, lengths, steps, seed=0):
    valid = np.arange(steps)[:, None] < np.array(lengths)
    return jax.device_get(jax.jit(split.epoch)(jax.random.key(seed), valid))


@settings(max_examples=40)
@given(
    st.data(),
    st.integers(1, 12),
    st.integers(1, 5),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_each_valid_step_is_used_once_in_windows_of_one_env(
    data, steps, length, number, by_size, shuffle
):
    lengths = data.draw(st.lists(st.integers(0, steps), min_size=1, max_size=4).filter(any))
    split = Split(length, number if by_size else None, None if by_size else number, shuffle)
    time, env, valid = (x.swapaxes(1, 2) for x in epoch(split, lengths, steps))
    used = list(zip(env[valid].tolist(), time[valid].tolist(), strict=True))
    assert (sorted(used) if shuffle else used) == [
        (n, t) for n, last in enumerate(lengths) for t in range(last)
    ]
    assert (time < np.array(lengths)[env]).all(), "padding must point at real steps"
    assert (env == env[..., :1]).all()
    assert ((time == time[..., :1] + np.arange(length)) | ~valid).all()
    sizes = [size for size in valid[..., 0].sum(1) if size]
    windows = sum(-(-last // length) for last in lengths)
    if by_size:
        assert sizes == [min(number, windows - start) for start in range(0, windows, number)]
    else:
        assert len(sizes) == min(number, windows) and max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("steps", [16, 2**13 + 1])
def test_the_order_is_a_fresh_permutation(steps):
    orders = [
        epoch(Split(1, None, 1, True), [steps], steps, seed).time.ravel().tolist()
        for seed in range(2)
    ]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == list(range(steps)) != orders[0]
