"""How time and memory grow with the length of a run, the population and the envs.

python bench/scaling.py [length|size|overhead|logging]
"""

import argparse
import collections
import json
import time

import common

USUAL = {"stop.env_steps": None, "stop.iterations": 50, "evaluate.episodes": 0}


def measure(overrides):
    from jaxrl.config.sweeps import members
    from jaxrl.plan.batches import Builder

    run, summary = common.train("ppo_cartpole", USUAL | overrides)
    peak = common.peak_memory()
    (batch,) = Builder().batches(members(run.config))
    program, hparams = batch.program, batch.program.population.place(batch.group.hparams())
    device = program.trace_chunk(hparams).lower().compile().memory_analysis()
    return {
        **summary,
        "host": peak,
        "device": device.argument_size_in_bytes + device.temp_size_in_bytes,
    }


def compare(cases):
    rows = []
    for name, overrides in cases.items():
        found = common.in_new_process(__file__, json.dumps(overrides))
        rows.append(
            [
                name,
                f"{found['compile_seconds']:.1f}",
                f"{found['train_seconds']:.2f}",
                f"{found['device']:,}",
                f"{found['host'] / 1e6:.0f}",
            ]
        )
    common.print_table(["run", "compile s", "train s", "device bytes", "peak MB"], rows)


def timed(spent, owner, name, clock=time.perf_counter):
    """Make `owner.name` add the time of each call to `spent[name]`."""
    import jax

    function = getattr(owner, name)

    def call(*args, **options):
        began = clock()
        result = jax.block_until_ready(function(*args, **options))
        spent[name] += clock() - began
        return result

    setattr(owner, name, call)


def from_the_start_of_training(spent):
    """Forget the time of the call that only waits for the compiler."""
    from jaxrl.run.driver import Driver

    start = Driver.start
    Driver.start = lambda *args: (start(*args), spent.clear())


def overhead():
    """The share of a run that is spent outside the compiled call, closing save included."""
    from jaxrl.engine.jax_program import JaxProgram
    from jaxrl.run import driver

    spent = collections.Counter()
    for owner, name in (
        (JaxProgram, "run_chunk"),
        (driver.Driver, "train"),
        (driver.Driver, "finish"),
    ):
        timed(spent, owner, name)
    from_the_start_of_training(spent)
    common.train("ppo_cartpole", {"num_seeds": 96, "evaluate.episodes": 0})
    whole, training_only = spent["train"] + spent["finish"], spent["run_chunk"]
    print(
        f"{whole:.1f} s, of which {whole - training_only:.2f} s ({1 - training_only / whole:.1%}) "
        "logging and saving"
    )


def logging():
    """What 100 log points of 2,048 members cost, beside Python's own formatting of their rows."""
    from jaxrl.engine.jax_program import JaxProgram
    from jaxrl.run import driver
    from jaxrl.storage.table import MetricsTable

    spent, blocks, append = collections.Counter(), [], MetricsTable.append

    def keep(table, rows):
        blocks.append(rows)
        append(table, rows)

    MetricsTable.append = keep
    timed(spent, driver.Driver, "train")
    timed(spent, JaxProgram, "run_chunk")
    timed(spent, MetricsTable, "append", time.thread_time)
    timed(spent, driver.Driver, "_rows", time.thread_time)
    from_the_start_of_training(spent)
    small = {"network.hidden": [4], "collect.steps_per_env": 2, "agent.epochs": 1}
    common.train("ppo_cartpole", USUAL | small | {"stop.iterations": 100, "num_seeds": 2048})
    began = time.thread_time()
    for rows in blocks:
        template = ",".join("%d" if x.dtype.kind == "i" else "%.7g" for x in rows.values()) + "\n"
        cells = zip(*(x.tolist() for x in rows.values()), strict=True)
        "".join(template % row for row in cells).replace("nan", "").encode()
    python = time.thread_time() - began
    between = spent["train"] - spent["run_chunk"]
    print(
        f"{len(blocks)} log points of {len(blocks[0]['member']):,} members: "
        f"{between:.3f} s between calls to the device, and "
        f"{spent['append'] + spent['_rows']:.2f} s on the writing thread. "
        f"Python formats the same rows in {python:.2f} s."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="?", choices=["length", "size", "overhead", "logging"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(measure(json.loads(args.worker))))
    print(f"{common.hardware()}; {common.versions('jax')}")
    if args.what in (None, "length"):
        compare(
            {
                f"{n:,} iterations": {"stop.iterations": n, "runtime.compile_cache": False}
                for n in (10, 1000, 10_000)
            }
        )
    if args.what in (None, "size"):
        sizes = [(32, 4), (320, 4), (32, 40)]
        compare(
            {
                f"{p} members x {n} envs": {
                    "num_seeds": p,
                    "collect.num_envs": n,
                    "stop.iterations": 20,
                }
                for p, n in sizes
            }
        )
    if args.what in (None, "overhead"):
        overhead()
    if args.what in (None, "logging"):
        logging()


if __name__ == "__main__":
    main()
