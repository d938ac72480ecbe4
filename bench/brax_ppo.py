"""PPO beside `brax.training`'s, with equal settings and steps, in the same run.

    python bench/brax_ppo.py PRESET [KEY=VALUE ...] [--seeds 3] [--unroll N]

It needs the playground extra. Brax's arguments are worked out from the config. The sides take
turns, and each run is a new process with no compile cache. Time counts from the end of the first
iteration to the end of the last, which leaves out compilation and evaluation. CPU time is for a
machine that is shared.
"""

import argparse
import functools
import json
import statistics
import time

import common

from jaxrl.config.loading import load_config

FIRST_SEED = 1000
UNROLLS = {"ppo_brax_pendulum": 5, "ppo_brax_halfcheetah": 20}  # from Brax's training notebook


def run_jaxrl(config, tick):
    watching = {"log.every_iterations": 1, "callbacks": [lambda _: tick()]}
    run, _ = common.train(config, watching | {"runtime.compile_cache": False})
    return run.summary[0]["eval_return"]


def brax_env(config):
    """Return the env, and the arguments that Brax needs to wrap it."""
    suite, _, name = config.env.id.partition(":")
    if suite == "brax":
        from brax import envs

        return envs.get_environment(name, **config.env.kwargs), {}
    from mujoco_playground import registry, wrapper

    env = registry.load(name, config_overrides={"impl": "jax", **config.env.kwargs})
    return env, {"wrap_env_fn": wrapper.wrap_for_brax_training}


def run_brax(config, tick, unroll):
    import jax
    from brax.training.agents.ppo import networks, train
    from flax import linen

    # Brax 0.14 calls this, and JAX 0.10 has removed it. The benchmark uses one device.
    jax.device_put_replicated = lambda tree, _: jax.pmap(lambda _: tree)(jax.numpy.zeros(1))
    agent, network, (env, wrapping) = config.agent, config.network, brax_env(config)
    if not (agent.squash and agent.state_dependent_std and isinstance(agent.learning_rate, float)):
        raise SystemExit("Brax needs squash, state_dependent_std and a constant learning_rate.")
    unrolls, left = divmod(config.steps_per_iteration, unroll * agent.num_minibatches)
    iterations, more = divmod(config.stop.env_steps, config.steps_per_iteration)
    if left or more:
        raise SystemExit("Brax needs whole iterations, and whole unrolls in each minibatch.")
    shared = {
        "environment": env,
        "episode_length": config.env.max_episode_steps or 1000,
        "normalize_observations": agent.normalize_observations,
        "network_factory": functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=network.hidden,
            value_hidden_layer_sizes=network.critic_hidden or network.hidden,
            activation=getattr(linen, network.activation),
        ),
        "seed": config.seed,
        "max_devices_per_host": 1,
        **wrapping,
    }
    make_policy, params, _ = train.train(
        **shared,
        num_timesteps=config.stop.env_steps,
        num_envs=config.collect.num_envs,
        unroll_length=unroll,
        batch_size=unrolls,
        num_minibatches=agent.num_minibatches,
        num_updates_per_batch=int(agent.epochs),
        learning_rate=agent.learning_rate,
        discounting=agent.gamma,
        gae_lambda=agent.gae_lambda,
        entropy_cost=agent.entropy_coef,
        reward_scaling=agent.reward_scale,
        clipping_epsilon=agent.clip_range,
        clipping_epsilon_value=agent.clip_range if agent.clip_value else None,
        vf_loss_coefficient=agent.value_coef,
        max_grad_norm=agent.max_grad_norm,
        num_evals=iterations + 1,
        run_evals=False,
        progress_fn=lambda *_: tick(),
    )
    from brax import envs
    from brax.training import acting

    limit, wrap = shared["episode_length"], wrapping.get("wrap_env_fn", envs.training.wrap)
    evaluator = acting.Evaluator(
        wrap(env, episode_length=limit),
        functools.partial(make_policy, deterministic=True),
        num_eval_envs=config.evaluate.episodes,
        episode_length=limit,
        action_repeat=1,
        key=jax.random.PRNGKey(config.seed),
    )
    return float(evaluator.run_evaluation(params, {})["eval/episode_reward"])


def measure(side, config, unroll):
    ticks = []

    def tick():
        ticks.append((time.perf_counter(), time.process_time()))

    score = run_brax(config, tick, unroll) if side == "brax" else run_jaxrl(config, tick)
    steps = config.stop.env_steps - config.steps_per_iteration
    assert (len(ticks) - 1) * config.steps_per_iteration == steps, "one tick for each iteration"
    wall, cpu = (steps / (last - first) for first, last in zip(ticks[0], ticks[-1], strict=True))
    return {"wall": wall, "cpu": cpu, "memory": common.peak_memory() / 1e6, "return": score}


def rows(args):
    pairs = []
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        words = args.preset, *args.overrides, f"seed={seed}", "--unroll", args.unroll
        pairs.append([common.in_new_process(__file__, side, *words) for side in ("jaxrl", "brax")])
        yield row(seed, *pairs[-1])
    sides = zip(*pairs, strict=True)
    yield row(
        "mean", *({k: statistics.mean(r[k] for r in runs) for k in runs[0]} for runs in sides)
    )


def row(label, ours, theirs):
    def both(key):
        return f"{ours[key]:,.0f} / {theirs[key]:,.0f}"

    speeds = (x for k in ("wall", "cpu") for x in (both(k), f"{ours[k] / theirs[k]:.2f}"))
    return [label, *speeds, both("memory"), both("return")]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("preset", metavar="PRESET", help=f"{', '.join(UNROLLS)}, or a config file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--unroll", type=int, help="Brax's unroll_length")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    config = load_config(args.preset, args.overrides)
    args.unroll = args.unroll or UNROLLS.get(args.preset, config.collect.steps_per_env)
    if args.worker:
        print(json.dumps(measure(args.worker, config, args.unroll)))
        return
    print(f"{common.hardware()}; {common.versions('jax', 'brax', 'mujoco-mjx')}")
    print(f"{config.stop.env_steps:,} env steps. Pairs are jaxrl / Brax.\n")
    header = ["seed", "steps/s", "ratio", "steps per CPU second", "ratio", "peak MB", "return"]
    common.print_table(header, rows(args))


if __name__ == "__main__":
    main()
