"""The presets beside published scores, on seeds that were not used to choose their settings.

python bench/scores.py [PRESET ...] [--seeds N]

Each preset gets 8 seeds. On a CPU, those that take minutes for a seed get 3.
"""

import argparse
import statistics

import common
from scipy import stats

from jaxrl.display import rounded
from jaxrl.results.report.statistics import summarize

FIRST_SEED = 1000
CONTROL = " without a core"
# preset: the mark for the interquartile mean of the greedy return, and what others published.
ROWS = {
    "ppo_cartpole": (495, "Zoo 500; CleanRL 490"),
    "dqn_cartpole": (495, "Zoo 500; CleanRL 489"),
    "pqn_cartpole": (495, "CleanRL 495"),
    "ppo_acrobot": (-80, "Zoo -73.5; CleanRL -86"),
    "dqn_acrobot": (-80, "Zoo -76.6; CleanRL -92"),
    "ppo_mountaincar": (-110, "Zoo -110"),
    "dqn_mountaincar": (-110, "Zoo -101"),
    "ppo_pendulum": (-170, "Zoo -172; gymnax-blines -201"),
    "ppo_mountaincar_continuous": (88, "Zoo 88"),
    "sac_pendulum": (-160, "Zoo -157"),
    "td3_pendulum": (-160, "Zoo -152"),
    "td3_mountaincar_continuous": (93, "Zoo 93.5"),
    "dqn_cartpole_categorical": (495, "CleanRL 491"),
    "dqn_cartpole_quantile": (495, "Zoo 500"),
    "dqn_acrobot_categorical": (-75, "CleanRL -87"),
    "dqn_acrobot_quantile": (-75, "Zoo -69"),
    "ppo_cartpole_memory": (475, "Zoo 500"),
    "ppo_memorychain": (0.95, "best possible 1"),
    "dqn_memorychain": (0.95, "best possible 1"),
    "pqn_memorychain": (0.95, "best possible 1"),
}
MINATAR = {
    "ppo_breakout": (45, "PureJaxRL about 40; gymnax-blines 23 to 43"),
    "pqn_breakout": (45, "PPO about 40"),
    "dqn_breakout": (15, "PPO about 40"),
    "pqn_asterix": (65, "PQN about 71; gymnax-blines PPO 15"),
    "ppo_spaceinvaders": (168, "PureJaxRL about 168; gymnax-blines 132"),
    "pqn_freeway": (60, "gymnax-blines PPO 59"),
}
# These need MuJoCo or ale-py, and run only when they are named. The last three and Pong need a GPU.
BY_NAME = {
    "sac_halfcheetah": (9600, "Zoo 9,535; CleanRL 9,635"),
    "sac_halfcheetah_fast": (8100, "SAC 6,156; CrossQ 8,112; FlashSAC 9,815"),
    "ppo_pong": (20, "CleanRL 20.8"),
    "ppo_playground_cartpole": (990, "Brax 999"),
    "sac_playground_cartpole": (990, "Brax 994"),
    "ppo_playground_cheetah": (800, "Brax 747"),
    "sac_playground_cheetah": (900, "Brax 905"),
    "sac_playground_humanoid": (660, "Brax 184; REPPO 660"),
}
ROWS |= MINATAR | BY_NAME
SLOW = (*MINATAR, "sac_halfcheetah", "sac_halfcheetah_fast", "ppo_pong")
CONTROLLED = ("ppo_cartpole_memory", "ppo_memorychain", "dqn_memorychain")


def on_a_cpu():
    import jax

    from jaxrl.config.sections import RuntimeConfig
    from jaxrl.plan import runtime

    runtime.start(RuntimeConfig())  # before JAX fixes its devices
    return jax.default_backend() == "cpu"


def row(preset, seeds, control):
    seeds = seeds or (3 if preset in SLOW and on_a_cpu() else 8)
    changes = {"seed": FIRST_SEED, "num_seeds": seeds} | (
        {"network.core": "none"} if control else {}
    )
    run, summary = common.train(preset, changes)
    returns, (mark, published) = [member["eval_return"] for member in run.summary], ROWS[preset]
    short = mark - stats.trim_mean(returns, 0.25)
    verdict = (
        ["", "control"]
        if control
        else [published, f"{mark}" + f": missed by {short:.3g}" * bool(short > 0)]
    )
    steps, seconds = f"{run.summary[0]['env_steps']:,}", f"{summary['train_seconds']:.0f}"
    return [
        f"`{preset}`" + CONTROL * control,
        summarize(returns),
        rounded(statistics.median(returns)),
        *verdict,
        f"{seeds} x {steps}",
        seconds,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int)
    args = parser.parse_args()
    if unknown := set(args.presets) - set(ROWS):
        parser.error(f"no row for {min(unknown)}")
    print(f"{common.hardware()}; {common.versions('jax', 'gymnax')}")
    cases = [
        (name, control)
        for name in args.presets or [name for name in ROWS if name not in BY_NAME]
        for control in (False, True)[: 1 + (name in CONTROLLED)]
    ]
    header = [
        "preset",
        "return [95% interval]",
        "median",
        "published",
        "mark",
        "seeds x env steps",
        "seconds",
    ]
    common.print_table(header, (row(name, args.seeds, control) for name, control in cases))
