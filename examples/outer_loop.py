"""Tune PPO's learning rate with an outer loop of your own: the cross-entropy method, under `vmap`.

Each round trains a population of learning rates, on a few seeds each, in one call. The next round
is drawn around the best of them. Training is compiled once, since the rate is a traced setting.
"""

import jax
import jax.numpy as jnp

import jaxrl


def tune(program, key, start=1e-4, rounds=4, population=8, seeds=2):
    """Return the learning rate that the search ends on."""

    def score(log_rate, key):
        _, metrics = program.train(key, {"agent.learning_rate": jnp.exp(log_rate)})
        # The mean over the whole run favours fast learning. It is NaN where no episode ended.
        return jnp.nanmean(metrics["train_return"])

    over_seeds = jax.vmap(score, (None, 0))
    scores_of = jax.jit(jax.vmap(over_seeds, (0, None)))  # [population, seeds]

    mean, spread = jnp.log(start), 1.5
    for number, round_key in enumerate(jax.random.split(key, rounds)):
        draw_key, train_key = jax.random.split(round_key)
        log_rates = mean + spread * jax.random.normal(draw_key, (population,))
        scores = scores_of(log_rates, jax.random.split(train_key, seeds)).mean(1)
        best = log_rates[jnp.argsort(-scores)[: max(2, population // 4)]]
        mean, spread = best.mean(), (spread + best.std()) / 2
        print(f"round {number}: mean return {scores.mean():.1f}, next rate {jnp.exp(mean):.1e}")
    return float(jnp.exp(mean))


if __name__ == "__main__":
    tune(jaxrl.make("ppo_cartpole", {"stop.env_steps": 20_000}), jax.random.key(0))
