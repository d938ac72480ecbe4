"""Functions that together use every primitive with a NumPy rule, and their two arguments."""

import jax.numpy as jnp
import numpy as np
from jax import lax

RANDOM = np.random.default_rng(0)
REAL = np.float32(RANDOM.normal(size=(2, 2, 3, 4)))
WHOLE = np.int32(RANDOM.choice([-7, -3, -2, -1, 1, 2, 3, 8], (2, 2, 3, 4)))


def of_reals(a, b):
    positive = jnp.abs(a) + 1
    return [
        [f(a) for f in (jnp.exp, jnp.expm1, jnp.tanh, jnp.sign, jnp.square, lax.logistic, lax.neg)],
        [f(positive) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt)],
        [f(a, b) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)],
        [f(a, 1) for f in (jnp.argmax, jnp.max, jnp.min, jnp.sum, jnp.cumsum)],
        lax.cumsum(a, 2, reverse=True),
        (3 * a).astype(jnp.int32),
        lax.stop_gradient(jnp.array(a)) ** 3,
        lax.bitcast_convert_type(a.T, jnp.uint32),
        jnp.where(a > b, a, 0.5),
    ]


def of_whole_numbers(a, b):
    return [
        [f(a, b) for f in (lax.div, lax.rem, jnp.floor_divide, jnp.remainder)],
        [f(a, b) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)],
        [a & b, a | b, ~a, ~(a > 0), (a > 0).all(1), (a > 0).any((0, 2)), a.sum()],
        lax.select_n(a % 3, a, b, a * b),
        a.astype(bool),
    ]


def of_shapes(a, b):
    return [
        jnp.concatenate([a, b], 1),
        lax.stack([a, b], 2),
        lax.split(a, (1, 3), 2),
        lax.unstack(a, 1),
        lax.slice(a, (0, 1, 0), (2, 3, 4), (1, 1, 2)),
        a[1, 2, 3] + 1,
        a.T.reshape(-1) + 1,
        lax.reshape(a, (6, 4), (2, 0, 1)),
        lax.broadcast_in_dim(a[0], (3, 5, 4), (0, 2)).reshape(15, 4),
        lax.broadcasted_iota(jnp.int32, (2, 3), 0),
        a[:, :0] + 1,
    ]


def of_products(a, b):
    forms = ("ij,kj->ik", "ji,jk->ik", "ij,ij->", "ij,ij->j")
    return [
        [jnp.einsum(form, a[0], b[1]) for form in forms],
        [jnp.einsum(form, a, b) for form in ("pij,pkj->pik", "ipj,kpj->pik", "ijk,ljk->il")],
    ]


def of_rows(a, b):
    starts = (b[0, 0, 0], b[0, 0, 0] * 100, b[0, 0, 0] * -100, b[0, 0, 0] % 3)
    return [lax.dynamic_index_in_dim(x, i, 1) for i in starts for x in (a, a[:, :1], a.T)]


CASES = [
    (of_reals, REAL),
    (of_whole_numbers, WHOLE),
    (of_shapes, REAL),
    (of_products, REAL),
    (of_rows, WHOLE),
]
