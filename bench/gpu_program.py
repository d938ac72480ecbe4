"""Compile a run for an H100 on a machine with no GPU, and show what one iteration launches.

    pip install ".[offline-gpu]"      # Python 3.12 or later
    python bench/gpu_program.py CONFIG|WORKLOAD [KEY=VALUE ...] [--list] [--hlo FILE]

The program is the one that `jaxrl train` compiles, with the kernels that `auto` takes after their
check. Nothing is autotuned, so XLA may fuse matrix products otherwise on a real card.
"""

import argparse
import collections
import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import common
from workloads import WORKLOADS, workload

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
# Every other instruction of a scheduled program is a launch.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
BLOCK = re.compile(r"\bblock\)?/while$")
AGAIN = re.compile(r"\bagain\)?/while$")  # it has a turn only in the block in which a member stops
ROUND_TRIP = "host round trip"


class Event(NamedTuple):
    times: float
    name: str
    written: int
    origin: str


def compile_for_h100(config):
    """For each compile group: its kernels, its block's length, its jaxpr and its program."""
    import jax
    from jax.experimental import topologies

    from jaxrl.config.sweeps import members
    from jaxrl.engine.jax_program import JaxProgram
    from jaxrl.engine.population import BY_MEMBER, Population
    from jaxrl.envs.protocol import JaxEnv
    from jaxrl.plan import acceleration
    from jaxrl.plan.env_cache import EnvCache
    from jaxrl.plan.groups import make_groups
    from jaxrl.plan.setups import make_setup

    for group in make_groups(members(config), EnvCache()):
        if not isinstance(group.env, JaxEnv):
            raise SystemExit("Python envs step on the host, so their iteration is no one program.")
        shards = group.config.runtime.env_shards
        devices = topologies.get_topology_desc(
            platform="cuda", target_config=H100, topology=f"1x1x{shards}"
        ).devices
        population = Population.plan(len(group.members), devices, shards, together=True)
        described = mock.Mock(platform="gpu", compute_capability="9.0", core_count=132)
        described.device_kind = "NVIDIA H100"
        with mock.patch.object(jax, "default_backend", lambda: "gpu"):
            choice = acceleration.choose(group, described, population.each, check=False)
            setup = make_setup(
                group, "gpu", acceleration.stages(group, described, population.each, choice.fused)
            )
            place = population.shardings(BY_MEMBER)
            hparams = jax.tree.map(
                lambda x, place=place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
                group.hparams(),
            )
            traced = JaxProgram(lambda setup=setup: setup, population).trace_chunk(hparams)
            yield choice, setup.block_length, traced.jaxpr, traced.lower().compile()


def bytes_of(shapes):
    arrays = re.findall(r"\b(?:pred|[a-z]+?(\d+))\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for bits, sizes in arrays
    )


def events(computations, name, block, times=1):
    """A block's loop counts `block` times, any other loop of unknown length once, and of a
    conditional's branches the longest."""
    for found in filter(None, map(INSTRUCTION.match, computations[name])):
        own, shapes, operation, rest = found.groups()
        origin = "".join(re.findall(r'op_name="([^"]*)"', rest))
        if operation == "while":
            turns = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            known = int(turns[1]) if turns else block if BLOCK.search(origin) else 1
            rare = AGAIN.search(origin)
            for part in ("body",) if turns else ("condition",) if rare else ("condition", "body"):
                inner = re.search(rf"{part}=%([\w.-]+)", rest)[1]
                yield from events(computations, inner, block, times * known)
            if not turns:
                yield Event(times * known, ROUND_TRIP, 0, origin)
        elif operation in ("conditional", "call"):
            inner = [n for n in re.findall(r"%([\w.-]+)", rest) if n in computations]
            yield from max((list(events(computations, n, block, times)) for n in inner), key=len)
            if operation == "conditional":
                yield Event(times, ROUND_TRIP, 0, origin)
        elif operation not in FREE and not operation.endswith("-done"):
            kernel = re.search(r'\bname = "(\w+)_[0-9a-f]+"', rest)
            yield Event(times, kernel[1] if kernel else own, bytes_of(shapes), origin)


def one_block(text, block):
    """The events of one turn of the outer loop, which makes `block` iterations, with its test."""
    found = re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    computations = {name: body.splitlines() for name, body in found}
    (loop,) = re.findall(r'^.* while\(.*op_name="[^"]*\biterations\)?/while".*$', text, re.M)
    return list(events({**computations, "iteration": [loop]}, "iteration", block))


def show(choice, block, jaxpr, compiled, everything):
    from jaxrl.accel.cuda.kernels import launch, nvrtc

    for stage, path in choice.paths.items():
        print(f"{stage}: {path.language or 'XLA'}" + f" ({path.reason})" * (not path.language))
    memory = compiled.memory_analysis()
    found = [e._replace(times=e.times / block) for e in one_block(compiled.as_text(), block)]
    launches = [event for event in found if event.name != ROUND_TRIP]
    kinds = collections.Counter()
    for event in launches:
        kinds[re.sub(r"[._]\d+", "", event.name)] += event.times
    trips = sum(event.times for event in found) - kinds.total()
    written = sum(event.times * event.written for event in launches)
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(
        f"\nEach iteration{f', in blocks of {block}' * (block > 1)}: {kinds.total():,.6g} launches "
        f"({kinds['copy']:,.6g} of them copies), {written / 1e6:,.1f} MB written, host round "
        f"trips: {trips:.3g}. Device memory: {held / 1e6:,.1f} MB, of which temporaries take "
        f"{memory.temp_size_in_bytes / 1e6:,.1f}.\n"
    )
    largest = sorted(launches, key=lambda event: -event.times * event.written)[:10]
    common.print_table(
        ["launch", "times", "MB written", "origin"],
        (
            [name, f"{times:.4g}", f"{times * size / 1e6:.3f}", origin[-50:]]
            for times, name, size, origin in (found if everything else largest)
        ),
    )
    kernels = set(launch.launches(jaxpr))
    if kernels:
        print()
        common.print_table(
            [
                "CUDA kernel",
                "blocks a member",
                "threads",
                "shared kB",
                "registers",
                "bytes spilled",
            ],
            (
                [
                    k.name,
                    k.blocks,
                    k.threads,
                    f"{k.shared_bytes / 1024:.1f}",
                    *nvrtc.usage(k.code),
                ]
                for k in sorted(kernels, key=lambda kernel: kernel.name)
            ),
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", help=f"a file, a preset, or one of {', '.join(WORKLOADS)}")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--list", action="store_true", help="every launch, in order")
    parser.add_argument("--hlo", type=Path, help="write the optimised program here")
    args = parser.parse_intermixed_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jaxrl.config.loading import load_config

    source = workload(args.config, True) if args.config in WORKLOADS else args.config
    began = time.process_time()
    for choice, block, jaxpr, compiled in compile_for_h100(load_config(source, args.overrides)):
        seconds = time.process_time() - began
        if args.hlo:
            args.hlo.write_text(compiled.as_text())
        show(choice, block, jaxpr, compiled, args.list)
        print(f"\nImporting, tracing and compiling took {seconds:.0f} s of processor time.")
        began = time.process_time()


if __name__ == "__main__":
    main()
