"""The recurrent time loops against autodiff of a scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

from jaxrl.accel.cuda.kernels import (
    TargetGPU,
    Unsupported,
    nvrtc,
    recurrent_backward,
    recurrent_forward,
)
from tests.accel.cuda.reference import error, exactly, launches, normal, stack

TOLERANCE = 2e-3
CROWDED = TargetGPU(members=256)


def gru(state, x, h):
    reset, update = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    return ((1 - update) * jnp.tanh(x[2] + reset * h[2]) + update * state[0],)


def lstm(state, x, h):
    write, forget, new, read = map(jnp.add, x, h)
    memory = sigmoid(forget) * state[1] + sigmoid(write) * jnp.tanh(new)
    return sigmoid(read) * jnp.tanh(memory), memory


def unbounded(state, x, h):
    """Linear in its state, and NaN on the zeros that pad a tile."""
    return (0.5 * h[0] + x[0] * (x[0] / x[0]),)


SIZES = {gru: (1, 3), lstm: (2, 4), unbounded: (1, 1)}


def problem(seed, cell, length, batch, width):
    rng, (states, gates) = np.random.default_rng(seed), SIZES[cell]
    return {
        "weights": normal(rng, gates, width, width, scale=width**-0.5),
        "from_input": tuple(normal(rng, gates, length, batch, width)),
        "keep": (rng.random((length, batch)) > 0.2).astype(np.float32),
        "start": tuple(normal(rng, states, batch, width)),
        "cotangent": tuple(normal(rng, states, length, batch, width)),
    }


def by_kernels(cell, p, gpu=CROWDED):
    weights, from_input, keep = p["weights"], p["from_input"], p["keep"]
    after = recurrent_forward(gpu, cell, weights, from_input, keep, p["start"])
    before = tuple(
        jnp.concatenate([first[None], rest[:-1]]) * keep[..., None]
        for first, rest in zip(p["start"], after, strict=True)
    )
    from_state = tuple(before[0] @ w for w in weights)
    return after, recurrent_backward(
        gpu, cell, weights, from_input, from_state, before, keep, p["cotangent"]
    )


def by_autodiff(cell, p):
    """The total cotangent of a state is the gradient with respect to a nudge added to it."""

    def step(state, inputs):
        from_input, keep, nudge = inputs
        state = tuple(s * keep[:, None] for s in state)
        state = cell(state, from_input, tuple(state[0] @ w for w in p["weights"]))
        return (tuple(map(jnp.add, state, nudge)),) * 2

    def run(nudges):
        return jax.lax.scan(step, p["start"], (p["from_input"], p["keep"], nudges))[1]

    after, pull_back = jax.vjp(run, jax.tree.map(jnp.zeros_like, p["cotangent"]))
    return after, pull_back(p["cotangent"])[0]


@pytest.mark.parametrize(("gpu", "most_registers"), [(TargetGPU(), 255), (CROWDED, 128)])
def test_the_widest_gru_matches_autodiff_and_stays_in_its_registers(gpu, most_registers):
    p = problem(0, gru, 40, 1, 128)
    traced = jax.jit(functools.partial(by_kernels, gru, gpu=gpu)).trace(p)
    expected = exactly(functools.partial(by_autodiff, gru), p)
    assert error(traced.lower().compile()(p), expected) < TOLERANCE
    for launch in () if nvrtc.obstacle() else launches(traced):
        registers, spilled_bytes = nvrtc.usage(launch.code)
        assert registers <= most_registers and spilled_bytes == 0


def test_lstm_of_a_random_shape_under_vmap():
    shape = np.random.default_rng(1).integers((5, 17, 20), (20, 40, 128))
    members = stack([problem(member, lstm, *shape) for member in range(2)])
    kernel, reference = (jax.vmap(functools.partial(f, lstm)) for f in (by_kernels, by_autodiff))
    assert error(jax.jit(kernel)(members), exactly(reference, members)) < TOLERANCE


def test_each_sequence_keeps_its_own_range():
    p = problem(0, unbounded, 6, 3, 10)
    scales = np.float32([1e9, 1, 1e-15])[:, None]
    for name in ("from_input", "start", "cotangent"):
        p[name] = (p[name][0] * scales,)
    kernel, reference = (functools.partial(f, unbounded) for f in (by_kernels, by_autodiff))
    results = jax.jit(kernel)(p), exactly(reference, p)
    assert error(*jax.tree.map(lambda x: x / scales, results)) < TOLERANCE


def test_declines_a_wide_cell():
    with pytest.raises(Unsupported, match="up to 128 units, not 129"):
        jax.eval_shape(functools.partial(by_kernels, gru), problem(0, gru, 2, 1, 129))


def test_declines_a_cell_with_its_own_parameters():
    def run(p, bias):
        return by_kernels(lambda *arguments: (gru(*arguments)[0] + bias,), p)

    with pytest.raises(Unsupported, match="elementwise in its arguments alone"):
        jax.eval_shape(run, problem(0, gru, 2, 1, 8), np.zeros(8, np.float32))
