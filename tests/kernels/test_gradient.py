import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels import Unsupported, mlp_gradient
from tests.kernels.reference import (
    assert_lowers,
    error,
    exactly,
    network,
    normal,
    random_tower,
    stack,
)

TOLERANCE = 4e-3  # a few roundings to 11 bits
# Rounding flips the few ReLUs that are nearly at zero, and each flip changes a whole term.
RELU_TOLERANCE = 5e-2


def clipped_loss(outputs, sample, settings):
    if "log_std" in outputs:
        z = (sample["move"] - outputs["policy"]) * jnp.exp(-outputs["log_std"])
        log_prob, entropy = -(0.5 * z**2 + outputs["log_std"]).mean(), outputs["log_std"].sum()
    else:
        log_p = jax.nn.log_softmax(jnp.where(sample["legal"], outputs["policy"], -1e9))
        log_prob, entropy = log_p[sample["action"]], -(jnp.exp(log_p) * log_p).sum()
    # Ratios stay clear of the clip's corners, where rounding would choose the other side.
    ratio = jnp.exp(log_prob - jax.lax.stop_gradient(log_prob) + sample["drift"])
    clipped = jnp.clip(ratio, 1 - settings["clip"], 1 + settings["clip"])
    policy = -jnp.minimum(ratio * sample["advantage"], clipped * sample["advantage"])
    value = (outputs["value"][0] - sample["target"]) ** 2
    aux = {"value": value, "entropy": entropy, "clipped": ratio != clipped}
    return policy + 0.5 * value - 0.01 * entropy, aux


def q_loss(outputs, sample, settings):
    q = outputs["q"]
    q = outputs["value"] + q - q.mean() if "value" in outputs else q
    chosen = (q * jax.nn.one_hot(sample["action"], q.size)).sum()
    # NaN on the zeros that fill a tile beyond the batch.
    one = sample["advantage"] / sample["advantage"]
    return one * (chosen - sample["target"]) ** 2, {"q": chosen}


def problem(seed, batch, features, widths, heads, norm=False, gaussian=False, dtype=np.float32):
    rng = np.random.default_rng(seed)
    actions = max(k for tower in heads for k in tower.values())
    action, valid = rng.integers(actions, size=batch, dtype=np.int32), rng.random(batch) < 0.8
    valid[0] = True
    x = normal(rng, batch, features)
    return {
        "towers": tuple(random_tower(rng, features, widths, own, norm) for own in heads),
        "free": {"log_std": normal(rng, actions, scale=0.2)} if gaussian else {},
        "x": x if dtype == np.float32 else (x > 1).astype(dtype),
        "samples": {
            "action": action,
            "legal": (rng.random((batch, actions)) < 0.7) | np.eye(actions, dtype=bool)[action],
            "move": normal(rng, batch, actions),
            "drift": rng.choice(np.float32([-0.5, -0.05, 0.05, 0.5]), batch),
            "advantage": normal(rng, batch),
            "target": normal(rng, batch) + 2,
        },
        "settings": {"clip": np.float32(rng.uniform(0.1, 0.3))},
        "weight": (valid / valid.sum()).astype(np.float32),
    }


def by_kernel(activation, loss, p):
    return mlp_gradient(activation=activation, loss=loss, **p)


def by_autodiff(activation, loss, p):
    def total(parameters):
        def one(x, sample):
            return loss(network(*parameters, activation, x), sample, p["settings"])

        losses, aux = jax.vmap(one)(p["x"], p["samples"])
        return (p["weight"] * losses).sum(), aux

    return jax.grad(total, has_aux=True)((p["towers"], p["free"]))


@functools.cache
def both(activation, loss):
    return tuple(jax.jit(functools.partial(f, activation, loss)) for f in (by_kernel, by_autodiff))


def discrepancy(activation, loss, p):
    kernel, reference = both(activation, loss)
    return error(kernel(p), exactly(reference, p))


