"""Input past a limit is refused within seconds, in a process that has little memory."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, resource, sys, time
from pathlib import Path

from jaxrl import ConfigError
from jaxrl.config.loading import load_config, resolved_yaml

resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))


def file(suffix, text):
    path = Path(sys.argv[1], f"a.{suffix}")
    path.write_text(text)
    return [path]


def aliases(first, levels):
    rest = (f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(levels))
    return ", ".join([f"a0: &a0 {first}", *rest])


def yaml(text):
    return file("yaml", f"extends: ppo_cartpole\\n{text}")


def python(value):
    return ["ppo_cartpole", {"env.kwargs.x": value}]


dotted, many = ".".join("a" * 200_000), list(range(100))
grid = {"seed": many, "env.kwargs.y": many}
large = {"extends": "ppo_cartpole", "env.kwargs.x": "x" * 500_000, "sweep": grid}
strings = "{" + aliases("x" * 50_000, 5) + "}"
wide = dict.fromkeys(range(30_000))
CASES = {
    "aliases of a string": lambda: yaml(f"env.kwargs: {strings}"),
    "aliases in an override": lambda: ["ppo_cartpole", [f"env.kwargs={strings}"]],
    "aliases in many overrides": lambda: [
        "ppo_cartpole", [f"env.kwargs.x{i}={{{aliases(1, 5)}}}" for i in range(3000)]
    ],
    "dotted key in YAML": lambda: yaml(f"? {dotted}\\n: 1"),
    "dotted key in TOML": lambda: file("toml", f"{dotted} = 1"),
    "dotted table in TOML": lambda: file("toml", f"[{dotted}]"),
    "dotted key in JSON": lambda: file("json", json.dumps({dotted[:999]: 1})),
    "dotted override": lambda: ["ppo_cartpole", [f"{dotted[:999]}=1"]],
    "long key in JSON": lambda: file("json", json.dumps({"a" * 500_000: wide})),
    "long list": lambda: yaml("env.kwargs.x: [" + "1," * 490_000 + "]"),
    "long list of lines": lambda: yaml("env.kwargs.x:\\n" + "- 1\\n" * 240_000),
    "long number": lambda: yaml("env.kwargs.x: 0x" + "f" * 50_000),
    "sweep of a large config": lambda: file("json", json.dumps(large)),
    "sweep of many keys": lambda: [
        "ppo_cartpole", {f"sweep.env.kwargs.x{i}": [0, 1] for i in range(20_000)}
    ],
    "shared lists": lambda: python([list(range(1000))] * 10**6),
    "shared text": lambda: python(["x" * 10**6] * 10**6),
    "range": lambda: python(range(10**30)),
}
for name, make in CASES.items():
    arguments, began = make(), time.process_time()
    try:
        outcome = resolved_yaml(load_config(*arguments))
    except ConfigError as error:
        outcome = str(error)
    print(json.dumps([name, outcome[-300:], time.process_time() - began]), flush=True)
"""
EXPECTED = {
    "aliases": "Use fewer nested aliases",
    "dotted": "nested more than 32 deep",
    "long key": "over 1,024 characters",
    "long list": "more than 200,000 values",
    "long number": "over 4,000 digits",
    "sweep of a large": "10,000 points hold more than 10,000,000 values",
    "sweep of many": r"over 10^18 points",
    "shared": "more than 5,000,000 values",
    "range": "more than 5,000,000 values",
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_input_past_a_limit_is_refused_quickly(tmp_path):
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    results = [json.loads(line) for line in lines.splitlines()]
    assert len(results) == 17
    for name, outcome, seconds in results:
        (message,) = (text for start, text in EXPECTED.items() if name.startswith(start))
        assert message in outcome and seconds < 10, name
