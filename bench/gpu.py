"""Everything that has to be seen on a GPU, in parts that are ordered by importance.

    python bench/gpu.py --out DIR [--rehearse] [--minutes 9] [PART ...]

Each part ends within its minutes, and they are sized for 16 cores and an H100. DIR gets:

    report.md       the tables, rewritten after every result
    results.jsonl   the same results, a line each
    failures.log    for each job that failed, its command and what it printed
    failures.zip    for each kernel that failed, its config, source and PTX

A failure stops nothing else, and makes the exit status 1. A missed target is only marked.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import common
from gpu_parts import PARTS, Setting
from gpu_runner import Job, Results, Runner


def write_report(results):
    with (results.folder / "report.md").open("w") as file, contextlib.redirect_stdout(file):
        print(f"# jaxrl on a GPU\n\n{machine(results).get('machine', '')}")
        for name, part in PARTS.items():
            if name in results.parts:
                print(f"\n## {name}\n\n{part.about}.\n")
                header, *lines = part.table(results.parts[name])
                common.print_table(header, lines)


def machine(results):
    return results.parts["device"].get("device", {}).get("device", {})


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = "\n".join(f"{name}: {part.about}" for name, part in PARTS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=parts)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at a tiny size")
    parser.add_argument("--minutes", type=float, default=9, help="for each part")
    parser.add_argument("--jobs", type=int, help="processes at once; lower it on a small GPU")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("runs", "gpu-bench"),
        help="for compiled programs, and for the scores' runs, which go on in the next call",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {min(unknown)}; choose from {', '.join(PARTS)}")
    return args


def main(args, scratch):
    setting = Setting(args.rehearse, scratch if args.rehearse else args.work.resolve(), scratch)
    os.environ["XDG_CACHE_HOME"] = str(setting.work / "cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(setting.work / "cache" / "jax"))
    if args.rehearse:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    results, began = Results(args.out), time.monotonic()
    Runner("device", results, 120, lambda: None).run([Job("device", "device", "device", {})], 1, 0)
    device = machine(results)
    if device.get("platform") != ("cpu" if args.rehearse else "gpu"):
        found = device.get("machine", f"see {args.out / 'failures.log'}")
        sys.exit(f"JAX finds no GPU ({found}). To try the parts on a CPU, add --rehearse.")
    width = 1 if device["exclusive"] else args.jobs or max(3, os.cpu_count() * 5 // 4)
    names = args.parts or PARTS
    for name in names:
        part, seconds = PARTS[name], 60 * args.minutes - (time.monotonic() - began)
        runner = Runner(name, results, seconds, lambda: write_report(results))
        runner.run(list(part.jobs(setting)), 1 if part.alone else width, part.timed)
        began = time.monotonic()
    print(f"\n{(args.out / 'report.md').read_text()}")
    rows = (row for name in names for row in results.parts[name].values())
    sys.exit(any("failure" in result for row in rows for result in row.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse(), Path(folder))
