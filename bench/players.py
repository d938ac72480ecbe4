"""Envs with several players: the presets' scores, and the speed on MPE beside the env alone.

python bench/players.py scores [PRESET ...] [--seeds N]
python bench/players.py speed
"""

import argparse
import time

import common
import games
import numpy as np
from scores import FIRST_SEED, on_a_cpu

import jaxrl
from jaxrl.results.report.statistics import summarize


def policies(run, member):
    return [run.policy(member, player=f"player_{side}") for side in (0, 1)]


def eval_return(run, member):
    return run.summary[member]["eval_return"]


def wins(run, member):
    return run.summary[member]["eval_info_won_final"]


def worst_case(run, member):
    return min(games.worst_tic_tac_toe(policies(run, member)))


def exploitability(run, member):
    return games.kuhn_exploitability(games.kuhn_strategy(policies(run, member)))


# preset: each figure, with its name, its mark, and whether more is better.
ROWS = {
    "ppo_mpe_spread": [(eval_return, "return", -18, True)],
    "ppo_overcooked": [(eval_return, "return", 220, True)],
    "pqn_overcooked": [(eval_return, "return", 220, True)],
    "ppo_smax": [(wins, "share of battles won", 0.9, True)],
    "ppo_tic_tac_toe": [
        (eval_return, "return against a random player", 0.93, True),
        (worst_case, "return against a best response", 0, True),
    ],
    "ppo_kuhn_poker": [(exploitability, "exploitability", 0.05, False)],
}


def scores(presets, seeds):
    for preset in presets:
        count = seeds or (3 if on_a_cpu() else 8)
        run = jaxrl.train(preset, {"seed": FIRST_SEED, "num_seeds": count}, progress=False)
        for figure, name, mark, more in ROWS[preset]:
            values = np.array([figure(run, member) for member in range(count)])
            met = np.sum(values >= mark if more else values <= mark)
            steps = f"{count} x {run.summary[0]['env_steps']:,}"
            seconds = f"{run.summary[0]['seconds']:.0f}"
            yield [
                f"`{preset}`",
                name,
                summarize(values),
                mark,
                f"{met} of {count}",
                steps,
                seconds,
            ]


def speed():
    """CPU seconds for one iteration's steps. The fastest of some turns counts."""
    import jax
    import jaxmarl

    from jaxrl.plan import runtime

    runtime.set_cpu_flags()
    program, env = jaxrl.make("ppo_mpe_spread"), jaxmarl.make("MPE_simple_spread_v3")
    envs, steps = program.config.collect.num_envs, program.config.collect.steps_per_env
    key = jax.random.key(0)

    def at_random(state, key):
        actions = dict(zip(env.agents, jax.random.randint(key, (3, envs), 0, 5), strict=True))
        obs, state, *rest = jax.vmap(env.step)(jax.random.split(key, envs), state, actions)
        return state, (obs, rest)

    alone = jax.jit(lambda state: jax.lax.scan(at_random, state, jax.random.split(key, steps)))
    idle = jaxrl.make("ppo_mpe_spread", {"agent.epochs": 1})
    cases = {
        "JaxMARL's `step` with random actions": (
            alone,
            jax.vmap(env.reset)(jax.random.split(key, envs))[1],
        ),
        "`ppo_mpe_spread` with 1 epoch": (idle.step, idle.init(key)),
        "`ppo_mpe_spread`, which has 2": (program.step, program.init(key)),
    }
    best = dict.fromkeys(cases, np.inf)
    for _ in range(30):
        for name, (function, state) in cases.items():
            began = time.process_time()
            jax.block_until_ready(function(state))
            best[name] = min(best[name], time.process_time() - began)
    for name, seconds in best.items():
        yield [name, f"{envs * steps / seconds:,.0f}", f"{min(best.values()) / seconds:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=("scores", "speed"))
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int)
    args = parser.parse_args()
    if unknown := set(args.presets) - set(ROWS):
        parser.error(f"no row for {min(unknown)}")
    print(f"{common.hardware()}; {common.versions('jax', 'jaxmarl', 'pgx')}")
    if args.part == "speed":
        common.print_table(["work", "env steps per CPU second", "share"], speed())
    else:
        header = ["preset", "figure", "result", "mark", "seeds that meet it", "seeds x env steps"]
        common.print_table([*header, "seconds"], scores(args.presets or ROWS, args.seeds))