SEPARATE, SHARED = ({"policy": 3}, {"value": 1}), ({"policy": 3, "value": 1},)
CASES = {
    "separate": ("tanh", clipped_loss, (128, 4, (64, 64), SEPARATE)),
    "gaussian, many blocks": ("tanh", clipped_loss, (601, 17, (24,), SHARED, False, True)),
    "uneven widths": ("relu", q_loss, (100, 6, (120, 84), ({"q": 18},))),
    "deepest, layer norm": ("tanh", q_loss, (70, 33, (128, 100, 128), ({"q": 2},), True)),
    "coupled towers": ("relu", q_loss, (1, 3, (5,), ({"q": 4}, {"value": 1}), True)),
    "boolean pixels": ("relu", clipped_loss, (150, 1000, (32, 20), SHARED, False, False, bool)),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_autodiff(case):
    activation, loss, shape = CASES[case]
    p = problem(0, *shape)
    assert discrepancy(activation, loss, p) < (
        RELU_TOLERANCE if activation == "relu" else TOLERANCE
    )


@pytest.mark.parametrize("case", ["separate", "boolean pixels"])
def test_lowers(case):
    activation, loss, shape = CASES[case]
    assert_lowers(both(activation, loss)[0], problem(0, *shape))


def test_random_shape_under_vmap():
    rng = np.random.default_rng(1)
    widths = tuple(rng.integers(8, 70, rng.integers(1, 3)))
    shape = rng.integers(2, 400), rng.integers(1, 100), widths, ({"q": 3, "value": 1},), True
    members = stack([problem(member, *shape) for member in range(3)])
    kernel, reference = map(jax.vmap, both("tanh", q_loss))
    assert error(jax.jit(kernel)(members), exactly(reference, members)) < TOLERANCE


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(
    ("observations", "returns", "weight", "parameters"),
    [
        (1e6, 1e5, 1, 1),
        (1, 1e5, 1, 1),
        (1, 1, 1e-20, 1),
        (1e-7, 1, 1, 1e7),
        (1e7, 1, 1, 1e-7),
        (np.float32([1e6, 1, 1e-2, 1]), 1, 1, np.float32([[1e-6], [1], [1], [1]])),
    ],
)
def test_keeps_the_range_of_float32(activation, observations, returns, weight, parameters):
    p = problem(1, 96, 4, (16, 16), ({"q": 2},))
    p["x"] *= observations
    p["samples"]["target"] *= returns
    p["weight"] *= weight
    p["towers"][0].hidden[0].kernel[:] *= parameters
    assert discrepancy(activation, q_loss, p) < TOLERANCE


def test_nearly_saturated_tanh_keeps_its_slope():
    p = problem(1, 96, 4, (16, 16), ({"q": 2},))
    p["towers"][0].hidden[1].bias[:] = 5.5
    assert discrepancy("tanh", q_loss, p) < TOLERANCE


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nan_reaches_the_gradient(activation):
    p = problem(1, 96, 4, (16, 16), ({"q": 2},))
    p["x"][0, 0] = np.nan
    ((tower,), _), _ = both(activation, q_loss)[0](p)
    assert np.isnan(tower.heads["q"].kernel).any()


def test_inside_sharded_loops():
    def train(gradient, p):
        def descend(towers, _):
            (step, _), _ = gradient("tanh", q_loss, p | {"towers": towers})
            return jax.tree.map(lambda w, g: w - 0.1 * g, towers, step), None

        def epoch(carry):
            return carry[0] + 1, jax.lax.scan(descend, carry[1], length=2)[0]

        epochs = 1 + p["samples"]["action"][0]
        return jax.lax.while_loop(lambda carry: carry[0] < epochs, epoch, (0, p["towers"]))[1]

    members = stack([problem(seed, 20, 3, (8,), ({"q": 2},)) for seed in range(4)])
    mesh, split = jax.sharding.Mesh(jax.devices()[:2], ("members",)), jax.P("members")
    kernel, reference = (jax.vmap(functools.partial(train, f)) for f in (by_kernel, by_autodiff))
    sharded = jax.shard_map(kernel, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    assert error(jax.jit(sharded)(members), exactly(reference, members)) < TOLERANCE
    assert_lowers(sharded, members)


def sorting_loss(outputs, sample, settings):
    return outputs["q"][0] * jnp.sort(sample["move"])[0], {}


@pytest.mark.parametrize(
    ("activation", "loss", "widths", "actions", "reason"),
    [
        ("gelu", q_loss, (8,), 2, "not gelu"),
        ("tanh", q_loss, (129,), 2, "up to 128 units, not 129"),
        ("tanh", q_loss, (8,) * 4, 2, "1 to 3 hidden layers, not 4"),
        ("tanh", q_loss, (8,), 65, "up to 64 outputs, not 65"),
        ("tanh", sorting_loss, (8,), 2, "the loss cannot run in a kernel: .*'sort'"),
    ],
)
def test_declines_while_tracing(activation, loss, widths, actions, reason):
    p = problem(0, 8, 3, widths, ({"q": actions},))
    with pytest.raises(Unsupported, match=reason):
        jax.eval_shape(functools.partial(by_kernel, activation, loss), p)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("x", (8, 2), "takes 3 features, and was given 2"), ("weight", (7,), r"leading axes \(8,\)")],
)
def test_rejects_arrays_of_the_wrong_size(name, shape, message):
    p = problem(0, 8, 3, (8,), ({"q": 2},)) | {name: np.ones(shape, np.float32)}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(by_kernel, "tanh", q_loss), p)
